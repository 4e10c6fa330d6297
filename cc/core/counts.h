// A rank's counts and offsets on the host, in the flat form that ranks share. Any thread.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "core/call.h"
#include "core/row_rules.h"

namespace jaxcoll {

// `indices` point to host memory.
std::vector<int64_t> PackCounts(const Call& call,
                                const std::array<IndexArray, kIndexSlots>& indices);

// A view of what PackCounts returned, here or in another process.
class Counts {
 public:
  explicit Counts(std::span<const int64_t> words) : words_(words) {}

  // Whether the other methods are safe to call, for a rank that agrees on `call`'s header.
  bool WellFormed(const Call& call) const;

  Rows input_rows() const { return words_[0]; }
  Rows output_rows() const { return words_[1]; }
  bool has(IndexSlot slot) const { return start(slot) != 0; }
  // kPacked if the slot is absent.
  Rows at(IndexSlot slot, int64_t i) const { return has(slot) ? words_[start(slot) + i] : kPacked; }

  static constexpr int kPreambleWords = 2 + kIndexSlots;

 private:
  int64_t start(IndexSlot slot) const { return words_[2 + slot]; }

  std::span<const int64_t> words_;
};

}  // namespace jaxcoll
