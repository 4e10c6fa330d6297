#pragma once

#include <memory>
#include <mutex>

namespace jaxcoll {

// The process's one T. It is never destroyed, because XLA's threads may still call in while static
// destructors run. Any thread.
template <typename T>
T& Immortal() {
  static T* const instance = std::make_unique<T>().release();
  return *instance;
}

// The same for a T that needs a lock, which this holds. Give each use a type of its own.
template <typename T>
class Locked {
 public:
  T& operator*() const { return Immortal<Shared>().value; }
  T* operator->() const { return &**this; }

 private:
  struct Shared {
    std::mutex mutex;
    T value;
  };
  const std::lock_guard<std::mutex> lock_{Immortal<Shared>().mutex};
};

}  // namespace jaxcoll
