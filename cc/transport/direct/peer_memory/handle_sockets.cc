#include "transport/direct/peer_memory/handle_sockets.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "core/text.h"
#include "core/wire.h"

namespace jaxcoll::direct {
namespace {

using Token = std::array<uint64_t, 4>;

struct Door {
  sockaddr_un address;
  socklen_t address_bytes;
  Token token;
};

struct Hello {
  Token token;
  int64_t rank;
};

Status SocketError(const char* step) {
  return Status(Code::kFailed, Cat("could not ", step, " a socket for GPU memory: ", ErrorText(),
                                   ". Check `ulimit -n`."));
}

Descriptor OpenSocket() {
  return Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

// The kernel picks an abstract name, which goes with the socket.
Status Listen(const Descriptor& listener, Door& door) {
  door = {{AF_UNIX}, sizeof door.address};
  auto* const address = reinterpret_cast<sockaddr*>(&door.address);
  const bool listens = getentropy(&door.token, sizeof door.token) == 0 &&
                       bind(listener.get(), address, sizeof(sa_family_t)) == 0 &&
                       getsockname(listener.get(), address, &door.address_bytes) == 0 &&
                       listen(listener.get(), SOMAXCONN) == 0;
  return listens ? Status() : SocketError("listen on");
}

Status Dial(const Descriptor& socket, const Door& door, int rank) {
  const Hello hello = {door.token, rank};
  const auto* const address = reinterpret_cast<const sockaddr*>(&door.address);
  const bool dialed = connect(socket.get(), address, door.address_bytes) == 0 &&
                      send(socket.get(), &hello, sizeof hello, MSG_NOSIGNAL) == sizeof hello;
  return dialed ? Status() : SocketError("connect");
}

// A chunk, and room for one descriptor.
struct Packet {
  explicit Packet(Chunk& chunk) : body{&chunk, sizeof chunk} {}

  iovec body;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message = {
      .msg_iov = &body, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

}  // namespace

Result<HandleSockets> HandleSockets::Connect(Peers& peers) {
  const int rank = peers.rank(), size = peers.size();
  HandleSockets made;
  made.sockets_.resize(size);
  const Descriptor listener = OpenSocket();
  Door mine;
  Status status = Listen(listener, mine);
  JAXCOLL_ASSIGN(const std::vector<Door> doors, wire::Share(peers, mine, status));
  for (int peer = 0; peer < rank && status.ok(); ++peer) {
    status = Dial(made.sockets_[peer] = OpenSocket(), doors[peer], rank);
  }
  JAXCOLL_TRY(peers.Share({}, status).status());

  // Every member has said hello by now, so whoever has not is a stranger.
  int missing = size - 1 - rank;
  while (missing > 0) {
    Descriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket.valid()) break;
    Hello hello;
    if (recv(socket.get(), &hello, sizeof hello, 0) != sizeof hello || hello.token != mine.token ||
        hello.rank <= rank || hello.rank >= size) {
      continue;
    }
    made.sockets_[hello.rank] = std::move(socket);
    --missing;
  }
  JAXCOLL_TRY(peers.Share({}, missing ? SocketError("accept") : Status()).status());
  return made;
}

Status HandleSockets::Send(int peer, const Notice& notice) {
  Chunk chunk = notice.chunk;
  Packet packet(chunk);
  if (const int memory = notice.memory.get(); notice.memory.valid()) {
    cmsghdr* const header = CMSG_FIRSTHDR(&packet.message);
    *header = {
        .cmsg_len = CMSG_LEN(sizeof memory), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(header), &memory, sizeof memory);
  } else {
    packet.message.msg_control = nullptr;
    packet.message.msg_controllen = 0;
  }
  if (sendmsg(sockets_[peer].get(), &packet.message, MSG_NOSIGNAL) >= 0) return {};
  // The control plane is about to say why the peer has gone.
  return errno == EPIPE || errno == ECONNRESET ? Status() : SocketError("write to");
}

Result<std::optional<HandleSockets::Notice>> HandleSockets::Receive(int peer) {
  Notice notice;
  Packet packet(notice.chunk);
  const ssize_t bytes = recvmsg(sockets_[peer].get(), &packet.message, MSG_CMSG_CLOEXEC);
  if (bytes == 0 || (bytes < 0 && (errno == EAGAIN || errno == ECONNRESET))) {
    return std::optional<Notice>();
  }
  if (bytes >= 0 && (packet.message.msg_flags & MSG_CTRUNC)) errno = EMFILE;
  if (bytes != sizeof notice.chunk || (packet.message.msg_flags & MSG_CTRUNC)) {
    return SocketError("read from");
  }
  if (const cmsghdr* const header = CMSG_FIRSTHDR(&packet.message)) {
    int memory;
    std::memcpy(&memory, CMSG_DATA(header), sizeof memory);
    notice.memory = Descriptor(memory);
  }
  return std::optional(std::move(notice));
}

}  // namespace jaxcoll::direct
