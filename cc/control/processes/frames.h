// All that the control plane says between processes. Pure functions, for any thread.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "control/processes/secret.h"
#include "control/processes/socket.h"
#include "core/status.h"

namespace jaxcoll::processes {

// Raise it with any change to these structs, to the host segment's layout or to a transport's
// protocol. Failure and Application never change, so that ranks of any two versions get a clear
// error.
constexpr int kProtocolVersion = 6;

// Why a join failed or a group ended.
struct Failure {
  Status status;
  auto fields() { return std::tie(status); }
};

// Joining: see rendezvous.h.

struct Contact {
  Address address;
  uint64_t machine = 0;
  auto fields() { return std::tie(address, machine); }
};

struct Applicant {
  int64_t size = 0;
  int64_t rank = 0;
  int64_t timeout_ms = 0;
  int64_t warning_ms = 0;
  Contact contact;
  Status refusal;
  auto fields() { return std::tie(size, rank, timeout_ms, warning_ms, contact, refusal); }
};

struct Application {
  int version = kProtocolVersion;
  std::string applicant;  // An Applicant of that version.
  auto fields() { return std::tie(version, applicant); }
};

struct Warning {
  std::string text;
  auto fields() { return std::tie(text); }
};

struct Admission {
  std::vector<Contact> contacts;
  Digest salt = {};  // With the id's secret it makes the group's, so the id alone opens no member.
  auto fields() { return std::tie(contacts, salt); }
};

// Membership: see member.h.

struct Invitation {
  std::string host_segment;
  auto fields() { return std::tie(host_segment); }
};

enum class Departure { kNone, kClosed, kExited, kShrank, kUnknown, kLast = kUnknown };

struct Farewell {
  int rank = 0;
  Departure how = Departure::kNone;
  int64_t rounds = 0;  // That it took part in.
  auto fields() { return std::tie(rank, how, rounds); }
};

// Rounds between hosts: see process_channel.h.

struct Variant {
  std::vector<int> runs;  // Of ranks: the first, one past the last, the next first, and so on.
  std::string proposal;
  auto fields() { return std::tie(runs, proposal); }
};

struct Bundle {
  std::vector<Variant> variants;
  auto fields() { return std::tie(variants); }
};

// Messages between two ranks: see matching.h.

struct Parcel {
  uint64_t signature = 0;  // 0 if nothing goes this way.
  std::string description;
  auto fields() { return std::tie(signature, description); }
};

struct Note {
  enum class Kind { kOffer, kReady, kRefusal, kDeadlock, kInCollective, kLast = kInCollective };

  Kind kind = Kind::kOffer;
  // kOffer.
  bool ready = false;  // Or else a kReady follows, if the offers match.
  Parcel sends, receives;
  std::string call;
  // The kinds that refuse.
  Status why;
  uint64_t lapses = 0;  // kOffer and kRefusal: see steps.h.
  auto fields() { return std::tie(kind, ready, sends, receives, call, why, lapses); }
};

struct Probe {
  int64_t rounds = 0;  // That the sender has posted.
  int64_t taken = 0;   // How many of the receiver's notes it has read. It waits for the next.
  int64_t serial = 0;  // Among the probes that `path[0]` has started.
  std::vector<int> path;
  std::vector<std::string> calls;  // Of the first few ranks of the path.
  auto fields() { return std::tie(rounds, taken, serial, path, calls); }
};

// Waits on different communicators: see cycles.h.

struct Chase {
  uint64_t wait = 0;   // That has started it.
  int64_t serial = 0;  // Among that wait's chases.
  // What the sender waits for: this round, or if that is 0, the note after those that it has taken.
  int64_t round = 0;
  int64_t taken = 0;
  std::string thread = {};  // The name of the thread that must come. Empty if any may.
  bool crosses = false;     // Whether it has gone from one communicator to another.
  bool sure = true;         // Whether no other thread could have come.
  std::vector<std::string> calls = {};
  auto fields() { return std::tie(wait, serial, round, taken, thread, crosses, sure, calls); }
};

// Who is late: see survey.h.

enum class Phase { kIdle, kAgreeing, kMatching, kMoving, kLast = kMoving };

struct RankState {
  int rank = 0;
  bool responds = false;
  Departure departure = Departure::kNone;
  Phase phase = Phase::kIdle;
  int64_t rounds = -1;              // That it has posted, or -1 if nothing is known of it.
  int64_t calls = 0;                // Negative in a wait that is no numbered call.
  int64_t split = 0;                // In a mesh's world: see Standstill.
  std::string description, source;  // Of its last call.
  std::vector<int> awaits;          // kMatching: some of the peers that it waits for.
  auto fields() {
    return std::tie(rank, responds, departure, phase, rounds, calls, split, description, source,
                    awaits);
  }
};

struct Question {
  auto fields() { return std::tie(); }
};

struct Answer {
  std::vector<RankState> states;  // Of the ranks on the sender's host.
  auto fields() { return std::tie(states); }
};

// Shrinking: see regroup.h.

struct Vote {
  Contact contact;
  bool last_call = false;
  auto fields() { return std::tie(contact, last_call); }
};

struct Decision {
  Digest salt = {};
  std::vector<int> ranks;
  std::vector<Contact> contacts;
  auto fields() { return std::tie(salt, ranks, contacts); }
};

using Frame = std::variant<Failure, Application, Warning, Admission, Invitation, Farewell, Bundle,
                           Note, Probe, Question, Answer, Vote, Decision, Chase>;

std::string EncodeFrame(const Frame& frame);
// Empty if the bytes are not a frame.
std::optional<Frame> DecodeFrame(std::string_view bytes);

// At most `bytes` long, and cut between characters.
std::string Clip(std::string_view text, size_t bytes);
// With at most `bytes` of message, and as many of ranks.
Status Clip(const Status& status, size_t bytes);

}  // namespace jaxcoll::processes
