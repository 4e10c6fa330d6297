// Turns what kernels report into errors. Any thread.
#pragma once

#include <cstdint>
#include <memory>

#include "core/call.h"
#include "transport/direct/arguments.h"

namespace jaxcoll::direct {

// Names a captured call site to the kernels, for as long as it lives.
class Tag {
 public:
  explicit Tag(std::shared_ptr<const Label> label);
  ~Tag();
  Tag(const Tag&) = delete;
  Tag& operator=(const Tag&) = delete;

  uint64_t value() const { return value_; }

 private:
  uint64_t value_;
};

// The number by which kernels name an alarm, from 1.
unsigned NumberAlarm(const std::string& alarm);

// The fault that any rank's kernel has reported, if one has.
Status ReadFault(Signals& signals, int size);

}  // namespace jaxcoll::direct
