// Copies and fills, a tile at a time. All 32 lanes of a warp call each function together.
#pragma once

#include "cuda/arguments.h"

namespace jaxcoll::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

__forceinline__ int Lane() { return threadIdx.x % kWarp; }

template <typename T>
__forceinline__ T FromLane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <typename T>
__forceinline__ T* FromLane(T* pointer, int lane) {
  return reinterpret_cast<T*>(FromLane(reinterpret_cast<Bytes>(pointer), lane));
}

// Calls `visit(position, bytes)` for every `stride`-th tile of a run, and returns the one after.
template <typename Visit>
__forceinline__ Bytes ForTiles(Bytes bytes, Bytes tile, int stride, Visit visit) {
  Bytes position = tile * kTileBytes;
#pragma unroll 1
  for (; position < bytes; position += stride * kTileBytes) {
    visit(position, static_cast<int>(min(bytes - position, kTileBytes)));
  }
  return position / kTileBytes;
}

// A warp's share of a series of tiles: every `stride`-th, from `next`.
struct Share {
  Bytes next;
  int stride;

  // Each lane brings one run of `bytes`. For each run that this warp has tiles in, `begin(lane)`
  // returns a function, which is called with the position and the bytes of each such tile.
  template <typename Begin>
  __forceinline__ void Take(Bytes bytes, Begin begin) {
    const Bytes tiles = Tiles(bytes);
    Bytes end = tiles;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const Bytes before = __shfl_up_sync(kAllLanes, end, distance);
      if (Lane() >= distance) end += before;
    }
    const Bytes total = FromLane(end, kWarp - 1);
    while (next < total) {
      const int lane = __popc(__ballot_sync(kAllLanes, end <= next));
      const Bytes first = FromLane(end - tiles, lane);
      next = first + ForTiles(FromLane(bytes, lane), next - first, stride, begin(lane));
    }
    next -= total;
  }
};

// The offsets of one tile of a strided region. It divides 64-bit numbers once, not for each load.
class Walk {
 public:
  __forceinline__ Walk(Bytes run_bytes, Bytes stride_bytes, Bytes position) {
    if (run_bytes == 0) {
      start_ = position;
      return;
    }
    const Bytes run = position / run_bytes, within = position - run * run_bytes;
    start_ = run * stride_bytes + within;
    gap_ = stride_bytes - run_bytes;
    first_ = min(run_bytes - within, kTileBytes);
    run_ = min(run_bytes, kTileBytes);
    reciprocal_ = 0x80000000u / run_ + 1;
  }

  __forceinline__ Bytes operator()(unsigned i) const {
    return start_ + i + gap_ * __umulhi(2 * (i + run_ - first_), reciprocal_);
  }

  // Has a low bit set for each alignment that the tile lacks.
  __forceinline__ unsigned misalignment() const { return start_ | gap_ | first_ | run_; }

 private:
  Bytes start_;
  Bytes gap_ = 0;
  unsigned first_ = kTileBytes;  // What is left of the first run.
  unsigned run_ = kTileBytes;
  unsigned reciprocal_ = 0;  // 2^31 / run_, rounded up: exact for dividends as small as these.
};

__forceinline__ unsigned LowBits(const void* pointer) { return reinterpret_cast<Bytes>(pointer); }

template <typename Unit>
__forceinline__ void CopyUnits(const char* source, const Walk& from, char* destination,
                               const Walk& to, int bytes) {
  constexpr int kStep = kWarp * sizeof(Unit);
#pragma unroll 1
  for (int first = Lane() * sizeof(Unit); first < bytes; first += kLoadsInFlight * kStep) {
    Unit values[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int at = first + i * kStep;
      if (at < bytes) values[i] = __ldcg(reinterpret_cast<const Unit*>(source + from(at)));
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int at = first + i * kStep;
      if (at < bytes) __stcg(reinterpret_cast<Unit*>(destination + to(at)), values[i]);
    }
  }
}

// Uses the widest loads that this tile's alignment allows.
__forceinline__ void CopyAnyTile(Strided source, Strided destination, Bytes position, int bytes) {
  const Walk from(source.run_bytes, source.stride_bytes, position);
  const Walk to(destination.run_bytes, destination.stride_bytes, position);
  const unsigned odd = LowBits(source.base) | LowBits(destination.base) | from.misalignment() |
                       to.misalignment() | bytes;
  if (odd % 16 == 0) {
    CopyUnits<uint4>(source.base, from, destination.base, to, bytes);
  } else if (odd % 4 == 0) {
    CopyUnits<unsigned>(source.base, from, destination.base, to, bytes);
  } else if (odd % 2 == 0) {
    CopyUnits<unsigned short>(source.base, from, destination.base, to, bytes);
  } else {
    CopyUnits<unsigned char>(source.base, from, destination.base, to, bytes);
  }
}

__forceinline__ void CopyTile(Strided source, Strided destination, Bytes position, int bytes) {
  if (bytes != kTileBytes || source.run_bytes || destination.run_bytes ||
      (LowBits(source.base) | LowBits(destination.base)) % 16) {
    return CopyAnyTile(source, destination, position, bytes);
  }
  const uint4* const from = reinterpret_cast<const uint4*>(source.base + position) + Lane();
  uint4* const to = reinterpret_cast<uint4*>(destination.base + position) + Lane();
  uint4 values[kLoadsInFlight];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) values[i] = __ldcg(from + i * kWarp);
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) __stcg(to + i * kWarp, values[i]);
}

// For ForTiles.
__forceinline__ auto Copier(Strided source, Strided destination) {
  return [=](Bytes position, int bytes) { CopyTile(source, destination, position, bytes); };
}

// Elements are aligned to their size, so an address says which byte of the value belongs there.
__forceinline__ void FillTile(char* destination, int bytes, FillValue fill) {
  const int head = min(bytes, static_cast<int>(-LowBits(destination) % 16));
  const int tail = head + (bytes - head) / 16 * 16;
  for (int at = head + 16 * Lane(); at < tail; at += 16 * kWarp) {
    __stcg(reinterpret_cast<ulonglong2*>(destination + at), ulonglong2{fill.low, fill.high});
  }
  const int at = Lane() < 16 ? Lane() : tail + Lane() - 16;
  if (at < (Lane() < 16 ? head : bytes)) {
    const unsigned phase = LowBits(destination + at) % 16;
    destination[at] = (phase < 8 ? fill.low : fill.high) >> (phase % 8 * 8);
  }
}

// Each lane brings one run to fill.
__forceinline__ void FillRuns(Share& share, char* start, Bytes bytes, FillValue fill) {
  share.Take(bytes, [&](int lane) {
    return [=, run = FromLane(start, lane)](Bytes position, int tile_bytes) {
      FillTile(run + position, tile_bytes, fill);
    };
  });
}

}  // namespace jaxcoll::cuda
