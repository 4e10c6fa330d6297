// The memory that processes map of each other's fake GPUs.
#include "transport/direct/peer_memory/peer_memory.h"

#include <csignal>
#include <filesystem>

#include "core/wire.h"
#include "expect.h"
#include "fake_kernels.h"
#include "gpu_programs.h"
#include "groups.h"
#include "idle_nccl.h"
#include "transport/nccl/api.h"

namespace jaxcoll::testing {
namespace {

constexpr int kRanks = 3;

void OnProcesses(const std::function<void(Communicator&)>& body) {
  InstallFakeGpus();
  OnProcessRanks(Layout::Of(kRanks), body);
}

int CountDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

// One rank's view, with its context current.
struct Mapper {
  // Lists the chunks that hold the buffer, and writes in it whose and which it is.
  void Add(std::byte* buffer, int64_t bytes, char mark) {
    EXPECT_TRUE(direct::Exports::Of(gpu).Add(buffer, bytes));
    std::fill_n(reinterpret_cast<char*>(buffer), bytes, mark + peers.rank());
  }

  void TradeNews() {
    for (int peer = 0; peer < kRanks; ++peer) EXPECT_TRUE(IsOk(memory->SendNews(peer)));
    EXPECT_TRUE(IsOk(peers.Share({})));
    EXPECT_TRUE(IsOk(memory->ReadNews(device.stream.get())));
    EXPECT_TRUE(IsOk(peers.Share({})));  // Or a slow rank would read the next news too.
  }

  // What a kernel here reads at each peer's own `buffer`: its mark, or '-' if it has no window.
  void CheckSees(const std::byte* buffer, int64_t bytes, char mark) {
    const auto addresses = wire::Share(peers, reinterpret_cast<uintptr_t>(buffer));
    EXPECT_TRUE(IsOk(addresses));
    for (int peer = 0; peer < kRanks; ++peer) {
      if (peer == peers.rank()) continue;
      const char* const here = Translate(*memory->mailbox(peers.rank()), peer, (*addresses)[peer]);
      EXPECT_EQ(here ? std::string(here, bytes) : "-",
                mark == '-' ? "-" : std::string(bytes, mark + peer));
    }
    EXPECT_TRUE(IsOk(peers.Share({})));
  }

