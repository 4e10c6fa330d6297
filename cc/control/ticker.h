// A background check that costs an idle process nothing.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>

namespace jaxcoll {

// Calls `tick` once a period on a thread of its own, for as long as it returns true or Poke is
// called. The thread starts with a Poke, and ends after a quiet spell. The Ticker must be immortal.
class Ticker {
 public:
  Ticker(std::chrono::microseconds period, std::function<bool()> tick)
      : period_(period), tick_(std::move(tick)) {}

  // Any thread. A tick begins after this call.
  void Poke() {
    if (state_.load() != State::kPoked && state_.exchange(State::kPoked) == State::kStopped)
      Start();
  }

 private:
  enum class State { kStopped, kRunning, kPoked };

  void Start();

  const std::chrono::microseconds period_;
  const std::function<bool()> tick_;
  std::atomic<State> state_ = State::kStopped;  // Publishes only its own value.
};

}  // namespace jaxcoll
