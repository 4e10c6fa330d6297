// Moves bytes between ranks that agree.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "core/peers.h"
#include "core/plan.h"
#include "core/request.h"
#include "core/status.h"

namespace jaxcoll {

class Queue;

// What this process has moved between different ranks, for benchmarks and tests: the bytes that
// plans send, and those that kernels of kTokens calls read or write. Publishes only its own value.
inline std::atomic<int64_t> crossed_bytes = 0;

// One rank's end. Calls come from one thread at a time, except for Abort and Poll.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::string_view name() const = 0;

  // Whether Run works out this call by itself, ignores the plan, and compares the ranks' tags.
  virtual bool PlansOnDevice(const Call&) const { return false; }

  // The request's indices as PackCounts gives them. Waits for the device to compute them.
  virtual Result<std::vector<int64_t>> ReadCounts(const Request& request) {
    return PackCounts(*request.call, request.indices);
  }

  // Before the ranks agree on a call: lets its other ranks reach the request's buffers.
  virtual Status Offer(const Request&) { return {}; }

  // Carries out the plan, with its fills and tallies. On CPU the outputs are ready on return; on
  // GPU the work is on the request's stream. An error ends the group. For kMessages only the
  // named ranks are here, so `peers.Share` is not allowed.
  virtual Status Run(const Request& request, const Plan& plan, Peers& peers) = 0;

  // Null if no work outlasts Run.
  virtual Queue* queue() { return nullptr; }

  // The error of work that failed after Run had returned. Any thread.
  virtual Status Poll() { return {}; }

  // Ends the work in flight, for good. Any thread.
  virtual void Abort() {}
};

}  // namespace jaxcoll
