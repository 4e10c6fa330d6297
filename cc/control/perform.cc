#include "control/perform.h"

#include <algorithm>

#include "control/verdict.h"

namespace jaxcoll {
namespace {

bool AllGive(const Round& round, size_t index, int64_t word) {
  return std::ranges::all_of(round.proposals, [&](const Proposal& proposal) {
    return index < proposal.words.size() && proposal.words[index] == word;
  });
}

}  // namespace

Outcome Perform(Request& request, ControlChannel& channel, Transport& transport, Status refusal,
                const Terms& terms) {
  const Call& call = *request.call;
  const bool on_device = transport.PlansOnDevice(call);
  Launch launch = DecideLaunch(call, on_device, terms);
  std::vector<Counts> counts;
  std::shared_ptr<const Round> round;

  if (launch.agrees) {
    Proposal proposal = {call.header, call.label, {}, std::move(refusal)};
    if (request.on_mesh) proposal.header.layout ^= request.tag;
    const bool kernel_judges =
        !request.on_mesh && !launch.reads_counts && (call.counted() || call.may_raise());
    if (kernel_judges) proposal.words = {static_cast<int64_t>(terms.future), call.input_rows};
    if (proposal.refusal.ok()) proposal.refusal = transport.Offer(request);
    if (launch.reads_counts && proposal.refusal.ok()) {
      Result<std::vector<int64_t>> words = transport.ReadCounts(request);
      if (words.ok()) proposal.words = std::move(*words);
      proposal.refusal = words.status();
    }
    Result<std::shared_ptr<const Round>> posted = channel.Post(std::move(proposal));
    if (!posted.ok()) return Fatal(posted.status());
    round = std::move(*posted);
    if (Status verdict = JudgeHeaders(*round, request.on_mesh); !verdict.ok()) return {verdict};
    if (launch.reads_counts) {
      Result<std::vector<Counts>> judged = JudgeCounts(*round, call);
      if (!judged.ok()) return {judged.status()};
      counts = std::move(*judged);
    }
    if (kernel_judges) {
      request.even = AllGive(*round, 1, call.input_rows);
      // A late verdict must end every rank's program after the same call.
      launch.waits |= call.may_raise() && !(terms.future && AllGive(*round, 0, terms.future));
    }
  }

  const Plan plan = on_device        ? Plan()
                    : call.counted() ? PlanCounted(call, request.rank, counts)
                                     : PlanStatic(call, request.rank);
  int64_t leaving = 0;
  for (const Segment& send : plan.sends)
    leaving += send.peer == request.rank ? 0 : send.region.bytes();
  crossed_bytes += leaving;
  Status moved = transport.Run(request, plan, channel);
  if (moved.ok() && launch.meets_after) moved = channel.Share({}).status();
  return {moved, moved.ok(), launch.waits};
}

}  // namespace jaxcoll
