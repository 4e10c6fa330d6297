#include "runtime/gpu_pause.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "control/mesh/meetings.h"
#include "core/immortal.h"
#include "transport/nccl/teardown.h"

namespace jaxcoll {
namespace {

class Pauses {
 public:
  void Enter(const Site& site, int64_t run) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Pause> pause = Find(site, run);
    if (pause->over) return;
    if (pause->site != &site) return End(*pause, /*freed=*/false);
    if (--pause->missing == 0) {
      lock.unlock();
      nccl::FreeHeld();
      lock.lock();
      return End(*pause, /*freed=*/true);
    }
    const auto over = [&] { return pause->over; };
    if (!ended_.wait_for(lock, kPatience, over) && pause->missing > 0) End(*pause, /*freed=*/false);
    ended_.wait(lock, over);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::seconds kPatience{1};
  static constexpr size_t kRuns = 64;

  struct Pause {
    int64_t run;
    const Site* site;
    int missing;
    bool over;
  };

  // These two need the mutex.
  std::shared_ptr<Pause> Find(const Site& site, int64_t run) {
    const auto known = std::ranges::find(recent_, run, &Pause::run);
    if (known != recent_.end()) return *known;
    if (recent_.size() == kRuns) recent_.pop_back();
    return recent_.emplace_front(std::make_shared<Pause>(
        Pause{run, &site, site.partition->positions(), Clock::now() < next_try_}));
  }

  // A program whose devices never all come must not wait in each of its runs.
  void End(Pause& pause, bool freed) {
    pause.over = true;
    rest_ = freed ? Clock::duration() : 2 * rest_ + kPatience;
    next_try_ = Clock::now() + rest_;
    ended_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable ended_;
  std::deque<std::shared_ptr<Pause>> recent_;
  Clock::duration rest_{};
  Clock::time_point next_try_;
};

}  // namespace

void PauseToFree(const Site& site, int64_t run) {
  if (nccl::AnyHeld() && RunFailure(run).ok()) Immortal<Pauses>().Enter(site, run);
}

}  // namespace jaxcoll
