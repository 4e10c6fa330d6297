#include <barrier>

#include "calls.h"
#include "control/processes/rendezvous.h"
#include "control/processes/survey.h"
#include "control/verdict.h"
#include "core/log.h"
#include "expect.h"
#include "groups.h"
#include "runtime/process_transport.h"

namespace jaxcoll::testing {

using enum Code;
using Ranks = std::vector<int>;

// One host; a host for each rank; and hosts whose ranks interleave.
void OnEachLayout(int size, const std::function<void(Communicator&)>& body,
                  Duration timeout = 20s) {
  Layout interleaved = Layout::Of(size, 1, timeout);
  for (int rank = 0; rank < size; ++rank) interleaved.hosts[rank] = rank % 2;
  for (const Layout& layout :
       {Layout::Of(size, 1, timeout), Layout::Of(size, size, timeout), interleaved}) {
    OnThreadRanks(layout, body);
  }
}

TEST(CommunicatorTest, EveryCallMovesItsData) {
  for (int size : {1, 2, 7}) {
    OnEachLayout(size, [&](Communicator& comm) {
      for (int step = 0; step < 8; ++step) {
        EXPECT_TRUE(
            IsOk(RunDense(comm, {static_cast<Dense::Op>(step % 4), step, step % size}, step)));
        EXPECT_TRUE(IsOk(RunRows(comm, std::vector(size, comm.rank() + step % 3), 9 * size, step)));
        const int next = (comm.rank() + 1) % size, previous = (comm.rank() + size - 1) % size;
        EXPECT_TRUE(IsOk(RunMessages(comm, {{next, step}}, {{previous, step}}, step)));
      }
    });
  }
}

TEST(CommunicatorTest, AMismatchNamesTheOddRankAndTheGroupGoesOn) {
  OnEachLayout(4, [](Communicator& comm) {
    const Status status = RunDense(comm, {.words = comm.rank() == 2 ? 3 : 2});
    EXPECT_TRUE(Fails(status, kMismatch, "call 1 on 'test' (test.py:1): rank 2 differs"));
    EXPECT_TRUE(Fails(status, kMismatch, "ranks 0-1, 3: allgather uint32[2]"));
    EXPECT_EQ(status.ranks(), Ranks{2});
    EXPECT_TRUE(Fails(comm.rank() == 1 ? comm.Barrier("a.py:7") : RunDense(comm, {}), kMismatch,
                      "comm.barrier() (a.py:7)"));
    EXPECT_TRUE(Fails(RunRows(comm, {0, 0, 0, 2}, 7), kCapacity, "rank 3 receives 8 rows"));
    EXPECT_TRUE(IsOk(RunDense(comm, {})));
  });
}

TEST(CommunicatorTest, ReportsStayShortForAThousandRanksThatAllDiffer) {
  Round round = {"'test'", 1};
  std::vector<RankState> states;
  for (int rank = 0; rank < 1000; ++rank) {
    const Label label = {Cat("allreduce float32[", rank % 500, "]"), "a.py:1"};
    round.proposals.push_back({{1, rank % 500u}, std::make_shared<const Label>(label)});
    states.push_back({.rank = rank, .rounds = 1, .calls = rank % 2 ? rank : 0});
  }
  const Status mismatch = JudgeHeaders(round);
  EXPECT_EQ(mismatch.ranks().size(), 998u);
  EXPECT_TRUE(mismatch.message().size() < 600 && ListLastCalls(states).size() < 800);
}

TEST(CommunicatorTest, ShareCarriesAnySizeUpToTheLimit) {
  OnThreadRanks(Layout::Of(3, 2), [](Communicator& comm) {
    const auto bytes_of = [](int rank) { return std::string(rank * 2000001, 'a' + rank); };
    const auto shared = comm.Share(bytes_of(comm.rank()), "");
    EXPECT_TRUE(IsOk(shared));
    for (int rank = 0; rank < 3; ++rank) EXPECT_TRUE((*shared)[rank] == bytes_of(rank));
    EXPECT_TRUE(Fails(comm.Share(std::string(comm.rank() == 1 ? kMaxProposalBytes : 0, 'x'), ""),
                      kUsage, "rank 1 of 'test'"));
    EXPECT_TRUE(IsOk(comm.Barrier("")));
  });
}

TEST(CommunicatorTest, ARoundCostsTwoFramesForEachHostButOne) {
  std::atomic<int64_t> frames = 0;
  OnThreadRanks(Layout::Of(12, 6), [&](Communicator& comm) {
    const int64_t before = comm.member().network().frames_sent();
    EXPECT_TRUE(IsOk(comm.Barrier("")));
    frames += comm.member().network().frames_sent() - before;
  });
  EXPECT_EQ(frames.load(), 10);
}

TEST(CommunicatorTest, AProgramOnAnotherDeviceIsRefusedEverywhere) {
  OnThreadRanks(Layout::Of(2), [](Communicator& comm) {
    Call call = {.size = 2, .label = std::make_shared<const Label>(Label{"barrier", "a.py:1"})};
    Request request = {.call = &call};
    EXPECT_TRUE(Fails(comm.Run(request, {}, comm.CheckDevice(call, {false, comm.rank()})).status,
                      kUsage, "runs on CPU device 1"));
  });
}

TEST(CommunicatorTest, SettingsThatDisagreeOrCannotWorkAreRefused) {
  const auto refuses = [](RankSettings odd, int hosts, Code code, const char* part) {
    const std::string id = *MakeUniqueId({});
    OnThreads(3, [&](int rank) {
      const auto make = [&](Peers& peers, int, History& history) {
        return MakeProcessTransport(peers, hosts, history, rank == 1 ? odd : RankSettings());
      };
      EXPECT_TRUE(
          Fails(Communicator::Create(std::move(*Join(id, 3, rank, {})), {"'test'", {}, {}, make}),
                code, part));
    });
  };
  refuses({.gpu = true}, 1, kMismatch, "CPU and GPU ranks are mixed");
  refuses({.checks = false}, 1, kMismatch, "rank 1:     transport=host checks=off");
  refuses({.transport = "nccl"}, 1, kUsage, "'nccl' cannot serve a communicator of CPU ranks");
  refuses({.transport = "host"}, 2, kUsage, "on 2 hosts");
}

TEST(CommunicatorTest, ATimeoutNamesTheLateRankAndEachLastCall) {
  std::barrier done(4);
  OnEachLayout(4, [&](Communicator& comm) {
    EXPECT_TRUE(IsOk(RunDense(comm, {.words = 5})));
    comm.member().SetTimeout(300ms);
    // Rank 1 is missing too, but only because it waits for rank 3.
    if (comm.rank() != 3) {
      const Status status = comm.rank() == 1 ? RunMessages(comm, {}, {{3, 1}}) : RunDense(comm, {});
      EXPECT_TRUE(Fails(status, kTimeout, "finished call 1, allgather uint32[5] (test.py:1)"));
      EXPECT_TRUE(Fails(status, kTimeout, "waits in call 2, recv"));
      EXPECT_EQ(status.ranks(), Ranks{3});
    }
    done.arrive_and_wait();
    EXPECT_TRUE(Fails(RunDense(comm, {}), kTimeout, "for rank 3"));
  });
}

// What three ranks log that warn after half a second.
std::string LogOf(const std::function<void(Communicator&)>& body) {
  int ends[2];
  EXPECT_EQ(pipe(ends), 0);
  const Descriptor reader(ends[0]), writer(ends[1]);
  Layout layout = Layout::Of(3);
  layout.patience.warning = 500ms;
  OnThreadRanks(layout, [&](Communicator& comm) {
    SetLogPipe(writer.get());
    body(comm);
  });
  SetLogPipe(-1);
  std::string log(4096, ' ');
  log.resize(read(reader.get(), log.data(), log.size()));
  return log;
}

TEST(CommunicatorTest, ALateRankCausesOneWarningAndNoError) {
  const std::string log = LogOf([](Communicator& comm) {
    if (comm.rank() == 1) std::this_thread::sleep_for(1500ms);
    EXPECT_TRUE(IsOk(RunDense(comm, {})));
  });
  EXPECT_EQ(std::ranges::count(log, '\0'), 1);
  EXPECT_TRUE(log.find("call 1 on 'test' (test.py:1): allgather uint32[1]") != log.npos &&
              log.find("has waited 0.5 s for rank 1,") != log.npos)
      << log;
}

TEST(CommunicatorTest, AWarningInASetUpGivesItsLimitAndItsCause) {
  const std::string log = LogOf([](Communicator& comm) {
    WithPeers(comm, [](Peers& peers) {
      peers.AllowSetUp(300s, "Kernels were being compiled.");
      if (peers.rank() == 1) std::this_thread::sleep_for(1500ms);
      EXPECT_TRUE(IsOk(peers.Share("")));
    });
  });
  EXPECT_TRUE(log.find("gives up at 300 s.") != log.npos &&
              log.find("Kernels were being compiled.") != log.npos)
      << log;
}

TEST(CommunicatorTest, AbortFromAnotherThreadFailsWhatIsPending) {
  OnEachLayout(3, [](Communicator& comm) {
    std::jthread aborter([&] {
      std::this_thread::sleep_for(50ms);
      if (comm.rank() == 1) comm.Abort();
    });
    if (comm.rank() == 2) std::this_thread::sleep_for(300ms);
    const Status status = RunDense(comm, {});
    EXPECT_TRUE(Fails(status, kAborted, "rank 1 aborted"));
    EXPECT_EQ(status.ranks(), Ranks{1});
  });
}

TEST(CommunicatorTest, ClosingAfterTheLastCallHarmsNobody) {
  for (int repeat = 0; repeat < 2; ++repeat) {
    OnEachLayout(5, [](Communicator& comm) {
      EXPECT_TRUE(IsOk(RunDense(comm, {Dense::Op::kBroadcast, 10000})));
      comm.Close();
      EXPECT_TRUE(!Communicator::Find(comm.serial()));
      EXPECT_TRUE(Fails(RunDense(comm, {}), kAborted, "has been closed"));
    });
  }
}

TEST(CommunicatorTest, RanksThatStayTalkOnButCannotMakeACollective) {
  std::barrier talked(3);
  OnEachLayout(4, [&](Communicator& comm) {
    if (comm.rank() == 0) return comm.Close();
    std::this_thread::sleep_for(400ms);
    const int next = comm.rank() % 3 + 1, previous = (comm.rank() + 1) % 3 + 1;
    EXPECT_TRUE(IsOk(RunMessages(comm, {{next, 9}}, {{previous, 9}})));
    talked.arrive_and_wait();
    EXPECT_TRUE(Fails(RunDense(comm, {}), kAborted, "rank 0 has closed"));
  });
}

TEST(CommunicatorTest, SplitOrdersByKeyAndLeavesOutWhoOptsOut) {
  OnEachLayout(5, [](Communicator& comm) {
    const int rank = comm.rank();
    Team::Options options = comm.options();
    options.name = "'part'";
    EXPECT_TRUE(Fails(comm.Split(0, 0, options, "", rank == 3 ? Status(kUsage, "bad") : Status()),
                      kUsage, "bad"));
    const auto part =
        comm.Split(rank == 2 ? std::nullopt : std::optional(rank % 2), -rank, options, "");
    EXPECT_TRUE(IsOk(part));
    EXPECT_EQ(*part == nullptr, rank == 2);
    if (*part) {
      EXPECT_EQ((*part)->parent_ranks(), (rank % 2 ? Ranks{3, 1} : Ranks{4, 0}));
      EXPECT_TRUE(IsOk(RunDense(**part, {})));
      (*part)->Close();
    }
    EXPECT_TRUE(IsOk(RunDense(comm, {})));
  });
}

TEST(CommunicatorTest, ShrinkLeavesOutARankThatNeverCallsAndTellsIt) {
  for (int absent : {0, 2}) {
    std::barrier shrunk(3);
    OnThreadRanks(Layout::Of(3, 3), [&](Communicator& comm) {
      comm.member().SetTimeout(200ms);
      if (comm.rank() != absent) {
        const auto smaller = comm.Shrink();
        EXPECT_TRUE(IsOk(smaller));
        EXPECT_EQ((*smaller)->parent_ranks(), (absent ? Ranks{0, 1} : Ranks{1, 2}));
        EXPECT_TRUE(IsOk(RunDense(**smaller, {})));
        (*smaller)->Close();
      }
      shrunk.arrive_and_wait();
      if (comm.rank() == absent) EXPECT_TRUE(Fails(comm.Shrink(), kAborted, "gone on without"));
    });
  }
}

// Like NCCL, it returns before its work is done.
class LateTransport final : public Transport {
 public:
  LateTransport(std::function<Status()> poll, std::atomic<int>& aborts)
      : poll_(std::move(poll)), aborts_(aborts) {}
  std::string_view name() const override { return "late"; }
  Status Run(const Request&, const Plan&, Peers&) override { return {}; }
  Status Poll() override { return poll_(); }
  void Abort() override { ++aborts_; }

