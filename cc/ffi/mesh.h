// What the handlers of mesh calls share. Any thread.
#pragma once

#include "control/mesh/meeting.h"
#include "ffi/decode.h"
#include "ffi/targets.h"

namespace jaxcoll::ffi {

Result<Site> DecodeSite(Attributes& attributes);

// The device's position in the mesh or, for a captured call, its binding.
Result<const uint32_t*> LastOperand(const Call& call, const xla::ffi::RemainingArgs& operands);

Target CpuMeshTarget();
std::vector<Target> GpuMeshTargets();

}  // namespace jaxcoll::ffi
