// Makes NCCL's calls fail, through its table of functions. No GPU or NCCL is needed.
#include <atomic>
#include <csignal>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "check.h"
#include "control/interrupt.h"
#include "core/spin.h"
#include "runtime/mesh_board.h"
#include "transport/nccl/backlog.h"
#include "transport/nccl/connection.h"
#include "transport/nccl/cover.h"
#include "transport/nccl/teardown.h"

namespace jaxcoll::nccl {
namespace {

using namespace std::chrono_literals;

constexpr int kRanks = 3;
constexpr int kSystemError = 2;

thread_local std::string failing;  // The function that fails on this thread.
thread_local int open_groups = 0;
std::atomic<int> made = 0, aborted = 0, async_state = 0, version = 0;

struct FakeComm {
  std::atomic<bool> told_to_end = false, in_use = false;
} comms[kRanks];
std::atomic<int> failing_init = -1;         // A rank. The others' set-up then waits for it.
std::atomic<bool> init_fails_late = false;  // In GroupEnd.
thread_local FakeComm* initializing = nullptr;
thread_local FakeComm* aborting = nullptr;

int Free(FakeComm* comm) {
  CHECK(!comm->in_use);
  return ++aborted, 0;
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
  if (config->blocking) initializing = &comms[rank];
  return *comm = &comms[rank], ++made, 0;
}

int AbortComm(Comm handle) {
  auto* const comm = static_cast<FakeComm*>(handle);
  comm->told_to_end = true;
  if (open_groups == 0 || version < 22200) return Free(comm);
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
  made = aborted = async_state = 0;
  version = 23000;
  cuda::driver().CtxGetCurrent = [](cuda::Context* context) { return *context = nullptr, 0; };
  api() = {
      .GetVersion = [](int* result) { return *result = version, 0; },
      .GetErrorString = [](int) { return "injected"; },
      .GetLastError = [](Comm) { return ""; },
      .GetUniqueId = [](UniqueId*) { return Answer("GetUniqueId"); },
      .CommInitRankConfig = InitRank,
      .CommGetAsyncError = [](Comm, int* state) { return *state = async_state, 0; },
      .CommFinalize = [](Comm) { return 0; },
      .CommAbort = AbortComm,
      .GroupStart = [] { return Answer("GroupStart") ?: (++open_groups, 0); },
      .GroupEnd = EndGroup,
  };
}

// Runs `body` for each rank, and then checks that no communicator is left.
void OnEachRank(bool blocking, const std::function<void(Connection&, Peers&)>& body) {
  static int64_t run = 0;
  Install();
  const int64_t members[kRanks] = {0, 1, 2};
  const Site site = {{.size = kRanks, .label = std::make_shared<Label>()},
                     *Partition::Intern("'gpus'", kRanks, members)};
  ++run;
  std::vector<std::thread> threads;
  for (int rank = 0; rank < kRanks; ++rank) {
    threads.emplace_back([&, rank] {
      MeshBoard board(site, run, rank);
      Connection connection(nullptr, blocking);
      body(connection, board);
    });
  }
  for (std::thread& thread : threads) thread.join();
  FreeHeld();
  SpinUntil([] { return aborted >= made; });
  CHECK_EQ(aborted.load(), made.load());
}

Status Nothing(Comm) { return {}; }

void CheckSetUpFails(bool blocking, const char* function, int culprit) {
  OnEachRank(blocking, [&](Connection& connection, Peers& peers) {
    if (peers.rank() == culprit) failing = function;
    const Status status = connection.Open(peers);
    CHECK_ERROR(status, Code::kFailed, Cat("nccl", function, " failed: injected"));
    CHECK_EQ(status.ranks(), std::vector{culprit});
    CHECK_ERROR(connection.Group(peers, nullptr, Nothing), Code::kAborted, "aborted");
  });
}

TEST(AFailedSetUpRaisesOnEveryRank) {
  CheckSetUpFails(/*blocking=*/true, "GetUniqueId", 0);
  failing_init = 2;
  CheckSetUpFails(/*blocking=*/false, "CommInitRankConfig", 2);
  for (const bool late : {true, false}) {
    init_fails_late = late;
    CheckSetUpFails(/*blocking=*/true, "CommInitRankConfig", 2);
  }
  failing_init = -1;
}

TEST(ASetUpThatHangsOutlastsAShortTimeoutAndThenEnds) {
  SetMeshTimeout(5);
  failing_init = kRanks;
  OnEachRank(/*blocking=*/true, [](Connection& connection, Peers& peers) {
    CHECK_ERROR(connection.Open(peers), Code::kTimeout, "set-up has not ended within 30 s");
  });
  failing_init = -1;
  SetMeshTimeout(600);
}

TEST(CtrlCEndsASetUpThatHangs) {
  std::signal(SIGINT, [](int) {});
  WatchInterrupts();
  failing_init = kRanks;
  std::jthread user([] {
    std::this_thread::sleep_for(300ms);
    std::raise(SIGINT);
  });
  OnEachRank(/*blocking=*/true, [](Connection& connection, Peers& peers) {
    CHECK_ERROR(connection.Open(peers), Code::kAborted, "Ctrl-C");
  });
  failing_init = -1;
}

TEST(AnAbortEndsABlockedLaunchAndFreesNothingUnderIt) {
  OnEachRank(/*blocking=*/true, [](Connection& connection, Peers& peers) {
    CHECK_OK(connection.Open(peers));
    std::jthread aborter([&] {
      SpinUntil([&] { return comms[peers.rank()].in_use.load(); });
      connection.Abort();
    });
    CHECK_ERROR(
        connection.Group(peers, nullptr, [](Comm comm) { return Check(Block(comm), "Send"); }),
        Code::kAborted, "aborted");
  });
}

std::atomic<int> busy_streams = 0;

TEST(NothingIsFreedWhileAnyRanksKernelsAreQueued) {
  // One stream is slow, and the others are done at once.
  static thread_local cuda::Stream awaited = nullptr;
  cuda::driver().EventCreate = [](void** event, unsigned) { return *event = &made, 0; };
  cuda::driver().EventDestroy = [](void*) { return 0; };
  cuda::driver().EventRecord = [](void*, cuda::Stream stream) { return awaited = stream, 0; };
  cuda::driver().EventQuery = [](void*) {
    return awaited == &comms[0] && busy_streams ? cuda::kNotReady : 0;
  };
  for (const bool blocking : {true, false}) {
    busy_streams = 1;
    OnEachRank(blocking, [](Connection& connection, Peers& peers) {
      CHECK_OK(connection.Open(peers));
      CHECK_OK(connection.Group(peers, &comms[peers.rank()], Nothing));
      if (peers.rank() == 0) connection.Abort();
      CHECK_OK(peers.Share({}));
      connection.Abort();
      std::jthread freer(FreeHeld);
      SpinUntil([&] { return comms[peers.rank()].told_to_end.load(); });
      std::this_thread::sleep_for(50ms);
      CHECK_EQ(aborted.load(), 0);
      CHECK_OK(peers.Share({}));
      busy_streams = 0;
    });
  }
}

TEST(AnOlderNcclIsAbortedOnlyAfterTheLaunch) {
  OnEachRank(/*blocking=*/true, [](Connection& connection, Peers& peers) {
    CHECK_OK(connection.Open(peers));
    version = 22105;
    const auto launch = [&](Comm) {
      connection.Abort();
      std::this_thread::sleep_for(50ms);
      CHECK(!comms[peers.rank()].told_to_end);
      return Status();
    };
    CHECK_ERROR(connection.Group(peers, nullptr, launch), Code::kAborted, "aborted");
  });
}

TEST(AFailedLaunchLeavesNoGroupOpen) {
  OnEachRank(/*blocking=*/true, [](Connection& connection, Peers& peers) {
    CHECK_OK(connection.Open(peers));
    for (const char* function : {"GroupStart", "Send", "GroupEnd"}) {
      failing = function;
      CHECK_ERROR(
          connection.Group(peers, nullptr, [](Comm) { return Check(Answer("Send"), "Send"); }),
          Code::kFailed, Cat("nccl", function, " failed"));
      CHECK_EQ(open_groups, 0);
    }
  });
}

TEST(AnAsynchronousErrorIsPolled) {
  OnEachRank(/*blocking=*/false, [](Connection& connection, Peers& peers) {
    CHECK_OK(connection.Open(peers));
    CHECK_OK(connection.Poll());
    CHECK_OK(peers.Share(""));
    async_state = kSystemError;
    CHECK_ERROR(connection.Poll(), Code::kFailed, "injected");
  });
}

TEST(AnAbortEndsALaunchThatStaysInProgress) {
  OnEachRank(/*blocking=*/false, [](Connection& connection, Peers& peers) {
    CHECK_OK(connection.Open(peers));
    async_state = kInProgress;
    std::thread aborter([&] {
      std::this_thread::sleep_for(20ms);
      connection.Abort();
    });
    CHECK_ERROR(connection.Group(peers, nullptr, Nothing), Code::kAborted, "aborted");
    aborter.join();
  });
}

TEST(QueuedWorkThatStallsOrIsAbortedIsReported) {
  cuda::Progress progress = {};
  Backlog backlog(progress);
  progress.completed = backlog.Add(10ms);
  const uint64_t second = backlog.Add(10ms);
  CHECK_OK(backlog.Check());
  std::this_thread::sleep_for(20ms);
  CHECK_ERROR(backlog.Check(), Code::kTimeout, "has not finished");
  backlog.Abort();
  CHECK_ERROR(backlog.Check(), Code::kAborted, "NaN");
  progress.completed = second;
  CHECK_OK(backlog.Check());
}

std::atomic<int> queries = 0, answered = 0;
std::atomic<bool> driver_is_locked = false;

TEST(AnAbortWaitsForAnEarlierRunButNotForALockedDriver) {
  cuda::driver().EventCreate = [](void** event, unsigned) { return *event = &queries, 0; };
  cuda::driver().EventDestroy = [](void*) { return 0; };
  cuda::driver().EventRecord = [](void*, cuda::Stream) { return 0; };
  cuda::driver().EventQuery = [](void*) {
    const bool is_done = ++queries >= 3;
    while (driver_is_locked) std::this_thread::sleep_for(1ms);
    return ++answered, is_done ? 0 : cuda::kNotReady;
  };
  struct Rank {
    cuda::Progress progress = {};
    Backlog backlog{progress};
    Cover cover;
  } ranks[kRanks];
  OnEachRank(/*blocking=*/true, [&](Connection&, Peers& peers) {
    auto& [progress, backlog, cover] = ranks[peers.rank()];
    CHECK_OK(cover.Open(peers, nullptr, backlog));
    for (const bool covered : {false, true, false}) {
      CHECK_OK(cover.Note({.covered = covered}));
      if (!covered) progress.completed = backlog.Add(1s);
    }
  });
  ranks[0].cover.Waiter()();
  CHECK_EQ(queries.load(), 0);

  --ranks[2].progress.completed;
  ranks[0].cover.Waiter()();
  CHECK_EQ(answered.load(), 3);

  driver_is_locked = true;
  ranks[0].cover.Waiter(20ms)();
  CHECK_EQ(answered.load(), 3);
  driver_is_locked = false;
  SpinUntil([] { return answered == 4; });
}

}  // namespace
}  // namespace jaxcoll::nccl
