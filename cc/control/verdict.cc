#include "control/verdict.h"

#include <algorithm>

#include "control/count_checks.h"
#include "core/text.h"

namespace jaxcoll {
namespace {

constexpr char kUsable[] = "No data was sent. The group is still usable.";

const Label& LabelOf(const Proposal& proposal) {
  static const Label unknown = {"an unknown call", "unknown line"};
  return proposal.label ? *proposal.label : unknown;
}

Status Mismatch(const Round& round) {
  std::vector<std::pair<uint64_t, uint64_t>> headers;
  for (const Proposal& proposal : round.proposals) {
    headers.emplace_back(proposal.header.layout, proposal.header.meaning);
  }
  const auto variants = RanksByKey<std::pair<uint64_t, uint64_t>>(headers);
  const Label& usual = LabelOf(round.proposals[variants[0][0]]);

  std::vector<std::string> texts(headers.size());
  bool derivatives = false, look_alike = false;
  for (const std::vector<int>& variant : variants) {
    const Proposal& proposal = round.proposals[variant[0]];
    const Label& label = LabelOf(proposal);
    std::string text = label.description;
    if (label.source != usual.source) text += Cat(" (", label.source, ")");
    if (&variant != &variants[0] && label.description == usual.description) {
      look_alike = true;
      text += Cat(" (signature ", std::hex, proposal.header.layout ^ proposal.header.meaning, ")");
    }
    derivatives |= IsDerivative(text);
    for (int rank : variant) texts[rank] = text;
  }
  const std::vector<int> odd = OddRanks(texts);

  std::string advice;
  if (look_alike) {
    advice += "Calls that read alike differ in their pytrees or in the `checks` setting.\n";
  }
  if (std::ranges::any_of(round.proposals, [&](const Proposal& proposal) {
        return proposal.stamp.origin != round.proposals[0].stamp.origin;
      })) {
    advice += "If a rank has skipped a call, all must call `step = comm.resync(step)`.\n";
  }
  if (derivatives) {
    advice +=
        "The ranks disagree on what is differentiated. A call joins a rank's backward pass only "
        "if an operand depends on what is differentiated: pass the real value on every rank, not "
        "a placeholder.\n";
  }
  return Status(
      Code::kMismatch,
      Cat(NameCall(round.group, round.number, usual), ": ", NameRanks(odd),
          odd.size() == 1 ? " differs.\n" : " differ.\n", ListByRank(texts), advice, kUsable),
      odd);
}

}  // namespace

bool IsDerivative(std::string_view text) {
  return std::ranges::any_of(std::array{"[differentiated", "[tangent", "[transpose"},
                             [&](const char* role) { return text.find(role) != text.npos; });
}

std::string NameSite(const Label& label, uint64_t site) {
  return Cat(label.description, " (", label.source, ", site ", std::hex, site & 0xffff, ")");
}

std::string NameCall(std::string_view group, int64_t number, const Label& label) {
  return Cat(number > 0 ? Cat("call ", number) : "a call", " on ", group, " (", label.source, ")");
}

Status AtDifferentCalls(std::string_view where, std::span<const std::string> texts) {
  return Status(Code::kMismatch,
                Cat(where, ": the ranks wait at different calls, and none can go on.\n",
                    ListByRank(texts), kSameCallRule),
                OddRanks(texts));
}

Status JudgeHeaders(const Round& round, bool one_program) {
  JAXCOLL_TRY(round.out_of_step);
  bool agree = true;
  for (int rank = 0; rank < std::ssize(round.proposals); ++rank) {
    const Proposal& proposal = round.proposals[rank];
    if (const Status& refusal = proposal.refusal; !refusal.ok()) {
      return Status(refusal.code(),
                    Cat("rank ", rank, " of ", round.group, ": ", refusal.message()),
                    refusal.ranks().empty() ? std::vector{rank} : refusal.ranks());
    }
    agree &= proposal.header == round.proposals[0].header;
  }
  if (agree) return {};
  if (!one_program) return Mismatch(round);
  std::vector<std::string> texts;
  for (const Proposal& proposal : round.proposals) {
    texts.push_back("waits at " + NameSite(LabelOf(proposal), proposal.header.layout));
  }
  return AtDifferentCalls(NameCall(round.group, round.number, LabelOf(round.proposals[0])), texts);
}

Result<std::vector<Counts>> JudgeCounts(const Round& round, const Call& call) {
  std::vector<Counts> counts;
  counts.reserve(round.proposals.size());
  Status fault;
  for (int rank = 0; fault.ok() && rank < std::ssize(round.proposals); ++rank) {
    if (!counts.emplace_back(round.proposals[rank].words).WellFormed(call)) {
      fault = Status(Code::kMismatch, Cat("rank ", rank, " gave no usable counts."), {rank});
    }
  }
  if (fault.ok()) fault = CheckCounts(call, counts);
  if (fault.ok()) return counts;
  return fault.Within(
      Cat(NameCall(round.group, round.number, *call.label), ": ", call.label->description),
      Cat("\n", kUsable));
}

}  // namespace jaxcoll
