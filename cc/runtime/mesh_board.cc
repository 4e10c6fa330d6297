#include "runtime/mesh_board.h"

#include <atomic>
#include <chrono>

#include "core/spin.h"

namespace jaxcoll {
namespace {

class BlockingSeat final : public Seat {
 public:
  void Release(const Status& released) override {
    status = released;
    if (state_.exchange(kReleased) == kAsleep) state_.notify_one();
  }

  // Spins at first: waking up takes longer than a small call, and would make this rank the late
  // one.
  void Wait() {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
    SpinUntil([&] { return state_ == kReleased || std::chrono::steady_clock::now() > deadline; });
    int expected = kSpinning;
    if (state_.compare_exchange_strong(expected, kAsleep)) state_.wait(kAsleep);
  }

  Status status;
  std::shared_ptr<Meeting> meeting;

 private:
  enum { kSpinning, kAsleep, kReleased };
  std::atomic<int> state_ = kSpinning;  // kReleased publishes the fields above.
};

}  // namespace

Result<std::shared_ptr<const Round>> MeshBoard::Post(Proposal mine) {
  using Purpose = Arrival::Purpose;
  const bool is_call = mine.header != Header();
  const Purpose purpose = is_call ? Purpose::kCall : posted_ ? Purpose::kFollowUp : Purpose::kSetUp;
  const auto seat = std::make_shared<BlockingSeat>();
  JAXCOLL_ASSIGN(
      std::shared_ptr<Meeting> meeting,
      Arrive({&site_, run_, position_, purpose, /*blocks=*/true, std::move(mine), seat}));
  if (meeting) {
    for (const std::shared_ptr<Seat>& other : std::exchange(meeting->seats, {})) {
      if (other == seat) continue;
      static_cast<BlockingSeat&>(*other).meeting = meeting;
      other->Release({});
    }
  } else {
    seat->Wait();
    JAXCOLL_TRY(seat->status);
    meeting = std::move(seat->meeting);
  }
  posted_ = true;
  if (is_call) meeting_ = meeting;
  return std::shared_ptr<const Round>(meeting, &meeting->round);
}

Status MeshBoard::Fail(const Status& cause) const {
  return meeting_ ? FailMeeting(*meeting_, cause) : FailRun(run_, cause, /*strands_others=*/false);
}

}  // namespace jaxcoll
