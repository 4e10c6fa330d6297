// Keeps an abort from cutting short the covered calls of runs that have succeeded on the host.
// Nothing would show in their results. All ranks have launched them, so they end by themselves.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <vector>

#include "core/peers.h"
#include "core/request.h"
#include "cuda/driver.h"
#include "transport/nccl/backlog.h"

namespace jaxcoll::nccl {

// For the ranks of one process, which must all outlive an abort.
class Cover {
 public:
  // All ranks call it, and get the same verdict. `backlog` numbers the calls that are not covered.
  Status Open(Peers& peers, cuda::Context context, Backlog& backlog);

  // Before each call's launch, on the thread that runs the rank's calls.
  Status Note(const Request& request);

  // A function that waits for all ranks' such calls to end. If NCCL itself has failed they never
  // do, so it gives up after `patience`. Any thread.
  std::function<void()> Waiter(std::chrono::milliseconds patience = std::chrono::seconds(30)) const;

 private:
  Backlog* backlog_ = nullptr;
  cuda::Handle event_;                  // After the last of them.
  std::atomic<uint64_t> follower_ = 0;  // The call after that. Publishes only its own value.
  bool owed_ = false;
  std::vector<const Cover*> ranks_;
};

}  // namespace jaxcoll::nccl
