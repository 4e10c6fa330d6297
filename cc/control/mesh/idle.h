// Tells a process whose threads all wait from one that computes. A CPU device that waits at one
// call may still be computing its way to another, and XLA does not say.
#pragma once

#include <chrono>

namespace jaxcoll {

// For one thread that polls. The work of all such threads is left out.
class IdleMeter {
 public:
  void Reset() { ticks_ = 0; }

  // True once the other threads have used next to no CPU for 2 s. To be called at least every
  // 50 ms: it counts such ticks, so that time spent stopped in a debugger is no idleness.
  bool Tick();

 private:
  int ticks_ = 0;
  std::chrono::steady_clock::time_point last_tick_;
  std::chrono::nanoseconds own_{0};
  std::chrono::nanoseconds start_{0};
};

}  // namespace jaxcoll
