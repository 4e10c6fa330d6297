// One rank of a group of processes. Any thread: calls run one at a time, and block until they end.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "control/history.h"
#include "control/processes/join.h"
#include "control/processes/process_board.h"
#include "core/transport.h"

namespace jaxcoll {

class Communicator {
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
    std::function<Result<std::unique_ptr<Transport>>(Peers&, int hosts)> make_transport;
  };

  using Handle = std::shared_ptr<Communicator>;

  // All ranks call it. The communicator lives at least until it is closed.
  static Result<Handle> Create(processes::Ticket ticket, Options options,
                               std::vector<int> parent_ranks = {});
  // Serial numbers are never reused. A closed communicator gives null.
  static Handle Find(int64_t serial);
  // Notes the failures of work that has left the host, as each communicator soon does by itself.
  static void InspectAll();

  Communicator(std::unique_ptr<processes::Member> member, Options options,
               std::vector<int> parent_ranks);

  int64_t serial() const { return serial_; }
  int rank() const { return board_.rank(); }
  int size() const { return board_.size(); }
  const std::string& transport_name() const { return transport_name_; }
  const std::vector<int>& parent_ranks() const { return parent_ranks_; }
  processes::Member& member() const { return board_.member(); }

  // A `refusal` is an error that this rank has already found. Its partners raise it too.
  Status Run(Request& request, Device device, Status refusal = {});

  // Calls of the host. `source` is the user's line.
  Status Barrier(std::string source);
  Result<std::vector<std::string>> Share(std::string_view bytes, std::string source);
  // One round that nobody judges, and that the history leaves out: every rank's proposal.
  Result<std::vector<Proposal>> Confer(Proposal mine);
  // Null without a colour.
  Result<Handle> Split(std::optional<int64_t> color, int64_t key, std::string name,
                       std::string source, Status refusal = {});
  // Closes this one, whatever the outcome.
  Result<Handle> Shrink();

  // Fails what is pending on all ranks. Only Shrink and Close are of use afterwards.
  void Abort();
  // Peers finish the calls that this rank has made, and fail in any other that needs it.
  void Close(processes::Departure how = processes::Departure::kClosed);

 private:
  template <typename Body>
  Status Call(const std::shared_ptr<const Label>& label, Body body);
  template <typename Body>
  Status HostCall(Label label, Status refusal, Body body);
  Status SetUp();
  Status End(const Status& failure);
  std::unique_lock<std::mutex> Interrupt(processes::Departure how);
  void CloseLocked(processes::Departure how);
  void Monitor();
  void Inspect();

  const int64_t serial_;
  const Options options_;
  const std::vector<int> parent_ranks_;
  const std::shared_ptr<History> history_;
  std::string transport_name_;

  std::mutex call_mutex_;
  processes::ProcessBoard board_;
  bool closed_ = false;

  // Taken after `call_mutex_`. Changing `transport_` needs both.
  std::mutex transport_mutex_;
  std::unique_ptr<Transport> transport_;
  bool transport_aborted_ = false;
  bool late_failure_noted_ = false;
  std::condition_variable monitor_wakes_;
  std::thread monitor_;
};

}  // namespace jaxcoll
