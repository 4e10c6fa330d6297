// Finds a moment at which no kernel waits for a launch, to free aborted NCCL communicators in.
#pragma once

#include <cstdint>

#include "control/mesh/meeting.h"

namespace jaxcoll {

// Each device calls it before each call. It is cheap unless something awaits freeing. Then the
// devices stop at the run's first call, and it is freed once all are there. If some do not come
// soon, that is left to a later run.
void PauseToFree(const Site& site, int64_t run);

}  // namespace jaxcoll
