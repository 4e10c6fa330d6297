// Proposals as bytes, alone and in bundles. Pure functions, for any thread.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "control/control_channel.h"
#include "control/processes/frames.h"

namespace jaxcoll::processes {

// Replaces `bytes`. A proposal over kMaxProposalBytes becomes a refusal.
void EncodeProposal(const Proposal& proposal, std::string& bytes);

// Labels cost allocations, and only an error needs them.
[[nodiscard]] bool DecodeProposal(std::string_view bytes, bool with_label, Proposal& proposal);

// Ranks with equal proposals share one entry, so a bundle of ranks that agree does not grow with
// their number.
Bundle Merge(std::span<const Variant> variants);

// False unless the bundle holds exactly one proposal for each rank.
[[nodiscard]] bool Unbundle(const Bundle& bundle, bool with_labels, std::span<Proposal> proposals);

}  // namespace jaxcoll::processes
