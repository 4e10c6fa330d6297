// The `mpi` transport, for CPU ranks on several hosts.
#pragma once

#include <memory>

#include "core/peers.h"
#include "core/status.h"
#include "core/transport.h"

namespace jaxcoll::mpi {

// All ranks call it, and all get an error if one does. They may be any of the MPI job's, in any
// order. Unless MPI is running already, the first call waits until every process of the job has
// started it. `peers` must outlive the transport's calls.
Result<std::unique_ptr<Transport>> MakeTransport(Peers& peers);

}  // namespace jaxcoll::mpi
