// Meshes and communicators of fake GPUs, with a thread for each device.
#pragma once

#include "control/mesh/meetings.h"
#include "control/processes/rendezvous.h"
#include "core/immortal.h"
#include "expect.h"
#include "gpu_programs.h"
#include "groups.h"
#include "runtime/world.h"

namespace jaxcoll::testing {

constexpr int kDevices = 4;

inline const Partition* Groups(const char* name, int size, const std::vector<int64_t>& members) {
  return *Partition::Intern(name, size, members);
}
inline const Partition* All() { return Groups("'x'", 4, {0, 1, 2, 3}); }
inline const Partition* Rows() { return Groups("'rows'", 2, {0, 1, 2, 3}); }
inline const Partition* Columns() { return Groups("'columns'", 2, {0, 2, 1, 3}); }

// Stands in for JAX's key-value store.
inline Result<Communicator::Handle> JoinByKey(const JoinKey& key, int rank) {
  static std::mutex mutex;
  static std::string id;
  static int joins = 0;
  std::unique_lock lock(mutex);
  if (joins++ % kDevices == 0) id = *MakeUniqueId({});
  const std::string ours = id;
  lock.unlock();
  JAXCOLL_ASSIGN(Ticket ticket, Join(ours, key.devices.size(), rank, {}));
  const FakeDevice device(rank, 0);
  return Communicator::Create(std::move(ticket), gpu::WorldOptions(device.memory, nullptr));
}

// Devices that no test has used. Those of each of its simulated `processes` load programs and count
// their runs by themselves.
struct Mesh {
  explicit Mesh(int processes) : processes(processes) {
    // Worlds are immortal, and remember their streams.
    auto& all = Immortal<std::deque<FakeDevice>>();
    for (int rank = 0; rank < kDevices; ++rank)
      devices.push_back(&all.emplace_back(rank, all.size()));
    SetJoiner(JoinByKey);
    SetMeshTimeout(600);
  }

  const int processes;
  std::vector<FakeDevice*> devices;
};

inline void OnMeshes(std::initializer_list<int> processes, const std::function<void(Mesh&)>& body) {
  for (const int count : processes) {
    Mesh mesh(count);
    body(mesh);
  }
}

inline void OnEachMesh(const std::function<void(Mesh&)>& body) { OnMeshes({1, kDevices}, body); }

class Program {
 public:
  Program(Mesh& mesh, const Terms& terms,
          const std::vector<std::pair<Call, const Partition*>>& calls)
      : mesh_(mesh), executables_(mesh.processes) {
    std::vector<int64_t> ids, processes;
    for (int rank = 0; mesh.processes > 1 && rank < kDevices; ++rank) {
      ids.push_back(mesh.devices[rank]->ordinal);
      processes.push_back(Process(rank));
    }
    for (Executable& executable : executables_) {
      gpu::Program& program = executable.program;
      program.label = std::make_shared<const Label>(Label{"jit(step)", "a.py:1"});
      program.fingerprint = number_;
      program.terms = terms;
      program.lockstep = terms.order == Order::kUniform;
      program.mesh = *World::Mesh::Create(/*gpu=*/true, kDevices, program.label, ids, processes);
      for (const auto& [call, groups] : calls) executable.Add(call, groups);
    }
  }

  void AddGate(const Partition* groups) {
    const auto label = std::make_shared<const Label>(Label{"XLA's all-reduce", "a.py:1"});
    for (Executable& executable : executables_) executable.gates.push_back({label, groups});
  }
  gpu::Program& LoadedBy(int rank) { return executables_[Process(rank)].program; }

  // The rank's next run.
  DeviceRun Open(int rank) {
    const uint32_t salt = runs_[rank];
    return {executables_[Process(rank)], *mesh_.devices[rank], NextId(rank), salt};
  }
  // The same, if XLA fails it before it has set up any site.
  void Prepare(int rank) { gpu::Run::Open(NextId(rank), executables_[Process(rank)].program); }
  void Skip(int rank) { ++runs_[rank]; }

  void CheckWorks(int runs = 1) {
    OnThreads(kDevices, [&](int rank) {
      for (int run = 0; run < runs; ++run) EXPECT_TRUE(IsOk(Open(rank).Complete()));
    });
  }
  // After these runs, the host meets only where the terms ask for it.
  void WarmUp() { CheckWorks(2); }

  int id_gap = 10000;  // Between the processes' first run ids. 0 if they have compiled it alike.

 private:
  int Process(int rank) const { return rank * mesh_.processes / kDevices; }
  int64_t NextId(int rank) { return number_ * 100000 + Process(rank) * id_gap + runs_[rank]++; }

  static inline int64_t programs_ = 0;

  Mesh& mesh_;
  const int64_t number_ = ++programs_;
  std::deque<Executable> executables_;
  int runs_[kDevices] = {};
};

inline Program TwoSums(Mesh& mesh, const Terms& terms = {Order::kUniform}) {
  return {mesh, terms, {{Allreduce(4), All()}, {Allreduce(4, 4, "a.py:2"), All()}}};
}

inline ::testing::AssertionResult Blames(const Status& status, Code code, const std::string& part,
                                         const std::vector<int>& ranks) {
  if (status.ranks() == ranks) return Fails(status, code, part);
  return ::testing::AssertionFailure() << "other ranks are blamed: " << status.ToString();
}

// Each rank has a program of its own: an alltoallv with room for one row from each, and a sum.
inline void OnGpuCommunicator(
    const std::function<void(Communicator&, gpu::Program&, std::function<DeviceRun()>)>& body) {
  OnThreadRanks(Layout::Of(3), [&](Communicator& parent) {
    FakeDevice device(parent.rank(), 0);
    const Result<Communicator::Handle> comm = OnGpus(parent, device, "auto");
    EXPECT_TRUE(IsOk(comm));
    EXPECT_EQ((*comm)->transport_name(), "direct");
    Executable executable;
    executable.Add(Alltoallv(3, 3));
    executable.Add(Allreduce(3));
    uint32_t runs = 0;
    const auto open = [&] { return ++runs, DeviceRun(executable, device, runs, runs, *comm); };
    body(**comm, executable.program, open);
    EXPECT_TRUE(IsOk(open().Complete()));
    (*comm)->Close();
  });
}

}  // namespace jaxcoll::testing
