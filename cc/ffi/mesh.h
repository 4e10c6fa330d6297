// What the handlers of mesh calls share. Any thread.
#pragma once

#include "control/mesh/meeting.h"
#include "ffi/decode.h"
#include "ffi/targets.h"
#include "runtime/span/site.h"

namespace jaxcoll::ffi {

// `last` is as for DecodeCall.
Result<Site> DecodeSite(Attributes& attributes, Pattern last = Pattern::kMessages);

// A site of kind T, and what it needs if its mesh spans processes.
template <typename T>
struct MeshSite {
  std::unique_ptr<T> local;
  std::unique_ptr<span::SpanSite> spanning;  // Null if it does not.
};

Result<std::unique_ptr<span::SpanSite>> DecodeSpan(Attributes& attributes, const Site& site,
                                                   bool gpu);

// The device's position in the mesh or, for a captured call, its binding.
Result<const uint32_t*> LastOperand(const Call& call, const xla::ffi::RemainingArgs& operands);

Target CpuMeshTarget();
std::vector<Target> GpuMeshTargets();

}  // namespace jaxcoll::ffi
