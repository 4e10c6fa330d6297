// A rank's side of the rendezvous. Any thread.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "control/processes/frames.h"

namespace jaxcoll::processes {

// A place in a group whose members know each other's addresses, and are yet to connect.
struct Ticket {
  Secret secret = {};
  int rank = 0;
  std::vector<Contact> contacts;
  Socket listener;  // At `contacts[rank]`.
};

// Blocks until all ranks have joined. A `refusal` is why this rank cannot: all then get it.
Result<Ticket> Join(std::string_view unique_id, int64_t size, int64_t rank, Patience patience,
                    Status refusal = {});

}  // namespace jaxcoll::processes
