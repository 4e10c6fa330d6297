// Non-blocking TCP sockets. A socket belongs to one thread at a time.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <tuple>

#include "control/processes/clock.h"
#include "core/descriptor.h"
#include "core/status.h"

namespace jaxcoll::processes {

struct Address {
  std::array<uint8_t, 16> ip = {};  // IPv6, or IPv4 mapped into it.
  uint16_t port = 0;

  auto fields() { return std::tie(ip, port); }

  static Address Loopback();
  static Result<Address> Resolve(const std::string& host);

  std::string host() const;
  std::string ToString() const;
};

// A child made by fork does not inherit it. Otherwise a data loader's workers would keep a dead
// rank's connections open, and its peers would not notice.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&&) = default;
  Socket& operator=(Socket other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  // On a port of the kernel's choice.
  static Result<Socket> Listen(const Address& address);
  // These two give an invalid socket on failure, and set errno.
  static Socket Connect(const Address& address);
  Socket Accept() const;

  // Makes the connection fail once the other host has been silent for about this long. Its kernel
  // answers for a process that is stopped or busy.
  void LimitSilence(Duration silence) const;

  Address address() const;
  bool valid() const { return descriptor_.valid(); }
  int get() const { return descriptor_.get(); }

 private:
  template <typename Open>
  static Socket Adopt(Open open);

  Descriptor descriptor_;
};

}  // namespace jaxcoll::processes
