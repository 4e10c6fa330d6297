// One device's part in one run of a GPU program. A run on a mesh agrees once, at its first call.
// Every run is judged once, at its end, so that no result of a failed call can be read. Only a
// program with `late_errors` leaves that to its teams' next call.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "control/launch.h"
#include "runtime/gpu/site.h"
#include "runtime/world.h"

namespace jaxcoll::gpu {

// Where a handler runs.
struct Execution {
  int64_t run;
  int ordinal;
  void* stream;
  const uint32_t* position;  // On the device.
};

// For a team of all GPUs of a mesh. Its GPU is that of `stream`, or if that is null, of the memory.
Team::Options WorldOptions(const void* xla_memory, void* stream);

// A loaded program. Its devices share it.
struct Program {
  std::shared_ptr<const Label> label;  // Its name and its first call's line.
  int64_t fingerprint = 0;             // Of what it computes. Equal in all processes.
  Terms terms;
  bool lockstep = false;  // Whether all devices are sure to reach the same calls.
  bool late_errors = false;
  // How many calls it makes, if they are sure to be that many collectives of one communicator.
  int64_t calls = 0;
  std::optional<World::Mesh> mesh;

  struct Device {
    World* world = nullptr;
    RunTally* tally = nullptr;       // As in World::Claim.
    std::atomic<int64_t> runs = 0;   // That ended well. Publishes only its own value.
    std::atomic<int64_t> calls = 0;  // That the host made in the last of those. Likewise.
  };
  std::atomic<int64_t> sites = 0;  // Publishes only its own value.
  std::mutex mutex;
  std::map<int, Device> devices;  // By ordinal.
};

// Where the hosts meet before a collective of XLA's. jaxcoll/_lowering/hlo/gpu_gates.py says why.
struct Gate {
  std::shared_ptr<const Label> label;
  // In a branch or a loop, the devices that meet. Else null: all meet, and judge the run so far.
  const Partition* groups = nullptr;
};

// It belongs to the thread that runs the device's program. An error has failed the whole run.
class Run {
 public:
  // Before any of the run's work. The run ends when the last result is dropped: if it has not been
  // judged by then, something else has failed it.
  static std::shared_ptr<Run> Open(int64_t id, Program& program);
  // Of this thread.
  static Result<std::shared_ptr<Run>> Find(int64_t id);

  Run(int64_t id, Program& program) : id_(id), program_(&program), terms_(program.terms) {}
  ~Run();

  // For each site on a mesh that does not stay aloof, before the first call, with a way to learn
  // its buffers.
  Status Enlist(CallSite& site, int ordinal, const std::function<Result<Request>()>& decode);

  void Enlist(const Gate& gate);

  Status Pass(const Gate& gate, const Execution& execution);
  Status CallOnMesh(CallSite& site, const Execution& execution, Request& request);
  // Before captured calls: queues a write of the number by which they find the site's group.
  Status Bind(CallSite& site, const Execution& execution, uint32_t* handle);
  // A `refusal` is as for Team::Run.
  Status CallOn(Communicator::Handle communicator, CallSite& site, const Execution& execution,
                Request& request, Status refusal);
  Status Judge(const Execution& execution);

  // For an error that the other ranks may know nothing of.
  Status Fail(const Status& cause) { return Fail({cause, /*usable=*/false}); }
  bool failed() const { return failed_; }

 private:
  struct Group {
    GroupKey key;
    std::vector<Request> shared;  // The calls whose buffers other processes use.
    Team* team = nullptr;
  };

  void Locate(int ordinal);
  Status Fail(const Outcome& outcome);
  void EndWorld(const Status& cause) const;
  Outcome Begin(const Execution& execution, const std::shared_ptr<const Label>& label);
  Outcome Spread(const Status& verdict, const Request& request);
  Status MarkAll(void* stream) const;
  Outcome Finish(const std::shared_ptr<const Label>& label, void* stream, bool postpones = false);
  Result<Team*> TeamOf(const CallSite& site, const Execution& execution);
  Outcome Settle(Team& team, void* stream, bool meets = false) const;
  Outcome SettleCommunicator(bool postpones = false);
  // Whether all ranks raise the same errors.
  bool united() const;
  const std::string* name() const;

  const int64_t id_;
  Program* program_;
  Terms terms_;
  Program::Device* device_ = nullptr;
  bool young_ = false;
  bool may_raise_ = false;
  bool judged_ = false, failed_ = false;

  World* world_ = nullptr;  // Once it has this run's turn.
  Team* all_ = nullptr;
  bool begun_ = false;
  std::vector<Group> groups_, gates_;
  Status withheld_;  // A verdict that the other groups hear of at the end.
  int64_t withheld_at_ = INT64_MAX;

  // The point that the judge awaits comes right after the last call, if that is known. What follows
  // it, such as an optimizer's step, then hides the time that Python needs to start the next run.
  int64_t marked_at_ = -1;  // The number of calls before that point.
  bool captures_ = false;

  Communicator::Handle unsettled_;  // The one whose calls await their verdict.
  void* stream_ = nullptr;
  int64_t calls_ = 0;
};

}  // namespace jaxcoll::gpu
