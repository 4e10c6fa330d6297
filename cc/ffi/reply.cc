#include "ffi/reply.h"

#include "core/log.h"
#include "core/text.h"
#include "ffi/decode.h"

namespace jaxcoll::ffi {
namespace {

XLA_FFI_Error* EncodeStatus(const XLA_FFI_Api* api, const Status& status) {
  return status.ok() ? nullptr : xla::ffi::internal::CreateError(api, ToError(status));
}

}  // namespace

void Reply::Set(const Status& status) {
  status_ = status;
  if (state_.exchange(State::kSet, std::memory_order_acq_rel) == State::kPromised) Fulfil();
}

Reply::Encoded Reply::Encode(const XLA_FFI_Api* api) {
  if (state_.load(std::memory_order_acquire) == State::kSet) return EncodeStatus(api, status_);
  XLA_FFI_Future_Create_Args create = {XLA_FFI_Future_Create_Args_STRUCT_SIZE};
  if (XLA_FFI_Error* error = api->XLA_FFI_Future_Create(&create)) return error;
  api_ = api;
  future_ = create.future;
  if (state_.exchange(State::kPromised, std::memory_order_acq_rel) == State::kSet) Fulfil();
  return create.future;
}

void Reply::Fulfil() const {
  XLA_FFI_Error* refusal;
  if (status_.ok()) {
    XLA_FFI_Future_SetAvailable_Args args = {XLA_FFI_Future_SetAvailable_Args_STRUCT_SIZE, nullptr,
                                             future_};
    refusal = api_->XLA_FFI_Future_SetAvailable(&args);
  } else {
    XLA_FFI_Future_SetError_Args args = {XLA_FFI_Future_SetError_Args_STRUCT_SIZE, nullptr, future_,
                                         EncodeStatus(api_, status_)};
    refusal = api_->XLA_FFI_Future_SetError(&args);
  }
  if (!refusal) return;
  // Only an incompatible XLA refuses, and the device that could raise this is the one that waits.
  Log(Level::kError, Cat("XLA refused the outcome of a call, so its device cannot go on: ",
                         xla::ffi::internal::GetErrorMessage(api_, refusal)));
  xla::ffi::internal::DestroyError(api_, refusal);
}

}  // namespace jaxcoll::ffi
