#include "transport/nccl/teardown.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/immortal.h"

namespace jaxcoll::nccl {
namespace {

struct Teardowns {
  std::mutex mutex;
  std::condition_variable changed;
  int draining = 0;
  int freers = 0;             // Threads in FreeHeld.
  std::atomic<int> held = 0;  // Changed under the mutex. Publishes only its own value.
};

}  // namespace

void Start(Teardown teardown) {
  Teardowns& all = Immortal<Teardowns>();
  const bool held = teardown.held;
  std::lock_guard counting(all.mutex);
  std::thread([&all, teardown = std::move(teardown)] {
    teardown.drain();
    std::unique_lock lock(all.mutex);
    --all.draining;
    all.changed.notify_all();
    all.changed.wait(lock, [&] { return all.draining == 0 && (!teardown.held || all.freers > 0); });
    lock.unlock();
    teardown.free();
    lock.lock();
    all.held -= teardown.held;
    all.changed.notify_all();
  }).detach();
  ++all.draining;
  all.held += held;
}

bool AnyHeld() { return Immortal<Teardowns>().held.load(std::memory_order_relaxed) > 0; }

void FreeHeld() {
  Teardowns& all = Immortal<Teardowns>();
  std::unique_lock lock(all.mutex);
  ++all.freers;
  all.changed.notify_all();
  all.changed.wait(lock, [&] { return all.held == 0; });
  --all.freers;
}

}  // namespace jaxcoll::nccl
