// Finds out who keeps a rank waiting.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "control/processes/member.h"

namespace jaxcoll::processes {

// What every rank is doing. Other hosts are asked directly, since a stopped rank blocks the tree.
// It blocks for up to a second if one does not answer. One thread at a time.
std::vector<RankState> Survey(Member& member);

// The ranks that `waiter` waits for in the end: not those that are themselves kept waiting.
std::vector<int> FindCulprits(std::span<const RankState> states, int waiter);

// Finds that all ranks of a mesh wait, and not all in its world or in the groups of one split.
// Their calls prove nothing: those of different groups may read alike. A rank that waits in a group
// shows that in the world as kMatching, with the group's split, and under a new number each time.
class Standstill {
 public:
  explicit Standstill(Member& world);

  // For a waiting rank, now and then. An error once they do, or a while after the world has ended.
  // By then no peer posts any more, so a gate lets all its ranks through, or none.
  Status Check();

 private:
  Member& world_;
  Duration period_;
  Clock::time_point due_;
  std::optional<Clock::time_point> ended_at_;
  std::vector<std::array<int64_t, 3>> seen_;  // Each rank's rounds, number and split.
};

// Each rank's last call, as ListByRank gives it.
std::string ListLastCalls(std::span<const RankState> states);

}  // namespace jaxcoll::processes
