#include "runtime/gpu_trail.h"

#include <atomic>
#include <bit>

#include "transport/direct/tag.h"

namespace jaxcoll {
namespace {

struct Footprint {
  direct::Epoch epoch;
  uint64_t tag;
  bool failed;
};

// Whatever is in the place of `epoch`. A word that is half written reads as a call from the past.
Footprint ReadFootprint(direct::Signals& signals, direct::Epoch epoch) {
  auto* const halves = reinterpret_cast<uint64_t*>(&signals.trail[epoch % direct::kTrailLength]);
  const uint64_t seen[] = {std::atomic_ref(halves[0]).load(), std::atomic_ref(halves[1]).load()};
  const auto word = std::bit_cast<direct::Word>(seen);
  const uint64_t value = uint64_t{word.high} << 32 | word.low;
  return {word.low_epoch == word.high_epoch ? word.low_epoch : epoch - 1, value / 2,
          value % 2 == 1};
}

}  // namespace

void GpuTrail::Follow(direct::Signals& signals, History& history) {
  std::lock_guard lock(mutex_);
  if (history_ == &history) return;
  ReadLocked();
  signals_ = &signals;
  history_ = &history;
}

void GpuTrail::Read() {
  std::lock_guard lock(mutex_);
  ReadLocked();
}

void GpuTrail::ReadLocked() {
  using State = History::State;
  for (direct::Epoch wanted = epoch_ + 1; signals_; ++wanted) {
    const Footprint next = ReadFootprint(*signals_, wanted);
    const int lead = next.epoch - wanted;
    // After `next`, since a call has ended once the next has begun.
    if (const Footprint last = ReadFootprint(*signals_, epoch_); added_to_) {
      const bool waits = lead < 0 && std::atomic_ref(signals_->reports[0].waiting).load();
      const bool failed = last.epoch == epoch_ && last.failed;
      added_to_->End(number_, failed ? State::kFailed : waits ? State::kWaiting : State::kDone);
    }
    if (lead < 0) return;
    if (lead > 0) {
      wanted = next.epoch - direct::kTrailLength;  // The kernels have gone round the trail.
      continue;
    }
    epoch_ = wanted;
    added_to_ = history_;
    number_ = history_->Begin(direct::Tag::LabelOf(next.tag));
  }
}

}  // namespace jaxcoll
