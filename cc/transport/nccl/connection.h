// Owns one rank's NCCL communicator.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "core/peers.h"
#include "cuda/driver.h"
#include "transport/nccl/api.h"

namespace jaxcoll::nccl {

// Open and Group are for the thread that runs the rank's calls; Poll and Abort for any thread.
class Connection {
 public:
  // Only a non-blocking communicator can be aborted while a peer is missing. But NCCL starts a
  // thread for each of its launches, so ranks of one process, which cannot go missing, block.
  Connection(cuda::Context context, bool blocking) : context_(context), blocking_(blocking) {}
  ~Connection();

  // All ranks call it, and get the same verdict.
  Status Open(Peers& peers);

  // Launches what `enqueue` asks for as one NCCL group.
  Status Group(Peers& peers, const std::function<Status(Comm)>& enqueue);

  Status Poll();
  // No launch succeeds after this. Work in flight is aborted on another thread, after `first`.
  void Abort(std::function<void()> first = [] {});

 private:
  // Needs the mutex.
  Status Settle(const char* function, const std::function<Status()>& health);

  const cuda::Context context_;
  const bool blocking_;
  // Held inside NCCL, because a communicator must not be aborted under a thread that uses it.
  std::mutex mutex_;
  Comm comm_ = nullptr;
  std::atomic<bool> aborted_ = false;  // Publishes only its own value.
};

}  // namespace jaxcoll::nccl
