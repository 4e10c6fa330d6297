// Keeps an abort from cutting short the covered calls of runs that have succeeded on the host.
// Nothing would show in their results. All ranks have launched them, so they end by themselves.
#pragma once

#include <functional>
#include <vector>

#include "core/peers.h"
#include "core/request.h"
#include "cuda/driver.h"

namespace jaxcoll::nccl {

// For the ranks of one process, which must all outlive an abort.
class Cover {
 public:
  // All ranks call it, and get the same verdict.
  Status Open(Peers& peers, cuda::Context context);

  // Before each call's launch, on the thread that runs the rank's calls.
  Status Note(const Request& request);

  // A function that waits a while for all ranks' such calls to end. Any thread.
  std::function<void()> Waiter() const;

 private:
  cuda::Handle own_;  // An event, after the last of them.
  std::vector<void*> events_;
  bool owed_ = false;
};

}  // namespace jaxcoll::nccl
