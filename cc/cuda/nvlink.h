// Which GPUs NVLink joins, according to NVML. Any thread.
#pragma once

#include <cstdint>
#include <vector>

#include "core/library.h"

namespace jaxcoll::cuda {

// Each function returns an nvmlReturn_t.
struct Nvml {
  static constexpr char kPrefix[] = "nvml";
  Library library;

  int (*Init)() = library.Need("nvmlInit_v2");
  int (*DeviceGetCount)(unsigned* count) = library.Need("nvmlDeviceGetCount_v2");
  int (*DeviceGetHandleByIndex)(unsigned index,
                                void** device) = library.Need("nvmlDeviceGetHandleByIndex_v2");
  JAXCOLL_FUNCTION(DeviceGetUUID, void* device, char* text, unsigned length);
  JAXCOLL_FUNCTION(DeviceGetP2PStatus, void* device, void* peer, int capability, int* status);
};

// Tests may fill it before its first use.
Nvml& nvml();

// By their ids, as in `Visible`. They include those that CUDA_VISIBLE_DEVICES hides, and those
// behind an NVSwitch. None if NVML cannot tell.
std::vector<uint64_t> NvlinkPeers(uint64_t gpu);

}  // namespace jaxcoll::cuda
