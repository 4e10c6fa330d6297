// Shared objects that cost no allocation, and keep their vectors' storage from one use to the next.
// Any thread.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <mutex>

#include "core/immortal.h"
#include "core/spin.h"

namespace jaxcoll {
namespace recycling {

template <typename T>
struct Slot {
  alignas(std::max_align_t) std::byte counts[64];  // For shared_ptr's control block.
  T value;
};

template <typename T>
class Spares {
 public:
  std::unique_ptr<Slot<T>> Take() {
    if (std::lock_guard lock(lock_); count_ > 0) return std::move(kept_[--count_]);
    return std::make_unique<Slot<T>>();
  }

  void Keep(std::unique_ptr<Slot<T>> spare) {
    std::lock_guard lock(lock_);
    if (count_ < kept_.size()) kept_[count_++] = std::move(spare);
  }

 private:
  SpinLock lock_;
  size_t count_ = 0;
  std::array<std::unique_ptr<Slot<T>>, 128> kept_;
};

// Gives shared_ptr the slot's own space. Freeing that is the last thing that shared_ptr does, so
// the slot is spare from then on.
template <typename Block, typename T>
struct InSlot {
  using value_type = Block;

  explicit InSlot(Slot<T>* slot) : slot(slot) {}
  template <typename Other>
  InSlot(const InSlot<Other, T>& other) : slot(other.slot) {}
  bool operator==(const InSlot&) const = default;

  Block* allocate(size_t) {
    static_assert(sizeof(Block) <= sizeof(slot->counts));
    return reinterpret_cast<Block*>(slot->counts);
  }
  void deallocate(Block*, size_t) { Immortal<Spares<T>>().Keep(std::unique_ptr<Slot<T>>(slot)); }

  Slot<T>* slot;
};

}  // namespace recycling

// A new T, or a used one on which its last owner has called `Clear()`.
template <typename T>
std::shared_ptr<T> Recycled() {
  recycling::Slot<T>* const slot = Immortal<recycling::Spares<T>>().Take().release();
  return {&slot->value, [](T* used) { used->Clear(); }, recycling::InSlot<T, T>(slot)};
}

}  // namespace jaxcoll
