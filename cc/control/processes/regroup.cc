#include "control/processes/regroup.h"

#include <algorithm>
#include <map>
#include <set>

#include "control/interrupt.h"
#include "core/wire.h"

namespace jaxcoll::processes {
namespace {

constexpr Duration kLongestSilence = 5s;
constexpr Duration kQuestionPeriod = 250ms;
// After the timeout, for the votes of those who are waiting to reach each other.
constexpr Duration kLastCallTime = 1s;
// For ranks that are finishing their last call on a group that is still sound.
constexpr Duration kEndAfter = 250ms;

struct Choice {
  bool joins = false;
  int64_t color = 0;
  int64_t key = 0;
  auto fields() { return std::tie(joins, color, key); }
};

// A new group's secret is derived, so that it never travels.
Subgroup Assemble(const Member& member, const std::string& salt, std::vector<int> ranks,
                  std::vector<Contact> contacts, Socket listener) {
  const int rank = std::ranges::find(ranks, member.roster().rank()) - ranks.begin();
  return {{Sign(member.secret(), "group" + salt), rank, std::move(contacts), std::move(listener)},
          std::move(ranks)};
}

// Every survivor votes for the lowest rank that it takes to be alive.
class Election {
 public:
  Election(Member& member, Contact contact)
      : member_(member), roster_(member.roster()), contact_(contact) {
    votes_[roster_.rank()] = contact;
    member_.inbox().TakeAll<Answer>();
  }

  Result<Decision> Run() {
    Doorbell& doorbell = member_.rank_slot().doorbell;
    for (const int me = roster_.rank();; doorbell.Sleep(20ms)) {
      doorbell.Arm();
      // A decision arrives before its sender is seen to go, so look in the opposite order.
      Listen();
      int leader = 0;
      while (Out(leader)) ++leader;
      const bool too_late = leader == me && member_.AnyoneShrank();
      for (auto& [sender, decision] : member_.inbox().TakeAll<Decision>()) {
        return std::move(decision);
      }
      if (too_late) return Decision{};

      if (leader != me) {
        if (voted_for_.insert(leader).second) member_.network().Send(leader, Vote{contact_});
        // If its host is silent, so are the ranks that would come next.
        for (int rank : roster_.host_of(leader)) {
          if (rank == leader || (rank < me && !roster_.is_local(rank))) Ask(rank);
        }
      } else if (HeardFromAll()) {
        return Decide();
      }
      if (Interrupted(start_)) return Status(Code::kAborted, "interrupted by Ctrl-C.", {me});
      if (Clock::now() - start_ >= kEndAfter) (void)member_.End(Departed(me, Departure::kShrank));
    }
  }

 private:
  struct Inquiry {
    Clock::time_point at;
    bool open = false;
  };

  void Listen() {
    const auto now = Clock::now();
    const Duration timeout = member_.patience().timeout;
    bool last_call = now - start_ >= timeout;
    for (const auto& [sender, vote] : member_.inbox().TakeAll<Vote>()) {
      votes_[sender] = vote.contact;
      last_call |= vote.last_call;
    }
    for (const auto& [sender, answer] : member_.inbox().TakeAll<Answer>()) {
      inquiries_[sender].open = false;
    }
    for (const auto& [rank, inquiry] : inquiries_) {
      if (inquiry.open && now - inquiry.at >= std::clamp(timeout, kLastCallTime, kLongestSilence)) {
        silent_.insert(rank);
      }
    }
    // The rank that all have voted for may be one that never calls.
    if (last_call && !closes_at_) {
      closes_at_ = now + kLastCallTime;
      for (int rank = 0; rank < roster_.size(); ++rank) {
        if (!Out(rank)) member_.network().Send(rank, Vote{contact_, /*last_call=*/true});
      }
    }
  }

  bool Out(int rank) {
    if (rank == roster_.rank()) return false;
    return member_.Gone(rank) != Departure::kNone || silent_.contains(rank) ||
           (closes_at_ && Clock::now() >= *closes_at_ && !votes_.contains(rank));
  }

  void Ask(int rank) {
    Inquiry& inquiry = inquiries_[rank];
    if (inquiry.open || Clock::now() - inquiry.at < kQuestionPeriod || Out(rank)) return;
    inquiry = {Clock::now(), true};
    member_.network().Send(rank, Question{});
  }

  bool HeardFromAll() {
    bool all = true;
    for (int rank = 0; rank < roster_.size(); ++rank) {
      if (votes_.contains(rank) || Out(rank)) continue;
      all = false;
      Ask(rank);
    }
    return all;
  }

  Result<Decision> Decide() {
    Decision decision;
    JAXCOLL_ASSIGN(decision.salt, RandomDigest());
    for (const auto& [rank, contact] : votes_) {
      if (member_.Gone(rank) != Departure::kNone) continue;
      decision.ranks.push_back(rank);
      decision.contacts.push_back(contact);
    }
    // Those that are left out get it too, so that they cannot form a group of their own later.
    for (int rank = 0; rank < roster_.size(); ++rank) {
      if (member_.Gone(rank) == Departure::kNone) member_.network().Send(rank, decision);
    }
    return decision;
  }

  Member& member_;
  const Roster& roster_;
  const Contact contact_;
  const Clock::time_point start_ = Clock::now();
  std::optional<Clock::time_point> closes_at_;
  std::map<int, Contact> votes_;
  std::map<int, Inquiry> inquiries_;
  std::set<int> voted_for_, silent_;
};

}  // namespace

Result<std::optional<Subgroup>> Split(ProcessChannel& channel, std::optional<int64_t> color,
                                      int64_t key) {
  const Member& member = channel.member();
  const Roster& roster = member.roster();
  JAXCOLL_ASSIGN(const std::vector<Choice> choices,
                 wire::Share(channel, Choice{color.has_value(), color.value_or(0), key}));
  std::vector<int> ranks;
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (choices[rank].joins && choices[rank].color == color) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return choices[rank].key; });

  Contact contact = roster.contact(roster.rank());
  if (std::ranges::all_of(ranks, [&](int rank) { return roster.is_local(rank); })) {
    contact.address = Address::Loopback();
  }
  Result<Socket> listener = color ? Socket::Listen(contact.address) : Socket();
  if (color && listener.ok()) contact.address = listener->address();
  JAXCOLL_ASSIGN(const std::vector<Contact> all, wire::Share(channel, contact, listener.status()));
  if (!color) return std::optional<Subgroup>();

  std::vector<Contact> contacts;
  for (int rank : ranks) contacts.push_back(all[rank]);
  return std::optional(Assemble(member, wire::Encode(member.rank_slot().rounds(), *color), ranks,
                                std::move(contacts), std::move(*listener)));
}

Result<Subgroup> Shrink(Member& member) {
  const int me = member.roster().rank();
  Contact contact = member.roster().contact(me);
  JAXCOLL_ASSIGN(Socket listener, Socket::Listen(contact.address));
  contact.address = listener.address();
  JAXCOLL_ASSIGN(Decision decision, Election(member, contact).Run());
  (void)member.End(Departed(me, Departure::kShrank));
  if (!std::ranges::count(decision.ranks, me) ||
      decision.ranks.size() != decision.contacts.size()) {
    return Status(Code::kAborted,
                  Cat("the others have gone on without rank ", me,
                      ", which did not answer or did not call shrink within the timeout."),
                  {me});
  }
  return Assemble(member, wire::Encode(decision.salt), std::move(decision.ranks),
                  std::move(decision.contacts), std::move(listener));
}

}  // namespace jaxcoll::processes
