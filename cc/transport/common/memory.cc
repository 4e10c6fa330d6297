#include "transport/common/memory.h"

#include <algorithm>
#include <cstring>

namespace jaxcoll::host {
namespace {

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

}  // namespace

void CopyPart(const std::byte* source, const Region& from, std::byte* destination, const Region& to,
              int64_t begin, int64_t end) {
  if (begin >= end) return;
  if (from.contiguous() && to.contiguous()) {
    std::memcpy(destination + to.offset + begin, source + from.offset + begin, end - begin);
    return;
  }
  Cursor reader(from, begin), writer(to, begin);
  for (int64_t left = end - begin; left > 0;) {
    const int64_t bytes = std::min({left, reader.bytes_left_in_run(), writer.bytes_left_in_run()});
    CopyRun(destination + writer.offset(), source + reader.offset(), bytes);
    reader.Advance(bytes);
    writer.Advance(bytes);
    left -= bytes;
  }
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
