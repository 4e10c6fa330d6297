#include "control/processes/matching.h"

#include <algorithm>

#include "control/verdict.h"

namespace jaxcoll::processes {
namespace {

constexpr size_t kListedCalls = 4;
constexpr Duration kLongestProbePeriod = 500ms;

Parcel ParcelOf(const Call& call, const Message& message, int64_t Leaf::* side) {
  uint64_t signature = 0;
  const auto mix = [&](uint64_t word) { signature = (signature ^ word) * 0x100000001b3 + 1; };
  for (int i = 0; i < message.leaves; ++i) mix(call.leaves[message.first_leaf + i].*side);
  // The text itself may be clipped on the way.
  for (char character : message.description) mix(character);
  return {signature << 1 | 1, message.description};
}

// Empty if what one end sends is what the other receives.
std::string Disagreement(int source, const Parcel& sent, int destination, const Parcel& expected) {
  if (sent.signature == expected.signature) return "";
  const auto show = [](const Parcel& parcel) {
    return parcel.signature ? Clip(parcel.description, 400) : "nothing";
  };
  return Cat("rank ", source, " sends ", show(sent), " to rank ", destination, ", which expects ",
             show(sent) == show(expected) ? "another pytree that reads alike" : show(expected),
             ".\n");
}

Status Deadlock(const Probe& probe) {
  const std::vector<int>& path = probe.path;
  std::vector<int> ranks = path;
  std::ranges::sort(ranks);
  std::string text = Cat(NameRanks(ranks), " wait for each other.\n");
  const size_t listed = std::min(probe.calls.size(), path.size());
  for (size_t i = 0; i < listed; ++i) {
    text += Cat("  rank ", path[i], " waits for rank ", path[(i + 1) % path.size()], " in ",
                probe.calls[i], "\n");
  }
  if (listed < path.size()) text += Cat("  and ", path.size() - listed, " more\n");
  return Status(Code::kMismatch,
                text + "A send ends only when it is matched. Reorder the calls, or use exchange.",
                ranks);
}

// Whether the probe's sender still waits for this rank.
bool Stands(const Notes& notes, int sender, const Probe& probe) {
  return probe.taken == notes.sent(sender) && !probe.path.empty();
}

}  // namespace

Matching::Matching(Member& member, Notes& notes, const Steps& steps, const Call& call,
                   Status refusal)
    : member_(member),
      notes_(notes),
      rank_(member.roster().rank()),
      lapses_(steps.lapses()),
      text_(call.label->text()) {
  if (const auto aside = steps.aside(); !aside->lapse.empty()) text_ += ", after " + aside->lapse;
  for (const Message& message : call.sends) {
    PairWith(message.peer).sends = ParcelOf(call, message, &Leaf::input_bytes);
  }
  for (const Message& message : call.recvs) {
    PairWith(message.peer).receives = ParcelOf(call, message, &Leaf::output_bytes);
  }
  partners_ = std::ranges::count_if(pairs_, [&](const Pair& pair) { return pair.peer != rank_; });
  if (!refusal.ok()) {
    fault_ = Status(refusal.code(), Cat("rank ", rank_, ": ", refusal.message()), {rank_});
  }
  const Status own_fault = fault_;
  for (Pair& pair : pairs_) {
    Note note = {Note::Kind::kOffer, partners_ == 1, pair.sends, pair.receives, text_};
    if (!own_fault.ok()) note = {.kind = Note::Kind::kRefusal, .why = own_fault};
    note.lapses = lapses_;
    pair.agreed = own_fault.ok();
    if (pair.peer == rank_) {
      note.ready = true;
      Receive(pair, note);
    } else {
      notes_.Put(pair.peer, std::move(note));
    }
  }
}

Matching::Pair& Matching::PairWith(int peer) {
  const auto at = std::ranges::lower_bound(pairs_, peer, {}, &Pair::peer);
  return at != pairs_.end() && at->peer == peer ? *at : *pairs_.insert(at, {peer});
}

bool Matching::Agreed(int peer) const {
  const auto at = std::ranges::lower_bound(pairs_, peer, {}, &Pair::peer);
  return at != pairs_.end() && at->peer == peer && at->agreed;
}

bool Matching::Advance() {
  bool heard_all = true, settled = true;
  for (Pair& pair : pairs_) {
    while (pair.awaits != Awaits::kNothing) {
      const std::optional<Note> note = notes_.Take(pair.peer);
      if (!note) break;
      Receive(pair, *note);
    }
    heard_all &= pair.awaits != Awaits::kOffer;
    settled &= pair.awaits == Awaits::kNothing;
  }
  for (Pair& pair : pairs_) {
    if (heard_all && std::exchange(pair.owes_ready, false)) {
      notes_.Put(pair.peer, {.kind = Note::Kind::kReady});
    }
  }
  return settled;
}

void Matching::Receive(Pair& pair, const Note& note) {
  pair.awaits = Awaits::kNothing;
  if (note.kind == Note::Kind::kReady) return;
  Status fault = note.kind == Note::Kind::kOffer ? Compare(pair, note) : note.why;
  const bool of_a_call = note.kind == Note::Kind::kOffer || note.kind == Note::Kind::kRefusal;
  if (of_a_call && !Steps::Agree(lapses_, note.lapses)) {
    fault = OutOfStep(pair, note);
    if (!std::exchange(astray_, true)) fault_ = fault;
  }
  if (note.kind != Note::Kind::kOffer || !fault.ok()) pair.agreed = false;
  if (pair.agreed) {
    pair.owes_ready = partners_ > 1 && pair.peer != rank_;
    if (!note.ready) pair.awaits = Awaits::kReady;
    return;
  }
  Fail(fault);
  if (note.kind == Note::Kind::kInCollective) clash_ = fault;
  if (note.kind == Note::Kind::kDeadlock) ReleaseWaiters(fault);
}

Status Matching::OutOfStep(const Pair& pair, const Note& theirs) const {
  return Status(Code::kMismatch,
                Cat("the ranks are out of step.\n  rank ", rank_, ": ", text_, "\n  rank ",
                    pair.peer, ": ", theirs.why.ok() ? theirs.call : theirs.why.message(),
                    "\nOne of them has abandoned or repeated a call."),
                {lapses_ > theirs.lapses ? rank_ : pair.peer});
}

Status Matching::Compare(const Pair& pair, const Note& theirs) const {
  if (pair.sends.signature == theirs.receives.signature &&
      pair.receives.signature == theirs.sends.signature) {
    return {};
  }
  std::string text = Disagreement(rank_, pair.sends, pair.peer, theirs.receives);
  if (pair.peer == rank_) {
    return Status(Code::kMismatch,
                  text + "Traffic to oneself is sent and received by one exchange.", {rank_});
  }
  text += Disagreement(pair.peer, theirs.sends, rank_, pair.receives);
  text += Cat("  rank ", rank_, ": ", text_, "\n  rank ", pair.peer, ": ", theirs.call, "\n");
  if (IsDerivative(text)) {
    text +=
        "If the ranks disagree on what is differentiated, give an exchange that only receives "
        "an anchor=.\n";
  }
  const bool same_ways = !pair.sends.signature == !theirs.receives.signature &&
                         !pair.receives.signature == !theirs.sends.signature;
  text += same_ways ? "Messages match in program order, and both ends must describe them alike."
                    : "A pair's calls match one to one, in program order. Traffic that crosses "
                      "needs an exchange on both ranks.";
  return Status(Code::kMismatch, text, {rank_, pair.peer});
}

void Matching::Fail(const Status& fault) {
  if (fault_.ok()) fault_ = fault;
}

// A rank that still lacks an offer is held up only by that: two that have heard each other's offers
// and not yet said so are not waiting for each other.
std::vector<int> Matching::Awaited() const {
  std::vector<int> peers;
  for (const Awaits kind : {Awaits::kOffer, Awaits::kReady}) {
    for (const Pair& pair : pairs_) {
      if (pair.awaits == kind) peers.push_back(pair.peer);
    }
    if (!peers.empty()) break;
  }
  return peers;
}

Status Matching::Attend() {
  // Notes are read after probes, so that a probe is never newer than what is known of its sender.
  auto probes = member_.inbox().TakeAll<Probe>();
  std::vector<std::pair<int, Departure>> gone;
  for (const Pair& pair : pairs_) {
    const Departure how = member_.Gone(pair.peer);
    if (how != Departure::kNone) gone.emplace_back(pair.peer, how);
  }
  if (Advance()) return {};
  for (const auto& [peer, how] : gone) {
    if (PairWith(peer).awaits != Awaits::kNothing) return Departed(peer, how);
  }
  member_.rank_slot().activity.SetAwaited(Awaited());
  for (auto& [sender, probe] : probes) Examine(sender, std::move(probe));

  const auto now = Clock::now();
  if (now < probe_at_) return {};
  if (probe_at_ != Clock::time_point()) PassOn({.serial = notes_.NextProbeSerial()});
  probe_at_ = now + probe_period_;
  probe_period_ = std::min(2 * probe_period_, kLongestProbePeriod);
  return {};
}

void Matching::Examine(int sender, Probe probe) {
  if (!Stands(notes_, sender, probe)) return;
  waiters_[sender] = probe.taken;
  const int origin = probe.path[0];
  if (origin == rank_) return ReleaseWaiters(Deadlock(probe));
  // It is enough that the lowest rank of a cycle finds it.
  if (origin > rank_ || probe.serial <= passed_[origin]) return;
  passed_[origin] = probe.serial;
  PassOn(std::move(probe));
}

void Matching::PassOn(Probe probe) {
  probe.rounds = member_.rank_slot().rounds();
  probe.path.push_back(rank_);
  if (probe.calls.size() < kListedCalls) probe.calls.push_back(Clip(text_, 140));
  for (int peer : Awaited()) {
    probe.taken = notes_.taken(peer);
    member_.network().Send(peer, probe);
  }
}

// Each rank that is released releases those who wait for it in turn, and so all round the cycle.
void Matching::ReleaseWaiters(const Status& deadlock) {
  for (const auto& [peer, taken] : std::exchange(waiters_, {})) {
    if (taken != notes_.sent(peer)) continue;
    const auto pair = std::ranges::find(pairs_, peer, &Pair::peer);
    const bool named = pair != pairs_.end();
    if (named && pair->owes_ready) {
      pair->owes_ready = pair->agreed = false;
    } else if ((named && pair->awaits != Awaits::kNothing) || !notes_.Take(peer)) {
      continue;
    }
    notes_.Put(peer, {.kind = Note::Kind::kDeadlock, .why = deadlock});
    Fail(deadlock);
  }
}

void TurnAwayMessages(Member& member, Notes& notes, const Proposal& mine) {
  const int rank = member.roster().rank();
  for (const auto& [sender, probe] : member.inbox().TakeAll<Probe>()) {
    // A sender that has posted this round has merely finished it first.
    if (!Stands(notes, sender, probe) || probe.rounds >= member.rank_slot().rounds()) continue;
    const std::optional<Note> offer = notes.Take(sender);
    if (!offer) continue;
    // This rank may itself be standing in, and then the cause is the one that it was told.
    Status why = mine.refusal;
    if (why.code() != Code::kMismatch) {
      why =
          Status(Code::kMismatch,
                 Cat("a message meets a collective.\n  rank ", sender, ": ", Clip(offer->call, 300),
                     "\n  rank ", rank, ": ", Clip(mine.label->text(), 300),
                     "\nAll ranks must make a collective at the same point among their messages. "
                     "The group is still usable."),
                 {rank, sender});
    }
    notes.Put(sender, {.kind = Note::Kind::kInCollective, .why = why});
  }
}

}  // namespace jaxcoll::processes
