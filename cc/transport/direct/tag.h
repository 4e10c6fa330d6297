// Names a captured call site to the kernels. Any thread.
#pragma once

#include <cstdint>
#include <memory>

#include "core/call.h"

namespace jaxcoll::direct {

class Tag {
 public:
  explicit Tag(std::shared_ptr<const Label> label);
  ~Tag();
  Tag(const Tag&) = delete;
  Tag& operator=(const Tag&) = delete;

  // Never 0.
  uint64_t value() const { return value_; }

  // Kernels outlast their program, so the labels of the tags that were destroyed last are kept.
  static std::shared_ptr<const Label> LabelOf(uint64_t value);

 private:
  uint64_t value_;
};

}  // namespace jaxcoll::direct
