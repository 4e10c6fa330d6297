#include "control/processes/watchdog.h"

#include "control/processes/survey.h"
#include "control/verdict.h"
#include "core/log.h"

namespace jaxcoll::processes {
namespace {

// How long the rank that reports a timeout for its host may take, before the others do so too.
constexpr Duration kReportTime = 2s;

// With more ranks than cores, the rank that is awaited may need this one's core.
int SpinsFor(const Roster& roster) {
  return roster.locals().size() > std::thread::hardware_concurrency() ? 0 : 64;
}

std::string NameCulprits(const std::vector<int>& ranks) {
  return ranks.empty() ? "the data to move" : NameRanks(ranks);
}

}  // namespace

Watchdog::Watchdog(Member& member, std::string group, bool drives_gpu)
    : member_(member),
      group_(std::move(group)),
      spins_(SpinsFor(member.roster())),
      yield_time_(drives_gpu ? kGpuYieldTime : kYieldTime) {}

void Watchdog::Begin(int64_t number, const std::shared_ptr<const Label>& label,
                     const std::string* name, Duration slack) {
  Activity& activity = member_.rank_slot().activity;
  if (label != shown_) {
    activity.SetLabel(label->description, label->source);
    shown_ = label;
  }
  activity.SetCall(number);
  name_.store(name ? name : &group_, std::memory_order_relaxed);
  slack_.store(slack, std::memory_order_relaxed);
  Resume();
}

void Watchdog::AllowSetUp(Duration least, const char* advice) {
  set_up_time_ = std::max(set_up_time_.load(), least);
  set_up_advice_ = advice;
}

void Watchdog::Finish() {
  started_.store(kIdle, std::memory_order_relaxed);
  set_up_advice_.store(nullptr, std::memory_order_relaxed);
  set_up_time_.store({}, std::memory_order_relaxed);
  Enter(Phase::kIdle);
}

Status Watchdog::Health() {
  JAXCOLL_TRY(member_.Ended());
  const Clock::time_point started = started_.load(std::memory_order_relaxed);
  if (started == kIdle) return {};
  const std::unique_lock lock(survey_mutex_, std::try_to_lock);
  if (!lock) return {};
  if (deadline_.start() != started) deadline_ = Deadline(started);
  Patience patience = member_.patience();
  patience.timeout = std::max(patience.timeout, set_up_time_.load());
  const Duration limit = patience.timeout + slack_.load();
  const Deadline::Due due = deadline_.Check(limit, patience.warning + slack_.load());
  if (due == Deadline::Due::kInterrupt) {
    const int rank = member_.roster().rank();
    return member_.End(
        Status(Code::kAborted, Cat("rank ", rank, " was interrupted by Ctrl-C."), {rank}));
  }
  if (due == Deadline::Due::kWarning) Warn(patience);
  if (due != Deadline::Due::kTimeout) return {};
  speaks_for_host_ =
      speaks_for_host_ || !member_.host_segment().group_state().timing_out.exchange(true);
  const bool speaks = speaks_for_host_ || Clock::now() - started >= limit + kReportTime;
  return speaks ? TimeOut(patience.timeout) : Status();
}

void Watchdog::Warn(Patience patience) {
  RankState me;
  member_.rank_slot().activity.Describe(me);
  const int64_t round = member_.rank_slot().rounds();
  if (me.phase == Phase::kAgreeing &&
      member_.host_segment().group_state().warned_round.exchange(round) == round) {
    return;
  }
  const int rank = member_.roster().rank();
  const std::vector<RankState> states = Survey(member_);
  const char* const advice = set_up_advice_;
  Log(Level::kWarning,
      Cat(NameCall(*name_, me.calls, {me.description, me.source}), ": ", me.description, ": rank ",
          rank, " has waited ", InSeconds(patience.warning), " for ",
          NameCulprits(FindCulprits(states, rank)), ", and gives up at ",
          InSeconds(patience.timeout), ".\n", ListLastCalls(states), advice ? "\n" : "",
          advice ? advice : ""));
}

Status Watchdog::TimeOut(Duration timeout) {
  const char* const advice = set_up_advice_;
  const int rank = member_.roster().rank();
  const std::vector<RankState> states = Survey(member_);
  const std::vector<int> culprits = FindCulprits(states, rank);
  return member_.End(
      Status(Code::kTimeout,
             Cat("rank ", rank, " waited ", InSeconds(timeout), " for ", NameCulprits(culprits),
                 ".\n", ListLastCalls(states), "\nIf that was only slow, raise `timeout`.",
                 advice ? " " : "", advice ? advice : ""),
             culprits));
}

Status Watchdog::Blame(const Status& timeout) {
  std::lock_guard lock(survey_mutex_);
  const std::vector<RankState> states = Survey(member_);
  std::vector<int> culprits = FindCulprits(states, member_.roster().rank());
  // Ranks that need not agree on a call run ahead of one that has not made it.
  const auto [least, most] = std::ranges::minmax(states, {}, &RankState::calls);
  if (culprits.empty() && least.calls < most.calls) {
    for (const RankState& state : states) {
      if (state.calls == least.calls) culprits.push_back(state.rank);
    }
  }
  return Status(Code::kTimeout, Cat(timeout.message(), "\n", ListLastCalls(states)), culprits);
}

}  // namespace jaxcoll::processes
