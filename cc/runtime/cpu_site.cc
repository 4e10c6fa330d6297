#include "runtime/cpu_site.h"

#include "control/mesh/meetings.h"
#include "control/verdict.h"
#include "transport/common/memory.h"

namespace jaxcoll {

void CpuSite::Enter(int64_t run, int position, const std::shared_ptr<CpuSeat>& seat,
                    Workers& workers) {
  const Call& call = site_.call;
  const int rank = seat->request.rank = site_.partition->rank(position);
  // Ranks that meet here share one Call, so only their counts can disagree.
  Proposal proposal;
  if (call.counted()) proposal.words = PackCounts(call, seat->request.indices);
  seat->ParkIfSlow(*pace_);
  Result<std::shared_ptr<Meeting>> arrived = Arrive({&site_, run, position, Arrival::Purpose::kCall,
                                                     /*blocks=*/false, std::move(proposal), seat});
  if (!arrived.ok()) return seat->Release(FailRun(run, arrived.status(), false));
  if (*arrived == nullptr) return seat->Linger();

  const auto began = std::chrono::steady_clock::now();
  Meeting& meeting = **arrived;
  if (const Status moved = Guarded([&] { return Move(meeting, workers); }); !moved.ok()) {
    const Status cause = FailMeeting(meeting, moved);
    for (const std::shared_ptr<Seat>& each : meeting.seats) each->Release(cause);
    return;
  }
  Resume(std::move(meeting.seats), rank, pace_, workers, began);
}

Status CpuSite::Move(const Meeting& meeting, Workers& workers) {
  const Call& call = site_.call;
  std::vector<const Request*> requests(call.size);
  for (int rank = 0; rank < call.size; ++rank) {
    requests[rank] = &static_cast<const CpuSeat&>(*meeting.seats[rank]).request;
  }
  std::vector<Plan> plans;
  if (!call.counted()) {
    std::call_once(planned_, [&] {
      for (int rank = 0; rank < call.size; ++rank) plans.push_back(PlanStatic(call, rank));
      dense_schedule_.emplace(call, plans);
    });
    dense_schedule_->Run(requests, workers);
    return {};
  }
  JAXCOLL_ASSIGN(const std::vector<Counts> counts, JudgeCounts(meeting.round, call));
  for (int rank = 0; rank < call.size; ++rank) {
    host::WriteTallies(*requests[rank], plans.emplace_back(PlanCounted(call, rank, counts)));
  }
  host::Schedule(call, plans).Run(requests, workers);
  return {};
}

}  // namespace jaxcoll
