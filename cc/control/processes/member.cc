#include "control/processes/member.h"

#include "control/interrupt.h"
#include "core/wire.h"

namespace jaxcoll::processes {
namespace {

constexpr Duration kTick = 100ms;
// A rank may vanish right after its last call. This lets the others finish that call, and lets a
// cause that is already on its way arrive first.
constexpr Duration kGrace = 200ms;

Status Lost(std::vector<int> ranks, const std::string& why) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return Status(Code::kPeerLost,
                ranks.size() == 1
                    ? Cat(NameRanks(ranks), " is lost: ", why, ".")
                    : Cat(NameRanks(ranks), " are lost; as for the first, ", why, "."),
                ranks);
}

// Events about other things go to `backlog`.
Result<HostSegment> AwaitHostSegment(const Roster& roster, Network& network, Duration timeout,
                                     std::vector<Network::Event>& backlog) {
  const int leader = roster.locals()[0];
  const auto start = Clock::now();
  while (Clock::now() - start < timeout) {
    const size_t seen = backlog.size();
    std::ranges::move(network.Poll(kTick), std::back_inserter(backlog));
    for (const Network::Event& event : std::span(backlog).subspan(seen)) {
      if (event.peer != leader) continue;
      if (!event.frame) return Lost({leader}, event.why_lost);
      const Frame& frame = *event.frame;
      if (auto* invitation = std::get_if<Invitation>(&frame)) {
        return HostSegment::Open(roster, invitation->host_segment);
      }
      if (auto* failure = std::get_if<Failure>(&frame); failure && !failure->status.ok()) {
        return failure->status;
      }
    }
    if (Clock::now() - start >= kTick) network.Connect(leader);
    if (Interrupted(start)) {
      return Status(Code::kAborted, Cat("rank ", roster.rank(), " was interrupted."),
                    {roster.rank()});
    }
  }
  return Status(Code::kTimeout,
                Cat("rank ", leader, " has not finished joining after ", InSeconds(timeout), "."),
                {leader});
}

}  // namespace

Status Departed(int rank, Departure how) {
  switch (how) {
    case Departure::kClosed:
      return Status(Code::kAborted,
                    Cat("rank ", rank, " has closed the communicator without making this call."),
                    {rank});
    case Departure::kShrank:
      return Status(Code::kAborted, Cat("rank ", rank, " has shrunk the communicator."), {rank});
    case Departure::kExited:
      return Lost({rank}, "its process exited without making this call");
    default:
      return Lost({rank}, "it has gone without making this call");
  }
}

Result<std::unique_ptr<Member>> Member::Create(Ticket ticket, Patience patience) {
  Roster roster(ticket.rank, std::move(ticket.contacts));
  Network::Options options = {
      ticket.secret, ticket.rank, std::move(ticket.listener), {}, patience.timeout};
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (rank != ticket.rank) options.addresses[rank] = roster.contact(rank).address;
  }
  JAXCOLL_ASSIGN(std::unique_ptr<Network> network, Network::Create(std::move(options)));

  std::vector<Network::Event> backlog;
  Result<HostSegment> host_segment =
      roster.leads() ? HostSegment::Create(roster)
                     : AwaitHostSegment(roster, *network, patience.timeout, backlog);
  if (!host_segment.ok()) {
    for (int peer : roster.Neighbours()) network->Send(peer, Failure{host_segment.status()});
    network->Drain([](int) { return true; });
    return host_segment.status();
  }
  if (roster.leads()) {
    for (int peer : std::span(roster.locals()).subspan(1)) {
      network->Send(peer, Invitation{host_segment->name()});
    }
  }
  return std::make_unique<Member>(ticket.secret, std::move(roster), patience, std::move(network),
                                  std::move(*host_segment), std::move(backlog));
}

Member::Member(const Secret& secret, Roster roster, Patience patience,
               std::unique_ptr<Network> network, HostSegment host_segment,
               std::vector<Network::Event> backlog)
    : secret_(secret),
      roster_(std::move(roster)),
      timeout_(patience.timeout),
      warning_(patience.warning),
      network_(std::move(network)),
      host_segment_(std::move(host_segment)),
      rank_slot_(host_segment_.rank_slot(roster_.place(roster_.rank()))),
      // The first round makes these links. Dialing at once too would make each of them twice.
      link_neighbours_at_(Clock::now() + kTick),
      watcher_(&Member::Watch, this, std::move(backlog)) {}

void Member::Watch(std::vector<Network::Event> events) {
  while (!leaving_) {
    rank_slot_.activity.Beat();
    for (Network::Event& event : events) Handle(std::move(event));
    JudgeSuspects();
    SpreadEnd();
    MendLinks();
    events = network_->Poll(suspects_.empty() ? kTick : kTick / 4);
  }
}

void Member::Handle(Network::Event event) {
  if (!event.frame) {
    suspects_.push_back({std::move(event), Clock::now() + kGrace});
  } else if (const auto* failure = std::get_if<Failure>(&*event.frame)) {
    (void)End(failure->status);
  } else if (const auto* farewell = std::get_if<Farewell>(&*event.frame)) {
    HandleFarewell(event.peer, *farewell);
  } else if (std::holds_alternative<Question>(*event.frame)) {
    network_->Send(event.peer, Answer{LocalStates()});
  } else {
    inbox_.Put(event.peer, std::move(*event.frame));
    rank_slot_.doorbell.Ring();
  }
}

