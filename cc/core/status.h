// Errors as values. A Status is immutable, so any thread may read or copy it.
#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace jaxcoll {

// Each code is one of the Python error classes; kFailed is their base, CollectiveError.
enum class Code { kOk, kUsage, kMismatch, kCapacity, kTimeout, kPeerLost, kAborted, kFailed };

class [[nodiscard]] Status {
 public:
  Status() = default;
  // `ranks` are the ranks at fault.
  Status(Code code, std::string message, std::vector<int> ranks = {});

  bool ok() const { return error_ == nullptr; }
  Code code() const { return ok() ? Code::kOk : error_->code; }
  // These two need !ok().
  const std::string& message() const { return error_->message; }
  const std::vector<int>& ranks() const { return error_->ranks; }

  // The same error, with texts around its message.
  Status Within(std::string_view before, std::string_view after = "") const;

  // "jaxcoll.<Class>: <message> [ranks at fault: 0-1, 3]", which `jaxcoll.diagnose` parses.
  std::string ToString() const;

 private:
  struct Error {
    Code code;
    std::string message;
    std::vector<int> ranks;
  };
  std::shared_ptr<const Error> error_;
};

template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Status error) : status_(std::move(error)) {}

  bool ok() const { return value_.has_value(); }
  const Status& status() const { return status_; }
  T value_or_default() const { return value_.value_or(T()); }
  T& operator*() { return *value_; }
  const T& operator*() const { return *value_; }
  T* operator->() { return &*value_; }
  const T* operator->() const { return &*value_; }

 private:
  Status status_;
  std::optional<T> value_;
};

// Runs `body`, and turns what the standard library may throw into a value.
template <typename Body>
auto Guarded(Body body) noexcept -> decltype(body()) {
  try {
    return body();
  } catch (const std::exception& error) {
    return Status(Code::kFailed, std::string("the host ran out of a resource: ") + error.what());
  }
}

}  // namespace jaxcoll

#define JAXCOLL_TRY(expression)                                            \
  do {                                                                     \
    if (::jaxcoll::Status tried = (expression); !tried.ok()) return tried; \
  } while (false)

#define JAXCOLL_PASTE_(a, b) a##b
#define JAXCOLL_PASTE(a, b) JAXCOLL_PASTE_(a, b)
#define JAXCOLL_ASSIGN_(result, target, expression) \
  auto result = (expression);                       \
  if (!result.ok()) return result.status();         \
  target = std::move(*result)
#define JAXCOLL_ASSIGN(target, expression) \
  JAXCOLL_ASSIGN_(JAXCOLL_PASTE(result_, __LINE__), target, expression)
