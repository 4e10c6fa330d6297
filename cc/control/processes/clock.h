// The time of the control plane.
#pragma once

#include <chrono>
#include <string>

#include "core/text.h"

namespace jaxcoll::processes {

using namespace std::chrono_literals;

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

// How long a rank waits for others.
struct Patience {
  Duration timeout = 600s;
  Duration warning = 30s;
};

inline std::string InSeconds(Duration duration) { return Cat(duration.count() / 1e3, " s"); }

}  // namespace jaxcoll::processes
