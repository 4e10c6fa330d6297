// What can be wrong with the counts of a call. A pure function, for any thread.
#pragma once

#include <span>

#include "core/call.h"
#include "core/counts.h"
#include "core/status.h"

namespace jaxcoll {

// `counts` holds every rank's, each well formed. The message gives the fault and the way out.
Status CheckCounts(const Call& call, std::span<const Counts> counts);

}  // namespace jaxcoll
