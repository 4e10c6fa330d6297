// The CUDA driver, loaded at run time, and owners for its handles. Any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/library.h"

namespace jaxcoll::cuda {

using Context = void*;
using Stream = void*;

constexpr int kNotReady = 600;

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
struct LaunchConfig {
  unsigned blocks[3], threads[3], shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

// CUmemAllocationProp and CUmemAccessDesc, for a device's memory that a descriptor can share.
constexpr int kPosixDescriptor = 1;
struct AllocationProperties {
  int type = 1, handle_types = kPosixDescriptor, location_type = 1, device = 0;
  uint64_t unused[2] = {};
};
struct Access {
  int location_type = 1, device = 0, flags = 3;
};

// Each function returns a CUresult. Device addresses are passed as pointers.
struct Driver {
  static constexpr char kPrefix[] = "cu";
  Library library;

  JAXCOLL_FUNCTION(Init, unsigned flags);
  JAXCOLL_FUNCTION(GetErrorName, int result, const char** name);
  JAXCOLL_FUNCTION(DeviceGetCount, int* count);
  JAXCOLL_FUNCTION(DeviceGet, int* device, int ordinal);
  int (*DeviceGetUuid)(void* sixteen_bytes, int device) = library.Need("cuDeviceGetUuid_v2");
  JAXCOLL_FUNCTION(DeviceGetAttribute, int* value, int attribute, int device);
  JAXCOLL_FUNCTION(DeviceCanAccessPeer, int* can, int device, int peer);
  JAXCOLL_FUNCTION(DevicePrimaryCtxRetain, Context* context, int device);
  JAXCOLL_FUNCTION(CtxGetCurrent, Context* context);
  JAXCOLL_FUNCTION(CtxSetCurrent, Context context);
  JAXCOLL_FUNCTION(CtxGetDevice, int* device);
  JAXCOLL_FUNCTION(CtxEnablePeerAccess, Context peer, unsigned flags);
  JAXCOLL_FUNCTION(PointerGetAttribute, void* value, int attribute, const void* address);
  JAXCOLL_FUNCTION(PointerGetAttributes, unsigned count, const int* attributes, void** values,
                   const void* address);
  int (*MemGetAddressRange)(void** begin, size_t* bytes,
                            const void* address) = library.Need("cuMemGetAddressRange_v2");
  JAXCOLL_FUNCTION(MemGetAllocationGranularity, size_t* bytes, const AllocationProperties*,
                   int option);
  JAXCOLL_FUNCTION(MemCreate, uint64_t* memory, size_t bytes, const AllocationProperties*,
                   uint64_t flags);
  JAXCOLL_FUNCTION(MemRetainAllocationHandle, uint64_t* memory, const void* address);
  JAXCOLL_FUNCTION(MemExportToShareableHandle, int* descriptor, uint64_t memory, int type,
                   uint64_t flags);
  JAXCOLL_FUNCTION(MemImportFromShareableHandle, uint64_t* memory, intptr_t descriptor, int type);
  JAXCOLL_FUNCTION(MemRelease, uint64_t memory);
  JAXCOLL_FUNCTION(MemAddressReserve, void** address, size_t bytes, size_t alignment, void* hint,
                   uint64_t flags);
  JAXCOLL_FUNCTION(MemAddressFree, void* address, size_t bytes);
  JAXCOLL_FUNCTION(MemMap, void* address, size_t bytes, size_t offset, uint64_t memory,
                   uint64_t flags);
  JAXCOLL_FUNCTION(MemUnmap, void* address, size_t bytes);
  JAXCOLL_FUNCTION(MemSetAccess, void* address, size_t bytes, const Access* access, size_t count);
  JAXCOLL_FUNCTION(MemHostAlloc, void** address, size_t bytes, unsigned flags);
  JAXCOLL_FUNCTION(MemFreeHost, void* address);
  JAXCOLL_FUNCTION(MemcpyAsync, void* destination, const void* source, size_t bytes, Stream stream);
  JAXCOLL_FUNCTION(MemsetD32Async, void* destination, unsigned value, size_t count, Stream stream);
  JAXCOLL_FUNCTION(StreamCreate, Stream* stream, unsigned flags);
  int (*StreamDestroy)(Stream stream) = library.Need("cuStreamDestroy_v2");
  JAXCOLL_FUNCTION(StreamGetCtx, Stream stream, Context* context);
  JAXCOLL_FUNCTION(StreamQuery, Stream stream);
  JAXCOLL_FUNCTION(StreamSynchronize, Stream stream);
  JAXCOLL_FUNCTION(StreamWaitEvent, Stream stream, void* event, unsigned flags);
  JAXCOLL_FUNCTION(ThreadExchangeStreamCaptureMode, int* mode);
  JAXCOLL_FUNCTION(EventCreate, void** event, unsigned flags);
  int (*EventDestroy)(void* event) = library.Need("cuEventDestroy_v2");
  JAXCOLL_FUNCTION(EventQuery, void* event);
  JAXCOLL_FUNCTION(EventRecord, void* event, Stream stream);
  JAXCOLL_FUNCTION(ModuleLoadData, void** module, const void* image);
  JAXCOLL_FUNCTION(ModuleGetFunction, void** function, void* module, const char* name);
  JAXCOLL_FUNCTION(LaunchKernelEx, const LaunchConfig* config, void* function, void** arguments,
                   void** extra);
};

Status LoadDriver();

// Only after LoadDriver has succeeded. Tests may replace its entries.
Driver& driver();

// For an error that says that GPU memory has run out.
constexpr char kHowToLeaveMemory[] =
    " jaxcoll and NCCL need GPU memory outside XLA's pool, which from jax 0.12 may grow to the "
    "whole GPU. Cap it with XLA_PYTHON_CLIENT_MEM_FRACTION=0.75, or lower the fraction that is "
    "set.";

Status Check(int result, const char* function);

#define JAXCOLL_CUDA(function, ...) \
  JAXCOLL_TRY(::jaxcoll::cuda::Check(::jaxcoll::cuda::driver().function(__VA_ARGS__), #function))

// Makes a context current on this thread, for a scope.
class ScopedContext {
 public:
  explicit ScopedContext(Context context);
  ~ScopedContext();
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;

 private:
  const Context context_;
  Context previous_ = nullptr;
};

// Releasing memory waits for the device's running kernels.
struct Releaser {
  Context context;
  int (*release)(void*);
  void operator()(void* handle) const;
};
using Handle = std::unique_ptr<void, Releaser>;

// Zeroed, and mapped into every device at the same address.
Result<Handle> AllocatePinned(Context context, size_t bytes);
Result<Handle> CreateEvent(Context context);
Result<Handle> CreateStream(Context context);

// Copies between the device and ordinary host memory, once the stream's work is done.
Status CopyNow(void* destination, const void* source, size_t bytes, Stream stream);

}  // namespace jaxcoll::cuda