 private:
  std::function<Status()> poll_;
  std::atomic<int>& aborts_;
};

void FailsLate(const Status& failure, const char* part) {
  const std::string id = *MakeUniqueId({});
  std::atomic<bool> fails[2] = {};
  std::atomic<int> aborts = 0;
  OnThreads(2, [&](int rank) {
    const auto make = [&](Peers&, int, History&) -> Result<std::unique_ptr<Transport>> {
      return {std::make_unique<LateTransport>([&] { return fails[rank] ? failure : Status(); },
                                              aborts)};
    };
    const auto comm =
        *Communicator::Create(std::move(*Join(id, 2, rank, {})), {"'test'", {}, {}, make});
    fails[rank] = rank == 1;
    while (aborts < 2) std::this_thread::sleep_for(10ms);
    EXPECT_TRUE(Fails(comm->Barrier(""), failure.code(), part));
    comm->Close();
  });
  EXPECT_EQ(aborts.load(), 2);
}

TEST(CommunicatorTest, ALateFailureEndsTheGroupAndAbortsEveryTransport) {
  FailsLate(Status(kFailed, "the fabric broke."), "on rank 1, the fabric broke.");
  FailsLate(Status(kTimeout, "the GPU is stuck."), "the GPU is stuck.\n  rank");
}

}  // namespace jaxcoll::testing
