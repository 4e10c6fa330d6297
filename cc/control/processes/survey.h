// Finds out who keeps a rank waiting.
#pragma once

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

// Each rank's last call, as ListByRank gives it.
std::string ListLastCalls(std::span<const RankState> states);

}  // namespace jaxcoll::processes
