// Times a rank's calls, and bounds their waits. It belongs to the thread that runs the call, except
// for Health.
#pragma once

#include <sched.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "control/processes/member.h"
#include "core/call.h"
#include "core/spin.h"

namespace jaxcoll::processes {

class Watchdog {
 public:
  // `group` is its name in messages. A rank that `drives_gpu` has no use for its core meanwhile.
  Watchdog(Member& member, std::string group, bool drives_gpu);

  // As in ProcessChannel.
  void Begin(int64_t number, const std::shared_ptr<const Label>& label, const std::string* name,
             Duration slack);
  void Resume() { started_.store(Clock::now(), std::memory_order_relaxed); }
  void AllowSetUp(Duration least, const char* advice);
  void Enter(Phase phase) { member_.rank_slot().activity.SetPhase(phase); }
  void Finish();

  // As in Peers. It also gives the warning about a late rank.
  Status Health();

  // Adds who is stopped to the timeout of a transport, which cannot know. Any thread.
  Status Blame(const Status& timeout);

  // Until `ready()`. Whatever makes that true must ring this rank's doorbell. A wait that is long
  // enough to sleep calls `attend()` whenever it wakes. An error from that ends the group.
  template <typename Ready, typename Attend>
  Status Wait(Ready ready, Attend attend) {
    if (Spin(ready)) return {};
    Doorbell& doorbell = member_.rank_slot().doorbell;
    for (;; doorbell.Sleep(kNap)) {
      doorbell.Arm();
      if (ready()) break;
      Status trouble = member_.Ended();
      if (trouble.ok()) trouble = attend();  // First, since a timeout asks it whom the rank awaits.
      if (trouble.ok()) trouble = Health();
      // A peer may have done its part just before it left or failed.
      if (ready()) break;
      if (!trouble.ok()) return member_.End(trouble);
    }
    doorbell.Disarm();
    return {};
  }

 private:
  static constexpr Duration kNap = 50ms;
  static constexpr auto kYieldTime = 100us;  // Somewhat more than sleeping and waking would cost.
  static constexpr auto kGpuYieldTime = 2ms;
  static constexpr Duration kTimeSlice = 1ms;
  static constexpr Clock::time_point kIdle = Clock::time_point::max();

  template <typename Ready>
  bool Spin(Ready& ready) {
    for (int i = 0; i < spins_; ++i, CpuRelax()) {
      if (ready()) return true;
    }
    const auto start = Clock::now();
    if (start < yields_after_) return false;
    for (auto last = start; !ready();) {
      sched_yield();
      const auto now = Clock::now();
      // A yield to a busy thread costs its whole time slice, whereas a sleeper is woken ahead of
      // it.
      if (now - std::exchange(last, now) > kTimeSlice) yields_after_ = now + kNap;
      if (now < yields_after_ || now - start > yield_time_) return false;
    }
    return true;
  }

  void Warn(Patience patience);
  Status TimeOut(Duration timeout);

  Member& member_;
  const std::string group_;
  const int spins_;
  const std::chrono::microseconds yield_time_;
  Clock::time_point yields_after_;
  std::shared_ptr<const Label> shown_;
  // Each publishes only its own value.
  std::atomic<Clock::time_point> started_ = kIdle;
  std::atomic<const std::string*> name_ = &group_;
  std::atomic<Duration> slack_;
  std::atomic<const char*> set_up_advice_ = nullptr;
  std::atomic<Duration> set_up_time_ = Duration();

  std::mutex survey_mutex_;
  Deadline deadline_;
  bool speaks_for_host_ = false;
};

}  // namespace jaxcoll::processes
