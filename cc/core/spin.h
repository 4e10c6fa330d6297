// Waiting without sleeping, where a sleep would cost more than the work that it waits for.
#pragma once

#include <atomic>
#include <thread>

namespace jaxcoll {

inline void CpuRelax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns once `done()`. Yields after a moment, since the other thread may need this core.
template <typename Done>
void SpinUntil(Done done) {
  for (int spins = 0; !done(); ++spins) {
    if (spins < 128) {
      CpuRelax();
    } else {
      std::this_thread::yield();
    }
  }
}

// For sections of under a microsecond that all ranks enter at the same moment. Any thread.
class SpinLock {
 public:
  void lock() {
    SpinUntil([this] {
      return !held_.load(std::memory_order_relaxed) &&
             !held_.exchange(true, std::memory_order_acquire);
    });
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;  // Publishes what was written under the lock.
};

}  // namespace jaxcoll
