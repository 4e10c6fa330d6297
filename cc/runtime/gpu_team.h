// The transports of one group of this process's GPUs, kept from program to program.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/gpu_transport.h"

namespace jaxcoll {

// Immortal, since kernels in flight may use its memory, and freeing that would wait for them.
// Any thread may call it.
class GpuTeam {
 public:
  struct Member {
    std::mutex mutex;  // Held for a whole call, so that all ranks launch in one order.
    MeshGpuTransport transport;
    std::atomic<bool> open = false;  // Publishes the transport.

    // Guarded by the mutex: the run of its last call, and that call.
    std::optional<int64_t> run;
    std::shared_ptr<const Label> label;
    // Changed under the mutex. Publishes only its own value.
    std::atomic<int64_t> calls = 0;
  };

  // All ranks call it, and get the same verdict. `ordinal` is XLA's for the rank's device.
  static Result<GpuTeam*> Join(Peers& peers, int ordinal, const MeshGpuTransport::Options& options);

  // Retires every team whose queued work has failed, and returns one cause for each.
  static std::vector<Status> TakeFaults();

  GpuTeam(std::string name, int size) : name_(std::move(name)), members_(size) {}

  Member& member(int rank) { return members_[rank]; }

  // Cheap. Whether TakeFaults may have something for the rank's next call to raise.
  bool Suspect(int rank);

  // A retired team's work is aborted, and the group's next call joins a new one.
  void Retire();
  bool retired() const { return retired_.load(std::memory_order_acquire); }

 private:
  friend class GpuTeams;

  // These need the lock of the list of teams.
  void Inspect();
  void Fail(const Status& cause);
  void WatchWaits();
  void WatchLaggards();

  const std::string name_;
  std::vector<Member> members_;
  std::atomic<bool> retired_ = false;  // Publishes only its own value.
  Status fault_;
  std::optional<std::chrono::steady_clock::time_point> waiting_since_;
  bool warned_ = false;
  struct Lag {
    int64_t calls;  // Of the slowest rank.
    std::chrono::steady_clock::time_point since;
    bool warned = false;
  };
  std::optional<Lag> lag_;
};

}  // namespace jaxcoll
