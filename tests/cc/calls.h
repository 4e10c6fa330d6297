// Calls with known data, for tests of communicators.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "runtime/communicator.h"

namespace jaxcoll::testing {

// Each of these makes one call, in which every word depends on its sender, its receiver, its
// position and `salt`. A call that succeeds with any wrong word fails the test.

struct Dense {
  enum class Op { kBroadcast, kAllgather, kAlltoall, kAllreduce, kLast = kAllreduce };
  Op op = Op::kAllgather;
  int64_t words = 1;  // Of a piece.
  int root = 0;
  Reduction reduction = Reduction::kSum;  // Or kMax.
  std::string type = "uint32";            // As if the dtype or the shape were another.
};
Status RunDense(Communicator& communicator, const Dense& dense, uint32_t salt = 0);

// Rows of one word. It sends `counts[j]` of them to rank j.
Status RunRows(Communicator& communicator, const std::vector<int32_t>& counts, int64_t capacity,
               uint32_t salt = 0);

// The maps give the words for each peer.
using Sizes = std::map<int, int64_t>;
Status RunMessages(Communicator& communicator, const Sizes& sends, const Sizes& recvs,
                   uint32_t salt = 0);

}  // namespace jaxcoll::testing
