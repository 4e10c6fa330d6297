// One connection: a handshake in which both ends prove the secret, and then frames. No method
// blocks. One thread at a time.
//
//   dialer:   from, to, nonce, Sign("hello" from to nonce)
//   acceptor: nonce, Sign("accept" hello nonce)
//   dialer:   Sign("dial" hello nonce)
//   both:     frames, each a 32-bit length and that many bytes
//
// This part of the protocol never changes, so that any two versions can tell that they differ.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "control/processes/secret.h"
#include "control/processes/socket.h"

namespace jaxcoll::processes {

constexpr int64_t kMaxFrameBytes = 64 << 20;

// The number of an end that has no rank yet.
constexpr int kAnonymous = -1;

class Link {
 public:
  // Dials `peer`.
  Link(const Secret& secret, int self, int peer, const Address& address, Duration silence);
  // Takes a connection that was accepted.
  Link(const Secret& secret, int self, Socket socket, Duration silence);

  // Sent once the handshake is over.
  void Send(std::string_view frame);
  // Sends what is queued, and then the end of the stream.
  void Finish();
  // Reads and writes what it can, and returns the frames that have arrived.
  std::vector<std::string> Pump();

  // Nothing shows yet that the other end has the secret.
  bool stray() const { return stage_ == Stage::kAwaitHello; }
  bool proven() const { return stage_ == Stage::kOpen; }
  // The other end counts this link among its own, so it would have said if it were leaving.
  bool acknowledged() const { return acknowledged_; }
  bool dialed() const { return dials_ > 0; }
  bool wants_to_write() const { return written_ < output_.size(); }
  bool closed() const { return !why_closed_.empty(); }
  const std::string& why_closed() const { return why_closed_; }
  int peer() const { return peer_; }  // As it calls itself.
  const Socket& socket() const { return socket_; }

 private:
  enum class Stage { kAwaitHello, kAwaitAcceptance, kAwaitProof, kOpen };

  void Dial();
  void Flush();
  void Break(int error);
  // Each returns how many bytes it used.
  size_t Shake(std::string_view input);
  size_t Unpack(std::string_view input, std::vector<std::string>& frames);
  void Open();

  Secret secret_;
  int self_;
  int peer_ = kAnonymous;
  Address address_;
  Duration silence_;
  Socket socket_;

  Stage stage_ = Stage::kAwaitHello;
  int dials_ = 0;
  bool acknowledged_ = false;
  bool finishing_ = false;
  std::string transcript_;  // Of the handshake, which the proofs sign.
  std::string held_;        // Frames that wait for the handshake.
  std::string input_;
  std::string output_;
  size_t written_ = 0;  // Of `output_`.
  std::string why_closed_;
};

}  // namespace jaxcoll::processes
