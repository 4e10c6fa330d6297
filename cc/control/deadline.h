// When a wait is to be reported or given up. Every wait for another rank has one.
#pragma once

#include <chrono>
#include <utility>

#include "control/interrupt.h"

namespace jaxcoll {

// For one thread at a time.
class Deadline {
 public:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  enum class Due { kNothing, kWarning, kInterrupt, kTimeout };

  static constexpr std::chrono::seconds kWarning{30};

  explicit Deadline(Clock::time_point start = Clock::now()) : start_(start) {}

  Clock::time_point start() const { return start_; }

  // The warning is due once.
  Due Check(Seconds timeout, Seconds warning = kWarning) {
    if (Interrupted(start_)) return Due::kInterrupt;
    const Seconds waited = Clock::now() - start_;
    if (waited >= timeout) return Due::kTimeout;
    return waited >= warning && !std::exchange(warned_, true) ? Due::kWarning : Due::kNothing;
  }

 private:
  Clock::time_point start_;
  bool warned_ = false;
};

}  // namespace jaxcoll
