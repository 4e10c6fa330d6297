// One device's place among the devices of mesh programs: a team of them all, in which each run
// begins and ends, and a team for each of its groups. A mesh cannot shrink, so once they have ended
// and a run has raised that, the next run joins afresh.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <semaphore>
#include <span>
#include <string>
#include <vector>

#include "control/mesh/meeting.h"
#include "runtime/communicator.h"
#include "runtime/run_counts.h"

namespace jaxcoll {

// The groups of a mesh that a call uses.
struct GroupKey {
  const Partition* partition;
  std::string transport;
  auto operator<=>(const GroupKey&) const = default;
};

// A mesh that spans processes. Equal in all of them.
struct JoinKey {
  bool gpu;
  std::vector<int64_t> devices;  // JAX's ids, by rank.
  auto operator<=>(const JoinKey&) const = default;
};

// Makes the rank's team of all its devices, and blocks until the others have too. Python knows how
// they find each other. Any thread may set it.
using Joiner = std::function<Result<Communicator::Handle>(const JoinKey&, int rank)>;
void SetJoiner(Joiner joiner);

// For a team that only confers.
Result<std::unique_ptr<Transport>> NoTransport(Peers&, int hosts, History&);

// Immortal. Except as noted, only the run that has its turn may call it.
class World {
 public:
  using MakeTransport = decltype(Team::Options::make_transport);

  // A program's devices.
  struct Mesh {
    static Result<Mesh> Create(bool gpu, int positions, std::shared_ptr<const Label> label,
                               std::vector<int64_t> devices, std::vector<int64_t> processes);

    bool gpu;
    Site site;  // Where those of one process meet.
    // By position, if they are in several: JAX's id of the device, and the index of its process.
    std::vector<int64_t> devices, processes;
  };

  // What the devices compare as a run begins.
  struct Claim {
    int64_t fingerprint;
    int64_t run;
    RunTally*& tally;  // The loaded program keeps it for each device. Null at first.
    bool& young;       // Set if it is on any device.
    // If XLA pairs its own collectives by `run`: for each device, one that must have the same.
    std::span<const int64_t> partners = {};
  };

  // All the run's devices call it. Any thread.
  static Result<World*> Find(const Mesh& mesh, int64_t run, int ordinal, int position);
  // The one that an earlier program has found, if the mesh spans processes. Else null. Any thread.
  static World* Known(const Mesh& mesh, int ordinal);
  // Says farewell to other processes, as this one exits. Any thread.
  static void CloseAll();
  // For a team of all devices of a mesh. `set_up` gives no transport.
  static Team::Options OptionsFor(bool gpu, MakeTransport set_up);

  World(const Mesh& mesh, int ordinal, int position);

  std::binary_semaphore turn{1};

  int position() const { return position_; }
  bool spans() const { return !devices_.empty(); }
  // Whether some process has several of the devices.
  bool crowded() const { return crowded_; }

  // The team of all devices, as a run begins. If it is null, the run must join.
  Team* Resume();
  // Blocks for the other devices, and then closes the old teams. Devices of several processes do
  // without `options`.
  Result<Team*> Join(const Mesh& mesh, int64_t run, const Team::Options& options = {});
  // All devices leave their groups' verdicts to the next run, which begins with TakePostponed.
  void Postpone() { postponed_ = true; }
  // The first failure that any device has yet to report, on all devices.
  Outcome TakePostponed(const std::shared_ptr<const Label>& label, const std::string* name);
  // That the ranks are in the same run of the same program. `name` is as for Team::Confer.
  Outcome Agree(const Claim& claim, const std::shared_ptr<const Label>& label,
                const std::string* name);
  // Blocks for all devices if it has to set the team up.
  Result<Team*> Group(const GroupKey& key, Team::Device device, const MakeTransport& transport);

  // For a run that raises `cause`, or another error. Ends all teams on all devices. Any thread.
  void End(const Status& cause);

 private:
  Result<Communicator::Handle> JoinInProcess(const Mesh& mesh, int64_t run,
                                             const Team::Options& options) const;
  void Close(processes::Departure how);

  const std::vector<int64_t> devices_, processes_;
  const int ordinal_, position_;
  const bool crowded_;
  std::map<const Partition*, std::shared_ptr<History>> histories_;
  RunTallies tallies_;
  uint32_t mix_ups_ = 0;  // As in RunTally.
  bool postponed_ = false;

  std::mutex mutex_;  // For changing these, and for reading them out of turn.
  Communicator::Handle team_;
  std::map<GroupKey, Communicator::Handle> groups_;
  bool raised_ = false;
};

}  // namespace jaxcoll
