// The path of every blocking collective: agree, then move.
#pragma once

#include "control/board.h"
#include "core/request.h"
#include "core/transport.h"

namespace jaxcoll {

struct Outcome {
  Status status;
  // Whether the group is still usable. If so, every rank got the same status.
  bool usable = true;
};

// Runs one rank's part of any call but kMessages, on the calling thread. A `refusal` is an error
// that this rank has already found; the request's buffers are then not touched.
Outcome Perform(const Request& request, Board& board, Transport& transport, Status refusal = {});

}  // namespace jaxcoll
