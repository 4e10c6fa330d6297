// Whether a call may go on. Pure functions, for any thread.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "control/board.h"
#include "core/counts.h"
#include "core/factions.h"

namespace jaxcoll {

// Refusals first, then headers.
Status JudgeHeaders(const Round& round);

// The counts of a round whose headers agree, if they are fit to plan with.
Result<std::vector<Counts>> JudgeCounts(const Round& round, const Call& call);

// Whether a text with a call's description in it speaks of a call that is being differentiated.
bool IsDerivative(std::string_view text);

// "call 41 on 'world' (train.py:88)"
std::string NameCall(std::string_view group, int64_t number, const Label& label);

}  // namespace jaxcoll
