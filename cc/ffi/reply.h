// The outcome of a handler, which may be known only after it has returned.
//
// xla::ffi::Future does the same, but allocates two futures even for an outcome that is ready. This
// allocates none then, and otherwise only XLA's own.
#pragma once

#include <atomic>
#include <memory>
#include <variant>

#include "core/status.h"
#include "xla/ffi/api/ffi.h"

namespace jaxcoll::ffi {

class Reply {
 public:
  using Encoded = std::variant<XLA_FFI_Error*, XLA_FFI_Future*>;

  // Once, from any thread. If the handler has returned, this runs the rest of its program.
  void Set(const Status& status);

  // Once, as the handler returns.
  Encoded Encode(const XLA_FFI_Api* api);

  // Makes it as new, when no other thread has it.
  void Reset() {
    status_ = {};
    state_.store(State::kOpen, std::memory_order_relaxed);
  }

 private:
  enum class State { kOpen, kSet, kPromised };

  void Fulfil() const;

  Status status_;
  const XLA_FFI_Api* api_ = nullptr;
  XLA_FFI_Future* future_ = nullptr;
  // kSet publishes the status and the results; kPromised publishes the API and the future.
  std::atomic<State> state_ = State::kOpen;
};

}  // namespace jaxcoll::ffi

// Lets a handler return a Reply.
template <>
struct xla::ffi::ResultEncoding<xla::ffi::ExecutionStage::kExecute,
                                std::shared_ptr<jaxcoll::ffi::Reply>> {
  static jaxcoll::ffi::Reply::Encoded Encode(const XLA_FFI_Api* api, XLA_FFI_ExecutionContext*,
                                             std::shared_ptr<jaxcoll::ffi::Reply> reply) {
    return reply->Encode(api);
  }
};
