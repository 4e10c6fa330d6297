#include "control/ticker.h"

#include <thread>

namespace jaxcoll {

void Ticker::Start() {
  std::thread([this] {
    const int64_t quiet_ticks = std::chrono::milliseconds(500) / period_;
    for (int64_t quiet = 0;;) {
      std::this_thread::sleep_for(period_);
      const bool poked = state_.exchange(State::kRunning) == State::kPoked;
      quiet = tick_() || poked ? 0 : quiet + 1;
      State expected = State::kRunning;
      if (quiet > quiet_ticks && state_.compare_exchange_strong(expected, State::kStopped)) return;
    }
  }).detach();
}

}  // namespace jaxcoll
