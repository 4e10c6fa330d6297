// A mesh call on the GPUs of one process. XLA gives each device a thread, which may block.
#pragma once

#include <map>
#include <string>

#include "control/mesh/meeting.h"
#include "core/request.h"
#include "core/spin.h"
#include "runtime/gpu_team.h"
#include "runtime/mesh_board.h"
#include "transport/direct/tag.h"

namespace jaxcoll {

// Any thread may call it. An error has failed the whole run.
class GpuSite {
 public:
  struct Execution {
    int64_t run;
    int ordinal;
    cuda::Stream stream;
    const uint32_t* position;  // On the device.
  };

  // `uniform` says that every device of the program is sure to make the same calls in the same
  // order. Then the ranks need only meet once in a run, and a rank may queue calls ahead of the
  // others: meeting at each makes all enter the driver at one moment, which doubles a launch's
  // cost.
  GpuSite(Site site, std::string transport, bool uniform)
      : site_(std::move(site)), transport_(std::move(transport)), uniform_(uniform) {}

  const Site& site() const { return site_; }

  // The first time on each device, this waits for the stream.
  Result<int> Position(const Execution& execution);

  // Agrees with the other ranks, and queues the call.
  Status Execute(const Execution& execution, Request& request);

  // Queues a write of the number by which this rank's captured calls find their group. In
  // a uniform program, the ranks first meet once in each run.
  Status Bind(const Execution& execution, uint32_t* binding);

 private:
  // The runs in which the site's call has been launched, which are the same for all its ranks.
  class Age {
   public:
    // XLA makes its graphs and streams in a program's first two runs.
    bool Settling(int64_t run) const { return runs_ + (run != last_) <= 2; }
    // Returns whether the run is a new one.
    bool Count(int64_t run) {
      const bool is_new = std::exchange(last_, run) != run;
      runs_ += is_new;
      return is_new;
    }

   private:
    int64_t runs_ = 0;
    int64_t last_ = GpuTeam::kNoRun;
  };

  struct Device {
    int position = -1;
    GpuTeam* team = nullptr;
    // These last as long as the team serves, and its member's mutex guards them.
    RunLength::Record run_length;
    std::shared_ptr<Age> age;
  };

  // Calls `body(board, device)` for this device, with the team set up and healthy.
  template <typename Body>
  Status WithTeam(const Execution& execution, Body body);

  const Site site_;
  const std::string transport_;
  const bool uniform_;
  SpinLock lock_;
  std::map<int, Device> devices_;  // By ordinal.
};

// A call that a command buffer may capture: it runs no agreement on the host, and its kernels
// compare their tags instead. Any thread may call it.
class CapturedSite {
 public:
  explicit CapturedSite(Site site) : site_(std::move(site)), tag_(site_.call.label) {}

  const Site& site() const { return site_; }

  // `binding` is on the device, as GpuSite::Bind wrote it.
  Status Launch(Request& request, const uint32_t* binding) const;

 private:
  const Site site_;
  const direct::Tag tag_;
};

}  // namespace jaxcoll
