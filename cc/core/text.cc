#include "core/text.h"

namespace jaxcoll {

std::string Ranges(std::span<const int> ranks, size_t max_ranges) {
  std::string text;
  for (size_t first = 0, ranges = 0; first < ranks.size(); ++ranges) {
    if (ranges == max_ranges) return Cat(text, " and ", ranks.size() - first, " more");
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += Cat(first ? ", " : "", ranks[first]);
    if (last > first) text += Cat("-", ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string NameRanks(std::span<const int> ranks) {
  return Cat(ranks.size() == 1 ? "rank " : "ranks ", Ranges(ranks, 8));
}

}  // namespace jaxcoll
