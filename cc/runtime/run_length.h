// Tells whether a rank's call is its last in a run, for programs that always make the same calls.
// XLA does not say, so it goes by the program's previous run. For one thread at a time.
#pragma once

#include <cstdint>
#include <memory>

namespace jaxcoll {

class RunLength {
 public:
  // How many calls a program made, or 0. It is kept with the site of the program's first call.
  using Record = std::shared_ptr<int64_t>;

  void Begin(Record record) {
    if (record_) *record_ = calls_;
    record_ = std::move(record);
    calls_ = 0;
  }

  void Count() { ++calls_; }

  // Whether another call is sure to follow the next one, unless the run fails.
  bool Continues() const { return record_ && calls_ + 1 < *record_; }

 private:
  Record record_;
  int64_t calls_ = 0;
};

}  // namespace jaxcoll