void Member::HandleFarewell(int sender, const Farewell& farewell) {
  std::unique_lock lock(mutex_);
  announced_[farewell.rank] = farewell.how;
  // One departure rules out all later rounds, so only the first is worth passing on.
  if (first_farewell_) return;
  first_farewell_ = farewell;
  lock.unlock();
  network_->Broadcast(farewell, sender);
  rank_slot_.doorbell.Ring();
}

Departure Member::Announced(int peer) {
  if (roster_.is_local(peer)) return host_segment_.rank_slot(roster_.place(peer)).departure;
  std::lock_guard lock(mutex_);
  const auto entry = announced_.find(peer);
  return entry == announced_.end() ? Departure::kNone : entry->second;
}

void Member::JudgeSuspects() {
  if (suspects_.empty()) return;
  const bool due = Clock::now() >= suspects_[0].due || !Ended().ok();
  std::map<int, Departure> gone;
  std::map<int, std::string> dead;
  std::erase_if(suspects_, [&](const Suspect& suspect) {
    const Network::Event& loss = suspect.loss;
    if (const Departure how = Announced(loss.peer); how != Departure::kNone) {
      gone[loss.peer] = how;
      return true;
    }
    if (!due) return false;
    gone[loss.peer] = Departure::kUnknown;
    // Once ranks have begun to leave, one on another host that does not take a call may have too.
    if (loss.acknowledged || roster_.is_local(loss.peer) || !FirstFarewell()) {
      dead.emplace(loss.peer, loss.why_lost);
    }
    return true;
  });
  if (!dead.empty()) {
    std::vector<int> ranks;
    for (const auto& [rank, why] : dead) ranks.push_back(rank);
    (void)End(Lost(ranks, dead.begin()->second));
  }
  std::lock_guard lock(mutex_);
  gone_.merge(gone);
  rank_slot_.doorbell.Ring();
}

void Member::MendLinks() {
  if (!Ended().ok()) return;
  const auto here = [&](int peer) {
    return Gone(peer) == Departure::kNone && Announced(peer) == Departure::kNone;
  };
  if (link_neighbours_at_ && Clock::now() >= *link_neighbours_at_) {
    link_neighbours_at_.reset();
    for (int peer : roster_.Neighbours()) {
      if (here(peer)) network_->Connect(peer);
    }
  }
  // A rank that leaves may cut the tree, so those that stay form a ring.
  if (!FirstFarewell() || !suspects_.empty()) return;
  for (int step = 1; step < roster_.size(); ++step) {
    const int peer = (roster_.rank() + step) % roster_.size();
    if (here(peer)) return network_->Connect(peer);
  }
}

Status Member::Ended() const {
  const int ended_by = host_segment_.group_state().ended_by.load();
  if (ended_by == 0) return {};
  const auto cause = wire::Decode<Status>(host_segment_.rank_slot(ended_by - 1).failure.Read());
  return cause ? *cause : Status(Code::kFailed, "the group's shared memory is damaged.");
}

Status Member::End(const Status& cause) {
  if (!cause.ok()) {
    std::lock_guard lock(mutex_);
    if (int nobody = 0; host_segment_.group_state().ended_by.load() == nobody) {
      rank_slot_.failure.Write(1, wire::Encode(Clip(cause, 30000)));
      host_segment_.group_state().ended_by.compare_exchange_strong(
          nobody, roster_.place(roster_.rank()) + 1);
      host_segment_.RingAll();
    }
  }
  SpreadEnd();
  return Ended();
}

void Member::SpreadEnd() {
  const Status cause = Ended();
  if (cause.ok()) return;
  // Held while sending, so that a Farewell cannot overtake the cause.
  std::lock_guard lock(mutex_);
  if (!std::exchange(end_spread_, true)) network_->Broadcast(Failure{cause});
}

Departure Member::Gone(int peer) {
  if (roster_.is_local(peer)) {
    if (const Departure how = Announced(peer); how != Departure::kNone) return how;
  }
  std::lock_guard lock(mutex_);
  const auto entry = gone_.find(peer);
  return entry == gone_.end() ? Departure::kNone : entry->second;
}

std::optional<Farewell> Member::FirstFarewell() {
  std::lock_guard lock(mutex_);
  return first_farewell_;
}

bool Member::AnyoneShrank() {
  for (int peer = 0; peer < roster_.size(); ++peer) {
    if (Announced(peer) == Departure::kShrank) return true;
  }
  return false;
}

std::vector<RankState> Member::LocalStates() const {
  std::vector<RankState> states;
  for (int rank : roster_.locals()) {
    const RankSlot& rank_slot = host_segment_.rank_slot(roster_.place(rank));
    states.push_back(
        {.rank = rank, .departure = rank_slot.departure, .rounds = rank_slot.rounds()});
    rank_slot.activity.Describe(states.back());
  }
  return states;
}

void Member::Leave(Departure how) {
  if (leaving_.exchange(true)) return;
  network_->Wake();
  watcher_.join();
  rank_slot_.departure = how;
  host_segment_.RingAll();
  SpreadEnd();
  network_->Broadcast(Farewell{roster_.rank(), how, rank_slot_.rounds()});
  // Loopback delivers as it sends.
  network_->Drain([&](int peer) { return !roster_.is_local(peer); });
}

}  // namespace jaxcoll::processes
