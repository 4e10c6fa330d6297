// The path of every blocking collective: agree, then move.
#pragma once

#include "control/control_channel.h"
#include "control/launch.h"
#include "core/request.h"
#include "core/transport.h"

namespace jaxcoll {

struct Outcome {
  Status status;
  // Whether the group is still usable. If so, every rank got the same status.
  bool usable = true;
  bool waits = false;  // Whether the caller must wait for the GPU's verdict now.
};

// Any error ends the group.
inline Outcome Fatal(const Status& status) { return {status, /*usable=*/status.ok()}; }

// Runs one rank's part of any call but kMessages, on the calling thread. A `refusal` is an error
// that this rank has already found; the request's buffers are then not touched.
Outcome Perform(Request& request, ControlChannel& channel, Transport& transport,
                Status refusal = {}, const Terms& terms = {});

}  // namespace jaxcoll
