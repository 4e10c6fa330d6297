// Counted rows. Each rank pushes its own: senders have even loads even when the routing is skewed.
#pragma once

#include "transport/direct/protocol.cuh"

namespace jaxcoll::direct {

// In shared memory.
struct RowPlan {
  Rows offers[kMaxRanks][kMaxRanks];        // By source, then destination.
  Rows recv_offsets[kMaxRanks][kMaxRanks];  // By source, then destination.
  Rows send_offsets[kMaxRanks];
  RowRun placed[kMaxRanks];  // In each destination's output.
  RowRun kept[kMaxRanks];    // In this rank's, by source.
};

__forceinline__ Rows IndexOr(const IndexArray& index, Rows i, Rows absent) {
  return index.data ? index[i] : absent;
}

// For all threads, before Meet.
__forceinline__ void Offer(const CallArguments& call, const Session& session, RowPlan& plan) {
  if (threadIdx.x >= kWarp) return;
  const int peer = min(Lane(), call.size - 1);
  const Rows count = call.indices[kSendCounts][peer];
  const Rows offset = IndexOr(call.indices[kSendOffsets], peer, kPacked);
  const Rows recv_offset = IndexOr(call.indices[kRecvOffsets], peer, kPacked);
  RowRun run = {0, 0}, mine = {0, 0};
  for (int lane = 0; lane < call.size; ++lane) {
    run = NextSend(run, FromLane(offset, lane), FromLane(count, lane), call.input_rows);
    if (lane == Lane()) mine = run;
  }
  plan.send_offsets[Lane()] = mine.offset;
  if (blockIdx.x != 0 || !session.ok || Lane() >= call.size) return;
  const Rows offer = call.all_or_nothing && mine.rows != count ? -1 : mine.rows;  // -1 never fits.
  for (int reader = 0; reader < call.size; ++reader) {
    Post(session.To(reader).offers[peer], offer, session.epoch);
    Post(session.To(reader).recv_offsets[peer], recv_offset, session.epoch);
  }
}

// For all threads, after Meet. A mesh's ranks all have the same capacity. False if no row may move.
__forceinline__ bool Place(const CallArguments& call, const Session& session, RowPlan& plan) {
  const int rank = session.binding.rank, peer = Lane();
  for (int i = threadIdx.x / kWarp; i < 2 * call.size && peer < call.size; i += kWarps) {
    const int writer = i / 2;
    const Letter& letter = session.From(writer);
    if (i % 2) {
      plan.offers[writer][peer] = session.Read(letter.offers[peer]);
    } else {
      plan.recv_offsets[peer][writer] = session.Read(letter.recv_offsets[peer]);
    }
  }
  __syncthreads();
  bool cut = false;
  if (threadIdx.x < call.size) {
    RowRun run = {0, 0};
    for (int source = 0; source < call.size; ++source) {
      const Rows next = source + 1 < call.size ? plan.recv_offsets[source + 1][peer] : kPacked;
      run = NextRecv(run, plan.recv_offsets[source][peer], next, plan.offers[source][peer],
                     call.output_rows);
      cut |= run.rows != plan.offers[source][peer];
      if (source == rank) plan.placed[peer] = run;
      if (peer == rank) plan.kept[source] = run;
    }
  }
  if (__syncthreads_or(cut && call.all_or_nothing)) return false;
  if (blockIdx.x == 0 && threadIdx.x < call.size) {
    call.tallies[kSendCounts][peer] = plan.placed[peer].rows;
    call.tallies[kSendOffsets][peer] = plan.send_offsets[peer];
    call.tallies[kRecvCounts][peer] = plan.kept[peer].rows;
    call.tallies[kRecvOffsets][peer] = plan.kept[peer].offset;
  }
  return true;
}

// Each lane brings one run, of `rows` from row `from` to row `to` of `peer`.
__forceinline__ void PushRuns(const Session& session, const LeafArguments& leaf, int index,
                              Share& share, int peer, Rows from, Rows to, Rows rows) {
  char* source = nullptr;
  char* destination = nullptr;
  if (rows) {
    source = const_cast<char*>(leaf.input) + from * leaf.unit_bytes;
    destination = session.Output(peer, index) + to * leaf.unit_bytes;
  }
  share.Take(rows * leaf.unit_bytes, [&](int lane) {
    return Copier({FromLane(source, lane)}, {FromLane(destination, lane)});
  });
}

__forceinline__ void PushRows(const CallArguments& call, const LeafArguments* leaves,
                              const Session& session, const RowPlan& plan) {
  const int peer = LanePeer(session);
  const bool is_peer = Lane() < call.size;
  ForOwnLeaves(call, leaves, [&](int index, Share& share) {
    const LeafArguments& leaf = leaves[index];
    PushRuns(session, leaf, index, share, peer, plan.send_offsets[peer], plan.placed[peer].offset,
             is_peer ? plan.placed[peer].rows : 0);
    if (!leaf.fills) return;
    // The gap before each source's rows, and then the one after the last.
    for (int gap = Lane(); gap - Lane() <= call.size; gap += kWarp) {
      const Rows begin = gap && gap <= call.size ? plan.kept[gap - 1].end() : 0;
      const Rows end = gap < call.size ? plan.kept[gap].offset : call.output_rows;
      FillRuns(share, leaf.output + begin * leaf.unit_bytes,
               gap <= call.size ? (end - begin) * leaf.unit_bytes : 0, leaf.fill);
    }
  });
}

__forceinline__ void PushSlices(const CallArguments& call, const LeafArguments* leaves,
                                const Session& session) {
  const unsigned slices = call.slices, count = call.size * slices;
  ForOwnLeaves(call, leaves, [&](int index, Share& share) {
    const LeafArguments& leaf = leaves[index];
    Rows packed = 0;
    for (unsigned first = 0; first < count; first += kWarp) {
      const unsigned i = (first + Lane() + session.binding.rank * slices) % count;
      const bool present = first + Lane() < count;
      if (present) packed += Clamp(call.indices[kRecvCounts][i], 0, call.output_rows);
      const Rows from = call.indices[kSendOffsets][i], to = call.indices[kRecvOffsets][i];
      const Rows rows =
          SliceRows(from, to, call.indices[kSendCounts][i], call.input_rows, call.output_rows);
      PushRuns(session, leaf, index, share, i / slices, from, to, present ? rows : 0);
    }
    if (!leaf.fills) return;
    for (int lanes = 1; lanes < kWarp; lanes *= 2)
      packed += __shfl_xor_sync(kAllLanes, packed, lanes);
    packed = min(packed, call.output_rows);
    FillRuns(share, leaf.output + packed * leaf.unit_bytes,
             Lane() ? 0 : (call.output_rows - packed) * leaf.unit_bytes, leaf.fill);
  });
}

}  // namespace jaxcoll::direct
