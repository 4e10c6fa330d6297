#include "runtime/gpu/choice.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "control/processes/unique_id.h"
#include "core/immortal.h"
#include "core/text.h"
#include "cuda/nvlink.h"
#include "transport/direct/arguments.h"
#include "transport/direct/peer_memory/mapping.h"

namespace jaxcoll::gpu {
namespace {

Result<Facts> FactsOfDevice(int device, std::span<const cuda::Visible> visible) {
  const Environment environment = *Locked<Environment>();
  Facts facts = {.host = processes::ThisMachine(),
                 .process = static_cast<uint64_t>(getpid()),
                 .host_id = environment.host_id,
                 .exportable = environment.pooled,
                 .peer_access = environment.peer_access};
  for (const cuda::Visible& other : visible) {
    int reaches = other.device == device;
    if (reaches) facts.gpu = other.id;
    if (!reaches) JAXCOLL_CUDA(DeviceCanAccessPeer, &reaches, device, other.device);
    facts.visible.push_back(other.id);
    if (reaches) facts.reachable.push_back(other.id);
  }
  facts.nvlinked = cuda::NvlinkPeers(facts.gpu);
  return facts;
}

bool Lists(const std::vector<uint64_t>& gpus, const Facts& rank) {
  return std::ranges::count(gpus, rank.gpu) > 0;
}

template <typename Holds>
bool AnyPair(std::span<const Facts> facts, Holds holds) {
  return std::ranges::any_of(facts, [&](const Facts& one) {
    return std::ranges::any_of(facts, [&](const Facts& other) { return holds(one, other); });
  });
}

}  // namespace

void SetEnvironment(Environment environment) { *Locked<Environment>() = std::move(environment); }

Result<Facts> FactsOf(cuda::Gpu& gpu, const void* xla_memory) {
  JAXCOLL_ASSIGN(const std::vector<cuda::Visible> visible, cuda::ListVisible());
  JAXCOLL_ASSIGN(Facts facts, FactsOfDevice(gpu.device(), visible));
  const cuda::ScopedContext scope(gpu.context());
  facts.exportable = facts.exportable && direct::Export(xla_memory).ok();
  return facts;
}

Result<std::vector<Facts>> VisibleFacts() {
  JAXCOLL_ASSIGN(const std::vector<cuda::Visible> visible, cuda::ListVisible());
  std::vector<Facts> all;
  for (const cuda::Visible& each : visible) {
    JAXCOLL_ASSIGN(all.emplace_back(), FactsOfDevice(each.device, visible));
  }
  return all;
}

Link LinkBetween(const Facts& from, const Facts& to) {
  if (from.host != to.host) return Link::kNetwork;
  if (from.gpu == to.gpu) return Link::kSameGpu;
  const bool sees = Lists(from.visible, to);
  if (sees && !Lists(from.reachable, to)) return Link::kNoPeerAccess;
  if (Lists(from.nvlinked, to)) return Link::kNvlink;
  return sees ? Link::kPcie : Link::kHidden;
}

std::string HostOf(const Facts& rank) { return Cat(rank.host, " ", rank.host_id); }

bool HidesPeers(std::span<const Facts> facts) {
  return AnyPair(facts, [](const Facts& one, const Facts& other) {
    return one.host == other.host && !Lists(one.visible, other);
  });
}

Choice Choose(std::string_view setting, int size, std::span<const Facts> facts) {
  if (setting == "nccl") return {Choice::kNccl, "it is set"};
  const auto differ = [&](auto field) {
    return std::ranges::any_of(facts,
                               [&](const Facts& one) { return one.*field != facts[0].*field; });
  };
  const auto any_link = [&](Link link) {
    return AnyPair(facts, [&](const Facts& one, const Facts& other) {
      return LinkBetween(one, other) == link;
    });
  };
  const bool chooses = setting == "auto";
  if (differ(&Facts::host)) return {Choice::kNccl, "the ranks are on several hosts"};
  if (size > direct::kMaxRanks) {
    return {Choice::kNccl, Cat("direct serves at most ", direct::kMaxRanks, " ranks")};
  }
  if (chooses && differ(&Facts::host_id)) {
    return {Choice::kNccl, "NCCL_HOSTID puts the ranks on several hosts"};
  }
  if (chooses && (differ(&Facts::process) || differ(&Facts::gpu)) &&
      !std::ranges::all_of(facts, &Facts::peer_access)) {
    return {Choice::kNccl, "NCCL_P2P_DISABLE is set"};
  }
  if (any_link(Link::kNoPeerAccess)) return {Choice::kNccl, "some of the GPUs have no peer access"};
  // The kernels read their peers' memory. Over PCIe that may be slow, or broken by ACS or an IOMMU.
  if (chooses && (any_link(Link::kPcie) || any_link(Link::kHidden))) {
    return {Choice::kNccl, "NVML reports no NVLink between some of the GPUs"};
  }
  if (differ(&Facts::process) && !std::ranges::all_of(facts, &Facts::exportable)) {
    return {
        Choice::kNccl,
        "other processes cannot map XLA's memory; direct needs XLA's default allocator, so unset "
        "XLA_PYTHON_CLIENT_ALLOCATOR",
        /*surprising=*/true};
  }
  return {HidesPeers(facts) ? Choice::kDirectIfItWorks : Choice::kDirect,
          !chooses              ? "it is set"
          : differ(&Facts::gpu) ? "NVLink joins all the GPUs"
                                : "all ranks are on one GPU"};
}

Result<Times> TimeBoth(const std::function<Result<double>(bool on_nccl)>& time) {
  constexpr int kTurns = 6;
  Times best = {INFINITY, INFINITY};
  for (int turn = 0; turn < kTurns; ++turn) {
    JAXCOLL_ASSIGN(const double by_nccl, time(true));
    JAXCOLL_ASSIGN(const double by_direct, time(false));
    best = {std::min(best.direct, by_direct), std::min(best.nccl, by_nccl)};
  }
  return best;
}

int Sharing(std::span<const Facts> facts) {
  int most = 1;
  for (const Facts& one : facts) {
    most = std::max<int>(most, std::ranges::count(facts, one.gpu, &Facts::gpu));
  }
  return most;
}

}  // namespace jaxcoll::gpu
