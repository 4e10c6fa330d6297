// The direct transport's kernels: one launch is one rank's whole part in a call.
#include "transport/direct/counted.cuh"
#include "transport/direct/dense.cuh"
#include "transport/direct/reduce.cuh"
#include "transport/direct/tokens.cuh"

namespace jaxcoll::direct {

__forceinline__ void Dense(const CallArguments& call, const LeafArguments* leaves,
                           Session& session) {
  if (Meet(call, leaves, session)) PullPieces(call, leaves, session);
  Part(call, leaves, session, /*pushed=*/false);
}

__forceinline__ void Reduce(const CallArguments& call, const LeafArguments* leaves,
                            Session& session) {
  if (Meet(call, leaves, session)) ReducePieces(call, leaves, session);
  Part(call, leaves, session, /*pushed=*/true);
}

__forceinline__ void Counted(const CallArguments& call, const LeafArguments* leaves,
                             Session& session) {
  __shared__ RowPlan plan;
  if (call.alarm && call.indices[kSendCounts][0] < 0) {
    RaiseAlarm(call.alarm, IndexOr(call.indices[kSendOffsets], 0, 0), session);
  }
  if (call.pattern == Pattern::kRows) Offer(call, session, plan);
  if (Meet(call, leaves, session)) {
    if (call.pattern == Pattern::kRows) {
      if (Place(call, session, plan)) PushRows(call, leaves, session, plan);
    } else {
      PushSlices(call, leaves, session);
    }
  }
  Part(call, leaves, session, /*pushed=*/true);
}

template <typename Body>
__forceinline__ void Enter(const CallArguments& call, const LeafArguments* leaves, Body body) {
  __shared__ Session session;
  AwaitEarlierKernels();
  if (Bind(call, session)) {
    body(session);
  } else if (blockIdx.x == 0) {
    Poison(call, leaves);
  }
}

#define JAXCOLL_KERNEL(name, body, leaf_count)                                         \
  extern "C" __global__ void __launch_bounds__(kThreads, 1)                            \
      name(const __grid_constant__ Arguments<leaf_count> arguments) {                  \
    Enter(arguments.call, arguments.leaves,                                            \
          [&](Session& session) { body(arguments.call, arguments.leaves, session); }); \
  }

JAXCOLL_KERNEL(jaxcoll_dense, Dense, kFewLeaves)
JAXCOLL_KERNEL(jaxcoll_dense_tree, Dense, kManyLeaves)
JAXCOLL_KERNEL(jaxcoll_reduce, Reduce, kFewLeaves)
JAXCOLL_KERNEL(jaxcoll_reduce_tree, Reduce, kManyLeaves)
JAXCOLL_KERNEL(jaxcoll_counted, Counted, kFewLeaves)
JAXCOLL_KERNEL(jaxcoll_counted_tree, Counted, kManyLeaves)

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    jaxcoll_tokens(const __grid_constant__ TokenArguments arguments) {
  const CallArguments& call = arguments.call;
  Enter(call, arguments.leaves, [&](Session& session) {
    const int* const used = arguments.operands.used;
    if (call.alarm && used[0] < 0) RaiseAlarm(call.alarm, used[1], session);
    if (Meet(call, arguments.leaves, session)) MoveTokens(arguments, session);
    Part(call, arguments.leaves, session, /*pushed=*/arguments.step == TokenStep::kSpread);
  });
}

}  // namespace jaxcoll::direct
