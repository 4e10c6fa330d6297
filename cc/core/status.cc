#include "core/status.h"

#include <algorithm>

#include "core/text.h"

namespace jaxcoll {

Status::Status(Code code, std::string message, std::vector<int> ranks) {
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  error_ = std::make_shared<const Error>(Error{code, std::move(message), std::move(ranks)});
}

Status Status::Within(std::string_view before, std::string_view after) const {
  return Status(code(), Cat(before, ": ", message(), after), ranks());
}

std::string Status::ToString() const {
  constexpr const char* kClasses[] = {
      "",         "Usage",   "Mismatch",  "Capacity", "CollectiveTimeout",
      "PeerLost", "Aborted", "Collective"};
  if (ok()) return "ok";
  return Cat("jaxcoll.", kClasses[static_cast<int>(code())], "Error: ", message(),
             " [ranks at fault: ", ranks().empty() ? "none" : Ranges(ranks()), "]");
}

}  // namespace jaxcoll
