// Reading a peer's buffer in place, with process_vm_readv: one copy, where a ring takes two.
// Each object belongs to one thread at a time.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "core/status.h"
#include "transport/common/wire.h"

namespace jaxcoll::host {

// A span of the lender's memory. It stays unchanged until the borrower says that it is done.
using Loan = Span<const std::byte>;

// Where a process keeps a random word for as long as its loans are good. A borrower reads the word
// after the data. So it notices a lender that gave up meanwhile, or died and left its process id
// to another.
struct Pledge {
  int64_t pid;
  const void* address;
  uint64_t word;
};

class Lender {
 public:
  Lender();
  ~Lender() { Withdraw(); }

  Pledge pledge() const;
  void Withdraw() { word_.store(0); }

  // Whether `region` has runs long enough to be worth reading one by one.
  static bool Suits(const Region& region);

 private:
  std::atomic<uint64_t> word_;  // Cleared before any buffer that was lent can change.
};

class Borrower {
 public:
  // Whether this process may read the lender's memory, and its loans are good.
  static bool Holds(const Pledge& pledge);

  // Copies some of `loan`, from `done` bytes into it, to the start of `to`. Returns how many bytes,
  // which is 0 if the lender has given up or is gone.
  Result<int64_t> Read(const Pledge& pledge, const Loan& loan, int64_t done,
                       const Span<std::byte>& to);

 private:
  std::unique_ptr<std::byte[]> staging_;  // For a destination whose runs are short.
};

}  // namespace jaxcoll::host
