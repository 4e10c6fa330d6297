// The number by which kernels name a call site, and the way back from it. Any thread.
#pragma once

#include <cstdint>
#include <memory>

#include "core/call.h"

namespace jaxcoll::gpu {

class Tag {
 public:
  // Equal in all processes that give the same `name`.
  // Tags of one `name` match, whatever their `line`.
  explicit Tag(std::string_view name, std::string_view line = "");

  uint64_t value() const { return value_; }

  // Makes the tag stand for `call`. Programs that differ only in their source lines share tags.
  void Claim(const std::shared_ptr<const Call>& call) const;

  // Null if no site of this process has had that tag of late.
  static std::shared_ptr<const Call> CallOf(uint64_t value);

  struct Slot;

 private:
  uint64_t value_;
  std::shared_ptr<Slot> slot_;
};

}  // namespace jaxcoll::gpu
