// Equal pieces. Each rank pulls its own, so that the work of a broadcast is spread too.
#pragma once

#include "transport/direct/protocol.cuh"

namespace jaxcoll::direct {

// Piece `index` of a buffer that is cut into runs of `run_bytes`, or the whole if that is 0.
__forceinline__ Strided Piece(const char* buffer, const LeafArguments& leaf, Bytes run_bytes,
                              int index, int size) {
  return {const_cast<char*>(buffer) + index * run_bytes,
          run_bytes == leaf.unit_bytes ? 0 : run_bytes, size * run_bytes};
}

__forceinline__ void PullPieces(const CallArguments& call, const LeafArguments* leaves,
                                const Session& session) {
  const int rank = session.binding.rank, peer = LanePeer(session);
  const bool pulls =
      Lane() < call.size && Connects(call.route, call.root, call.sources[rank], peer, rank);
  const bool receives = __any_sync(kAllLanes, pulls);
  ForOwnLeaves(call, leaves, [&](int index, Share& share) {
    const LeafArguments& leaf = leaves[index];
    if (!receives) return FillRuns(share, leaf.output, Lane() ? 0 : leaf.output_bytes, {});
    const char* const input = pulls ? session.Input(peer, index) : nullptr;
    share.Take(pulls ? leaf.unit_bytes : 0, [&](int lane, Bytes position, int bytes) {
      CopyTile(Piece(FromLane(input, lane), leaf, leaf.runs.split_bytes, rank, call.size),
               Piece(leaf.output, leaf, leaf.runs.concat_bytes, FromLane(peer, lane), call.size),
               position, bytes);
    });
  });
}

}  // namespace jaxcoll::direct
