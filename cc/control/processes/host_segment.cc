#include "control/processes/host_segment.h"

#include <cstring>

#include "core/wire.h"

namespace jaxcoll::processes {
namespace {

constexpr Duration kLongestBetweenBeats = 700ms;

}  // namespace

void Activity::SetLabel(std::string_view description, std::string_view source) {
  std::string bytes = wire::Encode(Clip(description, 256), Clip(source, 120));
  bytes.resize((bytes.size() + 7) / 8 * 8);
  const uint64_t version = label_version_.load(std::memory_order_relaxed);
  label_version_.store(version + 1, std::memory_order_relaxed);
  for (size_t i = 0; i < bytes.size() / 8; ++i) {
    uint64_t word;
    std::memcpy(&word, &bytes[8 * i], 8);
    label_[i].store(word, std::memory_order_release);
  }
  label_version_.store(version + 2, std::memory_order_release);
}

void Activity::SetAwaited(const std::vector<int>& peers) {
  for (size_t i = 0; i < awaited_.size(); ++i) {
    awaited_[i].store(i < peers.size() ? peers[i] + 1 : 0, std::memory_order_relaxed);
  }
}

void Activity::Describe(RankState& state) const {
  state.responds = Clock::now() - beat_.load() < kLongestBetweenBeats;
  state.phase = phase_.load();
  state.calls = calls_.load();
  state.split = split_.load();
  for (const std::atomic<int>& peer : awaited_) {
    if (const int rank = peer.load() - 1; rank >= 0) state.awaits.push_back(rank);
  }
  // A rank that was stopped in the middle of a change never finishes it.
  for (int attempt = 0; attempt < 100; ++attempt) {
    const uint64_t version = label_version_.load();
    std::string bytes;
    for (const std::atomic<uint64_t>& word : label_) wire::Writer{bytes}(word.load());
    if (version % 2 || version != label_version_.load()) continue;
    wire::Reader{bytes}(state.description, state.source);
    return;
  }
}

int64_t HostSegment::Bytes(const Roster& roster) {
  const int64_t places = std::ssize(roster.locals());
  return sizeof(GroupState) + places * sizeof(RankSlot) +
         places * places * kNotesPerPair * sizeof(NoteLetter) +
         (roster.hosts().size() > 1 ? sizeof(BundleLetter) : 0);
}

Result<HostSegment> HostSegment::Create(const Roster& roster) {
  JAXCOLL_ASSIGN(SharedSegment segment, SharedSegment::Create("control", Bytes(roster)));
  return HostSegment(std::move(segment), std::ssize(roster.locals()));
}

Result<HostSegment> HostSegment::Open(const Roster& roster, std::string_view name) {
  JAXCOLL_ASSIGN(SharedSegment segment, SharedSegment::Open(name));
  if (segment.bytes() != Bytes(roster)) {
    return Status(Code::kFailed, "the group's shared memory has the wrong size.");
  }
  return HostSegment(std::move(segment), std::ssize(roster.locals()));
}

}  // namespace jaxcoll::processes
