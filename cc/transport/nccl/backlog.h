// The calls that a rank has queued and its GPU has not finished. A peer that freezes after agreeing
// stalls only the GPU, and this is how the host finds out.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>

#include "core/status.h"
#include "cuda/arguments.h"

namespace jaxcoll::nccl {

// Any thread.
class Backlog {
 public:
  explicit Backlog(cuda::Progress& progress) : progress_(progress) {}

  cuda::Progress& progress() { return progress_; }

  // Numbers a call, which the GPU is to record in `progress`.
  uint64_t Add(std::chrono::milliseconds timeout);

  // An error if no call has finished for the timeout, or if an abort cut one short.
  Status Check();

  void Abort();

  // Waits a while for all calls to finish, and returns whether they did.
  bool Drain();

  // The numbers of the last call that was added, and of the last that ended before any abort.
  uint64_t queued();
  uint64_t completed() const;

 private:
  cuda::Progress& progress_;
  std::mutex mutex_;
  uint64_t queued_ = 0;
  std::chrono::milliseconds timeout_{0};
  uint64_t oldest_ = 0;  // The first unfinished call when Check last looked, and since when.
  std::chrono::steady_clock::time_point since_;
};

}  // namespace jaxcoll::nccl
