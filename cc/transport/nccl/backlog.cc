#include "transport/nccl/backlog.h"

#include <atomic>
#include <thread>

#include "core/text.h"

namespace jaxcoll::nccl {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

uint64_t Backlog::completed() const { return std::atomic_ref(progress_.completed).load(); }

uint64_t Backlog::queued() {
  std::lock_guard lock(mutex_);
  return queued_;
}

uint64_t Backlog::Add(std::chrono::milliseconds timeout) {
  std::lock_guard lock(mutex_);
  timeout_ = timeout;
  return ++queued_;
}

Status Backlog::Check() {
  std::lock_guard lock(mutex_);
  const uint64_t oldest = completed() + 1;
  if (oldest > queued_) return {};
  if (std::atomic_ref(progress_.aborted).load()) {
    return Status(Code::kAborted, Cat("the last ", queued_ - oldest + 1,
                                      " calls were aborted on the "
                                      "GPU. Their results hold NaN or -1."));
  }
  if (std::exchange(oldest_, oldest) != oldest) since_ = Clock::now();
  if (duration_cast<std::chrono::milliseconds>(Clock::now() - since_) < timeout_) return {};
  return Status(Code::kTimeout,
                Cat("a call that all ranks agreed on has not finished on the GPU in ",
                    timeout_.count() * 1e-3, " s."));
}

void Backlog::Abort() { std::atomic_ref(progress_.aborted).store(1); }

bool Backlog::Drain() {
  for (const Clock::time_point deadline = Clock::now() + 30s; Clock::now() < deadline;) {
    if (!Check().ok()) return false;
    if (std::lock_guard lock(mutex_); completed() == queued_) return true;
    std::this_thread::sleep_for(200us);
  }
  return false;
}

}  // namespace jaxcoll::nccl
