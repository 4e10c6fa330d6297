#include "runtime/mesh_board.h"

#include <algorithm>

#include "control/interrupt.h"
#include "core/text.h"
#include "runtime/blocking_seat.h"

namespace jaxcoll {
namespace {

struct BoardSeat : BlockingSeat {
  std::shared_ptr<Meeting> meeting;  // Published by the release.
};

}  // namespace

double SetUpTimeout() { return std::max(MeshTimeout(), 30.0); }

Status MeshBoard::Health() {
  const auto now = std::chrono::steady_clock::now();
  if (!waiting_since_) waiting_since_ = now;
  if (Interrupted(*waiting_since_)) return Status(Code::kAborted, "Ctrl-C ended NCCL's set-up.");
  if (std::chrono::duration<double>(now - *waiting_since_).count() < SetUpTimeout()) return {};
  return Status(Code::kTimeout, Cat("NCCL's set-up has not ended within ", SetUpTimeout(),
                                    " s. Set NCCL_DEBUG=INFO to see what it waits for."));
}

Result<std::shared_ptr<const Round>> MeshBoard::Post(Proposal mine) {
  using Purpose = Arrival::Purpose;
  const bool is_call = mine.header != Header();
  const Purpose purpose = is_call ? Purpose::kCall : posted_ ? Purpose::kFollowUp : Purpose::kSetUp;
  if (is_call) mine.header.meaning += calls_;
  const auto seat = std::make_shared<BoardSeat>();
  JAXCOLL_ASSIGN(
      std::shared_ptr<Meeting> meeting,
      Arrive({&site_, run_, position_, purpose, /*blocks=*/true, std::move(mine), seat}));
  if (meeting) {
    for (const std::shared_ptr<Seat>& other : std::exchange(meeting->seats, {})) {
      if (other == seat) continue;
      static_cast<BoardSeat&>(*other).meeting = meeting;
      other->Release({});
    }
  } else {
    JAXCOLL_TRY(seat->Wait());
    meeting = std::move(seat->meeting);
  }
  posted_ = true;
  if (is_call) meeting_ = meeting;
  return std::shared_ptr<const Round>(meeting, &meeting->round);
}

bool MeshBoard::out_of_step() const {
  // They share the site, and so the rest of the header.
  return meeting_ && std::ranges::any_of(meeting_->round.proposals, [&](const Proposal& proposal) {
           return proposal.header != meeting_->round.proposals[0].header;
         });
}

Status MeshBoard::Fail(const Status& cause) const {
  return meeting_ ? FailMeeting(*meeting_, cause) : FailRun(run_, cause, /*strands_others=*/false);
}

}  // namespace jaxcoll
