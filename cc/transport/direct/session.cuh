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

// The compiler would branch around it for a condition, and compute the address anew.
__forceinline__ void Post(Word& word, Bits value, Epoch epoch, bool wanted = true) {
  const Bits above = Bits{epoch} << 32;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.relaxed.sys.global.v2.u64 [%0], {%1, %2}; }" ::
          "l"(&word),
      "l"(above | static_cast<unsigned>(value)), "l"(above | value >> 32), "r"(+wanted)
      : "memory");
}

__forceinline__ Word Peek(const Word& word) {
  Word seen;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(seen.low), "=l"(seen.high)
               : "l"(&word)
               : "memory");
  return seen;
}

// What the writer did before its release fence is visible after this.
__forceinline__ Word Acquire(const Word& word) {
  Word seen;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(seen.low), "=l"(seen.high)
               : "l"(&word)
               : "memory");
  return seen;
}

__forceinline__ bool IsOf(const Word& word, Epoch epoch) {
  return word.low >> 32 == epoch && word.high >> 32 == epoch;
}

__forceinline__ Bits ValueOf(const Word& word) {
  return word.high << 32 | static_cast<unsigned>(word.low);
}

// Orders all that this thread has done or seen before what it posts next, for any GPU.
__forceinline__ void Release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

__forceinline__ Bits Nanoseconds() {
  Bits now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

constexpr Bits kMillisecond = 1000000;

// A block's view of the call, in shared memory.
struct Session {
  Mailbox* mailbox;
  Mailbox* peers[kMaxRanks];
  Window first_windows[kMaxRanks];
  unsigned flags[kMaxRanks];  // Of each rank's header.
  char** buffers;             // By leaf, then rank: its input and its output.
  Bits tag;
  Epoch epoch;
  int rank, size;
  bool ok;
  bool entered;  // The group was sound when the call began.
  // All ranks find these alike, and then move nothing.
  bool mismatched;
  bool refused;  // For its counts.

  __forceinline__ Signals& signals() const { return *mailbox->own.signals; }
  __forceinline__ Letter& To(int peer) const { return peers[peer]->words.letters[rank]; }
  __forceinline__ Letter& From(int peer) const { return mailbox->words.letters[peer]; }
  __forceinline__ Letter::Opening& OpeningTo(int peer) const {
    return To(peer).openings[epoch % 2];
  }
  __forceinline__ Letter::Opening& OpeningFrom(int peer) const {
    return From(peer).openings[epoch % 2];
  }
  __forceinline__ char* Input(int peer, int leaf) const {
    return buffers[2 * (leaf * size + peer)];
  }
  __forceinline__ char* Output(int peer, int leaf) const {
    return buffers[2 * (leaf * size + peer) + 1];
  }

  // For warp 0. Each lane brings its peer's mailbox and first window.
  __forceinline__ void Open(Mailbox* own, Mailbox* peer, int own_rank, Window window, Bits site) {
    mailbox = own;
    peers[Lane()] = peer;
    first_windows[Lane()] = window;
    rank = own_rank;
    tag = site;
  }

  // Whether `alarmed`, which is the mailbox's `dead` or the host's `abort`, ends this call.
  __forceinline__ bool Ends(bool alarmed) const {
    return alarmed && Load(signals().reached) >= Load(signals().vouched);
  }

  // Where this process finds the peer's `address`. Null if nowhere.
  __forceinline__ char* Translate(int peer, Bits address) const {
    Window window = first_windows[peer];
    for (int i = 1; address - window.begin >= window.bytes; ++i) {
      if (window.bytes == 0) return nullptr;
      window = mailbox->windows[peer][i];
    }
    return reinterpret_cast<char*>(address + window.shift);
  }
};

// For any threads. Copies the words from `first`, in steps of `stride`.
__noinline__ void ShowCallLog(const Mailbox& mailbox, int first, int stride) {
  if (!mailbox.own.shows_call_log) return;
  for (int i = first; i < kCallLogLength; i += stride) {
    mailbox.own.signals->call_log[i] = Peek(mailbox.call_log[i]);
  }
}

// For a warp. Tells the host which call each rank is in.
__forceinline__ void ShowTags(const Session& session) {
  if (Lane() < session.size) {
    const Letter& letter = session.From(Lane());
    Word header = Peek(letter.openings[session.epoch % 2].header);
    if (!IsOf(header, session.epoch)) header = Peek(letter.openings[~session.epoch % 2].header);
    Store(session.signals().tags[Lane()], ValueOf(header) >> kFlagBits);
  }
  Store(session.signals().tag, session.tag);
}

// For a warp. Tells the host and every rank.
__noinline__ void GiveUp(const Session& session, Fault fault) {
  if (FromLane(static_cast<int>(Load(session.signals().fault)), 0) == 0) {
    ShowTags(session);
    __threadfence_system();
    __syncwarp();
    Store(session.signals().fault, fault);
  }
  __threadfence_system();
  if (Mailbox* const peer = session.peers[Lane()]) Store(peer->dead, 1u);
  __threadfence_system();
  __syncwarp();
}

enum class Lanes { kRanks, kWords };

// For a warp. True for about one of the rank's warps in a millisecond. If all that wait read host
// memory, every other kernel on the GPU takes up to a hundred times as long to end.
__forceinline__ bool TakesTurnAtHost(const Session& session, Bits now) {
  Bits& last = session.mailbox->own.host_turn;
  const Bits turn = now >> 20;
  return __any_sync(kAllLanes,
                    Lane() == 0 && Load(last) != turn && atomicExch(&last, turn) != turn);
}

// The lowest bit of the time at which a wait began. Says that the host has been told of it.
constexpr Bits kShown = 1;

// For a warp that has waited since `start`, or else from now. Returns that time, or 0 if it gives
// up. The host keeps the deadline, and ends a wait that lasts too long.
__noinline__ Bits KeepWaiting(const Session& session, Lanes lanes, unsigned absent, Bits start) {
  const Bits now = FromLane(Nanoseconds(), 0);
  if (start == 0) return now & ~kShown;
  if (now - start < kMillisecond) return start;
  Signals& signals = session.signals();
  const bool looks = TakesTurnAtHost(session, now);
  const bool alarmed = Load(session.mailbox->dead) || (looks && Load(signals.abort));
  if (__any_sync(kAllLanes, session.Ends(alarmed))) {
    GiveUp(session, Fault::kCut);
    return 0;
  }
  if (!looks) return start;
  if (lanes == Lanes::kWords) {
    const Word& header = session.OpeningFrom(Lane()).header;
    absent = __ballot_sync(kAllLanes, Lane() < session.size && !IsOf(Peek(header), session.epoch));
  }
  // A warp whose own wait is over has cleared `waiting`.
  if (__all_sync(kAllLanes, Load(signals.waiting) && Load(signals.absent) == absent)) return start;
  ShowTags(session);
  Store(signals.absent, absent);
  ShowCallLog(*session.mailbox, Lane(), kWarp);
  __threadfence_system();
  __syncwarp();
  Store(signals.waiting, Bits{session.epoch});
  return start | kShown;
}

// For a warp. Waits until `arrived()` holds on every lane, and returns false if it gave up.
template <typename Arrived>
__forceinline__ bool Await(const Session& session, Lanes lanes, Arrived arrived) {
  constexpr unsigned kPollsBetweenChecks = 256;
  Bits start = 0;
  unsigned absent;
  for (unsigned polls = 1; (absent = __ballot_sync(kAllLanes, !arrived())); ++polls) {
    if (__builtin_expect(polls % kPollsBetweenChecks, 1)) continue;
    start = KeepWaiting(session, lanes, absent, start);
    if (start == 0) break;
  }
  if (__builtin_expect((start & kShown) || absent, 0)) Store(session.signals().waiting, Bits{0});
  return !absent;
}

// For a warp, each of whose lanes names a word of this call or none. False if it gave up.
__forceinline__ bool Receive(const Session& session, const Word* word, Bits& value) {
  Word seen = {};
  const bool ok = Await(session, Lanes::kWords,
                        [&] { return !word || IsOf(seen = Peek(*word), session.epoch); });
  value = ValueOf(seen);
  return ok;
}

// A kernel may be launched before the one ahead of it in its stream has ended, which hides the cost
// of the launch. It then waits here, before it touches any memory.
__forceinline__ void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Not before the ranks have met: on a GPU that they share, the next kernel's blocks could take the
// room of a rank that is awaited.
__forceinline__ void LetNextKernelLaunch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace jaxcoll::direct
