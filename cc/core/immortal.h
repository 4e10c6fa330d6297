#pragma once

#include <memory>

namespace jaxcoll {

// The process's one T. It is never destroyed, because XLA's threads may still call in while static
// destructors run. Any thread.
template <typename T>
T& Immortal() {
  static T* const instance = std::make_unique<T>().release();
  return *instance;
}

}  // namespace jaxcoll
