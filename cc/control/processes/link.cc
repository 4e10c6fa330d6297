#include "control/processes/link.h"

#include <sys/socket.h>

#include "core/wire.h"

namespace jaxcoll::processes {
namespace {

// A listener that is crowded with strays may drop a member before it has read its hello.
constexpr int kMaxDials = 3;
constexpr char kWrongSecret[] = "the other end does not have this group's secret";

bool WouldBlock(int error) { return error == EAGAIN || error == EINTR; }

}  // namespace

Link::Link(const Secret& secret, int self, int peer, const Address& address, Duration silence)
    : secret_(secret), self_(self), peer_(peer), address_(address), silence_(silence) {
  Dial();
}

Link::Link(const Secret& secret, int self, Socket socket, Duration silence)
    : secret_(secret), self_(self), silence_(silence), socket_(std::move(socket)) {
  socket_.LimitSilence(silence_);
}

void Link::Dial() {
  ++dials_;
  stage_ = Stage::kAwaitAcceptance;
  const Result<Digest> nonce = RandomDigest();
  if (nonce.ok()) socket_ = Socket::Connect(address_);
  if (!nonce.ok() || !socket_.valid()) {
    why_closed_ = ErrorText();
    return;
  }
  socket_.LimitSilence(silence_);
  transcript_ = wire::Encode(self_, peer_, *nonce);
  input_.clear();
  output_ = transcript_ + wire::Encode(Sign(secret_, "hello" + transcript_));
  written_ = 0;
}

void Link::Send(std::string_view frame) {
  if (closed() || finishing_) return;
  std::string& queue = proven() ? output_ : held_;
  wire::Writer{queue}(static_cast<uint32_t>(frame.size()));
  queue += frame;
  if (proven()) Flush();
}

void Link::Finish() {
  finishing_ = true;
  Flush();
}

void Link::Flush() {
  while (!closed() && wants_to_write()) {
    const ssize_t sent =
        send(socket_.get(), &output_[written_], output_.size() - written_, MSG_NOSIGNAL);
    if (sent < 0 && WouldBlock(errno)) return;
    if (sent < 0 && !proven()) return Break(errno);
    // After a failure, frames may still wait to be read. Pump closes the link once they are.
    written_ = sent < 0 ? output_.size() : written_ + sent;
  }
  output_.clear();
  written_ = 0;
  if (finishing_ && proven()) shutdown(socket_.get(), SHUT_WR);
}

void Link::Break(int error) {
  const bool hung_up = error == 0 || error == ECONNRESET || error == EPIPE;
  if (!hung_up) {
    why_closed_ = error == ETIMEDOUT ? "its host fell silent" : ErrorText(error);
  } else if (stage_ != Stage::kAwaitAcceptance) {
    why_closed_ = "its process ended";
  } else if (dials_ < kMaxDials) {
    Dial();
  } else {
    why_closed_ = kWrongSecret;
  }
}

std::vector<std::string> Link::Pump() {
  std::vector<std::string> frames;
  Flush();
  char chunk[1 << 16];
  while (!closed()) {
    const ssize_t received = recv(socket_.get(), chunk, sizeof chunk, 0);
    if (received <= 0) {
      if (received == 0 || !WouldBlock(errno)) Break(received == 0 ? 0 : errno);
      break;
    }
    input_.append(chunk, received);
    std::string_view rest = input_;
    for (size_t used = 1; used > 0 && !closed(); rest.remove_prefix(used)) {
      used = proven() ? Unpack(rest, frames) : Shake(rest);
    }
    input_.erase(0, input_.size() - rest.size());
  }
  Flush();
  return frames;
}

size_t Link::Shake(std::string_view input) {
  wire::Reader read(input);
  Digest nonce, signature;
  const auto proves = [&](const char* role) {
    if (!Verify(secret_, role + transcript_, signature)) why_closed_ = kWrongSecret;
    return !closed();
  };
  if (stage_ == Stage::kAwaitHello) {
    int from, to;
    if (!read(from, to, nonce, signature)) return 0;
    transcript_ = wire::Encode(from, to, nonce);
    if (!proves("hello")) return 0;
    const Result<Digest> challenge = RandomDigest();
    if (to != self_ || !challenge.ok()) {
      why_closed_ = "it was not accepted";
      return 0;
    }
    peer_ = from;
    transcript_ += wire::Encode(*challenge);
    output_ += wire::Encode(*challenge, Sign(secret_, "accept" + transcript_));
    stage_ = Stage::kAwaitProof;
    return sizeof from + sizeof to + sizeof nonce + sizeof signature;
  }
  if (stage_ == Stage::kAwaitAcceptance) {
    if (!read(nonce, signature)) return 0;
    transcript_ += wire::Encode(nonce);
    if (!proves("accept")) return 0;
    output_ += wire::Encode(Sign(secret_, "dial" + transcript_));
    Open();
    return sizeof nonce + sizeof signature;
  }
  if (!read(signature) || !proves("dial")) return 0;
  acknowledged_ = true;
  output_ += wire::Encode(uint32_t{0});  // An empty frame, as the acknowledgement.
  Open();
  return sizeof signature;
}

void Link::Open() {
  stage_ = Stage::kOpen;
  output_ += std::exchange(held_, {});
}

size_t Link::Unpack(std::string_view input, std::vector<std::string>& frames) {
  uint32_t bytes;
  if (!wire::Reader(input)(bytes)) return 0;
  if (bytes > kMaxFrameBytes) {
    why_closed_ = Cat("it sent a message of ", bytes, " bytes, which is over the limit");
    return 0;
  }
  if (input.size() - sizeof bytes < bytes) return 0;
  acknowledged_ = true;
  if (bytes) frames.emplace_back(input.substr(sizeof bytes, bytes));
  return sizeof bytes + bytes;
}

}  // namespace jaxcoll::processes
