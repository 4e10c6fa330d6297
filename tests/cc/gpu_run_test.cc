// Runs of GPU programs, with a thread for each fake device. The mesh's timeout is longer than a
// test may last unless the test lowers it, so an error here never comes from having waited it out.
#include <latch>
#include <semaphore>

#include "gpu_meshes.h"

namespace jaxcoll::testing {
namespace {

using enum Code;

TEST(GpuRunTest, EveryGroupGetsItsSumsWhateverTheTerms) {
  OnMeshes({1, 2, kDevices}, [](Mesh& mesh) {
    Program(mesh, {Order::kUniform}, {{Allreduce(4, ManyWords(4)), All()}}).CheckWorks(3);
    for (const Terms& terms :
         {Terms{Order::kUniform}, {Order::kCompared}, {Order::kOpen}, {Order::kUniform, true}}) {
      Program(mesh, terms,
              {{Allreduce(2), Rows()}, {Allreduce(4), All()}, {Allreduce(2), Columns()}})
          .CheckWorks(6);
    }
  });
}

TEST(GpuRunTest, TheJudgeDoesNotAwaitWhatFollowsTheLastCall) {
  OnMeshes({kDevices}, [](Mesh& mesh) {
    Program program = TwoSums(mesh);
    program.WarmUp();
    OnThreads(kDevices, [&](int rank) {
      std::binary_semaphore judged(0);
      DeviceRun run = program.Open(rank);
      EXPECT_TRUE(IsOk(run.Call(0)));
      EXPECT_TRUE(IsOk(run.Call(1)));
      Compute(mesh.devices[rank]->stream.get(),
              [&] { EXPECT_TRUE(judged.try_acquire_for(std::chrono::seconds(10))); });
      EXPECT_TRUE(IsOk(run.Judge([&] { judged.release(); })));
    });
  });
}

TEST(GpuRunTest, AKernelTakesNoMoreMultiprocessorsThanItsCallAllows) {
  Mesh mesh(/*processes=*/1);
  for (const int allowed : {INT_MAX, 2}) {
    Call call = Allreduce(4, ManyWords(4));
    call.max_sms = allowed;
    Program program(mesh, {Order::kUniform}, {{call, All()}});
    program.WarmUp();
    OnThreads(kDevices, [&](int rank) {
      most_blocks = 0;
      EXPECT_TRUE(IsOk(program.Open(rank).Complete()));
      EXPECT_TRUE(allowed == 2 ? most_blocks == 2 : most_blocks > 2) << most_blocks;
    });
  }
}

TEST(GpuRunTest, RanksInDifferentProgramsRaiseAndGoOn) {
  Mesh mesh(/*processes=*/kDevices);
  Program usual = TwoSums(mesh), odd(mesh, {Order::kUniform}, {{Allreduce(4, 4, "b.py:7"), All()}});
  for (int turn = 0; turn < 2; ++turn) {
    OnThreads(kDevices, [&](int rank) {
      const Status status = (rank == 2 ? odd : usual).Open(rank).Complete();
      EXPECT_TRUE(Blames(status, kMismatch, "different programs", {2}));
      EXPECT_TRUE(Fails(status, kMismatch, "b.py:7"));
    });
    TwoSums(mesh).CheckWorks();
  }
}

void CheckDropFailsTheOthers(Program& program, int calls) {
  OnThreads(kDevices, [&](int rank) {
    DeviceRun run = program.Open(rank);
    if (rank != 1) EXPECT_TRUE(Fails(run.Complete(), kAborted, "left its run before jit(step)"));
    for (int site = 0; rank == 1 && site < calls; ++site) EXPECT_TRUE(IsOk(run.Call(site)));
  });
  program.CheckWorks();
}

TEST(GpuRunTest, ADroppedRunFailsTheOthersAtOnceAndTheNextRunWorks) {
  OnEachMesh([](Mesh& mesh) {
    for (const Terms& terms : {Terms{Order::kUniform}, {Order::kOpen, /*watched=*/true}}) {
      Program program = TwoSums(mesh, terms);
      program.WarmUp();
      for (int calls : {0, 1, 2}) CheckDropFailsTheOthers(program, calls);
    }
  });
}

TEST(GpuRunTest, ALaunchThatFailsOnOneRankFailsAllAtOnceAndTheNextRunWorks) {
  OnEachMesh([](Mesh& mesh) {
    for (const Terms& terms : {Terms{Order::kUniform}, {Order::kOpen, /*watched=*/true}}) {
      Program program = TwoSums(mesh, terms);
      program.WarmUp();
      OnThreads(kDevices, [&](int rank) {
        launches_fail = rank == 1;
        EXPECT_TRUE(Fails(program.Open(rank).Complete(), kFailed, "LaunchKernelEx"));
        launches_fail = false;
      });
      program.CheckWorks();
    }
  });
}

TEST(GpuRunTest, AHandlersOwnErrorIsThatOfEveryRank) {
  OnEachMesh([](Mesh& mesh) {
    Program program = TwoSums(mesh);
    program.WarmUp();
    for (int calls : {0, 1}) {
      OnThreads(kDevices, [&](int rank) {
        DeviceRun run = program.Open(rank);
        if (rank == 1 && calls) EXPECT_TRUE(IsOk(run.Call(0)));
        const Status status = rank == 1 ? run.Fail({kUsage, "too short"}) : run.Complete();
        EXPECT_TRUE(Fails(status, kUsage, "too short"));
      });
      program.CheckWorks();
    }
  });
}

// A late rank could not launch its part of a collective of XLA's while the driver frees.
TEST(GpuRunTest, WhatAFailedRunLeftIsFreedOnlyWhenAllRanksAreInTheNext) {
  OnMeshes({1, 2}, [](Mesh& mesh) {
    Program program = TwoSums(mesh);
    program.WarmUp();
    const Holdings before = CountHoldings();
    OnThreads(kDevices, [&](int rank) {
      launches_fail = rank == 1;
      EXPECT_FALSE(program.Open(rank).Complete().ok());
      launches_fail = false;
    });
    OnThreads(kDevices, [&](int rank) {
      if (rank == 1) {
        std::this_thread::sleep_for(200ms);
        EXPECT_EQ(CountHoldings(), before);
      }
      EXPECT_TRUE(IsOk(program.Open(rank).Complete()));
    });
    EXPECT_EQ(CountHoldings(), before);
  });
}

TEST(GpuRunTest, AProgramsFirstRunMayBeDropped) {
  Mesh mesh(/*processes=*/1);
  for (int calls : {0, 1}) {
    Program program = TwoSums(mesh);
    CheckDropFailsTheOthers(program, calls);
  }
}

TEST(GpuRunTest, OtherProcessesHearOfAFirstRunThatIsDropped) {
  Mesh mesh(/*processes=*/kDevices);
  TwoSums(mesh).CheckWorks();
  for (int calls : {0, 1}) {
    Program program = TwoSums(mesh);
    program.id_gap = 0;
    CheckDropFailsTheOthers(program, calls);
  }
}

TEST(GpuRunTest, ARunThatIsDroppedBeforeItsSitesAreSetUpFailsTheOthers) {
  OnMeshes({1, 2, kDevices}, [](Mesh& mesh) {
    Program program = TwoSums(mesh);
    program.WarmUp();
    for (const bool before_the_others_begin : {true, false}) {
      if (before_the_others_begin) program.Prepare(1);
      OnThreads(kDevices, [&](int rank) {
        if (rank != 1) {
          EXPECT_TRUE(
              Fails(program.Open(rank).Complete(), kAborted, "left its run before jit(step)"));
        } else if (!before_the_others_begin) {
          std::this_thread::sleep_for(50ms);
          program.Prepare(1);
        }
      });
      program.CheckWorks();
    }
  });
}

void CheckSkippedRunsAreNotPaired(bool from_the_first) {
  OnEachMesh([&](Mesh& mesh) {
    if (from_the_first && mesh.processes == 1) return;  // XLA skips a run in a whole process.
    Program program = TwoSums(mesh);
    if (from_the_first) {
      program.id_gap = 0;
    } else {
      program.CheckWorks();
    }
    for (int skipped : {1, 2}) {
      OnThreads(kDevices, [&](int rank) {
        for (int run = 0; run < skipped; ++run) {
          if (rank == 3) {
            program.Skip(rank);
          } else {
            EXPECT_TRUE(
                Blames(program.Open(rank).Complete(), kMismatch, "this run failed on rank 3", {3}));
          }
        }
        EXPECT_TRUE(IsOk(program.Open(rank).Complete()));
      });
    }
  });
}

TEST(GpuRunTest, ARankThatSkippedARunIsNeverPairedWithIt) { CheckSkippedRunsAreNotPaired(false); }
TEST(GpuRunTest, ARankThatSkippedTheFirstRunIsNeverPairedWithIt) {
  CheckSkippedRunsAreNotPaired(true);
}

// Rank 2 makes `calls` calls, and the next only when the others have given up.
void CheckLateRankIsNamed(const Terms& terms, int calls, const char* part) {
  OnEachMesh([&](Mesh& mesh) {
    Program program = TwoSums(mesh, terms);
    program.WarmUp();
    SetMeshTimeout(1);
    std::latch raised(kDevices);
    OnThreads(kDevices, [&](int rank) {
      DeviceRun run = program.Open(rank);
      for (int site = 0; site < calls; ++site) EXPECT_TRUE(IsOk(run.Call(site)));
      if (rank == 2) raised.arrive_and_wait();
      Status status = run.Call(calls);
      if (status.ok()) status = run.Judge();
      EXPECT_TRUE(Blames(status, kTimeout, part, {2}));
      if (rank != 2) raised.count_down();
    });
    SetMeshTimeout(600);
    program.CheckWorks();
  });
}

TEST(GpuRunTest, ARankThatIsLateForARunIsNamed) {
  CheckLateRankIsNamed({Order::kUniform}, 0, "waited 1 s for rank 2");
}

TEST(GpuRunTest, ARankThatAKernelWaitsForIsNamed) {
  CheckLateRankIsNamed({Order::kUniform, /*watched=*/true}, 1,
                       "has waited 1 s for rank 2 in allreduce uint32[4] (a.py:2)");
}

TEST(GpuRunTest, ARankThatIsLateForAnUnwatchedCallIsNamed) {
  CheckLateRankIsNamed({Order::kUniform}, 1, "waited 1 s for rank 2");
}

TEST(GpuRunTest, AKernelsRefusalRaisesFromJudgeOnEveryRankAndTheNextRunWorks) {
  OnEachMesh([](Mesh& mesh) {
    // With rows, only the group of ranks 2 and 3 refuses.
    for (const auto& [groups, size] : {std::pair(All(), 4), {Rows(), 2}}) {
      Program program(mesh, {Order::kUniform},
                      {{Alltoallv(size, size + 1), groups}, {Allreduce(size), groups}});
      for (int turn = 0; turn < 3; ++turn) {
        OnThreads(kDevices, [&](int rank) {
          DeviceRun run = program.Open(rank);
          EXPECT_TRUE(IsOk(run.Call(0, rank == 3 ? 3 : 1)));
          EXPECT_TRUE(IsOk(run.Call(1)));
          EXPECT_TRUE(Fails(run.Judge(), kCapacity,
                            Cat("receives ", size + 2, " rows, but its capacity is ", size + 1)));
        });
        program.CheckWorks();
      }
    }
  });
}

TEST(GpuRunTest, ARefusalThatCannotWaitStopsEveryGroupAtTheSameCall) {
  OnEachMesh([](Mesh& mesh) {
    Program program(mesh, {Order::kUniform, /*watched=*/true},
                    {{Alltoallv(2, 3), Rows()}, {Allreduce(2), Columns()}});
    for (int turn = 0; turn < 3; ++turn) {
      OnThreads(kDevices, [&](int rank) {
        EXPECT_TRUE(
            Fails(program.Open(rank).Call(0, rank == 3 ? 3 : 1), kCapacity, "receives 4 rows"));
      });
      program.CheckWorks();
    }
  });
}

TEST(GpuRunTest, InALoopARefusalRaisesFromItsCall) {
  OnEachMesh([](Mesh& mesh) {
    Program program(mesh, {.order = Order::kCompared, .loops = true}, {{Alltoallv(4, 4), All()}});
    program.WarmUp();
    OnThreads(kDevices, [&](int rank) {
      EXPECT_TRUE(
          Blames(program.Open(rank).Call(0, rank == 1 ? -1 : 1), kUsage, "a negative count", {1}));
    });
    program.CheckWorks();
  });
}

TEST(GpuRunTest, RanksAtDifferentSitesRaiseAndTheNextRunWorks) {
  OnEachMesh([](Mesh& mesh) {
    for (const Order order : {Order::kCompared, Order::kOpen}) {
      Program program = TwoSums(mesh, {order});
      program.WarmUp();
      OnThreads(kDevices, [&](int rank) {
        DeviceRun run = program.Open(rank);
        Status status = run.Call(rank == 3);
        if (status.ok()) status = run.Judge();
        EXPECT_TRUE(Blames(status, kMismatch, "wait at different calls", {3}));
        EXPECT_TRUE(Fails(status, kMismatch, "a.py:2"));
      });
      program.CheckWorks();
    }
  });
}

TEST(GpuRunTest, ARankThatMakesTooFewCallsIsFoundByItsKernels) {
  OnEachMesh([](Mesh& mesh) {
    Program program = TwoSums(mesh, {Order::kCompared});
    program.WarmUp();
    OnThreads(kDevices, [&](int rank) {
      DeviceRun run = program.Open(rank);
      EXPECT_TRUE(Blames(rank == 0 && run.Call(0).ok() ? run.Judge() : run.Complete(), kMismatch,
                         "the end of the program", {0}));
    });
    program.CheckWorks();
  });
}

TEST(GpuRunTest, RanksThatWaitInDifferentGroupsRaiseBeforeTheTimeout) {
  OnEachMesh([](Mesh& mesh) {
    // From one line, as in a helper that is given the axis, the two calls read alike.
    for (const char* source : {"a.py:2", "a.py:1"}) {
      Program program(mesh, {Order::kOpen},
                      {{Allreduce(2), Rows()}, {Allreduce(2, 4, source), Columns()}});
      program.WarmUp();
      // Rank 0 waits for 1, which waits for 3, which waits for 2, which waits for 0.
      OnThreads(kDevices, [&](int rank) {
        const Status status = program.Open(rank).Call(rank == 1 || rank == 2);
        EXPECT_TRUE(Fails(status, kMismatch, "wait at different calls"));
        for (const Partition* groups : {Rows(), Columns()}) {
          EXPECT_TRUE(Fails(status, kMismatch, " on " + groups->group(0).name));
        }
      });
      program.CheckWorks();
    }
  });
}

TEST(GpuRunTest, NoRankPassesAGateIfOneHasSkippedACall) {
  OnEachMesh([](Mesh& mesh) {
    for (const Order order : {Order::kCompared, Order::kOpen}) {
      for (const Partition* groups : {All(), Rows()}) {
        Program program(mesh, {order}, {{Allreduce(groups == All() ? 4 : 2), groups}});
        program.AddGate(nullptr);
        for (const bool skips : {false, false, true, false}) {
          OnThreads(kDevices, [&](int rank) {
            DeviceRun run = program.Open(rank);
            Status status = skips && rank == 1 ? Status() : run.Call(0);
            if (status.ok()) status = run.Pass(0);
            if (skips) {
              EXPECT_TRUE(Fails(status, kMismatch, "wait at different calls"));
            } else {
              EXPECT_TRUE(IsOk(status));
              EXPECT_TRUE(IsOk(run.Judge()));
            }
          });
        }
      }
    }
  });
}

TEST(GpuRunTest, AGateInALoopLetsAllItsRanksThroughOrNone) {
  OnEachMesh([](Mesh& mesh) {
    Program program(mesh, {.order = Order::kCompared, .loops = true}, {{Alltoallv(2, 3), Rows()}});
    program.AddGate(Rows());
    program.AddGate(Columns());
    for (int turn = 0; turn < 8; ++turn) {
      const int gate = turn % 2;
      int passes[kDevices] = {};
      OnThreads(kDevices, [&](int rank) {
        DeviceRun run = program.Open(rank);
        Status status;
        while (status.ok()) {
          status = run.Call(0, rank == 3 && passes[rank] == 2 ? 3 : 1);
          if (status.ok()) status = run.Pass(gate);
          passes[rank] += status.ok();
        }
        EXPECT_TRUE(Fails(status, kCapacity, "receives 4 rows"));
      });
      EXPECT_EQ(passes[3], 2);
      EXPECT_EQ(passes[0], passes[gate ? 2 : 1]);
      EXPECT_EQ(passes[3], passes[gate ? 1 : 2]);
    }
    program.CheckWorks();
  });
}

TEST(GpuRunTest, ACommunicatorsVerdictWaitsForJudgeIfAllRanksHaveAsManyCallsLeft) {
  OnGpuCommunicator([](Communicator& comm, gpu::Program& program, const auto& open) {
    program.calls = 2;
    DeviceRun run = open();
    EXPECT_TRUE(IsOk(run.Call(0, comm.rank() == 1 ? 2 : 1)));
    EXPECT_TRUE(IsOk(run.Call(1)));
    EXPECT_TRUE(
        Fails(run.Judge(), kCapacity, "call 1 on 'gpus' (a.py:9): alltoallv: rank 0 receives 4"));
  });
}

TEST(GpuRunTest, ACommunicatorsVerdictComesAtOnceIfSomeRankMayGoOnDifferently) {
  OnGpuCommunicator([](Communicator& comm, gpu::Program& program, const auto& open) {
    for (const int calls : {0, comm.rank() == 2 ? 0 : 2, comm.rank() == 2 ? 3 : 2}) {
      program.calls = calls;
      EXPECT_TRUE(
          Fails(open().Call(0, comm.rank() == 1 ? 2 : 1), kCapacity, "rank 0 receives 4 rows"));
    }
  });
}

TEST(GpuRunTest, ADeferredVerdictIsNotLeftForTheNextRun) {
  OnGpuCommunicator([](Communicator& comm, gpu::Program& program, const auto& open) {
    program.calls = 2;
    EXPECT_TRUE(IsOk(open().Call(0, 2)));
    // It also comes before the error of a later call.
    DeviceRun run = open();
    EXPECT_TRUE(IsOk(run.Call(0, 3)));
    EXPECT_TRUE(Fails(run.Call(comm.rank() == 0), kCapacity, "rank 0 receives 9 rows"));
  });
}

}  // namespace
}  // namespace jaxcoll::testing
