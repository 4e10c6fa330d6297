// Lets one thread sleep until another, of any process, has news for it. It lives in shared memory,
// where it starts as zeros.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>

namespace jaxcoll {

// The owner arms it, looks for news once more, and then sleeps. News that it misses rings the bell,
// provided that the news is written and read in sequentially consistent order.
class Doorbell {
 public:
  void Arm() { armed_.store(1); }
  void Disarm() { armed_.store(0, std::memory_order_relaxed); }

  // `patience` is under a second.
  void Sleep(std::chrono::nanoseconds patience) {
    const timespec limit = {0, patience.count()};
    syscall(SYS_futex, &armed_, FUTEX_WAIT, 1, &limit, nullptr, 0);
  }

  // Any thread.
  void Ring() {
    if (armed_.load() && armed_.exchange(0)) {
      syscall(SYS_futex, &armed_, FUTEX_WAKE, 1, nullptr, nullptr, 0);
    }
  }

 private:
  std::atomic<uint32_t> armed_;  // Publishes nothing.
};

}  // namespace jaxcoll
