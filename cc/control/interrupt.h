// Ctrl-C. Python only notes the signal, and cannot act on it while its main thread waits in a
// collective, so the wait has to end by itself.
#pragma once

#include <chrono>

namespace jaxcoll {

// Notes SIGINT before passing it to the present handler. Does nothing if it is noted already, or
// has no handler. Any thread.
void WatchInterrupts();

// Whether a wait that began at `start` should give up. A call that is about to finish gets a
// moment to do so, so that a Ctrl-C in a healthy job does not end its groups. Any thread.
bool Interrupted(std::chrono::steady_clock::time_point start);

}  // namespace jaxcoll
