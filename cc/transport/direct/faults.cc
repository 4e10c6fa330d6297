#include "transport/direct/faults.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "core/factions.h"
#include "core/immortal.h"
#include "core/text.h"
#include "transport/direct/tag.h"

namespace jaxcoll::direct {
namespace {

constexpr char kConsequence[] =
    "The results of that call, and of those queued after it, hold NaN or -1. The next call starts "
    "afresh.";

struct Alarms {
  std::mutex mutex;
  std::vector<std::string> texts;
};

std::string Describe(uint64_t tag) {
  if (tag == 0) return "a direct call";
  const std::shared_ptr<const Label> label = Tag::LabelOf(tag);
  return Cat(label->description, " (", label->source, ", site ", tag, ")");
}

std::string AlarmText(uint64_t number) {
  Alarms& alarms = Immortal<Alarms>();
  std::lock_guard lock(alarms.mutex);
  return alarms.texts.at(number - 1);
}

Status WaitedTooLong(const Signals& signals, int rank, int size) {
  const Signals::Report& report = signals.reports[rank];
  std::vector<int> absent;
  std::vector<std::string> texts;
  for (int peer = 0; peer < size; ++peer) {
    const uint64_t tag = report.tags[peer];
    const bool is_absent = report.absent >> peer & 1;
    if (is_absent) absent.push_back(peer);
    texts.push_back(!tag ? "has made no captured call"
                         : Cat(is_absent ? "last made " : "waits at ", Describe(tag)));
  }
  // Only the kernels know captured calls, and only the host knows the others.
  return Status(Code::kTimeout,
                Cat("the GPU of rank ", rank, " waited ", signals.timeout_ns * 1e-9, " s in ",
                    Describe(report.tags[rank]), " for ", NameRanks(absent), ".\n",
                    report.tags[rank] ? ListByRank(texts) : "", kConsequence),
                absent);
}

}  // namespace

unsigned NumberAlarm(const std::string& alarm) {
  Alarms& alarms = Immortal<Alarms>();
  std::lock_guard lock(alarms.mutex);
  const size_t index = std::ranges::find(alarms.texts, alarm) - alarms.texts.begin();
  if (index == alarms.texts.size()) alarms.texts.push_back(alarm);
  return index + 1;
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
    if (fault == Fault::kTimeout) return WaitedTooLong(signals, rank, size);
  }
  return Status(Code::kAborted, Cat("the group's GPU work was aborted. ", kConsequence));
}

}  // namespace jaxcoll::direct
