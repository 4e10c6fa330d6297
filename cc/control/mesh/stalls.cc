#include "control/mesh/stalls.h"

#include <algorithm>
#include <set>
#include <vector>

#include "control/verdict.h"
#include "core/text.h"

namespace jaxcoll {
namespace {

std::vector<int> Absent(const Meeting& meeting) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(meeting.waiters); ++rank) {
    if (!meeting.waiters[rank]) ranks.push_back(rank);
  }
  return ranks;
}

bool Waiters(const Meeting& meeting, int position) {
  const Partition& partition = *meeting.site->partition;
  return position < partition.positions() && &partition.group(position) == meeting.group &&
         meeting.waiters[partition.rank(position)];
}

std::string Describe(int64_t number, const Label& label) {
  return Cat(number ? Cat("call ", number, ", ") : "", label.text());
}

// Where that rank of `meeting` waits, or null.
const Meeting* Locate(const Meeting& meeting, int rank, OpenMeetings open) {
  if (meeting.waiters[rank]) return &meeting;
  const auto found = std::ranges::find_if(open, [&](const Meeting* other) {
    return other->run == meeting.run && Waiters(*other, meeting.group->positions[rank]);
  });
  return found == open.end() ? nullptr : *found;
}

std::string Whereabouts(const Meeting& meeting, int rank, OpenMeetings open) {
  if (const Meeting* found = Locate(meeting, rank, open)) {
    return Cat("waits at ", Describe(found->round.number, *found->site->call.label),
               found->group == meeting.group ? "" : Cat(" on ", found->group->name));
  }
  const std::vector<History::Entry> entries = meeting.group->history->Entries();
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    if (entry->state == History::State::kDone) {
      return Cat("last completed ", Describe(entry->number, *entry->label));
    }
  }
  return "has completed no call in this group";
}

std::vector<std::string> Whereabouts(const Meeting& meeting, OpenMeetings open) {
  std::vector<std::string> texts;
  for (int rank = 0; rank < std::ssize(meeting.waiters); ++rank) {
    texts.push_back(Whereabouts(meeting, rank, open));
  }
  return texts;
}

std::string Name(const Meeting& meeting) {
  return NameCall(meeting.group->name, meeting.round.number, *meeting.site->call.label);
}

}  // namespace

std::string NameAbsent(const Meeting& meeting) {
  const std::vector<int> absent = Absent(meeting);
  return Cat(Name(meeting), ": ", meeting.site->call.label->description, ": ", NameRanks(absent),
             absent.size() == 1 ? " has" : " have", " not arrived");
}

Status TimedOut(const Meeting& meeting, OpenMeetings open, double seconds) {
  return Status(
      Code::kTimeout,
      Cat(NameAbsent(meeting), " within ", seconds, " s.\n", ListByRank(Whereabouts(meeting, open)),
          kSameCallRule, " If the rank is only slow, raise the timeout with jaxcoll.configure."),
      Absent(meeting));
}

const Meeting* FindDeadlock(OpenMeetings open) {
  std::vector<const Meeting*> stuck(open.begin(), open.end());
  std::erase_if(stuck, [](const Meeting* meeting) { return !meeting->site->in_order; });
  for (;;) {
    std::set<std::pair<int64_t, int>> waiting;
    for (const Meeting* meeting : stuck) {
      for (int rank = 0; rank < std::ssize(meeting->waiters); ++rank) {
        if (meeting->waiters[rank]) waiting.emplace(meeting->run, meeting->group->positions[rank]);
      }
    }
    const auto can_complete = [&](const Meeting* meeting) {
      return std::ranges::none_of(Absent(*meeting), [&](int rank) {
        return waiting.contains({meeting->run, meeting->group->positions[rank]});
      });
    };
    if (std::erase_if(stuck, can_complete) == 0) break;
  }
  if (stuck.empty()) return nullptr;
  // A call says more than a gate.
  return *std::ranges::max_element(stuck, {}, [](const Meeting* meeting) {
    return std::pair(!meeting->site->is_gate, meeting->arrived);
  });
}

bool AllWait(const Meeting& meeting, OpenMeetings open) {
  int waiting = 0;
  for (const Meeting* other : open) waiting += other->run == meeting.run ? other->arrived : 0;
  return waiting == meeting.site->partition->positions();
}

Status Deadlocked(const Meeting& meeting, OpenMeetings open) {
  const std::vector<std::string> texts = Whereabouts(meeting, open);
  // A rank that waits nowhere may only be slow.
  std::vector<int> waiting, elsewhere, odd;
  std::vector<std::string> places;
  for (int rank = 0; rank < std::ssize(texts); ++rank) {
    if (!Locate(meeting, rank, open)) continue;
    waiting.push_back(rank);
    places.push_back(texts[rank]);
    if (!meeting.waiters[rank]) elsewhere.push_back(rank);
  }
  for (const int i : OddRanks(places)) odd.push_back(waiting[i]);
  if (odd.empty()) odd = elsewhere;  // Two sites may read alike.
  return Status(Code::kMismatch,
                Cat(Name(meeting), ": the ranks wait at different calls, and none can go on.\n",
                    ListByRank(texts), kSameCallRule),
                odd);
}

}  // namespace jaxcoll
