// Pieces of messages. Any thread may call these.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <sstream>
#include <string>

namespace jaxcoll {

template <typename... Parts>
std::string Cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// "0-1, 3" for ascending `ranks`. Those past `max_ranges` ranges are only counted.
std::string Ranges(std::span<const int> ranks, size_t max_ranges = SIZE_MAX);

// "rank 2" or "ranks 0-1, 3", short for any number of ranks.
std::string NameRanks(std::span<const int> ranks);

}  // namespace jaxcoll
