// How a team's watchdog finds the waits that no meeting sees.
#include <algorithm>

#include "control/interrupt.h"
#include "control/mesh/meetings.h"
#include "core/factions.h"
#include "core/log.h"
#include "core/text.h"
#include "runtime/gpu_team.h"
#include "runtime/mesh_board.h"

namespace jaxcoll {

using namespace std::chrono_literals;

// Ranks that have run ahead wait on their GPUs, and at no meeting whose watchdog would see it.
void GpuTeam::WatchLaggards() {
  const auto [slowest, fastest] = std::ranges::minmax_element(
      members_, {}, [](const Member& member) { return member.calls.load(); });
  const int64_t calls = slowest->calls;
  if (calls == fastest->calls) return lag_.reset();
  const auto now = std::chrono::steady_clock::now();
  if (!lag_ || lag_->calls != calls) lag_ = Lag{calls, now};
  const std::chrono::duration<double> waited = now - lag_->since;
  const bool interrupted = Interrupted(lag_->since), overdue = waited.count() >= MeshTimeout();
  if (lag_->since == now) return;

  // While their mutexes are held, the late ranks can make no call that would miss the failure.
  std::vector<std::unique_lock<std::mutex>> locks;
  std::vector<int> late;
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    Member& member = members_[rank];
    if (member.calls != calls) continue;
    if (!locks.emplace_back(member.mutex, std::try_to_lock) || member.calls != calls) return;
    late.push_back(rank);
  }
  if (slowest->calls != calls || !slowest->run) return;
  if (const Status failure = RunFailure(*slowest->run); !failure.ok()) return Retire(failure);
  if (!interrupted && !overdue && (waited < 30s || lag_->warned)) return;
  const std::string absence = Cat("on ", name_, ", ", NameRanks(late),
                                  late.size() == 1 ? " has" : " have", " not made the next call");
  const std::string calls_so_far = ListLastCalls();
  if (!interrupted && !overdue) {
    lag_->warned = true;
    return Log(Level::kWarning, Cat(absence, " after 30 s.\n", calls_so_far));
  }
  const Status cause =
      interrupted
          ? Status(Code::kAborted, Cat("Ctrl-C ended the wait: ", absence, ".\n", calls_so_far),
                   late)
          : Status(Code::kTimeout,
                   Cat(absence, " within ", MeshTimeout(), " s.\n", calls_so_far,
                       "If the rank is only slow, raise the timeout with jaxcoll.configure."),
                   late);
  Retire(FailRun(*slowest->run, cause, /*strands_others=*/true));
}

// NCCL's kernels have no timeout. If they wait for a rank whose launch is blocked, perhaps by a
// driver call that waits for them, only an abort ends it.
void GpuTeam::WatchLaunches() {
  using Activity = MeshGpuTransport::Activity;
  int64_t calls = INT64_MAX;
  for (const Member& member : members_) calls = std::min(calls, member.calls.load());
  std::vector<int> blocked;
  double timeout = MeshTimeout();
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    const Activity activity = members_[rank].transport.activity();
    if (activity == Activity::kNone || members_[rank].calls != calls) continue;
    if (activity == Activity::kConnecting) timeout = SetUpTimeout();
    blocked.push_back(rank);
  }
  if (blocked.empty()) return blockage_.reset();
  const auto now = std::chrono::steady_clock::now();
  if (!blockage_ || blockage_->calls != calls) blockage_ = Lag{calls, now};
  const std::chrono::duration<double> waited = now - blockage_->since;
  const auto describe = [&](const auto&... how_long) {
    return Cat("on ", name_, ", a launch on ", NameRanks(blocked), " has not returned", how_long...,
               ".\n", ListLastCalls());
  };
  // It may be queued behind another group's kernels, whose late rank is then the better cause.
  constexpr double kOthersGoFirstSeconds = 0.5;
  Status cause;
  if (Interrupted(blockage_->since)) {
    cause = Status(Code::kAborted, "Ctrl-C ended the wait: " + describe(), blocked);
  } else if (waited.count() >= timeout + kOthersGoFirstSeconds) {
    cause = Status(Code::kTimeout,
                   describe(" within ", timeout, " s") +
                       "If the GPU is only busy, raise the timeout with jaxcoll.configure.",
                   blocked);
  } else if (waited >= 30s && !AnyMeetingIsOpen() && !std::exchange(blockage_->warned, true)) {
    Log(Level::kWarning, describe(" after 30 s"));
  }
  if (cause.ok()) return;
  Retire(FailRun(members_[blocked[0]].latest_run, cause, /*strands_others=*/true));
}

void GpuTeam::WatchWaits() {
  std::vector<int> others;
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    Member& member = members_[rank];
    if (!member.open || !member.transport.direct() || !member.transport.direct()->Waiting()) {
      others.push_back(rank);
    }
  }
  const auto now = std::chrono::steady_clock::now();
  if (others.size() == members_.size()) {
    waiting_since_.reset();
    warned_ = false;
    return;
  }
  if (!waiting_since_) waiting_since_ = now;
  if (lag_) return;
  if (Interrupted(*waiting_since_)) {
    Fail(Status(Code::kAborted, Cat("Ctrl-C ended the wait for ", NameRanks(others), "."), others));
  } else if (now - *waiting_since_ >= 30s && !AnyMeetingIsOpen() && !std::exchange(warned_, true)) {
    Log(Level::kWarning,
        Cat("The GPUs of ", name_, " have waited 30 s for ", NameRanks(others), "."));
  }
}

}  // namespace jaxcoll
