// Writing to a peer's mailbox, waiting at one's own, and giving up.
#pragma once

#include "cuda/tiles.cuh"
#include "transport/direct/arguments.h"

namespace jaxcoll::direct {

using namespace cuda;

template <typename T>
__forceinline__ T Load(const T& shared) {
  return const_cast<const volatile T&>(shared);
}

template <typename T>
__forceinline__ void Store(T& shared, T value) {
  const_cast<volatile T&>(shared) = value;
}

__forceinline__ void Post(Word& word, unsigned long long value, Epoch epoch) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %2};" ::"l"(&word),
               "r"(static_cast<unsigned>(value)), "r"(epoch),
               "r"(static_cast<unsigned>(value >> 32))
               : "memory");
}

// Whether the word of `epoch` has arrived.
__forceinline__ bool Poll(const Word& word, Epoch epoch, unsigned long long& value) {
  Word seen;
  asm volatile("ld.acquire.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(seen.low), "=r"(seen.low_epoch), "=r"(seen.high), "=r"(seen.high_epoch)
               : "l"(&word)
               : "memory");
  value = static_cast<unsigned long long>(seen.high) << 32 | seen.low;
  return seen.low_epoch == epoch && seen.high_epoch == epoch;
}

__forceinline__ unsigned long long Nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

constexpr unsigned long long kMillisecond = 1000000;

// A block's view of the call, in shared memory.
struct Session {
  Binding binding;
  Mailbox* mailbox;
  Epoch epoch;
  bool ok;
  bool poisons;

  // A word of a letter whose `ready` has arrived. It was posted first, so it is on its way.
  __forceinline__ Rows Read(const Word& word) const {
    unsigned long long value;
    while (!Poll(word, epoch, value)) continue;
    return value;
  }
  __forceinline__ char* Input(int peer, int leaf) const {
    return reinterpret_cast<char*>(Read(From(peer).leaves[leaf].input));
  }
  __forceinline__ char* Output(int peer, int leaf) const {
    return reinterpret_cast<char*>(Read(From(peer).leaves[leaf].output));
  }
  __forceinline__ Letter& To(int peer) const {
    return binding.mailboxes[peer]->letters[binding.rank];
  }
  __forceinline__ Letter& From(int peer) const { return mailbox->letters[peer]; }
  __forceinline__ Signals::Report& report() const { return binding.signals->reports[binding.rank]; }
};

// For warp 0. Tells the host and every rank; `tag` is the one that this lane's peer was at.
__noinline__ void GiveUp(const Session& session, Fault fault, unsigned absent,
                         unsigned long long tag) {
  Signals::Report& report = session.report();
  if (fault != Fault::kNone && FromLane(static_cast<int>(Load(report.fault)), 0) == 0) {
    Store(report.tags[Lane()], tag);
    Store(report.absent, absent);
    __threadfence_system();
    __syncwarp();
    Store(report.fault, fault);
  }
  __threadfence_system();
  Store(session.binding.signals->abort, 1);
  if (Lane() < session.binding.size) Store(session.binding.mailboxes[Lane()]->dead, 1u);
  __threadfence_system();
  __syncwarp();
}

// For warp 0. Waits until `arrived()` holds on every lane, and returns false if it gave up. `tag`
// is as for GiveUp, and `arrived` may change it.
template <typename Arrived>
__forceinline__ bool Await(const Session& session, const unsigned long long& tag, Arrived arrived) {
  unsigned long long start = 0;
  bool flagged = false, here = false, ok = true;
  for (unsigned polls = 1;; ++polls) {
    here = here || arrived();
    const unsigned absent = __ballot_sync(kAllLanes, !here);
    if (absent == 0) break;
    if (polls % 256) continue;
    // Host memory is slow to read, so only a long wait looks there.
    const unsigned long long now = FromLane(Nanoseconds(), 0);
    if (start == 0) start = now;
    if (now - start < kMillisecond) continue;
    const Signals& signals = *session.binding.signals;
    const bool late = FromLane(now - start > Load(signals.timeout_ns), 0);
    if (late || FromLane(Load(signals.abort), 0)) {
      GiveUp(session, late ? Fault::kTimeout : Fault::kNone, absent, tag);
      ok = false;
      break;
    }
    if (!flagged) Store(session.report().waiting, 1);
    flagged = true;
  }
  if (flagged) Store(session.report().waiting, 0);
  return ok;
}

}  // namespace jaxcoll::direct
