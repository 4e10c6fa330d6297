// The transports of one group of this process's GPUs, kept from program to program.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/spin.h"
#include "runtime/gpu_trail.h"
#include "runtime/gpu_transport.h"
#include "runtime/run_length.h"

namespace jaxcoll {

// Immortal, since kernels in flight may use its memory, and freeing that would wait for them.
// Any thread may call it.
class GpuTeam {
 public:
  static constexpr int64_t kNoRun = INT64_MIN;

  struct Member {
    std::mutex mutex;  // Held for a whole call, so that all ranks launch in one order.
    MeshGpuTransport transport;
    std::atomic<bool> open = false;  // Publishes the transport.

    // Guarded by the mutex: the run of its last call, and whether that call met no one.
    std::optional<int64_t> run;
    bool ran_ahead = false;
    RunLength run_length;
    // Changed under the mutex. Each publishes only its own value.
    std::atomic<int64_t> calls = 0;
    std::atomic<int64_t> latest_run = kNoRun;    // That of the last call which it began.
    std::atomic<int64_t> covering_run = kNoRun;  // That which still owes `Request::covered` calls.

    // Needs the mutex.
    void Count(const std::shared_ptr<const Label>& label);
    std::string DescribeLastCall();

   private:
    SpinLock label_lock_;  // A rank may hold the mutex for as long as it waits.
    std::shared_ptr<const Label> label_;
  };

  // All ranks call it, and get the same verdict. `ordinal` is XLA's for the rank's device.
  static Result<GpuTeam*> Join(Peers& peers, int ordinal, const MeshGpuTransport::Options& options);

  // Retires every team whose queued work has failed, after passing its cause to `report`.
  static void TakeFaults(const std::function<void(const Status&)>& report);

  // Brings every team's captured calls into the histories.
  static void ReadTrails();

  GpuTeam(std::string name, int size) : name_(std::move(name)), members_(size) {}

  Member& member(int rank) { return members_[rank]; }
  GpuTrail& trail() { return trail_; }

  // Cheap. Whether TakeFaults may have something for the rank's next call to raise.
  bool Suspect(int rank);

  // Waits until all ranks have queued as many calls as `rank`, or the team is retired.
  void AwaitLaggards(int rank);

  // The cause of a launch that failed on `rank`. If it was aborted, that is the abort's cause.
  Status Explain(const Status& failure, int rank);

  // A retired team's work is aborted, and the group's next call joins a new one.
  void Retire(const Status& cause);
  bool retired() const { return retired_; }
  // Only of a retired team.
  const Status& end() const { return end_; }

 private:
  friend class GpuTeams;

  // These need the lock of the list of teams.
  void Inspect();
  void Fail(const Status& cause);
  void WatchWaits();
  void WatchLaggards();
  void WatchLaunches();
  std::string ListLastCalls();

  const std::string name_;
  std::vector<Member> members_;
  GpuTrail trail_;
  std::once_flag retiring_;
  Status end_;
  std::atomic<bool> retired_ = false;  // Publishes `end_`.
  Status fault_;
  std::optional<std::chrono::steady_clock::time_point> waiting_since_;
  bool warned_ = false;
  struct Lag {
    int64_t calls;  // Of the slowest rank.
    std::chrono::steady_clock::time_point since;
    bool warned = false;
  };
  std::optional<Lag> lag_, blockage_;
};

}  // namespace jaxcoll
