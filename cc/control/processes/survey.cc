#include "control/processes/survey.h"

#include <set>

#include "control/verdict.h"

namespace jaxcoll::processes {
namespace {

constexpr Duration kTimeForNewsToSpread = 200ms;
constexpr Duration kAnswerTime = 1s;

// The ranks that `waiter` cannot go on without.
std::vector<int> Awaited(std::span<const RankState> states, const RankState& waiter) {
  std::vector<int> ranks;
  for (const RankState& other : states) {
    if ((waiter.phase == Phase::kAgreeing && other.rounds < waiter.rounds) ||
        (waiter.phase == Phase::kMatching && std::ranges::count(waiter.awaits, other.rank))) {
      ranks.push_back(other.rank);
    }
  }
  return ranks;
}

std::string LastCall(const RankState& state) {
  if (state.rounds < 0) return "does not answer";
  const char* verb = state.phase == Phase::kIdle     ? "finished"
                     : state.phase == Phase::kMoving ? "moves data in"
                                                     : "waits in";
  const std::string number = state.calls > 0 ? Cat("call ", state.calls, ", ") : "";
  std::string text = state.calls
                         ? Cat(verb, " ", number, state.description, " (", state.source, ")")
                     : state.phase == Phase::kIdle ? "has made no call"
                                                   : "is setting up";
  if (state.departure != Departure::kNone) return text + ", and has left";
  return state.responds ? text : text + "; its process is not running";
}

}  // namespace

std::vector<RankState> Survey(Member& member) {
  const Roster& roster = member.roster();
  std::vector<RankState> states(roster.size());
  for (int rank = 0; rank < roster.size(); ++rank) states[rank].rank = rank;

  member.inbox().TakeAll<Answer>();
  std::set<int> unanswered;
  for (const std::vector<int>& host : roster.hosts()) {
    if (roster.is_local(host[0])) continue;
    unanswered.insert(host[0]);
    // Any rank can speak for its host. Two are asked, in case one of them is the stopped one.
    for (int rank : std::set{host.front(), host.back()}) member.network().Send(rank, Question{});
  }
  const auto deadline = Clock::now() + kAnswerTime;
  while (!unanswered.empty() && Clock::now() < deadline) {
    std::this_thread::sleep_for(2ms);
    for (auto& [sender, answer] : member.inbox().TakeAll<Answer>()) {
      unanswered.erase(roster.host_of(sender)[0]);
      for (RankState& state : answer.states) {
        if (state.rank >= 0 && state.rank < roster.size()) states[state.rank] = std::move(state);
      }
    }
  }
  for (RankState& state : member.LocalStates()) states[state.rank] = std::move(state);
  return states;
}

std::vector<int> FindCulprits(std::span<const RankState> states, int waiter) {
  std::set<int> seen = {waiter}, culprits;
  for (std::vector<int> pending = {waiter}; !pending.empty();) {
    const RankState& state = states[pending.back()];
    pending.pop_back();
    for (int rank : Awaited(states, state)) {
      if (!seen.insert(rank).second) continue;
      if (!states[rank].responds || states[rank].phase == Phase::kIdle) {
        culprits.insert(rank);
      } else {
        pending.push_back(rank);
      }
    }
  }
  // Nobody is merely late, so a transfer or the tree is held up.
  if (culprits.empty()) {
    for (const RankState& state : states) {
      if (!state.responds && state.departure == Departure::kNone) culprits.insert(state.rank);
    }
    culprits.erase(waiter);
  }
  if (culprits.empty()) return Awaited(states, states[waiter]);
  return {culprits.begin(), culprits.end()};
}

// Between hosts, a round that all have posted may yet be on its way.
Standstill::Standstill(Member& world)
    : world_(world),
      period_(world.roster().hosts().size() == 1 ? 500ms : 5s),
      due_(Clock::now() + period_) {}

Status Standstill::Check() {
  if (const Status cause = world_.Ended(); !cause.ok()) {
    if (!ended_at_) ended_at_ = Clock::now();
    return Clock::now() - *ended_at_ < kTimeForNewsToSpread ? Status() : cause;
  }
  if (Clock::now() < due_) return {};
  std::vector<std::array<int64_t, 3>> now;
  std::vector<std::string> splits, texts;
  for (const RankState& state : Survey(world_)) {
    if (!state.responds || state.phase == Phase::kIdle || state.phase == Phase::kMoving) continue;
    now.push_back({state.rounds, state.calls, state.split});
    splits.push_back(Cat(state.split));
    texts.push_back(Cat("waits at ", state.description, " (", state.source, ")"));
  }
  period_ = std::min<Duration>(2 * period_, 20s);
  due_ = Clock::now() + period_;
  const bool stands = std::ssize(now) == world_.roster().size() && now == seen_;
  seen_ = std::move(now);
  const std::vector<int> odd = stands ? OddRanks(splits) : std::vector<int>();
  if (odd.empty()) return {};
  return Status(Code::kMismatch, AtDifferentCalls("on the mesh", texts).message(), odd);
}

std::string ListLastCalls(std::span<const RankState> states) {
  std::vector<std::string> texts;
  for (const RankState& state : states) texts.push_back(LastCall(state));
  std::string list = ListByRank(texts);
  list.pop_back();
  return list;
}

}  // namespace jaxcoll::processes
