// A board for mesh ranks that each have a thread to block, as GPU devices do.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "control/board.h"
#include "control/mesh/meetings.h"

namespace jaxcoll {

// The seconds that NCCL gets to connect, which is slow however short the timeout is.
double SetUpTimeout();

// Serves one rank for one execution of a site.
class MeshBoard final : public Board {
 public:
  MeshBoard(const Site& site, int64_t run, int position)
      : site_(site), run_(run), position_(position) {}

  int rank() const override { return site_.partition->rank(position_); }
  const Partition::Group& group() const { return site_.partition->group(position_); }
  int size() const override { return site_.call.size; }
  // Ranks of one process are never lost, so only a transport's set-up needs to ask.
  Status Health() override;
  void Abandon(const Status& cause) override {
    if (on_abandon_) on_abandon_(cause);
  }
  Result<std::shared_ptr<const Round>> Post(Proposal mine) override;

  void OnAbandon(std::function<void(const Status&)> action) { on_abandon_ = std::move(action); }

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
  std::function<void(const Status&)> on_abandon_;
  std::optional<std::chrono::steady_clock::time_point> waiting_since_;
};

}  // namespace jaxcoll
