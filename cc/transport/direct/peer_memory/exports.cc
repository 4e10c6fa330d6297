#include "transport/direct/peer_memory/exports.h"

#include <algorithm>
#include <map>

#include "core/immortal.h"
#include "transport/direct/peer_memory/mapping.h"

namespace jaxcoll::direct {
namespace {

// Both are 0 for an address that CUDA does not know.
std::pair<uint64_t, uint64_t> Attributes(uintptr_t address, int first, int second) {
  std::pair<uint64_t, uint64_t> values;
  const int names[] = {first, second};
  void* places[] = {&values.first, &values.second};
  cuda::driver().PointerGetAttributes(2, names, places, reinterpret_cast<void*>(address));
  return values;
}

uint64_t Identify(uintptr_t address) {
  constexpr int kBufferId = 7, kMemoryBlockId = 20;
  const auto [buffer, block] = Attributes(address, kBufferId, kMemoryBlockId);
  return buffer * 0x9e3779b97f4a7c15 + block;
}

}  // namespace

Exports& Exports::Of(cuda::Gpu& gpu) {
  struct All : std::map<cuda::Gpu*, Exports> {};
  return (*Locked<All>())[&gpu];
}

template <typename Find>
bool Exports::Covers(const std::byte* buffer, int64_t bytes, Find find) {
  const auto begin = reinterpret_cast<uintptr_t>(buffer), end = begin + bytes;
  for (uintptr_t at = begin; at < end;) {
    const Entry* const entry = find(at);
    if (!entry || end > entry->chunk.range_begin + entry->chunk.range_bytes) return false;
    at = entry->chunk.begin + entry->chunk.bytes;
  }
  return true;
}

const Exports::Entry* Exports::Known(uintptr_t address) const {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return address - entry.chunk.begin < entry.chunk.bytes;
  });
  return found == entries_.end() ? nullptr : &*found;
}

const Exports::Entry* Exports::Discover(uintptr_t address) {
  constexpr int kRangeStart = 11, kRangeSize = 12;
  DropFreed();
  const auto* const pointer = reinterpret_cast<const void*>(address);
  void* begin;
  size_t bytes;
  if (!Export(pointer).ok() || cuda::driver().MemGetAddressRange(&begin, &bytes, pointer) != 0) {
    return nullptr;
  }
  const auto [range_begin, range_bytes] = Attributes(address, kRangeStart, kRangeSize);
  const Chunk chunk = {++version_, reinterpret_cast<uintptr_t>(begin), bytes, range_begin,
                       range_bytes};
  return &entries_.emplace_back(Entry{chunk, Identify(chunk.begin)});
}

void Exports::DropFreed() {
  version_ += std::erase_if(
      entries_, [](const Entry& entry) { return Identify(entry.chunk.begin) != entry.identity; });
}

bool Exports::Add(const std::byte* buffer, int64_t bytes) {
  std::lock_guard lock(mutex_);
  return Covers(buffer, bytes, [&](uintptr_t address) {
    const Entry* const known = Known(address);
    return known && Identify(known->chunk.begin) == known->identity ? known : Discover(address);
  });
}

bool Exports::Holds(const std::byte* buffer, int64_t bytes) {
  std::lock_guard lock(mutex_);
  return Covers(buffer, bytes, [&](uintptr_t address) { return Known(address); });
}

std::vector<Chunk> Exports::List() {
  std::lock_guard lock(mutex_);
  DropFreed();
  std::vector<Chunk> chunks;
  for (const Entry& entry : entries_) chunks.push_back(entry.chunk);
  return chunks;
}

}  // namespace jaxcoll::direct
