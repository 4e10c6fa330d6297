#include "cuda/driver.h"

#include <cstring>

#include "core/immortal.h"
#include "core/text.h"

namespace jaxcoll::cuda {
namespace {

Status Load() {
  Driver& table = driver();
  if (table.Init) return {};
  const std::string names[] = {"libcuda.so.1"};
  const Result<Library> library = Library::Open("The CUDA driver", names);
  if (!library.ok()) {
    return Status(Code::kFailed, library.status().message() + " Install NVIDIA's driver.");
  }
  table = {*library};
  if (const std::string& missing = table.library.missing(); !missing.empty()) {
    return Status(Code::kFailed,
                  Cat("the CUDA driver lacks ", missing, ". Install one for CUDA 12.1 or newer."));
  }
  JAXCOLL_CUDA(Init, 0);
  return {};
}

}  // namespace

Driver& driver() { return Immortal<Driver>(); }

Status LoadDriver() {
  static const Status status = Load();
  return status;
}

Status Check(int result, const char* function) {
  if (result == 0) return {};
  const char* name = nullptr;
  driver().GetErrorName(result, &name);
  constexpr int kOutOfMemory = 2;
  return Status(Code::kFailed,
                Cat("cu", function, " failed with ", name ? name : "an unknown error", " (", result,
                    ").", result == kOutOfMemory ? kHowToLeaveMemory : ""));
}

// A failure here shows in the next call, which then finds no context or the wrong one.
ScopedContext::ScopedContext(Context context) : context_(context) {
  driver().CtxGetCurrent(&previous_);
  if (previous_ != context_) driver().CtxSetCurrent(context_);
}

ScopedContext::~ScopedContext() {
  if (previous_ != context_) driver().CtxSetCurrent(previous_);
}

void Releaser::operator()(void* handle) const {
  const ScopedContext scope(context);
  release(handle);
}

Result<Handle> AllocatePinned(Context context, size_t bytes) {
  constexpr unsigned kPortableAndMapped = 3;
  const ScopedContext scope(context);
  void* address;
  JAXCOLL_CUDA(MemHostAlloc, &address, bytes, kPortableAndMapped);
  std::memset(address, 0, bytes);
  return Handle(address, {context, driver().MemFreeHost});
}

Result<Handle> CreateEvent(Context context) {
  constexpr unsigned kDisableTiming = 2;
  const ScopedContext scope(context);
  void* event;
  JAXCOLL_CUDA(EventCreate, &event, kDisableTiming);
  return Handle(event, {context, driver().EventDestroy});
}

Result<Handle> CreateStream(Context context) {
  constexpr unsigned kNonBlocking = 1;
  const ScopedContext scope(context);
  Stream stream;
  JAXCOLL_CUDA(StreamCreate, &stream, kNonBlocking);
  return Handle(stream, {context, driver().StreamDestroy});
}

Status CopyNow(void* destination, const void* source, size_t bytes, Stream stream) {
  // A copy that waits inside the driver could hold up the launch that the stream is waiting for.
  JAXCOLL_CUDA(StreamSynchronize, stream);
  JAXCOLL_CUDA(MemcpyAsync, destination, source, bytes, stream);
  JAXCOLL_CUDA(StreamSynchronize, stream);
  return {};
}

}  // namespace jaxcoll::cuda
