#include "control/processes/notes.h"

#include "core/wire.h"

namespace jaxcoll::processes {
namespace {

// An offer has three texts. A refusal has a message and ranks.
constexpr size_t kTextBytes = (kMaxNoteBytes - 100) / 3;
constexpr size_t kStatusBytes = (kMaxNoteBytes - 100) / 2;

}  // namespace

void Notes::Put(int peer, Note note) {
  for (std::string* text : {&note.sends.description, &note.receives.description, &note.call}) {
    if (text->size() > kTextBytes) *text = Clip(*text, kTextBytes);
  }
  note.why = Clip(note.why, kStatusBytes);

  const Roster& roster = member_.roster();
  const int64_t number = ++counts_[peer].sent;
  if (!roster.is_local(peer)) return member_.network().Send(peer, std::move(note));
  encoded_.clear();
  wire::Writer{encoded_}(note);
  const HostSegment& host_segment = member_.host_segment();
  host_segment.note(roster.place(roster.rank()), roster.place(peer), number)
      .Write(number, encoded_);
  host_segment.rank_slot(roster.place(peer)).doorbell.Ring();
}

std::optional<Note> Notes::Take(int peer) {
  const Roster& roster = member_.roster();
  const int64_t number = counts_[peer].taken + 1;
  std::optional<Note> note;
  if (roster.is_local(peer)) {
    const auto& letter =
        member_.host_segment().note(roster.place(peer), roster.place(roster.rank()), number);
    if (letter.number() == number) note = wire::Decode<Note>(letter.Read());
  } else {
    note = member_.inbox().Take<Note>(peer);
  }
  if (note) counts_[peer].taken = number;
  return note;
}

}  // namespace jaxcoll::processes
