// The direct kernels on one GPU, and its table of bindings.
#pragma once

#include <cstdint>
#include <mutex>

#include "core/request.h"
#include "cuda/gpu.h"
#include "transport/direct/arguments.h"

namespace jaxcoll::direct {

// How a launch finds its group: by an index into the table, given here or found on the device.
struct Address {
  unsigned binding = 0;
  const unsigned* binding_index = nullptr;
  uint64_t tag = 0;
};

// Immortal. Any thread may call it, with the GPU's context current.
class Launcher {
 public:
  static Result<Launcher*> Of(cuda::Gpu& gpu);

  // Adds to the table, for good: a graph that is in flight may still look an old entry up.
  Result<unsigned> Add(const Binding& binding, cuda::Stream stream);

  // Needs no set-up on the host, so a command buffer can capture it.
  Status Launch(const Request& request, const Address& address) const;

 private:
  Status Load(cuda::Gpu& gpu);

  void* kernels_[3][2] = {};  // Dense, reducing or counted; few or many leaves.
  void* tokens_kernel_ = nullptr;
  bool launches_early_ = false;
  int multiprocessors_ = 0;
  int gpus_ = 1;
  std::mutex mutex_;
  Binding* table_ = nullptr;
  unsigned bindings_ = 1;  // Entry 0 stays empty.
};

}  // namespace jaxcoll::direct
