#include "core/status.h"

#include <algorithm>

#include "core/text.h"

namespace jaxcoll {
namespace {

const char* ClassName(Code code) {
  switch (code) {
    case Code::kUsage:
      return "UsageError";
    case Code::kMismatch:
      return "MismatchError";
    case Code::kCapacity:
      return "CapacityError";
    case Code::kTimeout:
      return "CollectiveTimeoutError";
    case Code::kPeerLost:
      return "PeerLostError";
    case Code::kAborted:
      return "AbortedError";
    default:
      return "CollectiveError";
  }
}

}  // namespace

Status::Status(Code code, std::string message, std::vector<int> ranks) {
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  error_ = std::make_shared<const Error>(Error{code, std::move(message), std::move(ranks)});
}

std::string Status::ToString() const {
  if (ok()) return "ok";
  return Cat("jaxcoll.", ClassName(code()), ": ", message(),
             " [ranks at fault: ", ranks().empty() ? "none" : Ranges(ranks()), "]");
}

}  // namespace jaxcoll
