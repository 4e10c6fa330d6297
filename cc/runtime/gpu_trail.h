// Brings captured calls into a group's history, from the trail that their kernels leave.
#pragma once

#include <memory>
#include <mutex>

#include "control/history.h"
#include "transport/direct/arguments.h"

namespace jaxcoll {

// Any thread may call it.
class GpuTrail {
 public:
  // The calls from now on go to `history`. Both arguments must be immortal.
  void Follow(direct::Signals& signals, History& history);

  // Adds the calls that have begun since the last time.
  void Read();

 private:
  void ReadLocked();

  std::mutex mutex_;
  direct::Signals* signals_ = nullptr;
  History* history_ = nullptr;
  // The newest call that has been added, whose state may still change.
  direct::Epoch epoch_ = 0;
  History* added_to_ = nullptr;
  int64_t number_ = 0;
};

}  // namespace jaxcoll
