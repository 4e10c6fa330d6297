#pragma once

#include <atomic>
#include <chrono>

#include "control/mesh/meeting.h"
#include "core/spin.h"

namespace jaxcoll {

// A rank that waits on its own thread.
class BlockingSeat : public Seat {
 public:
  void Release(const Status& released) override {
    status_ = released;
    if (state_.exchange(kReleased) == kAsleep) state_.notify_one();
  }

  // Spins at first: waking up takes longer than a small call, and would make this rank the late
  // one.
  Status Wait() {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
    SpinUntil([&] { return state_ == kReleased || std::chrono::steady_clock::now() > deadline; });
    int expected = kSpinning;
    if (state_.compare_exchange_strong(expected, kAsleep)) state_.wait(kAsleep);
    return status_;
  }

 private:
  enum { kSpinning, kAsleep, kReleased };
  Status status_;
  std::atomic<int> state_ = kSpinning;  // kReleased publishes the status.
};

}  // namespace jaxcoll
