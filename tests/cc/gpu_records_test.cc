// What the host works out about queued GPU work. No GPU is needed.
#include <memory>

#include "check.h"
#include "runtime/gpu_trail.h"
#include "runtime/run_length.h"
#include "transport/direct/tag.h"

namespace jaxcoll {
namespace {

// For each call after the first, whether another is known to follow it.
std::string Continuations(RunLength& length, const RunLength::Record& program, int calls) {
  length.Begin(program);
  length.Count();
  std::string known;
  for (int call = 1; call < calls; ++call, length.Count()) known += length.Continues() ? 'y' : 'n';
  return known;
}

TEST(ARunsLastCallIsKnownFromTheRunBefore) {
  RunLength length;
  const auto program = std::make_shared<int64_t>(), other = std::make_shared<int64_t>();
  CHECK_EQ(Continuations(length, program, 4), "nnn");
  CHECK_EQ(Continuations(length, other, 9), "nnnnnnnn");
  CHECK_EQ(Continuations(length, program, 4), "yyn");
  CHECK_EQ(Continuations(length, program, 3), "yy");  // It fails early.
  CHECK_EQ(Continuations(length, program, 4), "ynn");
}

struct Kernels {
  void Record(direct::Epoch epoch, const direct::Tag& tag, bool failed = false) {
    const unsigned value = 2 * tag.value() + failed;
    signals.trail[epoch % direct::kTrailLength] = {value, epoch, 0, epoch};
  }

  direct::Signals signals = {};
};

TEST(TheNewestCapturedCallMayStillWaitAndThenFail) {
  const direct::Tag tag(std::make_shared<Label>(Label{"alltoall", "a.py:1"}));
  Kernels kernels;
  History history("'x'");
  GpuTrail trail;
  trail.Follow(kernels.signals, history);
  kernels.Record(1, tag);
  kernels.Record(2, tag);
  kernels.signals.reports[0].waiting = 1;
  trail.Read();
  CHECK_EQ(history.calls(), 2);
  CHECK(history.Entries()[0].state == History::State::kDone);
  CHECK(history.Entries()[1].state == History::State::kWaiting);

  kernels.Record(2, tag, /*failed=*/true);
  trail.Read();
  CHECK_EQ(history.calls(), 2);
  CHECK(history.Entries()[1].state == History::State::kFailed);
}

TEST(ATrailThatWasOverwrittenGivesItsNewestCallsInOrder) {
  const direct::Tag usual(std::make_shared<Label>(Label{"alltoall", "a.py:1"}));
  Kernels kernels;
  for (direct::Epoch epoch = 1; epoch < 700; ++epoch) kernels.Record(epoch, usual);
  kernels.Record(700, direct::Tag(std::make_shared<Label>(Label{"broadcast", "a.py:2"})));
  History history("'x'");
  GpuTrail trail;
  trail.Follow(kernels.signals, history);
  trail.Read();
  const std::vector<History::Entry> entries = history.Entries();
  CHECK_EQ(entries.size(), size_t{256});
  CHECK_EQ(entries[254].label->description, "alltoall");
  CHECK_EQ(entries[255].label->description, "broadcast");
}

}  // namespace
}  // namespace jaxcoll
