// Copies, fills and reductions in host memory. Any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/call.h"
#include "core/plan.h"
#include "core/request.h"

namespace jaxcoll::host {

inline Region Contiguous(int64_t offset, int64_t bytes) { return {offset, bytes, bytes, 1}; }

// Walks a region in row-major order.
class Cursor {
 public:
  Cursor(const Region& region, int64_t position)
      : region_(region),
        run_start_(region.offset + position / region.run_bytes * region.stride_bytes),
        within_(position % region.run_bytes) {}

  int64_t offset() const { return run_start_ + within_; }
  int64_t bytes_left_in_run() const { return region_.run_bytes - within_; }

  void Advance(int64_t bytes) {
    within_ += bytes;
    if (within_ < region_.run_bytes) return;
    run_start_ += region_.stride_bytes;
    within_ = 0;
  }

 private:
  const Region region_;
  int64_t run_start_;
  int64_t within_;
};

// Copies bytes [begin, end) of one region, counted in row-major order, to the same of another.
void CopyPart(const std::byte* source, const Region& from, std::byte* destination, const Region& to,
              int64_t begin, int64_t end);

// The same between a region and `end - begin` bytes that lie together.
void Pack(const std::byte* source, const Region& from, int64_t begin, int64_t end,
          std::byte* packed);
void Unpack(const std::byte* packed, std::byte* destination, const Region& to, int64_t begin,
            int64_t end);

// Writes `leaf.fill` over `bytes`, from an element boundary.
void FillBytes(const Leaf& leaf, std::byte* destination, int64_t bytes);

// Combines `bytes` of each source, in their order, into `destination`, which may be one of them.
// 16-bit floats accumulate in float32. NaN wins a minimum or a maximum.
void Reduce(Element element, Reduction reduction, std::span<const std::byte* const> sources,
            std::byte* destination, int64_t bytes);

// Copies `plan.tallies` to the request's results.
void WriteTallies(const Request& request, const Plan& plan);

}  // namespace jaxcoll::host
