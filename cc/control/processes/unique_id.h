// What ranks need to find each other. Pure functions, for any thread.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

#include "control/processes/secret.h"
#include "control/processes/socket.h"

namespace jaxcoll::processes {

// Its format never changes. Versions are compared when ranks join, so that all of them are told.
struct UniqueId {
  Secret secret = {};
  Address address;       // Of the rendezvous.
  uint64_t machine = 0;  // The only one where it is good, or 0.

  auto fields() { return std::tie(secret, address, machine); }

  std::string Encode() const;
  static Result<UniqueId> Decode(std::string_view bytes);
};

// A fingerprint of MachineKey.
uint64_t ThisMachine();

}  // namespace jaxcoll::processes
