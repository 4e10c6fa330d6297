#include "control/interrupt.h"

#include <signal.h>

#include <atomic>
#include <mutex>

namespace jaxcoll {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Each publishes only its own value.
std::atomic<Clock::time_point> last_interrupt = Clock::time_point::min();
std::atomic<void (*)(int)> next_handler = nullptr;

void OnInterrupt(int signal) {
  last_interrupt.store(Clock::now(), std::memory_order_relaxed);
  next_handler.load()(signal);
}

}  // namespace

void WatchInterrupts() {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  struct sigaction action;
  if (sigaction(SIGINT, nullptr, &action) != 0 || (action.sa_flags & SA_SIGINFO)) return;
  const auto handler = action.sa_handler;
  if (handler == OnInterrupt || handler == SIG_DFL || handler == SIG_IGN) return;
  next_handler.store(handler);
  action.sa_handler = OnInterrupt;
  sigaction(SIGINT, &action, nullptr);
}

bool Interrupted(Clock::time_point start) {
  const Clock::time_point interrupt = last_interrupt.load(std::memory_order_relaxed);
  // The signal may come just before the wait, when Python has already handed over to XLA.
  return interrupt >= start - 100ms && Clock::now() - interrupt >= 500ms;
}

}  // namespace jaxcoll
