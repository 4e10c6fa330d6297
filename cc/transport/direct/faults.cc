#include "transport/direct/faults.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "core/factions.h"
#include "core/immortal.h"
#include "core/text.h"

namespace jaxcoll::direct {
namespace {

constexpr char kConsequence[] =
    "The results of that call, and of those queued after it, hold NaN or -1. The next call starts "
    "afresh.";

struct Tags {
  std::mutex mutex;
  uint64_t last = 0;
  std::map<uint64_t, std::shared_ptr<const Label>> labels;
  std::vector<std::string> alarms;
};

std::string Describe(uint64_t tag) {
  Tags& tags = Immortal<Tags>();
  std::lock_guard lock(tags.mutex);
  const auto found = tags.labels.find(tag);
  if (tag == 0) return "a direct call";
  if (found == tags.labels.end()) return Cat("site ", tag, " of a program that is gone");
  return Cat(found->second->description, " (", found->second->source, ", site ", tag, ")");
}

std::string AlarmText(uint64_t number) {
  Tags& tags = Immortal<Tags>();
  std::lock_guard lock(tags.mutex);
  return tags.alarms.at(number - 1);
}

}  // namespace

unsigned NumberAlarm(const std::string& alarm) {
  Tags& tags = Immortal<Tags>();
  std::lock_guard lock(tags.mutex);
  const size_t index = std::ranges::find(tags.alarms, alarm) - tags.alarms.begin();
  if (index == tags.alarms.size()) tags.alarms.push_back(alarm);
  return index + 1;
}

Tag::Tag(std::shared_ptr<const Label> label) {
  Tags& tags = Immortal<Tags>();
  std::lock_guard lock(tags.mutex);
  value_ = ++tags.last;
  tags.labels[value_] = std::move(label);
}

Tag::~Tag() {
  Tags& tags = Immortal<Tags>();
  std::lock_guard lock(tags.mutex);
  tags.labels.erase(value_);
}

Status ReadFault(Signals& signals, int size) {
  if (!std::atomic_ref(signals.abort).load(std::memory_order_acquire)) return {};
  for (int rank = 0; rank < size; ++rank) {
    Signals::Report& report = signals.reports[rank];
    const Fault fault = std::atomic_ref(report.fault).load(std::memory_order_acquire);
    if (fault == Fault::kMismatch) {
      std::vector<std::string> texts;
      for (int peer = 0; peer < size; ++peer) texts.push_back(Describe(report.tags[peer]));
      return Status(Code::kMismatch,
                    Cat("the ranks' GPUs met at different calls, and sent no data.\n",
                        ListByRank(texts), kConsequence),
                    OddRanks(texts));
    }
    if (fault == Fault::kAlarm) {
      return Status(Code::kUsage,
                    Cat("rank ", rank, " has ", static_cast<Rows>(report.tags[1]), ". ",
                        AlarmText(report.tags[0]), "\n", kConsequence),
                    {rank});
    }
    if (fault == Fault::kTimeout) {
      std::vector<int> absent;
      for (int peer = 0; peer < size; ++peer) {
        if (report.absent >> peer & 1) absent.push_back(peer);
      }
      return Status(
          Code::kTimeout,
          Cat("the GPU of rank ", rank, " waited ", signals.timeout_ns * 1e-9, " s in ",
              Describe(report.tags[rank]), " for ", NameRanks(absent), ". ", kConsequence),
          absent);
    }
  }
  return Status(Code::kAborted, Cat("the group's GPU work was aborted. ", kConsequence));
}

}  // namespace jaxcoll::direct
