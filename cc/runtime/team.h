// One rank of a group: a control channel, a transport, a failure state and a deadline. Every call
// of a communicator or of a GPU mesh goes through one. Any thread: calls run one at a time.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "control/history.h"
#include "control/processes/process_channel.h"
#include "core/queue.h"
#include "core/transport.h"

namespace jaxcoll {

class Team {
 public:
  struct Device {
    bool gpu = false;
    int ordinal = 0;  // As XLA tells a handler.
    bool operator==(const Device&) const = default;
  };

  struct Options {
    std::string name;  // As it reads in messages: "'world'".
    Device device;
    processes::Patience patience;
    // It may give null, for a team that only confers.
    std::function<Result<std::unique_ptr<Transport>>(Peers&, int hosts, History&)> make_transport;
    std::shared_ptr<History> history;  // A new one if null.
    bool of_mesh = false;              // Its user can neither shrink it nor make another.
    // All devices of the mesh that this is a group of. Each ends when the other does.
    std::shared_ptr<Team> world;
  };

  Team(std::unique_ptr<processes::Member> member, Options options);

  int rank() const { return channel_.rank(); }
  int size() const { return channel_.size(); }
  const Options& options() const { return options_; }
  const std::string& transport_name() const { return transport_name_; }
  processes::Member& member() const { return channel_.member(); }

  // A `refusal` is an error that this rank has already found. Its partners raise it too.
  Outcome Run(Request& request, const Terms& terms = {}, Status refusal = {});

  // One round that nobody judges, and that the history leaves out: every rank's proposal. Messages
  // call the team `name`, if that is given. `slack` is added to the timeout.
  Result<std::vector<Proposal>> Confer(Proposal mine, const std::string* name = nullptr,
                                       processes::Duration slack = {});

  // GPU only. An error from `body` ends the team.
  Status WithQueue(const std::function<Status(Queue&, Peers&)>& body);
  // GPU only. Waits for the queue's last mark, and gives the verdict on the calls before it.
  Outcome Await();
  // In place of Await. The team's next call then waits, and fails on all its ranks if need be.
  void Postpone() { postponed_ = true; }
  // That verdict, if nothing has taken it yet.
  Outcome TakePostponed();

  // Catches up on the work that has left the host, as it soon does by itself.
  void Inspect();
  // Fails what is pending on all ranks.
  void Abort();

 protected:
  Status SetUp();
  // Only a resync has no `origin`. It alone runs when the ranks are out of step.
  Outcome Call(const std::shared_ptr<const Label>& label, std::optional<Origin> origin,
               const std::function<Outcome(int64_t number)>& body);
  // What a call must be refused for: a postponed verdict comes before the call's `own` error.
  Status RefusalOf(Status own);
  // Takes `call_mutex_`, after ending a call that another thread has in progress.
  std::unique_lock<std::mutex> Interrupt(processes::Departure how);
  // Needs `call_mutex_`.
  void Leave(processes::Departure how);

  const Options options_;
  std::mutex call_mutex_;
  processes::ProcessChannel channel_;
  bool closed_ = false;

 private:
  Status End(const Status& failure);
  Status EndIn(std::string_view where, const Status& failure);
  Outcome AwaitLocked();
  void Monitor();
  // These two need `transport_mutex_`.
  void InspectLocked();
  Status Watch(const std::optional<Stall>& stall);

  const std::shared_ptr<History> history_;
  std::string transport_name_;
  std::atomic<bool> postponed_ = false;  // Cleared under `call_mutex_`. Publishes only its value.

  // Taken after `call_mutex_`. Changing `transport_` needs both.
  std::mutex transport_mutex_;
  std::unique_ptr<Transport> transport_;
  bool transport_aborted_ = false;
  std::optional<uint64_t> stall_id_;
  Deadline stall_deadline_;
  std::condition_variable monitor_wakes_;
  std::thread monitor_;
};

}  // namespace jaxcoll
