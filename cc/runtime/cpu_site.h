// A mesh call on the CPU devices of one process. No rank blocks for long, for that would starve
// XLA's thread pool: the last to arrive judges the call and moves the data for all.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "control/mesh/meeting.h"
#include "core/request.h"
#include "core/workers.h"
#include "runtime/resume.h"
#include "transport/host/in_process.h"

namespace jaxcoll {

struct CpuSeat : ParkingSeat {
  Request request;  // Its buffers stay valid until the seat is released.
};

class CpuSite {
 public:
  explicit CpuSite(Site site) : site_(std::move(site)) {}

  const Site& site() const { return site_; }

  // Any thread. `seat` is released exactly once, maybe before this returns.
  void Enter(int64_t run, int position, const std::shared_ptr<CpuSeat>& seat, Workers& workers);

 private:
  Status Move(const Meeting& meeting, Workers& workers);

  const Site site_;
  const std::shared_ptr<Pace> pace_ = std::make_shared<Pace>();
  std::once_flag planned_;
  std::optional<host::Schedule> dense_schedule_;
};

}  // namespace jaxcoll
