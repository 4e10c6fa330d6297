// The memory that a group's ranks on one host share. It starts as zeros. It is laid out for the
// largest messages, but only the pages that are written take memory.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "control/processes/frames.h"
#include "control/processes/link.h"
#include "control/processes/roster.h"
#include "core/doorbell.h"
#include "core/shared_segment.h"

namespace jaxcoll::processes {

constexpr size_t kMaxProposalBytes = 4 << 20;
constexpr size_t kMaxNoteBytes = 2000;

// Numbered bytes from one writer, who must know that the previous ones have been read.
template <size_t kCapacity>
class alignas(64) Letter {
 public:
  void Write(int64_t number, std::string_view bytes) {
    bytes_ = bytes.copy(data_, kCapacity);
    number_.store(number);
  }
  int64_t number() const { return number_.load(); }
  std::string_view Read() const { return {data_, std::min<size_t>(bytes_, kCapacity)}; }

 private:
  std::atomic<int64_t> number_;  // Publishes the rest.
  uint32_t bytes_;
  char data_[kCapacity];
};

// What a rank is doing, which others can read even while it is stopped. Only reports and shrinking
// use it. Each atomic publishes only its own value, except as noted.
class alignas(64) Activity {
 public:
  // These are for the thread that runs the rank's call.
  void SetCall(int64_t number) { calls_.store(number, std::memory_order_relaxed); }
  void SetSplit(int64_t split) { split_.store(split, std::memory_order_relaxed); }
  void SetLabel(std::string_view description, std::string_view source);
  void SetPhase(Phase phase) { phase_.store(phase, std::memory_order_relaxed); }
  void SetAwaited(const std::vector<int>& peers);

  // Shows that the process runs.
  void Beat() { beat_.store(Clock::now(), std::memory_order_relaxed); }

  void Describe(RankState& state) const;

 private:
  std::atomic<Clock::time_point> beat_;
  std::atomic<int64_t> calls_, split_;
  std::atomic<Phase> phase_;
  std::array<std::atomic<int>, 8> awaited_;  // Ranks plus one.
  std::atomic<uint64_t> label_version_;      // Odd while the label changes.
  std::array<std::atomic<uint64_t>, 48> label_;
};

struct RankSlot {
  alignas(64) Doorbell doorbell;
  alignas(64) std::atomic<Departure> departure;  // Publishes the rank's last notes.
  Activity activity;
  Letter<1 << 16> failure;
  // A rank can post round k + 2 only once all have posted k + 1, and so have read k.
  std::array<Letter<kMaxProposalBytes>, 2> proposals;

  auto& proposal(int64_t round) { return proposals[round % 2]; }
  int64_t rounds() const { return std::max(proposals[0].number(), proposals[1].number()); }
};

struct alignas(64) GroupState {
  // One more than the place of the first rank to end the group. Publishes that rank slot's
  // `failure`.
  std::atomic<int> ended_by;
  // These let one rank act for its host, and publish nothing.
  std::atomic<int64_t> warned_round;
  std::atomic<bool> timing_out;
};

// Any thread.
class HostSegment {
 public:
  // The leader creates it, and the others open it by `name`.
  static Result<HostSegment> Create(const Roster& roster);
  static Result<HostSegment> Open(const Roster& roster, std::string_view name);
  std::string name() const { return segment_.name(); }

  GroupState& group_state() const { return *reinterpret_cast<GroupState*>(segment_.data()); }
  RankSlot& rank_slot(int place) const {
    return reinterpret_cast<RankSlot*>(&group_state() + 1)[place];
  }

  // A rank is at most three notes ahead of its peer: an offer, its kReady, and the next offer.
  using NoteLetter = Letter<kMaxNoteBytes>;
  NoteLetter& note(int from, int to, int64_t number) const {
    return notes()[(int64_t{from} * places_ + to) * kNotesPerPair + number % kNotesPerPair];
  }

  // All hosts' proposals, from the leader. Only in a group of several hosts.
  using BundleLetter = Letter<kMaxFrameBytes>;
  BundleLetter& bundle() const { return *reinterpret_cast<BundleLetter*>(&note(places_, 0, 0)); }

  void RingAll() const {
    for (int place = 0; place < places_; ++place) rank_slot(place).doorbell.Ring();
  }

 private:
  static constexpr int kNotesPerPair = 4;
  static int64_t Bytes(const Roster& roster);

  HostSegment(SharedSegment segment, int places) : segment_(std::move(segment)), places_(places) {}
  NoteLetter* notes() const { return reinterpret_cast<NoteLetter*>(&rank_slot(places_)); }

  SharedSegment segment_;
  int places_;
};

}  // namespace jaxcoll::processes
