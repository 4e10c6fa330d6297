// The `host` transport between the CPU processes of one machine.
#pragma once

#include <memory>

#include "core/peers.h"
#include "core/status.h"
#include "core/transport.h"

namespace jaxcoll::host {

// All ranks call it, and all get an error if one does.
//
// Bytes travel through a ring for each pair. With `direct_reads`, a large message is instead read
// straight from its sender, if the system lets every rank read every other. A rank holds under
// 10 MiB, whatever the messages and the number of ranks.
Result<std::unique_ptr<Transport>> MakeSharedMemoryTransport(Peers& peers,
                                                             bool direct_reads = true);

}  // namespace jaxcoll::host
