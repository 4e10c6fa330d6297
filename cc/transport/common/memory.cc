#include "transport/common/memory.h"

#include <algorithm>
#include <cstring>

namespace jaxcoll::host {
namespace {

// A last-axis concat of narrow arrays copies one element at a time, so spare those the call.
inline void CopyRun(std::byte* destination, const std::byte* source, int64_t bytes) {
  if (bytes == 4) {
    std::memcpy(destination, source, 4);
  } else if (bytes == 8) {
    std::memcpy(destination, source, 8);
  } else {
    std::memcpy(destination, source, bytes);
  }
}

void Copy(const std::byte* source, Cursor reader, std::byte* destination, Cursor writer,
          int64_t left) {
  while (left > 0) {
    const int64_t bytes = std::min({left, reader.bytes_left_in_run(), writer.bytes_left_in_run()});
    CopyRun(destination + writer.offset(), source + reader.offset(), bytes);
    reader.Advance(bytes);
    writer.Advance(bytes);
    left -= bytes;
  }
}

}  // namespace

void CopyPart(const std::byte* source, const Region& from, std::byte* destination, const Region& to,
              int64_t begin, int64_t end) {
  if (begin >= end) return;
  if (from.contiguous() && to.contiguous()) {
    std::memcpy(destination + to.offset + begin, source + from.offset + begin, end - begin);
    return;
  }
  Copy(source, {from, begin}, destination, {to, begin}, end - begin);
}

void Pack(const std::byte* source, const Region& from, int64_t begin, int64_t end,
          std::byte* packed) {
  if (begin < end)
    Copy(source, {from, begin}, packed, {Contiguous(0, end - begin), 0}, end - begin);
}

void Unpack(const std::byte* packed, std::byte* destination, const Region& to, int64_t begin,
            int64_t end) {
  if (begin < end)
    Copy(packed, {Contiguous(0, end - begin), 0}, destination, {to, begin}, end - begin);
}

void FillBytes(const Leaf& leaf, std::byte* destination, int64_t bytes) {
  const auto fill = leaf.fill;
  if (std::ranges::count(fill, fill[0]) == std::ssize(fill)) {
    std::memset(destination, static_cast<int>(fill[0]), bytes);
    return;
  }
  for (; bytes >= std::ssize(fill); bytes -= fill.size(), destination += fill.size()) {
    std::memcpy(destination, fill.data(), fill.size());
  }
  std::memcpy(destination, fill.data(), bytes);
}

void WriteTallies(const Request& request, const Plan& plan) {
  if (plan.tallies.empty()) return;
  const int size = request.call->size;
  for (int slot = 0; slot < kIndexSlots; ++slot) {
    std::copy_n(&plan.tallies[slot * size], size, request.tallies[slot]);
  }
}

}  // namespace jaxcoll::host
