#include "control/perform.h"

#include "control/verdict.h"

namespace jaxcoll {

Outcome Perform(const Request& request, Board& board, Transport& transport, Status refusal) {
  const Call& call = *request.call;
  const bool plans_on_device = transport.PlansOnDevice(call);
  const bool shares_counts = call.counted() && !(call.drops && plans_on_device);

  Proposal proposal = {call.header, call.label, {}, std::move(refusal)};
  if (shares_counts && proposal.refusal.ok()) {
    Result<std::vector<int64_t>> words = transport.ReadCounts(request);
    if (words.ok()) proposal.words = std::move(*words);
    proposal.refusal = words.status();
  }
  const Result<std::shared_ptr<const Round>> round = board.Post(std::move(proposal));
  if (!round.ok()) return {round.status(), /*usable=*/false};
  if (Status verdict = JudgeHeaders(**round); !verdict.ok()) return {verdict};

  Plan plan;
  if (shares_counts) {
    const Result<std::vector<Counts>> counts = JudgeCounts(**round, call);
    if (!counts.ok()) return {counts.status()};
    if (!plans_on_device) plan = PlanCounted(call, request.rank, *counts);
  } else if (!plans_on_device) {
    plan = PlanStatic(call, request.rank);
  }
  const Status moved = transport.Run(request, plan, board);
  return {moved, moved.ok()};
}

}  // namespace jaxcoll
