// The `nccl` transport: GPUs, in any number of processes and hosts.
#pragma once

#include <memory>

#include "core/transport.h"
#include "cuda/local.h"

namespace jaxcoll::nccl {

// All ranks call it, and get the same verdict. `one_process` says that they are threads of this
// process.
Result<std::unique_ptr<Transport>> MakeTransport(Peers& peers, std::shared_ptr<cuda::Local> local,
                                                 bool one_process);

}  // namespace jaxcoll::nccl
