#include "runtime/communicator.h"

#include <atomic>
#include <map>

#include "control/processes/regroup.h"
#include "control/verdict.h"
#include "core/immortal.h"
#include "core/log.h"

namespace jaxcoll {
namespace {

using namespace processes;

constexpr Duration kMonitorPeriod = 100ms;
// A transport may trip over a dead peer before the control plane has named it.
constexpr Duration kTimeToFindCause = 600ms;

struct Registry {
  std::atomic<int64_t> serials = 0;  // Publishes only its own value.
  std::mutex mutex;
  std::map<int64_t, Communicator::Handle> open;
};

Status Within(std::string_view before, const Status& status, std::string_view after = "") {
  return Status(status.code(), Cat(before, ": ", status.message(), after), status.ranks());
}

Status Fatal(std::string_view where, const Status& cause) {
  return Within(where, cause, "\nThe communicator has ended. Shrink it, or make a new one.");
}

std::string Describe(Communicator::Device device) {
  return Cat(device.gpu ? "GPU " : "CPU device ", device.ordinal);
}

}  // namespace

Communicator::Communicator(std::unique_ptr<Member> member, Options options,
                           std::vector<int> parent_ranks)
    : serial_(++Immortal<Registry>().serials),
      options_(std::move(options)),
      parent_ranks_(std::move(parent_ranks)),
      history_(History::Create(options_.name)),
      board_(std::move(member), options_.name) {}

Result<Communicator::Handle> Communicator::Create(Ticket ticket, Options options,
                                                  std::vector<int> parent_ranks) {
  const std::string where = "making the communicator " + options.name;
  Result<std::unique_ptr<Member>> member = Member::Create(std::move(ticket), options.patience);
  if (!member.ok()) return Within(where, member.status());
  const auto made = std::make_shared<Communicator>(std::move(*member), std::move(options),
                                                   std::move(parent_ranks));
  if (const Status status = made->SetUp(); !status.ok()) return Within(where, status);
  Registry& registry = Immortal<Registry>();
  std::lock_guard lock(registry.mutex);
  return registry.open[made->serial()] = made;
}

Status Communicator::SetUp() {
  const int hosts = std::ssize(member().roster().hosts());
  board_.Begin(0, std::make_shared<const Label>(Label{"the group's set-up", "jaxcoll"}));
  // After this round every rank holds the room, and the tree has its links.
  JAXCOLL_TRY(board_.Share("").status());
  JAXCOLL_ASSIGN(transport_, options_.make_transport(board_, hosts));
  board_.Finish();
  transport_name_ = transport_->name();
  Log(Level::kDebug, Cat("communicator ", options_.name, ": rank ", rank(), " of ", size(), " on ",
                         Describe(options_.device), ", ", hosts, hosts == 1 ? " host" : " hosts",
                         ", transport ", transport_name_, ", listening at ",
                         member().roster().contact(rank()).address.ToString()));
  monitor_ = std::thread(&Communicator::Monitor, this);
  return {};
}

Communicator::Handle Communicator::Find(int64_t serial) {
  Registry& registry = Immortal<Registry>();
  std::lock_guard lock(registry.mutex);
  const auto entry = registry.open.find(serial);
  return entry == registry.open.end() ? nullptr : entry->second;
}

template <typename Body>
Status Communicator::Call(const std::shared_ptr<const Label>& label, Body body) {
  std::lock_guard lock(call_mutex_);
  if (closed_) {
    return Status(Code::kAborted, Cat(label->description, " (", label->source,
                                      "): the communicator ", options_.name, " has been closed."));
  }
  const int64_t number = history_->Begin(label);
  board_.Begin(number, label);
  Outcome outcome = {member().Ended(), /*usable=*/false};
  if (outcome.status.ok()) {
    // What throws has left this rank out of step with the others.
    const Status thrown = Guarded([&] { return outcome = body(), Status(); });
    if (!thrown.ok()) outcome = {thrown, /*usable=*/false};
  }
  if (!outcome.usable) {
    outcome.status = Fatal(Cat(NameCall(options_.name, number, *label), ": ", label->description),
                           End(outcome.status));
  }
  board_.Finish();
  history_->End(number, outcome.status.ok() ? History::State::kDone : History::State::kFailed);
  return outcome.status;
}

Status Communicator::End(const Status& failure) {
  JAXCOLL_TRY(member().Ended());
  if (failure.code() == Code::kTimeout) return member().End(board_.Blame(failure));
  if (failure.code() != Code::kFailed) return member().End(failure);
  const auto deadline = Clock::now() + kTimeToFindCause;
  while (member().Ended().ok() && Clock::now() < deadline) std::this_thread::sleep_for(10ms);
  return member().End(Status(Code::kFailed, Cat("on rank ", rank(), ", ", failure.message()),
                             failure.ranks().empty() ? std::vector{rank()} : failure.ranks()));
}

Status Communicator::Run(Request& request, Device device, Status refusal) {
  const jaxcoll::Call& call = *request.call;
  request.rank = rank();
  if (refusal.ok() && device != options_.device) {
    refusal = Status(Code::kUsage,
                     Cat(call.label->description, " (", call.label->source, ") runs on ",
                         Describe(device), ", but the communicator has ", Describe(options_.device),
                         ". Put the arrays there with jax.device_put(x, comm.device)."));
  }
  const Status status = Call(call.label, [&]() -> Outcome {
    if (call.size != size()) {
      return {Status(Code::kUsage,
                     Cat("rank ", rank(), " compiled this call for ", call.size, " ranks, not ",
                         size(), "."),
                     {rank()}),
              /*usable=*/false};
    }
    return call.pattern == Pattern::kMessages
               ? board_.Deliver(request, *transport_, std::move(refusal))
               : Perform(request, board_, *transport_, std::move(refusal));
  });
  if (!status.ok()) NoteFailure(status);
  return status;
}

template <typename Body>
Status Communicator::HostCall(Label label, Status refusal, Body body) {
  const auto shared = std::make_shared<const Label>(std::move(label));
  return Call(shared, [&]() -> Outcome {
    const Header header = {.layout = Fingerprint(shared->description)};
    const auto round = board_.Post({header, shared, {}, std::move(refusal)});
    Status status = round.ok() ? JudgeHeaders(**round) : round.status();
    if (!status.ok()) return {status, /*usable=*/round.ok()};
    status = body();
    return {status, /*usable=*/status.ok() || member().Ended().ok()};
  });
}

Status Communicator::Barrier(std::string source) {
  return HostCall({"comm.barrier()", std::move(source)}, {}, [] { return Status(); });
}

Result<std::vector<std::string>> Communicator::Share(std::string_view bytes, std::string source) {
  std::vector<std::string> shared;
  JAXCOLL_TRY(HostCall({"comm.share()", std::move(source)}, {}, [&]() -> Status {
    JAXCOLL_ASSIGN(shared, board_.Share(bytes));
    return {};
  }));
  return shared;
}

Result<std::vector<Proposal>> Communicator::Confer(Proposal mine) {
  std::lock_guard lock(call_mutex_);
  const std::shared_ptr<const Label> label = mine.label;
  const int64_t number = history_->calls() + 1;
  if (closed_) return Status(Code::kAborted, Cat(options_.name, " has been closed."));
  board_.Begin(number, label);
  const Result<std::shared_ptr<const Round>> round = board_.Post(std::move(mine));
  board_.Finish();
  if (round.ok()) return (*round)->proposals;
  return Within(Cat(NameCall(options_.name, number, *label), ": ", label->description),
                End(round.status()));
}

Result<Communicator::Handle> Communicator::Split(std::optional<int64_t> color, int64_t key,
                                                 std::string name, std::string source,
                                                 Status refusal) {
  std::optional<Subgroup> subgroup;
  JAXCOLL_TRY(HostCall({"comm.split()", std::move(source)}, std::move(refusal), [&]() -> Status {
    JAXCOLL_ASSIGN(subgroup, processes::Split(board_, color, key));
    return {};
  }));
  if (!subgroup) return Handle();
  Options options = options_;
  options.name = std::move(name);
  return Create(std::move(subgroup->ticket), std::move(options), std::move(subgroup->parent_ranks));
}

Result<Communicator::Handle> Communicator::Shrink() {
  const std::unique_lock lock = Interrupt(Departure::kShrank);
  const std::string where = "shrinking " + options_.name;
  if (closed_) return Status(Code::kAborted, where + ": it has been closed.");
  Result<Subgroup> survivors = processes::Shrink(member());
  {
    // The new transport must not queue behind the old one's work.
    std::lock_guard transport_lock(transport_mutex_);
    Inspect();
  }
  const Result<Handle> successor = survivors.ok() ? Create(std::move(survivors->ticket), options_,
                                                           std::move(survivors->parent_ranks))
                                                  : Within(where, survivors.status());
  // Only now do all members have the decision, so none can take this for being left out.
  CloseLocked(successor.ok() ? Departure::kShrank : Departure::kClosed);
  return successor;
}

void Communicator::Abort() {
  (void)member().End(
      Status(Code::kAborted, Cat("rank ", rank(), " aborted the communicator."), {rank()}));
  monitor_wakes_.notify_one();
}

// Takes `call_mutex_`, after ending a call that another thread has in progress.
std::unique_lock<std::mutex> Communicator::Interrupt(Departure how) {
  std::unique_lock lock(call_mutex_, std::try_to_lock);
  if (!lock) {
    (void)member().End(Departed(rank(), how));
    lock.lock();
  }
  return lock;
}

void Communicator::Close(Departure how) {
  const std::unique_lock lock = Interrupt(how);
  CloseLocked(how);
}

void Communicator::CloseLocked(Departure how) {
  if (std::exchange(closed_, true)) return;
  std::unique_ptr<Transport> transport;
  {
    std::lock_guard lock(transport_mutex_);
    Inspect();
    transport = std::move(transport_);
  }
  monitor_wakes_.notify_one();
  monitor_.join();
  member().Leave(how);
  transport.reset();
  Registry& registry = Immortal<Registry>();
  std::lock_guard lock(registry.mutex);
  registry.open.erase(serial_);
}

// A thread for each communicator, because one transport's Abort may have to wait for another's.
void Communicator::Monitor() {
  std::unique_lock lock(transport_mutex_);
  while (transport_) {
    Inspect();
    monitor_wakes_.wait_for(lock, kMonitorPeriod);
  }
}

void Communicator::InspectAll() {
  Registry& registry = Immortal<Registry>();
  std::unique_lock registry_lock(registry.mutex);
  const auto open = registry.open;
  registry_lock.unlock();
  for (const auto& [serial, communicator] : open) {
    std::lock_guard lock(communicator->transport_mutex_);
    if (communicator->transport_) communicator->Inspect();
  }
}

// Needs `transport_mutex_`.
void Communicator::Inspect() {
  const auto abort_if_ended = [&] {
    if (!member().Ended().ok() && !std::exchange(transport_aborted_, true)) transport_->Abort();
  };
  abort_if_ended();
  const Status late = transport_->Poll();
  if (late.ok() || std::exchange(late_failure_noted_, true)) return;
  const Status failure = Fatal("work that was queued on " + options_.name + " failed", End(late));
  NoteFailure(failure);
  Log(Level::kError, failure.ToString());
  abort_if_ended();
}

}  // namespace jaxcoll
