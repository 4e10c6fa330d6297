// One rank's part in one execution of a call. It belongs to the thread that runs the call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/call.h"
#include "core/row_rules.h"

namespace jaxcoll {

// Pointers are to the memory of the rank's device. Their sizes were checked against `call`.
struct Request {
  const Call* call = nullptr;
  int rank = 0;

  // One for each leaf. For kMessages, the side that a leaf lacks is null.
  std::vector<const std::byte*> inputs;
  std::vector<std::byte*> outputs;

  // Counted calls: `size * slices` integers for each slot that `call->has_index`.
  std::array<IndexArray, kIndexSlots> indices = {};
  // kRows: results of `size` integers each, which say what moved in the end and where.
  std::array<uint32_t*, kIndexSlots> tallies = {};

  // GPU only.
  TokenOperands tokens = {};
  // A later call of the run will meet the other ranks, and fails the run unless they have all
  // launched this one. So if this one is aborted, its results need not show it.
  bool covered = false;
  // Its program is new, so libraries may still set things up, with calls that wait for a running
  // kernel of this process. No rank may go on until all have launched it.
  bool settling = false;
  // ReadCounts launches the call too, so that the launch hides the wait for the counts. Its kernel
  // moves nothing unless all counts fit. Only where DirectTransport::JudgesCounts.
  bool launches_first = false;
  void* stream = nullptr;
  int devices = 1;               // How many the program runs on.
  std::span<std::byte> scratch;  // Staging for a transport that cannot move strided pieces.
};

}  // namespace jaxcoll