  Peers& peers;
  FakeDevice device{peers.rank(), 0};
  cuda::Gpu& gpu = FakeGpu(peers.rank());
  cuda::ScopedContext scope{gpu.context()};
  std::unique_ptr<direct::PeerMemory> memory;
};

void OnMappers(const std::function<void(Mapper&)>& body) {
  OnProcesses([&](Communicator& comm) {
    WithPeers(comm, [&](Peers& peers) {
      Mapper mapper = {peers};
      auto made = direct::PeerMemory::Create(peers, mapper.gpu, mapper.device.memory);
      EXPECT_TRUE(IsOk(made));
      mapper.memory = std::move(*made);
      EXPECT_TRUE(mapper.memory->spans());
      body(mapper);
    });
  });
}

TEST(PeerMemoryTest, AnExportedChunkGetsAWindowAtItsShift) {
  OnMappers([](Mapper& mapper) {
    // Another place in its range for each rank.
    Pool pool(mapper.peers.rank(), kRanks), unused(mapper.peers.rank());
    std::byte* const buffer = pool.Map(mapper.peers.rank()) + 4096 + mapper.peers.rank();
    mapper.Add(buffer, 8, 'a');
    mapper.CheckSees(buffer, 8, '-');
    mapper.TradeNews();
    mapper.CheckSees(buffer, 8, 'a');
    mapper.CheckSees(unused.Map(0), 8, '-');
    mapper.Add(buffer + 8, 8, 'd');
    for (int peer = 0; peer < kRanks; ++peer) EXPECT_TRUE(!mapper.memory->HasNews(peer));
    mapper.CheckSees(buffer + 8, 8, 'd');
  });
}

TEST(PeerMemoryTest, ABufferMayLieAcrossTheChunksOfAGrowingPool) {
  OnMappers([](Mapper& mapper) {
    Pool pool(mapper.peers.rank(), 3);
    std::byte* const first = pool.Map(0);
    mapper.Add(first, 8, 'a');
    mapper.TradeNews();
    const Holdings before = CountHoldings();
    std::byte* const across = pool.Map(1) - 8;
    mapper.Add(across, 16, 'd');
    mapper.TradeNews();
    mapper.CheckSees(first, 8, 'a');
    mapper.CheckSees(across, 16, 'd');
    EXPECT_EQ(CountHoldings().ranges, before.ranges);
    EXPECT_EQ(CountHoldings().mappings, before.mappings + kRanks);
  });
}

TEST(PeerMemoryTest, AFreedChunkIsUnmappedAndItsAddressesMayBeUsedAgain) {
  OnMappers([](Mapper& mapper) {
    Pool pool(mapper.peers.rank()), other(mapper.peers.rank());
    std::byte* const buffer = pool.Map(0);
    mapper.Add(buffer, 8, 'a');
    mapper.TradeNews();
    mapper.CheckSees(buffer, 8, 'a');
    const Holdings before = CountHoldings();

    pool.Unmap(0);
    mapper.Add(pool.Map(0), 8, 'd');
    mapper.TradeNews();
    mapper.CheckSees(buffer, 8, 'd');
    EXPECT_TRUE(CountHoldings() == before);

    // A rank learns of a freed chunk when it finds a new one.
    pool.Unmap(0);
    mapper.Add(other.Map(0), 8, 'g');
    mapper.TradeNews();
    mapper.CheckSees(buffer, 8, '-');
    EXPECT_TRUE(CountHoldings() == before);
  });
}

Status Sum(const Communicator::Handle& comm, FakeDevice& device, uint32_t salt) {
  Executable executable;
  executable.Add(Allreduce(kRanks, ManyWords(kRanks)));
  return DeviceRun(executable, device, salt, salt, comm).Complete();
}

TEST(PeerMemoryTest, ClosingReleasesEveryMappingAndDescriptor) {
  OnProcesses([](Communicator& parent) {
    FakeDevice device(parent.rank(), 0);
    const Holdings holdings = CountHoldings();
    const int descriptors = CountDescriptors();
    {
      const Result<Communicator::Handle> comm = OnGpus(parent, device, "auto");
      EXPECT_TRUE(IsOk(comm));
      EXPECT_EQ((*comm)->transport_name(), "direct");
      EXPECT_TRUE(IsOk(Sum(*comm, device, 1)));
      // Every mailbox, and the peers' pools.
      EXPECT_EQ(CountHoldings().mappings, holdings.mappings + 2 * kRanks - 1);
      // An operand outside the pool goes through a copy.
      device.operands_in_pool = parent.rank() != 1;
      EXPECT_TRUE(IsOk(Sum(*comm, device, 2)));
      (*comm)->Close();
      EXPECT_TRUE(CountHoldings() == holdings);
    }
    EXPECT_EQ(CountDescriptors(), descriptors);
  });
}

TEST(PeerMemoryTest, AKilledRankIsNamedAndTheSurvivorsReleaseItsMemory) {
  InstallFakeGpus();
  ProcessRanks ranks(Layout::Of(kRanks), [](Communicator& parent) {
    FakeDevice device(parent.rank(), 0);
    const Holdings holdings = CountHoldings();
    const Result<Communicator::Handle> comm = OnGpus(parent, device, "direct");
    EXPECT_TRUE(IsOk(comm));
    EXPECT_TRUE(IsOk(Sum(*comm, device, 1)));
    // The barrier may already report the death.
    (void)parent.Barrier("");
    if (parent.rank() == 2) std::raise(SIGKILL);
    const Status status = Sum(*comm, device, 2);
    EXPECT_TRUE(Fails(status, Code::kPeerLost, "rank 2"));
    EXPECT_EQ(status.ranks(), std::vector{2});
    (*comm)->Close();
    EXPECT_TRUE(CountHoldings() == holdings);
  });
  for (int rank : {0, 1}) EXPECT_TRUE(ranks.Wait(rank) == 0);
}

TEST(PeerMemoryTest, AMeshOfProcessesSumsOperandsInAndOutsideThePool) {
  OnProcesses([](Communicator& parent) {
    FakeDevice device(parent.rank(), 0);
    SetJoiner([&](const JoinKey&, int rank) {
      return parent.Split(0, rank, gpu::WorldOptions(device.memory, nullptr), "");
    });
    const std::vector<int64_t> ranks = {0, 1, 2};
    Executable executable;
    gpu::Program& program = executable.program;
    program.label = std::make_shared<const Label>(Label{"jit(step)", "a.py:1"});
    program.terms = {Order::kUniform};
    program.mesh = *World::Mesh::Create(/*gpu=*/true, kRanks, program.label, ranks, ranks);
    executable.Add(Allreduce(kRanks, ManyWords(kRanks)), *Partition::Intern("'x'", kRanks, ranks));
    for (int id = 0; id < 2 * kRanks; ++id) {
      device.operands_in_pool = id != 2 * parent.rank() + 1;
      EXPECT_TRUE(IsOk(DeviceRun(executable, device, id, id).Complete()));
    }
    EXPECT_TRUE(IsOk(parent.Barrier("")));
    World::CloseAll();
  });
}

void CheckOnlyNcclServes(Communicator& parent, FakeDevice& device, const char* reason) {
  InstallIdleNccl();
  const Holdings holdings = CountHoldings();
  const Status refused = OnGpus(parent, device, "direct").status();
  EXPECT_TRUE(Fails(refused, Code::kUsage, "transport='direct' cannot serve 'gpus'"));
  EXPECT_TRUE(Fails(refused, Code::kUsage, reason));
  const Result<Communicator::Handle> comm = OnGpus(parent, device, "auto");
  EXPECT_TRUE(IsOk(comm));
  EXPECT_EQ((*comm)->transport_name(), "nccl");
  EXPECT_EQ(CountHoldings().mappings, holdings.mappings);
  (*comm)->Close();
}

TEST(PeerMemoryTest, MemoryThatOneRankCannotExportLeavesAllWithNccl) {
  OnProcesses([](Communicator& parent) {
    FakeDevice device(parent.rank(), 0, /*exportable=*/parent.rank() != 1);
    CheckOnlyNcclServes(parent, device, "cannot map XLA's memory");
  });
}

TEST(PeerMemoryTest, MemoryThatOneRankCannotImportLeavesAllWithNccl) {
  OnProcesses([](Communicator& parent) {
    FakeDevice device(parent.rank(), 0);
    if (parent.rank() == 2)
      cuda::driver().MemImportFromShareableHandle = [](uint64_t*, intptr_t, int) { return 1; };
    CheckOnlyNcclServes(parent, device, "cuMemImportFromShareableHandle failed");
  });
}

}  // namespace
}  // namespace jaxcoll::testing
