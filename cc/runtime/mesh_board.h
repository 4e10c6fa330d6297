// A board for mesh ranks that each have a thread to block, as GPU devices do.
#pragma once

#include "control/board.h"
#include "control/mesh/meetings.h"

namespace jaxcoll {

// Serves one rank for one execution of a site.
class MeshBoard final : public Board {
 public:
  MeshBoard(const Site& site, int64_t run, int position)
      : site_(site), run_(run), position_(position) {}

  int rank() const override { return site_.partition->rank(position_); }
  const Partition::Group& group() const { return site_.partition->group(position_); }
  int size() const override { return site_.call.size; }
  // Ranks of one process are never lost, and the watchdog ends waits at the board.
  Status Health() override { return {}; }
  Result<std::shared_ptr<const Round>> Post(Proposal mine) override;

  // Makes the ranks also compare how many calls each has queued before this one.
  void CompareCalls(int64_t calls) { calls_ = calls; }

  // Whether all ranks have met for the call itself.
  bool met() const { return meeting_ != nullptr; }

  // Whether they met, and differed in those numbers.
  bool out_of_step() const;

  // Fails the run, and returns its first cause.
  Status Fail(const Status& cause) const;

 private:
  const Site& site_;
  const int64_t run_;
  const int position_;
  int64_t calls_ = 0;
  bool posted_ = false;
  std::shared_ptr<Meeting> meeting_;
};

}  // namespace jaxcoll
