#include "core/counts.h"

namespace jaxcoll {

std::vector<int64_t> PackCounts(const Call& call,
                                const std::array<IndexArray, kIndexSlots>& indices) {
  const int64_t length = call.size * call.slices;
  std::vector<int64_t> words(Counts::kPreambleWords);
  words.reserve(words.size() + kIndexSlots * length);
  words[0] = call.input_rows;
  words[1] = call.output_rows;
  for (int slot = 0; slot < kIndexSlots; ++slot) {
    if (!call.has_index[slot]) continue;
    words[2 + slot] = std::ssize(words);
    for (int64_t i = 0; i < length; ++i) words.push_back(indices[slot][i]);
  }
  return words;
}

bool Counts::WellFormed(const Call& call) const {
  if (std::ssize(words_) < kPreambleWords || input_rows() < 0 || output_rows() < 0) return false;
  int64_t end = kPreambleWords;
  for (IndexSlot slot : {kSendCounts, kSendOffsets, kRecvCounts, kRecvOffsets}) {
    if (has(slot)) {
      if (start(slot) != end) return false;
      end += call.size * call.slices;
    } else if (slot == kSendCounts || call.pattern == Pattern::kSlices) {
      return false;
    }
  }
  return end == std::ssize(words_);
}

}  // namespace jaxcoll
