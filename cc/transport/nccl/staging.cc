#include "transport/nccl/staging.h"

#include <algorithm>

#include "core/text.h"
#include "cuda/local.h"

namespace jaxcoll::nccl {

using cuda::CopyOf;
using cuda::Locate;

Result<std::vector<StagedLeaf>> Stage(const Request& request) {
  const Call& call = *request.call;
  std::vector<StagedLeaf> staged;
  int64_t used = 0;
  for (size_t i = 0; i < call.leaves.size(); ++i) {
    const Leaf& leaf = call.leaves[i];
    StagedLeaf& stage = staged.emplace_back(StagedLeaf{request.inputs[i], request.outputs[i]});
    if (call.pattern != Pattern::kDense || call.size == 1) continue;
    stage.packed = call.StridedInput(leaf);
    stage.unpacked = call.StridedOutput(leaf);
    if (!stage.packed && !stage.unpacked) continue;

    const int64_t bytes = stage.unpacked ? leaf.output_bytes : leaf.input_bytes;
    if (used + bytes > std::ssize(request.scratch)) {
      return Status(Code::kUsage, Cat("'", call.label->description,
                                      "' was compiled without the staging buffer "
                                      "that NCCL needs. Set JAXCOLL_TRANSPORT=nccl."));
    }
    std::byte* const scratch = request.scratch.data() + used;
    used += (bytes + 255) / 256 * 256;
    // With both, the output is as long as the input, and free until the unpacking.
    if (stage.packed) stage.input = stage.unpacked ? request.outputs[i] : scratch;
    if (stage.unpacked) stage.output = scratch;
  }
  return staged;
}

std::vector<cuda::Move> PackingMoves(const Request& request, const Plan& plan,
                                     const std::vector<StagedLeaf>& staged, int skipped) {
  std::vector<cuda::Move> moves;
  for (const Segment& send : plan.sends) {
    if (!staged[send.leaf].packed || send.peer == skipped) continue;
    moves.push_back(CopyOf(Locate(request.inputs[send.leaf], send.region),
                           Locate(staged[send.leaf].Source(send), {}), send.region.bytes()));
  }
  return moves;
}

std::vector<cuda::Move> UnpackingMoves(const Request& request, const Plan& plan,
                                       const std::vector<StagedLeaf>& staged, int skipped) {
  std::vector<cuda::Move> moves;
  for (const Segment& recv : plan.recvs) {
    if (!staged[recv.leaf].unpacked || recv.peer == skipped) continue;
    moves.push_back(CopyOf(Locate(staged[recv.leaf].Destination(recv), {}),
                           Locate(request.outputs[recv.leaf], recv.region), recv.region.bytes()));
  }
  return moves;
}

void AddOwnPieces(const Request& request, const Plan& plan, std::vector<cuda::Move>& moves) {
  auto recv = std::ranges::lower_bound(plan.recvs, request.rank, {}, &Segment::peer);
  for (const Segment& send :
       std::ranges::equal_range(plan.sends, request.rank, {}, &Segment::peer)) {
    moves.push_back(CopyOf(Locate(request.inputs[send.leaf], send.region),
                           Locate(request.outputs[recv->leaf], recv->region), send.region.bytes()));
    ++recv;
  }
}

}  // namespace jaxcoll::nccl
