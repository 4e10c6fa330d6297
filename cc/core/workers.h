#pragma once

#include <functional>

namespace jaxcoll {

// A borrowed pool of threads, valid on the thread of one call and until that call returns.
class Workers {
 public:
  virtual ~Workers() = default;
  virtual int count() const = 0;
  // The task may start late, even after the call has returned.
  virtual void Schedule(std::function<void()> task) = 0;
};

}  // namespace jaxcoll
