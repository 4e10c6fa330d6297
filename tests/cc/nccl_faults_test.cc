// Makes NCCL's calls fail, through its table of functions. No GPU or NCCL is needed.
#include <atomic>
#include <csignal>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "control/interrupt.h"
#include "core/spin.h"
#include "expect.h"
#include "groups.h"
#include "transport/nccl/connection.h"
#include "transport/nccl/teardown.h"

namespace jaxcoll::nccl {
namespace {

using namespace std::chrono_literals;

constexpr int kRanks = 3;
constexpr int kSystemError = 2;

thread_local std::string failing;  // The function that fails on this thread.
thread_local int open_groups = 0;
std::atomic<int> made = 0, freed = 0, async_state = 0;

struct FakeComm {
  std::atomic<bool> told_to_end = false, in_use = false;
} comms[kRanks];
std::atomic<int> failing_init = -1;         // A rank. The others' set-up then waits for it.
std::atomic<bool> init_fails_late = false;  // In GroupEnd.
thread_local FakeComm* initializing = nullptr;
thread_local FakeComm* aborting = nullptr;

int Free(FakeComm* comm) {
  EXPECT_TRUE(!comm->in_use);
  return ++freed, 0;
}

// As a call that waits for another rank.
int Block(Comm comm) {
  auto& [told_to_end, in_use] = *static_cast<FakeComm*>(comm);
  in_use = true;
  while (!told_to_end) std::this_thread::sleep_for(1ms);
  std::this_thread::sleep_for(10ms);
  return in_use = false, kSystemError;
}

int Answer(const char* function) { return failing == function ? kSystemError : 0; }

int InitRank(Comm* comm, int, UniqueId, int rank, Config* config) {
  if (rank == failing_init && !init_fails_late) return kSystemError;
  comms[rank].told_to_end = false;
  EXPECT_TRUE(config->blocking);
  initializing = &comms[rank];
  return *comm = &comms[rank], ++made, 0;
}

int AbortComm(Comm handle) {
  auto* const comm = static_cast<FakeComm*>(handle);
  comm->told_to_end = true;
  if (open_groups == 0) return Free(comm);
  return aborting = comm, 0;
}

int EndGroup() {
  --open_groups;
  if (aborting) return Free(std::exchange(aborting, nullptr));
  FakeComm* const comm = std::exchange(initializing, nullptr);
  if (!comm || failing_init < 0) return Answer("GroupEnd");
  return comm - comms == failing_init ? kSystemError : Block(comm);
}

void Install() {
  made = freed = async_state = 0;
  cuda::driver().CtxGetCurrent = [](cuda::Context* context) { return *context = nullptr, 0; };
  api() = {
      .GetVersion = [](int* result) { return *result = 23000, 0; },
      .GetErrorString = [](int) { return "injected"; },
      .GetLastError = [](Comm) { return ""; },
      .GetUniqueId = [](UniqueId*) { return Answer("GetUniqueId"); },
      .CommInitRankConfig = InitRank,
      .CommGetAsyncError = [](Comm, int* state) { return *state = async_state, 0; },
      .CommFinalize = [](Comm) { return 0; },
      .CommAbort = AbortComm,
      .CommDestroy = [](Comm comm) { return Free(static_cast<FakeComm*>(comm)); },
      .GroupStart = [] { return Answer("GroupStart") ?: (++open_groups, 0); },
      .GroupEnd = EndGroup,
  };
}

// Runs `body` for each rank, and then checks that no communicator is left.
void OnEachRank(const std::function<void(Connection&, Peers&)>& body,
                processes::Duration timeout = 20s) {
  Install();
  testing::OnThreadRanks(testing::Layout::Of(kRanks, 1, timeout), [&](Communicator& comm) {
    testing::WithPeers(comm, [&](Peers& peers) {
      Connection connection(nullptr, /*holds=*/true);
      body(connection, peers);
    });
  });
  FreeHeld();
  SpinUntil([] { return freed >= made; });
  EXPECT_EQ(freed.load(), made.load());
}

Status Nothing(Comm) { return {}; }

void CheckSetUpFails(const char* function, int culprit) {
  OnEachRank([&](Connection& connection, Peers& peers) {
    if (peers.rank() == culprit) failing = function;
    const Status status = connection.Open(peers);
    EXPECT_TRUE(Fails(status, Code::kFailed, Cat("nccl", function, " failed: injected")));
    EXPECT_EQ(status.ranks(), std::vector{culprit});
    EXPECT_TRUE(Fails(connection.Group(nullptr, Nothing), Code::kAborted, "aborted"));
  });
}

TEST(NcclFaultsTest, AFailedSetUpRaisesOnEveryRank) {
  CheckSetUpFails("GetUniqueId", 0);
  failing_init = 2;
  for (const bool late : {true, false}) {
    init_fails_late = late;
    CheckSetUpFails("CommInitRankConfig", 2);
  }
  failing_init = -1;
}

TEST(NcclFaultsTest, ASetUpThatHangsOutlastsAShortTimeoutAndThenEnds) {
  failing_init = kRanks;
  OnEachRank(
      [](Connection& connection, Peers& peers) {
        EXPECT_TRUE(Fails(connection.Open(peers), Code::kTimeout, "waited 30 s"));
      },
      /*timeout=*/5s);
  failing_init = -1;
}

TEST(NcclFaultsTest, ALongerAllowanceForTheSameCallStands) {
  OnEachRank(
      [](Connection&, Peers& peers) {
        peers.AllowSetUp(60s, "Kernels were being compiled.");
        peers.AllowSetUp(1s, "NCCL was being set up.");
        if (peers.rank() == 1) std::this_thread::sleep_for(4s);
        EXPECT_TRUE(IsOk(peers.Share("")));
      },
      /*timeout=*/2s);
}

TEST(NcclFaultsTest, CtrlCEndsASetUpThatHangs) {
  std::signal(SIGINT, [](int) {});
  WatchInterrupts();
  failing_init = kRanks;
  std::jthread user([] {
    SpinUntil([] { return comms[0].in_use.load(); });
    std::raise(SIGINT);
  });
  OnEachRank([](Connection& connection, Peers& peers) {
    EXPECT_TRUE(Fails(connection.Open(peers), Code::kAborted, "Ctrl-C"));
  });
  failing_init = -1;
}

TEST(NcclFaultsTest, AnAbortEndsABlockedLaunchAndFreesNothingUnderIt) {
  OnEachRank([](Connection& connection, Peers& peers) {
    EXPECT_TRUE(IsOk(connection.Open(peers)));
    std::jthread aborter([&] {
      SpinUntil([&] { return comms[peers.rank()].in_use.load(); });
      connection.Abort();
    });
    EXPECT_TRUE(
        Fails(connection.Group(nullptr, [](Comm comm) { return Check(Block(comm), "Send"); }),
              Code::kAborted, "aborted"));
  });
}

std::atomic<int> busy_streams = 0;

TEST(NcclFaultsTest, NothingIsFreedWhileAnyRanksKernelsAreQueued) {
  // One stream is slow, and the others are done at once.
  static thread_local cuda::Stream awaited = nullptr;
  cuda::driver().EventCreate = [](void** event, unsigned) { return *event = &made, 0; };
  cuda::driver().EventDestroy = [](void*) { return 0; };
  cuda::driver().EventRecord = [](void*, cuda::Stream stream) { return awaited = stream, 0; };
  cuda::driver().EventQuery = [](void*) {
    return awaited == &comms[0] && busy_streams ? cuda::kNotReady : 0;
  };
  busy_streams = 1;
  OnEachRank([](Connection& connection, Peers& peers) {
    EXPECT_TRUE(IsOk(connection.Open(peers)));
    EXPECT_TRUE(IsOk(connection.Group(&comms[peers.rank()], Nothing)));
    if (peers.rank() == 0) connection.Abort();
    EXPECT_TRUE(IsOk(peers.Share({})));
    connection.Abort();
    std::jthread freer(FreeHeld);
    SpinUntil([&] { return comms[peers.rank()].told_to_end.load(); });
    std::this_thread::sleep_for(50ms);
    EXPECT_EQ(freed.load(), 0);
    EXPECT_TRUE(IsOk(peers.Share({})));
    busy_streams = 0;
  });
}

TEST(NcclFaultsTest, AFailedLaunchLeavesNoGroupOpen) {
  OnEachRank([](Connection& connection, Peers& peers) {
    EXPECT_TRUE(IsOk(connection.Open(peers)));
    for (const char* function : {"GroupStart", "Send", "GroupEnd"}) {
      failing = function;
      EXPECT_TRUE(
          Fails(connection.Group(nullptr, [](Comm) { return Check(Answer("Send"), "Send"); }),
                Code::kFailed, Cat("nccl", function, " failed")));
      EXPECT_EQ(open_groups, 0);
    }
  });
}

TEST(NcclFaultsTest, AnAsynchronousErrorIsPolled) {
  OnEachRank([](Connection& connection, Peers& peers) {
    EXPECT_TRUE(IsOk(connection.Open(peers)));
    EXPECT_TRUE(IsOk(connection.Poll()));
    EXPECT_TRUE(IsOk(peers.Share("")));
    async_state = kSystemError;
    EXPECT_TRUE(Fails(connection.Poll(), Code::kFailed, "injected"));
  });
}

}  // namespace
}  // namespace jaxcoll::nccl
