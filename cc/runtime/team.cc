#include "runtime/team.h"

#include "control/verdict.h"
#include "core/log.h"
#include "core/spin.h"

namespace jaxcoll {
namespace {

using namespace processes;

constexpr Duration kMonitorPeriod = 50ms;
// A transport may trip over a dead peer before the control plane has named it.
constexpr Duration kTimeToFindCause = 600ms;
// Waking from a sleep would delay the next program, which matters only for a short one.
constexpr Duration kSpinTime = 50ms;

}  // namespace

Team::Team(std::unique_ptr<Member> member, Options options)
    : options_(std::move(options)),
      channel_(std::move(member), options_.name, options_.device.gpu,
               options_.world ? &options_.world->channel_ : nullptr),
      history_(options_.history ? options_.history : History::Create(options_.name)) {}

Status Team::SetUp() {
  const int hosts = std::ssize(member().roster().hosts());
  channel_.Begin(0, std::make_shared<const Label>(Label{"the group's set-up", "jaxcoll"}));
  // After this round every rank holds the host segment, and the tree has its links.
  JAXCOLL_TRY(channel_.Share("").status());
  JAXCOLL_ASSIGN(transport_, options_.make_transport(channel_, hosts, *history_));
  channel_.Finish();
  if (!transport_) return {};
  transport_name_ = transport_->name();
  if (!options_.world) {
    Log(Level::kDebug,
        Cat("communicator ", options_.name, ": rank ", rank(), " of ", size(), " on ",
            options_.device.gpu ? "GPU " : "CPU device ", options_.device.ordinal, ", ", hosts,
            hosts == 1 ? " host" : " hosts", ", transport ", transport_name_, ", listening at ",
            member().roster().contact(rank()).address.ToString()));
  }
  monitor_ = std::thread(&Team::Monitor, this);
  return {};
}

Outcome Team::Call(const std::shared_ptr<const Label>& label, std::optional<Origin> origin,
                   const std::function<Outcome(int64_t)>& body) {
  std::lock_guard lock(call_mutex_);
  if (closed_) {
    return {Status(Code::kAborted,
                   Cat(label->text(), ": the communicator ", options_.name, " has been closed.")),
            /*usable=*/false};
  }
  const int64_t number = history_->Begin(label);
  channel_.Begin(number, label);
  Outcome outcome = {member().Ended(), /*usable=*/false};
  const Status astray = origin ? channel_.steps().BeginCall(*origin) : Status();
  const auto where = [&] {
    return Cat(NameCall(options_.name, number, *label), ": ", label->description);
  };
  if (outcome.status.ok() && !astray.ok()) {
    outcome = {astray.Within(where())};
  } else if (outcome.status.ok()) {
    // What throws has left this rank out of step with the others.
    const Status thrown = Guarded([&] { return outcome = body(number), Status(); });
    if (!thrown.ok()) outcome = {thrown, /*usable=*/false};
  }
  if (!outcome.usable) outcome.status = EndIn(where(), outcome.status);
  if (!outcome.status.ok()) channel_.steps().FailCall();
  channel_.Finish();
  history_->End(number, outcome.status.ok() ? History::State::kDone : History::State::kFailed);
  return outcome;
}

Status Team::End(const Status& failure) {
  JAXCOLL_TRY(member().Ended());
  if (failure.code() == Code::kTimeout && failure.ranks().empty()) {
    return member().End(channel_.Blame(failure));
  }
  if (failure.code() != Code::kFailed) return member().End(failure);
  const auto deadline = Clock::now() + kTimeToFindCause;
  while (member().Ended().ok() && Clock::now() < deadline) std::this_thread::sleep_for(10ms);
  return member().End(Status(Code::kFailed, Cat("on rank ", rank(), ", ", failure.message()),
                             failure.ranks().empty() ? std::vector{rank()} : failure.ranks()));
}

Status Team::EndIn(std::string_view where, const Status& failure) {
  const Status cause = End(failure);
  monitor_wakes_.notify_one();
  return cause.Within(
      where, options_.of_mesh ? "" : "\nThe communicator has ended. Shrink it, or make a new one.");
}

Outcome Team::Run(Request& request, const Terms& terms, Status refusal) {
  const jaxcoll::Call& call = *request.call;
  request.rank = rank();
  refusal = RefusalOf(std::move(refusal));
  const auto body = [&](int64_t number) -> Outcome {
    if (call.size != size()) {
      return {Status(Code::kUsage,
                     Cat("rank ", rank(), " compiled this call for ", call.size, " ranks, not ",
                         size(), "."),
                     {rank()}),
              /*usable=*/false};
    }
    request.entry = number;
    if (call.pattern != Pattern::kMessages) {
      return Perform(request, channel_, *transport_, std::move(refusal), terms);
    }
    Outcome outcome = channel_.Deliver(request, *transport_, std::move(refusal));
    outcome.waits = terms.watched;
    return outcome;
  };
  return Call(call.label, call.origin, std::cref(body));
}

Result<std::vector<Proposal>> Team::Confer(Proposal mine, const std::string* name, Duration slack) {
  std::lock_guard lock(call_mutex_);
  const std::shared_ptr<const Label> label = mine.label;
  const int64_t number = transport_ ? history_->calls() + 1 : kUnnumbered;
  if (!name) name = &options_.name;
  if (closed_) return Status(Code::kAborted, Cat(*name, " has been closed."));
  // See Standstill::Check.
  if (options_.world) (void)member().End(options_.world->member().Ended());
  channel_.Begin(number, label, name, slack);
  const Result<std::shared_ptr<const Round>> round = channel_.Post(std::move(mine));
  channel_.Finish();
  if (round.ok()) return (*round)->proposals;
  return End(round.status()).Within(Cat(NameCall(*name, number, *label), ": ", label->description));
}

Status Team::WithQueue(const std::function<Status(Queue&, Peers&)>& body) {
  std::lock_guard lock(call_mutex_);
  if (closed_) return Status(Code::kAborted, Cat(options_.name, " has been closed."));
  Status status = member().Ended();
  if (status.ok()) {
    channel_.Resume();
    status = Guarded([&] { return body(*transport_->queue(), channel_); });
    channel_.Finish();
  }
  return status.ok() ? status : EndIn("GPU work on " + options_.name, status);
}

Outcome Team::Await() {
  std::lock_guard lock(call_mutex_);
  const Outcome outcome = AwaitLocked();
  if (outcome.usable && !outcome.status.ok()) channel_.steps().FailLate();
  return outcome;
}

Outcome Team::TakePostponed() {
  if (!postponed_) return {};
  std::lock_guard lock(call_mutex_);
  return postponed_ ? AwaitLocked() : Outcome();
}

// A verdict that has ended the team fails the call by itself.
Status Team::RefusalOf(Status own) {
  const Outcome earlier = TakePostponed();
  return earlier.usable && !earlier.status.ok() ? earlier.status : own;
}

// The wait has no deadline of its own, for the GPU may be computing. The monitor ends a stall.
Outcome Team::AwaitLocked() {
  postponed_ = false;
  if (closed_) return {Status(Code::kAborted, Cat(options_.name, " has been closed.")), false};
  Queue& queue = *transport_->queue();
  Status trouble;
  const auto over = [&] {
    const Result<bool> reached = queue.Reached();
    if (reached.ok() && *reached) return true;
    trouble = reached.ok() ? member().Ended() : reached.status();
    return !trouble.ok();
  };
  const auto sleep_at = Clock::now() + kSpinTime;
  bool done = false;
  SpinUntil([&] { return (done = over()) || Clock::now() > sleep_at; });
  while (!done && !over()) std::this_thread::sleep_for(100us);
  if (!trouble.ok()) return {EndIn("GPU work on " + options_.name, trouble), /*usable=*/false};
  return {queue.TakeRefusal()};
}

void Team::Abort() {
  (void)member().End(
      Status(Code::kAborted, Cat("rank ", rank(), " aborted the communicator."), {rank()}));
  monitor_wakes_.notify_one();
}

std::unique_lock<std::mutex> Team::Interrupt(Departure how) {
  std::unique_lock lock(call_mutex_, std::try_to_lock);
  if (!lock) {
    (void)member().End(Departed(rank(), how));
    lock.lock();
  }
  return lock;
}

void Team::Leave(Departure how) {
  // Only now can the monitor still end a stall.
  if (const Outcome last = postponed_ ? AwaitLocked() : Outcome(); !last.status.ok()) {
    NoteFailure(last.status);
  }
  closed_ = true;
  channel_.cycles().Withdraw();
  std::unique_ptr<Transport> transport;
  {
    std::lock_guard lock(transport_mutex_);
    InspectLocked();
    transport = std::move(transport_);
  }
  monitor_wakes_.notify_one();
  if (monitor_.joinable()) monitor_.join();
  member().Leave(how);
}

// A thread for each team, because one transport's Abort may have to wait for another's.
void Team::Monitor() {
  std::unique_lock lock(transport_mutex_);
  while (transport_) {
    InspectLocked();
    monitor_wakes_.wait_for(lock, kMonitorPeriod);
  }
}

void Team::Inspect() {
  std::lock_guard lock(transport_mutex_);
  InspectLocked();
}

void Team::InspectLocked() {
  if (!transport_) return;
  Status trouble = transport_->Poll();
  if (transport_aborted_) return;
  if (trouble.ok() && options_.world) trouble = options_.world->member().Ended();
  if (trouble.ok() && transport_->queue()) trouble = Watch(transport_->queue()->stall());
  const Status cause = trouble.ok() ? member().Ended() : End(trouble);
  if (cause.ok()) return;
  transport_aborted_ = true;
  transport_->Abort();
  if (options_.world) (void)options_.world->member().End(cause.Within("on " + options_.name));
}

Status Team::Watch(const std::optional<Stall>& stall) {
  if (!stall || stall_id_ != stall->id) stall_deadline_ = Deadline();
  stall_id_ = stall ? std::optional(stall->id) : std::nullopt;
  if (!stall) return {};
  Patience patience = member().patience();
  if (stall->connecting) patience.timeout = std::max<Duration>(patience.timeout, kSetUpTime);
  const Deadline::Due due = stall_deadline_.Check(patience.timeout, patience.warning);
  if (due == Deadline::Due::kNothing) return {};

  const auto waited = [&](const auto&... how_long) {
    return Cat("the GPU of rank ", rank(), " has waited", how_long..., " for ",
               stall->absent.empty() ? "its peers" : NameRanks(stall->absent), " in ", stall->call,
               ".\n", stall->details);
  };
  if (due == Deadline::Due::kInterrupt) {
    return Status(Code::kAborted, "Ctrl-C ended the wait: " + waited(),
                  stall->absent.empty() ? std::vector{rank()} : stall->absent);
  }
  if (due == Deadline::Due::kTimeout) {
    return Status(
        Code::kTimeout,
        waited(" ", InSeconds(patience.timeout)) + "If that was only slow, raise `timeout`.",
        stall->absent);
  }
  const int64_t token = ~stall->id;  // No round has it.
  if (member().host_segment().group_state().warned_round.exchange(token) != token) {
    Log(Level::kWarning, Cat("on ", options_.name, ", ", waited(" ", InSeconds(patience.warning))));
  }
  return {};
}

}  // namespace jaxcoll
