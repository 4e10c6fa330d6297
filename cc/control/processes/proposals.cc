#include "control/processes/proposals.h"

#include <algorithm>
#include <map>

#include "control/processes/host_segment.h"
#include "core/wire.h"

namespace jaxcoll::processes {

void EncodeProposal(const Proposal& proposal, std::string& bytes) {
  const Label& label = *proposal.label;
  static const Aside none;
  const Aside& aside = proposal.aside ? *proposal.aside : none;
  bytes.clear();
  wire::Writer{bytes}(proposal.header, proposal.stamp, proposal.refusal, proposal.words,
                      label.description, label.source, aside.thread, aside.lapse);
  if (bytes.size() <= kMaxProposalBytes) return;
  const Status refusal(
      Code::kUsage, Cat(Clip(label.description, 200), " has ", bytes.size(),
                        " bytes of counts or structure to show the other ranks, and the limit is ",
                        kMaxProposalBytes, ". Split it into several calls."));
  bytes = wire::Encode(proposal.header, proposal.stamp, refusal, std::vector<int64_t>(),
                       Clip(label.description, 200), Clip(label.source, 200),
                       Clip(aside.thread, 200), Clip(aside.lapse, 400));
}

bool DecodeProposal(std::string_view bytes, bool with_label, Proposal& proposal) {
  wire::Reader read(bytes);
  if (!read(proposal.header, proposal.stamp, proposal.refusal, proposal.words)) return false;
  proposal.label = nullptr;
  proposal.aside = nullptr;
  if (!with_label) return true;
  Label label;
  Aside aside;
  if (!read(label.description, label.source, aside.thread, aside.lapse)) return false;
  proposal.aside = std::make_shared<const Aside>(std::move(aside));
  proposal.label = std::make_shared<const Label>(std::move(label));
  return true;
}

Bundle Merge(std::span<const Variant> variants) {
  std::map<std::string_view, std::vector<std::pair<int, int>>> by_proposal;
  for (const auto& [runs, proposal] : variants) {
    for (size_t i = 0; i + 1 < runs.size(); i += 2)
      by_proposal[proposal].emplace_back(runs[i], runs[i + 1]);
  }
  Bundle bundle;
  for (auto& [proposal, runs] : by_proposal) {
    std::ranges::sort(runs);
    std::vector<int> joined;
    for (const auto& [first, end] : runs) {
      if (!joined.empty() && joined.back() == first) {
        joined.back() = end;
      } else {
        joined.insert(joined.end(), {first, end});
      }
    }
    bundle.variants.push_back({std::move(joined), std::string(proposal)});
  }
  return bundle;
}

bool Unbundle(const Bundle& bundle, bool with_labels, std::span<Proposal> proposals) {
  std::vector<bool> filled(proposals.size());
  Proposal proposal;
  for (const auto& [runs, bytes] : bundle.variants) {
    if (!DecodeProposal(bytes, with_labels, proposal)) return false;
    for (size_t i = 0; i + 1 < runs.size(); i += 2) {
      for (int rank = runs[i]; rank < runs[i + 1]; ++rank) {
        if (rank < 0 || rank >= std::ssize(proposals) || filled[rank]) return false;
        filled[rank] = true;
        proposals[rank] = proposal;
      }
    }
  }
  return std::find(filled.begin(), filled.end(), false) == filled.end();
}

}  // namespace jaxcoll::processes
