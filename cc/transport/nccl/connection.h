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

// Open and Group are for the thread that runs the rank's calls. After Open, Poll and Abort are for
// any thread, and never wait.
class Connection {
 public:
  // NCCL starts a thread for each launch of a non-blocking communicator. So ranks of one process,
  // whose launches have to be fast, block.
  Connection(cuda::Context context, bool blocking) : context_(context), blocking_(blocking) {}
  ~Connection();

  // All ranks call it, and get the same verdict.
  Status Open(Peers& peers);

  // Launches what `enqueue` asks for as one NCCL group. `stream` is the one that it uses, and
  // must be ordered after that of the last launch.
  Status Group(Peers& peers, cuda::Stream stream, const std::function<Status(Comm)>& enqueue);

  Status Poll();
  // No launch succeeds after this. Work in flight is aborted on another thread, after `first`. A
  // blocking communicator is then held, as teardown.h describes.
  void Abort(std::function<void()> first = [] {});

 private:
  // Shared with the threads that set the communicator up and abort it.
  struct State {
    // Held inside NCCL, because a communicator must not be freed under a thread that uses it.
    std::mutex mutex;
    cuda::Stream stream = nullptr;      // Of the last launch.
    Comm comm = nullptr;                // Constant after Open.
    std::atomic<bool> aborted = false;  // Publishes only its own value.
  };

  Status Initialize(Peers& peers, const UniqueId& id);
  Status InitializeAside(Peers& peers, const UniqueId& id);
  // Needs the mutex.
  Status Settle(const char* function, const std::function<Status()>& health);

  const cuda::Context context_;
  const bool blocking_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace jaxcoll::nccl
