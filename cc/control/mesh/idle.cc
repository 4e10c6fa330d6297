#include "control/mesh/idle.h"

#include <time.h>

#include <atomic>
#include <cstdint>

namespace jaxcoll {
namespace {

std::atomic<int64_t> polling_ns = 0;  // Publishes only its own value.

std::chrono::nanoseconds CpuTime(clockid_t clock) {
  timespec time = {};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

bool IdleMeter::Tick() {
  using namespace std::chrono_literals;
  constexpr auto kPeriod = 50ms;
  const std::chrono::nanoseconds own = CpuTime(CLOCK_THREAD_CPUTIME_ID);
  // The clock starts again if a new thread has taken this meter over.
  polling_ns += (own >= own_ ? own - own_ : own).count();
  own_ = own;
  const auto used = CpuTime(CLOCK_PROCESS_CPUTIME_ID) - std::chrono::nanoseconds(polling_ns);
  if (ticks_ == 0 || std::chrono::abs(used - start_) > 25ms) {
    start_ = used;
    ticks_ = 0;
  }
  const auto now = std::chrono::steady_clock::now();
  if (ticks_ == 0 || now - last_tick_ >= kPeriod) {
    last_tick_ = now;
    ++ticks_;
  }
  return ticks_ * kPeriod >= 2s;
}

}  // namespace jaxcoll
