// The direct transport's kernels: one launch is one rank's whole part in a call.
#include "transport/direct/counted.cuh"
#include "transport/direct/dense.cuh"
#include "transport/direct/reduce.cuh"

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
  RaiseAlarm(call, session);
  if (call.pattern == Pattern::kRows) Offer(call, session, plan);
  if (Meet(call, leaves, session)) {
    if (call.pattern == Pattern::kRows) {
      Place(call, session, plan);
      PushRows(call, leaves, session, plan);
    } else {
      PushSlices(call, leaves, session);
    }
  }
  Part(call, leaves, session, /*pushed=*/true);
}

#define JAXCOLL_KERNEL(name, body, leaf_count)                        \
  extern "C" __global__ void __launch_bounds__(kThreads, 1)           \
      name(const __grid_constant__ Arguments<leaf_count> arguments) { \
    __shared__ Session session;                                       \
    if (Bind(arguments.call, session)) {                              \
      body(arguments.call, arguments.leaves, session);                \
    } else if (blockIdx.x == 0) {                                     \
      Poison(arguments.call, arguments.leaves);                       \
    }                                                                 \
  }

JAXCOLL_KERNEL(jaxcoll_dense, Dense, kFewLeaves)
JAXCOLL_KERNEL(jaxcoll_dense_tree, Dense, kManyLeaves)
JAXCOLL_KERNEL(jaxcoll_reduce, Reduce, kFewLeaves)
JAXCOLL_KERNEL(jaxcoll_reduce_tree, Reduce, kManyLeaves)
JAXCOLL_KERNEL(jaxcoll_counted, Counted, kFewLeaves)
JAXCOLL_KERNEL(jaxcoll_counted_tree, Counted, kManyLeaves)

}  // namespace jaxcoll::direct
