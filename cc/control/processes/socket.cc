#include "control/processes/socket.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <set>

namespace jaxcoll::processes {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr std::array<uint8_t, 12> kMappedPrefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

struct OpenSockets {
  std::mutex mutex;
  std::set<int> numbers;
};

// Never destroyed, because threads may outlive static destructors.
OpenSockets* const open_sockets = std::make_unique<OpenSockets>().release();

// The numbers stay taken, so that an owner in the child cannot close a stranger's file.
void ReplaceSocketsInChild() {
  const Descriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  for (int number : open_sockets->numbers) dup3(nothing.get(), number, O_CLOEXEC);
  open_sockets->mutex.unlock();
}

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { open_sockets->mutex.lock(); }, [] { open_sockets->mutex.unlock(); },
                   ReplaceSocketsInChild);

union NativeAddress {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
};

bool IsV4(const Address& address) {
  return std::equal(kMappedPrefix.begin(), kMappedPrefix.end(), address.ip.begin());
}

NativeAddress ToNative(const Address& address) {
  NativeAddress native;
  std::memset(&native, 0, sizeof native);
  if (IsV4(address)) {
    native.v4 = {.sin_family = AF_INET, .sin_port = htons(address.port)};
    std::memcpy(&native.v4.sin_addr, &address.ip[12], 4);
  } else {
    native.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(address.port)};
    std::memcpy(&native.v6.sin6_addr, address.ip.data(), 16);
  }
  return native;
}

Address FromNative(const NativeAddress& native) {
  Address address;
  if (native.any.sa_family == AF_INET) {
    std::ranges::copy(kMappedPrefix, address.ip.begin());
    std::memcpy(&address.ip[12], &native.v4.sin_addr, 4);
    address.port = ntohs(native.v4.sin_port);
  } else {
    std::memcpy(address.ip.data(), &native.v6.sin6_addr, 16);
    address.port = ntohs(native.v6.sin6_port);
  }
  return address;
}

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof value);
}

}  // namespace

Address Address::Loopback() {
  return FromNative({.v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}});
}

Result<Address> Address::Resolve(const std::string& host) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found)) {
    return Status(Code::kUsage, gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  // A name's IPv6 addresses are often link-local, and so of no use to other hosts.
  for (addrinfo* entry = found; entry && found->ai_family != AF_INET; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET) found = entry;
  }
  NativeAddress native = {};
  std::memcpy(&native, found->ai_addr, std::min<size_t>(found->ai_addrlen, sizeof native));
  const Address address = FromNative(native);
  if (address.host() == "0.0.0.0" || address.host() == "::") {
    return Status(Code::kUsage, "it is a wildcard");
  }
  return address;
}

std::string Address::host() const {
  char text[INET6_ADDRSTRLEN];
  return IsV4(*this) ? inet_ntop(AF_INET, &ip[12], text, sizeof text)
                     : inet_ntop(AF_INET6, ip.data(), text, sizeof text);
}

std::string Address::ToString() const {
  return IsV4(*this) ? Cat(host(), ":", port) : Cat("[", host(), "]:", port);
}

template <typename Open>
Socket Socket::Adopt(Open open) {
  Socket socket;
  std::lock_guard lock(open_sockets->mutex);
  socket.descriptor_ = Descriptor(open());
  if (socket.valid()) {
    open_sockets->numbers.insert(socket.get());
    SetOption(socket.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  }
  return socket;
}

Socket::~Socket() {
  if (!valid()) return;
  const int error = errno;
  std::lock_guard lock(open_sockets->mutex);
  open_sockets->numbers.erase(get());
  descriptor_ = {};
  errno = error;
}

Result<Socket> Socket::Listen(const Address& address) {
  const NativeAddress native = ToNative({address.ip, 0});
  Socket listener = Adopt([&] { return socket(native.any.sa_family, SOCK_STREAM | kFlags, 0); });
  if (!listener.valid() || bind(listener.get(), &native.any, sizeof native) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    const int error = errno;
    return Status(error == EADDRNOTAVAIL ? Code::kUsage : Code::kFailed,
                  Cat("could not listen on ", address.host(), ": ", ErrorText(error), "."));
  }
  return listener;
}

Socket Socket::Connect(const Address& address) {
  const NativeAddress native = ToNative(address);
  Socket dialer = Adopt([&] { return socket(native.any.sa_family, SOCK_STREAM | kFlags, 0); });
  if (dialer.valid() && connect(dialer.get(), &native.any, sizeof native) != 0 &&
      errno != EINPROGRESS) {
    return {};
  }
  return dialer;
}

Socket Socket::Accept() const {
  return Adopt([&] { return accept4(get(), nullptr, nullptr, kFlags); });
}

void Socket::LimitSilence(Duration silence) const {
  const int probe_seconds = std::max<int>(1, silence / 4s);
  SetOption(get(), SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(get(), IPPROTO_TCP, TCP_KEEPIDLE, probe_seconds);
  SetOption(get(), IPPROTO_TCP, TCP_KEEPINTVL, probe_seconds);
  SetOption(get(), IPPROTO_TCP, TCP_USER_TIMEOUT, silence.count());
}

Address Socket::address() const {
  NativeAddress native = {.v6 = {}};
  socklen_t bytes = sizeof native;
  getsockname(get(), &native.any, &bytes);
  return FromNative(native);
}

}  // namespace jaxcoll::processes
