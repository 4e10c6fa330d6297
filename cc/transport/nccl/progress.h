// How far a rank's NCCL calls have got. Their kernels have no timeout, and this is how the host
// finds one that waits. Events cost a call less than a write to host memory does.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "cuda/driver.h"

namespace jaxcoll::nccl {

class Progress {
 public:
  explicit Progress(cuda::Context context);

  // These are for the thread that runs the rank's calls. A call begins before its launch, so that a
  // launch that does not return counts as a call that does not end.
  void Begin() { ++begun_; }
  Status EndOn(cuda::Stream stream);  // Needs the context current.
  void CatchUp();

  // The number of the oldest call that had not ended a moment ago, or 0. Any thread; never waits.
  uint64_t unfinished() const {
    const uint64_t ended = ended_;
    return ended < begun_ ? ended + 1 : 0;
  }

 private:
  const cuda::Context context_;
  std::atomic<uint64_t> begun_ = 0, ended_ = 0;  // Each publishes only its own value.
  std::mutex mutex_;
  std::deque<cuda::Handle> pending_;
  std::vector<cuda::Handle> spare_;
  // The driver can be locked until the very kernel is aborted that a deadline has to notice, so the
  // thread that keeps the deadline must not ask it.
  std::jthread observer_;
};

}  // namespace jaxcoll::nccl
