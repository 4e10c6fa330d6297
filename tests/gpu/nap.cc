// A custom call that keeps the thread of device 2 from launching what follows it.
#include <chrono>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error Sleep(int32_t device, double seconds, ffi::AnyBuffer,
                        ffi::Result<ffi::AnyBuffer>) {
  if (device == 2) std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(Nap, Sleep,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .Attr<double>("seconds")
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>());
