// Where ranks learn each other's addresses: a thread in the process that made the id. Any thread.
#pragma once

#include <optional>
#include <string>

#include "core/status.h"

namespace jaxcoll::processes {

// Starts a rendezvous, and returns its unique id. It listens on `host`, or else on loopback.
//
// It ends once all ranks have joined, or have been told why they cannot. If it is `reusable` it
// starts afresh instead, and lasts as long as the process.
Result<std::string> MakeUniqueId(const std::optional<std::string>& host, bool reusable = false);

}  // namespace jaxcoll::processes
