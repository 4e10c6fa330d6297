// Decides when aborted NCCL communicators are freed. Any thread.
//
// Not while a kernel of theirs is queued: NCCL 2.32 does not wait for those, and their fault would
// make the GPU unusable. And where ranks share a process, not while any collective runs: freeing
// locks the driver and waits for running kernels, which may be waiting for another rank's launch.
#pragma once

#include <functional>

namespace jaxcoll::nccl {

struct Teardown {
  std::function<void()> drain;  // Returns when its kernels have ended.
  std::function<void()> free;
  bool held;  // Until FreeHeld.
};

// Runs the steps on a thread of their own. A kernel may write to another rank's communicator, so
// none is freed until all have drained.
void Start(Teardown teardown);

// Cheap.
bool AnyHeld();

// Returns when they have been freed.
void FreeHeld();

}  // namespace jaxcoll::nccl
