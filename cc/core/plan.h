// Which bytes one rank sends, receives and fills in one call. Pure functions, for any thread.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/call.h"
#include "core/counts.h"

namespace jaxcoll {

// `runs` runs of `run_bytes`, the first at `offset` and each `stride_bytes` after the one before.
struct Region {
  int64_t offset = 0;
  int64_t run_bytes = 0;
  int64_t stride_bytes = 0;
  int64_t runs = 1;

  int64_t bytes() const { return run_bytes * runs; }
  bool contiguous() const { return runs == 1; }
};

struct Segment {
  int peer;
  int leaf;
  Region region;  // Of the leaf's input in a send, and of its output in a receive.
};

struct Fill {
  int leaf;
  int64_t offset;
  int64_t bytes;
};

// Segments are sorted by peer, include the rank itself, and are never empty. A rank's k-th send
// to a peer is that peer's k-th receive from it. The two hold the same number of bytes, in
// row-major order, though their runs may differ in length: then one length divides the other.
//
// In a reduction, the receives for one leaf share a region, and are combined in rank order.
struct Plan {
  std::vector<Segment> sends;
  std::vector<Segment> recvs;
  std::vector<Fill> fills;
  // kRows: the values for `Request::tallies`, slot after slot.
  std::vector<uint32_t> tallies;
};

// For kDense and kMessages.
Plan PlanStatic(const Call& call, int rank);

// For kRows and kSlices, from every rank's counts, which have passed `CheckCounts`.
Plan PlanCounted(const Call& call, int rank, std::span<const Counts> counts);

}  // namespace jaxcoll
