// Peer access can be reported and still be broken, as behind some IOMMUs. So a group tries it.
#pragma once

#include "transport/direct/transport.h"

namespace jaxcoll::direct {

// All ranks call it, and get the same verdict. It leaves the transport's timeout short.
Status SelfTest(DirectTransport& transport, Peers& peers, cuda::Stream stream, int devices);

}  // namespace jaxcoll::direct
