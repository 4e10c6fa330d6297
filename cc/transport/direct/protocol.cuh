// How the ranks' kernels meet and part.
//
// Block 0 writes a letter to every mailbox. Each block waits for all ranks' letters, and moves its
// share of the data. The last block to finish tells every rank that it is done, and waits until
// they are: only then may XLA reuse the buffers. No block waits for another block of its own
// kernel, except for block 0's letter.
//
// All flags have system scope, since the other end may be another GPU. A fence of that scope costs
// microseconds, so there is one only where a kernel has written to a peer's buffers. A letter needs
// none: the operands that it announces were written by earlier kernels, which have ended.
#pragma once

#include "transport/direct/session.cuh"

__device__ jaxcoll::direct::Binding jaxcoll_bindings[jaxcoll::direct::kMaxBindings];

namespace jaxcoll::direct {

// A kernel may be launched before the one ahead of it in its stream has ended, which hides the cost
// of the launch. It then waits here, before it touches any memory.
__forceinline__ void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__forceinline__ void LetNextKernelLaunch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Rank 0 leaves a trail of captured calls for the history, since no host code runs for them.
__forceinline__ void Record(const CallArguments& call, const Session& session, bool failed) {
  if (!call.tag || session.binding.rank != 0 || threadIdx.x != 0) return;
  Post(session.binding.signals->trail[session.epoch % kTrailLength], 2 * call.tag + failed,
       session.epoch);
}

// For all threads. Finds the group; false if the binding is not one for this call.
__forceinline__ bool Bind(const CallArguments& call, Session& session) {
  if (threadIdx.x < kWarp) {
    const unsigned index = call.binding_index ? *call.binding_index : call.binding;
    const Binding& binding = jaxcoll_bindings[index % kMaxBindings];
    Mailbox* const peer = session.binding.mailboxes[Lane()] = binding.mailboxes[Lane()];
    session.binding.rank = binding.rank;
    session.binding.size = binding.size;
    session.binding.signals = binding.signals;
    const bool fits = binding.size == call.size;
    Mailbox* const mailbox = session.mailbox = fits ? FromLane(peer, binding.rank) : nullptr;
    __syncwarp();
    bool ok = fits;
    if (fits && call.tag) {
      // A graph may run independent calls at once. They take turns at the mailbox.
      ok = Await(session, call.tag, [&] {
        if (Lane() != binding.rank) return true;
        unsigned long long holder;
        asm volatile("atom.acquire.gpu.global.cas.b64 %0, [%1], 0, %2;"
                     : "=l"(holder)
                     : "l"(&mailbox->holder), "l"(call.tag)
                     : "memory");
        return holder == 0 || holder == call.tag;
      });
    }
    if (fits) {
      const bool dead = Load(mailbox->dead);
      session.epoch = Load(mailbox->epoch) + 1;
      ok = __all_sync(kAllLanes, ok && !dead);
      if (blockIdx.x == 0) Record(call, session, /*failed=*/false);
    }
    session.ok = ok;
  }
  __syncthreads();
  return session.mailbox;
}

// For all threads, before Meet. It ends the group, so that no rank takes the results for good.
__forceinline__ void RaiseAlarm(unsigned alarm, Rows value, Session& session) {
  if (threadIdx.x < kWarp) {
    GiveUp(session, Fault::kAlarm, 0, Lane() ? value : alarm);
    session.ok = false;
  }
  __syncthreads();
}

// For all threads, after any other part of the letters has been written. False if no data may move.
__forceinline__ bool Meet(const CallArguments& call, const LeafArguments* leaves,
                          Session& session) {
  if (!session.ok) return false;
  if (blockIdx.x == 0) {
    for (int i = threadIdx.x; i < call.size * call.leaves; i += kThreads) {
      const int leaf = i / call.size;
      auto& words = session.To(i % call.size).leaves[leaf];
      Post(words.input, reinterpret_cast<Bytes>(leaves[leaf].input), session.epoch);
      Post(words.output, reinterpret_cast<Bytes>(leaves[leaf].output), session.epoch);
    }
  }
  __syncthreads();
  if (threadIdx.x < kWarp) {
    const bool is_peer = Lane() < call.size;
    if (blockIdx.x == 0 && is_peer) Post(session.To(Lane()).ready, call.tag, session.epoch);
    unsigned long long tag = call.tag;
    bool dead = false;
    bool ok = Await(session, tag, [&] {
      dead = Load(session.mailbox->dead);
      return !is_peer || Poll(session.From(Lane()).ready, session.epoch, tag);
    });
    if (ok && __any_sync(kAllLanes, tag != call.tag)) {
      GiveUp(session, Fault::kMismatch, 0, tag);
      ok = false;
    }
    session.ok = __all_sync(kAllLanes, ok && !dead);
  }
  __syncthreads();
  // Not sooner: on a GPU that ranks share, its blocks could take the room of a rank that is
  // awaited.
  LetNextKernelLaunch();
  return session.ok;
}

// For warp 0, in a dead group. If every rank got to this call, some may still be using our buffers.
__noinline__ void Drain(const Session& session) {
  const Letter& letter = session.From(Lane());
  const auto any_lacks = [&](const Word& word) {
    unsigned long long value;
    return __any_sync(kAllLanes,
                      Lane() < session.binding.size && !Poll(word, session.epoch, value));
  };
  // A rank that comes after this pause is sure to see `dead`.
  const unsigned long long start = Nanoseconds();
  const auto waited = [&] { return FromLane(Nanoseconds() - start, 0); };
  while (waited() < kMillisecond) continue;
  if (any_lacks(letter.ready)) return;
  while (any_lacks(letter.done) && waited() < 5000 * kMillisecond) continue;
}

// For all threads of one block.
__noinline__ void Poison(const CallArguments& call, const LeafArguments* leaves) {
  Share share = {threadIdx.x / kWarp, kWarps};
  for (int i = 0; i < call.leaves; ++i) {
    FillRuns(share, leaves[i].output, Lane() ? 0 : leaves[i].output_bytes,
             {kPoison.low, kPoison.high});
  }
  if (call.pattern == Pattern::kRows && threadIdx.x < kIndexSlots * call.size) {
    call.tallies[threadIdx.x / call.size][threadIdx.x % call.size] = 0;
  }
}

// For all threads. `pushed` says that the kernel writes to its peers' buffers. If it only reads
// them, its loads are complete by now, for their values have been stored.
__forceinline__ void Part(const CallArguments& call, const LeafArguments* leaves, Session& session,
                          bool pushed) {
  __syncthreads();
  if (threadIdx.x < kWarp) {
    Mailbox& mailbox = *session.mailbox;
    // The last block's fence passes on to the peers what the other blocks' fences gave it.
    if (pushed && gridDim.x > 1) asm volatile("fence.acq_rel.gpu;" ::: "memory");
    unsigned blocks = session.ok ? 1 : 1 + kFailedBlock;
    if (gridDim.x > 1) {
      if (Lane() == 0) blocks += atomicAdd(&mailbox.blocks, blocks);
      blocks = FromLane(blocks, 0);
    }
    bool ok = true;
    if (blocks % kFailedBlock == gridDim.x) {
      ok = blocks < kFailedBlock;
      __syncwarp();
      if (pushed) asm volatile("fence.acq_rel.sys;" ::: "memory");
      const bool is_peer = Lane() < call.size;
      if (is_peer) Post(session.To(Lane()).done, !ok, session.epoch);
      mailbox.blocks = 0;
      mailbox.epoch = session.epoch;
      unsigned long long failed = 0;
      ok = ok && Await(session, call.tag, [&] {
             return !is_peer || Poll(session.From(Lane()).done, session.epoch, failed);
           });
      ok = __all_sync(kAllLanes, ok && !failed);
      if (!ok) {
        Record(call, session, /*failed=*/true);
        Drain(session);
      }
      if (call.tag) {
        asm volatile("st.release.gpu.global.u64 [%0], 0;" ::"l"(&mailbox.holder) : "memory");
      }
    }
    session.poisons = !ok;
  }
  __syncthreads();
  if (session.poisons) Poison(call, leaves);
}

// Calls `visit(index, share)` for each leaf that this warp has a share in.
template <typename Visit>
__forceinline__ void ForOwnLeaves(const CallArguments& call, const LeafArguments* leaves,
                                  Visit visit) {
  // Neighbouring tiles go to different blocks, so that a small leaf uses many multiprocessors.
  const int warps = gridDim.x * kWarps;
  const int warp = threadIdx.x / kWarp * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (int i = 0; i < call.leaves; ++i) {
    int member = warp - leaves[i].first_warp;
    if (member < 0) member += warps;
    if (member >= leaves[i].warps) continue;
    Share share = {member, leaves[i].warps};
    visit(i, share);
  }
}

// The peer that this lane stands for. Each rank starts at itself, so that they spread over the
// links.
__forceinline__ int LanePeer(const Session& session) {
  return (session.binding.rank + Lane()) % session.binding.size;
}

}  // namespace jaxcoll::direct
