// When a mesh frees its aborted NCCL communicators. No GPU or NCCL is needed.
#include "runtime/gpu_pause.h"

#include <atomic>
#include <thread>
#include <vector>

#include "check.h"
#include "control/mesh/meetings.h"
#include "transport/nccl/teardown.h"

namespace jaxcoll {
namespace {

using namespace std::chrono_literals;

constexpr int kDevices = 4;

std::atomic<int> freed = 0, went_on = 0;

// Two groups of two.
Site MakeSite() {
  const int64_t members[kDevices] = {0, 1, 2, 3};
  return {{.size = 2, .label = std::make_shared<Label>()}, *Partition::Intern("'x'", 2, members)};
}

void AbortOne() {
  freed = 0;
  const auto free = [] {
    std::this_thread::sleep_for(30ms);
    CHECK_EQ(went_on.load(), 0);
    ++freed;
  };
  nccl::Start({[] {}, free, /*held=*/true});
}

// Each device makes two calls at its site, a little after the one before it.
void Run(int64_t run, const std::vector<const Site*>& sites) {
  went_on = 0;
  std::vector<std::jthread> devices;
  for (const Site* site : sites) {
    devices.emplace_back([=] {
      PauseToFree(*site, run);
      ++went_on;
      PauseToFree(*site, run);
    });
    std::this_thread::sleep_for(20ms);
  }
}

TEST(EveryGroupOfTheNextRunStopsUntilItIsFreed) {
  const Site site = MakeSite();
  const std::vector all(kDevices, &site);
  (void)FailRun(1, Status(Code::kFailed, "injected"), /*strands_others=*/false);
  AbortOne();
  Run(1, all);
  CHECK_EQ(freed.load(), 0);
  Run(2, all);
  CHECK_EQ(freed.load(), 1);
  CHECK(!nccl::AnyHeld());
}

TEST(ARunWhoseDevicesDoNotAllComeLeavesItToALaterOne) {
  const Site site = MakeSite(), other = MakeSite();
  const std::vector all(kDevices, &site);
  int64_t run = 10;
  for (const std::vector<const Site*>& sites :
       {std::vector(kDevices - 1, &site), {&site, &other, &site, &site}}) {
    AbortOne();
    Run(++run, sites);
    CHECK_EQ(freed.load(), 0);
    while (nccl::AnyHeld()) Run(++run, all);
    CHECK_EQ(freed.load(), 1);
  }
}

}  // namespace
}  // namespace jaxcoll
