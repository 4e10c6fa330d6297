// Chooses among the GPU transports.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <tuple>

#include "core/transport.h"
#include "transport/direct/transport.h"

namespace jaxcoll {

// For ranks in several processes. All call it, and get the same verdict. `device_memory` is any
// address on the rank's GPU.
Result<std::unique_ptr<Transport>> MakeProcessGpuTransport(Peers& peers, const void* device_memory);

// Whether `direct` can be expected to serve a group of this process's GPUs.
bool DirectServes(int group_size);

// For the GPUs of one process: `direct`, NCCL, or whichever of them is faster for a call.
class MeshGpuTransport final : public Transport {
 public:
  struct Options {
    std::string group;    // Its name.
    std::string setting;  // "auto", "nccl" or "direct".
    cuda::Stream stream;
    const void* xla_memory;
    int devices;
  };

  // All ranks call it, and get the same verdict. Even after an error, kernels may still use this
  // object's memory.
  Status Open(Peers& peers, const Options& options);

  std::string_view name() const override { return direct() ? "direct" : "nccl"; }
  bool PlansOnDevice(const Call& call) const override;
  Result<std::vector<int64_t>> ReadCounts(const Request& request) override;
  Status Run(const Request& request, const Plan& plan, Peers& peers) override;
  Status Poll() override;
  void Abort() override;

  // Whether the rank is queuing a call for NCCL, and if so whether NCCL may have to connect first.
  // Any thread.
  enum class Activity { kNone, kLaunching, kConnecting };
  Activity activity() const { return activity_; }

  // Null unless it passed its self-test.
  direct::DirectTransport* direct() const { return direct_passed_ ? direct_.get() : nullptr; }

 private:
  // Calls that are expected to favour the same transport: route, split, reduction and log4(bytes).
  using Class = std::tuple<Route, bool, bool, int>;

  Status OpenDirect(Peers& peers, const Options& options);
  Status OpenNccl(Peers& peers);
  Status Launch(Transport& transport, const Request& request, const Plan& plan, Peers& peers);
  Result<double> Time(Transport& transport, const Request& request, const Plan& plan, Peers& peers);
  std::optional<Class> Contested(const Call& call) const;
  Result<Transport*> Choose(const Request& request, const Plan& plan, Peers& peers);
  Result<Transport*> Race(const Request& request, const Plan& plan, Peers& peers);

  std::string group_;
  std::shared_ptr<cuda::Local> local_;
  std::unique_ptr<direct::DirectTransport> direct_;
  bool direct_passed_ = false;
  std::unique_ptr<Transport> nccl_owner_;
  std::atomic<Transport*> nccl_ = nullptr;            // Publishes it to Poll and Abort.
  std::atomic<Activity> activity_ = Activity::kNone;  // Publishes only its own value.
  bool races_ = false;
  std::map<Class, Transport*> winners_;
};

}  // namespace jaxcoll
