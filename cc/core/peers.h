// What a transport may ask of the control plane.
#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "core/status.h"

namespace jaxcoll {

// The least that a library gets to set itself up.
constexpr std::chrono::seconds kSetUpTime{30};

// One rank's view of its group. Only the thread that runs the rank's call may use it, except
// for Health.
class Peers {
 public:
  virtual ~Peers() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Every rank's `bytes`, for set-up. All ranks call it, and it blocks until they have. If any
  // of them passes an error as `mine`, all get that error: so a step that can fail on one rank
  // alone ends with a Share, and nobody is left waiting.
  virtual Result<std::vector<std::string>> Share(std::string_view bytes, Status mine = {}) = 0;

  // Why the group has ended, if it has. Cheap. A transport that waits calls it at least every
  // 100 ms and gives up on an error. It turns bad when a peer is lost, on an abort, on Ctrl-C,
  // and when the current call outlasts the timeout.
  virtual Status Health() = 0;

  // Gives the current call at least so long, however short the timeout is, for a library is setting
  // itself up. A warning or a timeout then ends with `advice`.
  virtual void AllowSetUp(std::chrono::seconds /*least*/, const char* /*advice*/) {}
};

}  // namespace jaxcoll
