#include "cuda/gpu.h"

#include <bit>

#include "core/immortal.h"
#include "cuda/compiler.h"

namespace jaxcoll::cuda {
namespace {

struct Gpus : std::map<Context, Gpu> {};

}  // namespace

Result<Gpu*> Gpu::Of(Context context) {
  constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76;
  const Locked<Gpus> gpus;
  Gpu& gpu = (*gpus)[context];
  if (gpu.context_) return &gpu;
  const ScopedContext scope(context);
  int major, minor;
  JAXCOLL_CUDA(CtxGetDevice, &gpu.device_);
  JAXCOLL_CUDA(DeviceGetAttribute, &gpu.multiprocessors_, kMultiprocessorCount, gpu.device_);
  JAXCOLL_CUDA(DeviceGetAttribute, &major, kCapabilityMajor, gpu.device_);
  JAXCOLL_CUDA(DeviceGetAttribute, &minor, kCapabilityMinor, gpu.device_);
  gpu.architecture_ = 10 * major + minor;
  gpu.context_ = context;
  return &gpu;
}

Result<Gpu*> Gpu::OfStream(Stream stream) {
  JAXCOLL_TRY(LoadDriver());
  Context context;
  JAXCOLL_CUDA(StreamGetCtx, stream, &context);
  return Of(context);
}

Result<Gpu*> Gpu::OfAddress(const void* device_memory) {
  constexpr int kDeviceOrdinal = 9;
  JAXCOLL_TRY(LoadDriver());
  int ordinal, device;
  Context context;
  JAXCOLL_CUDA(PointerGetAttribute, &ordinal, kDeviceOrdinal, device_memory);
  JAXCOLL_CUDA(DeviceGet, &device, ordinal);
  JAXCOLL_CUDA(DevicePrimaryCtxRetain, &context, device);  // The one that XLA uses.
  return Of(context);
}

Result<void*> Gpu::Module(const std::string& file) {
  std::lock_guard lock(mutex_);
  void*& module = modules_[file];
  if (!module) {
    JAXCOLL_ASSIGN(const std::string* cubin, Compile(file, architecture_));
    JAXCOLL_CUDA(ModuleLoadData, &module, cubin->data());
  }
  return module;
}

Result<void*> Gpu::Kernel(const std::string& file, const char* name) {
  const ScopedContext scope(context_);
  JAXCOLL_ASSIGN(void* const module, Module(file));
  void* kernel;
  JAXCOLL_CUDA(ModuleGetFunction, &kernel, module, name);
  return kernel;
}

void Gpu::NoteSharing(int ranks) {
  std::lock_guard lock(mutex_);
  if (ranks > sharing_) sharing_ = ranks;
}

uint64_t IdOf(const Uuid& uuid) {
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(uuid);
  return halves[0] * 0x9e3779b97f4a7c15 + halves[1];
}

Result<std::vector<Visible>> ListVisible() {
  JAXCOLL_TRY(LoadDriver());
  int count;
  JAXCOLL_CUDA(DeviceGetCount, &count);
  std::vector<Visible> gpus(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    Uuid uuid;
    JAXCOLL_CUDA(DeviceGet, &gpus[ordinal].device, ordinal);
    JAXCOLL_CUDA(DeviceGetUuid, uuid.data(), gpus[ordinal].device);
    gpus[ordinal].id = IdOf(uuid);
  }
  return gpus;
}

}  // namespace jaxcoll::cuda
