#include "runtime/gpu/reports.h"

#include <atomic>

#include "control/verdict.h"
#include "core/text.h"
#include "runtime/gpu/tag.h"

namespace jaxcoll::gpu {
namespace {

using direct::Epoch;

template <typename T>
T Read(T& shared) {
  return std::atomic_ref(shared).load();
}

std::shared_ptr<const Label> LabelOf(uint64_t tag) {
  static const auto unknown = std::make_shared<const Label>(Label{"another call", "unknown line"});
  const std::shared_ptr<const Call> call = Tag::CallOf(tag);
  return call ? call->label : unknown;
}

struct Footprint {
  Epoch epoch;
  uint64_t tag;
  bool failed;
};

// Whatever is in the place of `epoch`. A word that is half written reads as a call from the past.
Footprint ReadFootprint(direct::Signals& signals, Epoch epoch) {
  direct::Word& word = signals.call_log[epoch % direct::kCallLogLength];
  const uint64_t low = Read(word.low), high = Read(word.high);
  const uint64_t value = high << 32 | static_cast<uint32_t>(low);
  const bool whole = low >> 32 == high >> 32 && low >> 63;
  return {whole ? static_cast<Epoch>(low >> 32) : epoch - 1, value / 2, value % 2 == 1};
}

// What a rank would have posted for the host to judge.
std::vector<int64_t> WordsOf(const direct::Signals::Refusal& refusal, Call call, int rank) {
  const CountTable& table = refusal.counts;
  const Rows sounding[direct::kMaxRanks] = {refusal.alarms >> rank & 1 ? -1 : 0};
  const Rows culprit[direct::kMaxRanks] = {refusal.culprits[rank]};
  std::array<IndexArray, kIndexSlots> indices;
  for (int slot = 0; slot < kIndexSlots; ++slot) {
    const Rows* const for_alarm = slot == kSendCounts ? sounding : culprit;
    indices[slot] = {refusal.alarms ? for_alarm : table.values[slot][rank], IndexType::kS64};
    call.has_index[slot] =
        refusal.alarms ? slot == kSendCounts || slot == kSendOffsets : table.has(slot, rank);
  }
  call.input_rows = table.input_rows[rank];
  call.output_rows = table.output_rows[rank];
  return PackCounts(call, indices);
}

}  // namespace

std::vector<std::string> Reports::Whereabouts() const {
  std::vector<std::string> texts;
  for (int rank = 0; rank < size_; ++rank) {
    const uint64_t tag = Read(signals_.tags[rank]);
    texts.push_back(tag ? NameSite(*LabelOf(tag), tag) : "the start of the program");
  }
  return texts;
}

Status Reports::Fault() const {
  const direct::Fault fault = Read(signals_.fault);
  if (fault == direct::Fault::kNone) return {};
  const std::string call = LabelOf(Read(signals_.tag))->text();
  if (fault == direct::Fault::kMismatch) {
    std::vector<std::string> texts = Whereabouts();
    for (std::string& text : texts) text.insert(0, "waits at ");
    return AtDifferentCalls(call, texts);
  }
  if (fault == direct::Fault::kOverlap) {
    return Status(Code::kUsage, call +
                                    " ran at the same time as another call of its group. Set "
                                    "command_buffers to off for a program with several streams.");
  }
  return Status(Code::kFailed, fault == direct::Fault::kCut
                                   ? "its GPU work was cut short."
                                   : call + " named memory that its peers have not mapped.");
}

std::optional<Stall> Reports::stall() const {
  const uint64_t id = Read(signals_.waiting);
  if (id == 0) return std::nullopt;
  const uint64_t tag = Read(signals_.tag);
  Stall stall = {.id = id ^ tag, .call = LabelOf(tag)->text()};
  std::vector<std::string> texts = Whereabouts();
  const unsigned absent = Read(signals_.absent);
  bool compares = false;
  for (int rank = 0; rank < size_; ++rank) {
    if (absent >> rank & 1) stall.absent.push_back(rank);
    texts[rank].insert(0, absent >> rank & 1 ? "last reached " : "waits at ");
    compares |= Read(signals_.tags[rank]) == tag;
  }
  if (compares) stall.details = ListByRank(texts);
  return stall;
}

Status Reports::TakeRefusal() {
  direct::Signals::Refusal& refusal = signals_.refusal;
  if (Read(refusal.tag) == 0) return {};
  ReadCallLog();
  std::lock_guard lock(mutex_);
  const int64_t captured = std::exchange(first_failed_, 0);
  Round round = {history_.group(), refusal.entry ? refusal.entry : captured};
  history_.End(round.number, History::State::kFailed);
  const std::shared_ptr<const Call> known = Tag::CallOf(std::exchange(refusal.tag, 0));
  if (known) {
    Call call = *known;
    call.pattern = Pattern::kRows;
    call.slices = 1;
    for (int rank = 0; rank < size_; ++rank) {
      round.proposals.push_back({.words = WordsOf(refusal, call, rank)});
    }
    JAXCOLL_TRY(JudgeCounts(round, call).status());
  }
  return Status(Code::kFailed, Cat("the GPUs of ", round.group, " refused a call's counts."));
}

void Reports::ReadCallLog() {
  using State = History::State;
  std::lock_guard lock(mutex_);
  for (Epoch wanted = epoch_ + 1;; ++wanted) {
    const Footprint next = ReadFootprint(signals_, wanted);
    const int lead = direct::Lead(next.epoch, wanted);
    // After `next`, since a call has ended once the next has begun.
    if (const Footprint last = ReadFootprint(signals_, epoch_); number_) {
      const bool waits = lead < 0 && Read(signals_.waiting);
      const bool failed = direct::Lead(last.epoch, epoch_) == 0 && last.failed;
      history_.End(number_, failed ? State::kFailed : waits ? State::kWaiting : State::kDone);
      if (failed && !first_failed_ && Read(signals_.refusal.tag)) first_failed_ = number_;
    }
    if (lead < 0) return;
    if (lead > 0) {
      wanted = next.epoch - direct::kCallLogLength;  // The kernels have gone round the call log.
      continue;
    }
    epoch_ = wanted;
    number_ = next.tag ? history_.Begin(LabelOf(next.tag)) : 0;
  }
}

}  // namespace jaxcoll::gpu
