// Copies, fills and reductions in host memory. Any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/call.h"
#include "core/plan.h"
#include "core/request.h"

namespace jaxcoll::host {

// Copies bytes [begin, end) of one region, counted in row-major order, to the same of another.
void CopyPart(const std::byte* source, const Region& from, std::byte* destination, const Region& to,
              int64_t begin, int64_t end);

// Writes `leaf.fill` over `bytes`, from an element boundary.
void FillBytes(const Leaf& leaf, std::byte* destination, int64_t bytes);

// Combines `bytes` of each source, in their order, into `destination`, which may be one of them.
// 16-bit floats accumulate in float32. NaN wins a minimum or a maximum.
void Reduce(Element element, Reduction reduction, std::span<const std::byte* const> sources,
            std::byte* destination, int64_t bytes);

// Copies `plan.tallies` to the request's results.
void WriteTallies(const Request& request, const Plan& plan);

}  // namespace jaxcoll::host
