#include "cuda/nvlink.h"

#include <charconv>
#include <map>
#include <optional>
#include <string>

#include "core/immortal.h"
#include "core/log.h"
#include "core/text.h"
#include "cuda/gpu.h"

namespace jaxcoll::cuda {
namespace {

Status StartNvml() {
  Nvml& table = nvml();
  if (!table.Init) {
    const std::string names[] = {"libnvidia-ml.so.1"};
    JAXCOLL_ASSIGN(const Library library, Library::Open("NVML", names));
    table = {library};
    const std::string& missing = table.library.missing();
    if (!missing.empty()) return Status(Code::kFailed, Cat("NVML lacks ", missing, "."));
  }
  const int result = table.Init();
  return result == 0 ? Status() : Status(Code::kFailed, Cat("nvmlInit failed (", result, ")."));
}

// NVML writes CUDA's sixteen bytes as "GPU-" and groups of hexadecimal digits.
std::optional<uint64_t> ParseUuid(std::string text) {
  Uuid uuid;
  std::erase(text, '-');
  if (!text.starts_with("GPU") || text.size() != 3 + 2 * uuid.size()) return std::nullopt;
  for (size_t i = 0; i < uuid.size(); ++i) {
    const char* const digits = &text[3 + 2 * i];
    if (std::from_chars(digits, digits + 2, uuid[i], 16).ptr != digits + 2) return std::nullopt;
  }
  return IdOf(uuid);
}

// By id. A job's cgroup may deny it some of the host's GPUs.
std::map<uint64_t, void*> ListNvmlDevices() {
  if (const Status started = StartNvml(); !started.ok()) {
    Log(Level::kDebug, started.message() +
                           " So no NVLink is known, and 'auto' takes the transport nccl between "
                           "GPUs. In a container, add 'utility' to NVIDIA_DRIVER_CAPABILITIES.");
    return {};
  }
  std::map<uint64_t, void*> devices;
  unsigned count = 0;
  nvml().DeviceGetCount(&count);
  for (unsigned index = 0; index < count; ++index) {
    void* device;
    char text[96] = {};
    if (nvml().DeviceGetHandleByIndex(index, &device) != 0) continue;
    if (nvml().DeviceGetUUID(device, text, sizeof(text)) != 0) continue;
    if (const std::optional<uint64_t> id = ParseUuid(text)) devices[*id] = device;
  }
  return devices;
}

}  // namespace

Nvml& nvml() { return Immortal<Nvml>(); }

std::vector<uint64_t> NvlinkPeers(uint64_t gpu) {
  constexpr int kNvlinkCapability = 2, kSupported = 0;
  struct Once {
    const std::map<uint64_t, void*> devices = ListNvmlDevices();
  };
  const std::map<uint64_t, void*>& devices = Immortal<Once>().devices;
  std::vector<uint64_t> peers;
  if (!devices.contains(gpu)) return peers;
  for (const auto& [id, peer] : devices) {
    int status;
    if (id != gpu &&
        nvml().DeviceGetP2PStatus(devices.at(gpu), peer, kNvlinkCapability, &status) == 0 &&
        status == kSupported) {
      peers.push_back(id);
    }
  }
  return peers;
}

}  // namespace jaxcoll::cuda
