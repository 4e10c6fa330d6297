// Lets the ranks of a finished CPU call go on.
//
// XLA runs the rest of a rank's program on the thread that releases it. Releasing all ranks from
// one thread saves every wake-up, which is most of a small call's time. But it runs their programs
// one after another, and deadlocks if one blocks in XLA's own collectives. So each site learns
// whether its ranks get to their next call quickly, and a watchdog covers for a wrong guess.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "control/mesh/meeting.h"
#include "core/workers.h"

namespace jaxcoll {

// What a site has learned. Any thread.
struct Pace {
  // For how many more executions each rank gets its own thread. Publishes only its own value.
  std::atomic<int> slow_rounds = 2;
};

// Releases `seats` with success. Null seats are skipped.
void Resume(std::vector<std::shared_ptr<Seat>> seats, const std::shared_ptr<Pace>& pace,
            Workers& workers);

// To be called when a rank enters a call, which ends the stretch that Resume times on this thread.
void NoteCallEntered();

}  // namespace jaxcoll
