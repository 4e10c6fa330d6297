#include "runtime/gpu_transport.h"

#include <bit>
#include <chrono>

#include "core/log.h"
#include "core/text.h"
#include "transport/direct/self_test.h"
#include "transport/nccl/api.h"
#include "transport/nccl/transport.h"

namespace jaxcoll {
namespace {

// Below this, launching costs more than moving, and one launch cannot lose.
constexpr int64_t kContestedBytes = 4 << 20;
// So that noise does not change the choice, and with it the order of a sum, between runs.
constexpr double kWinningRatio = 0.9;
constexpr int kTimedRuns = 3;

// All ranks get the same verdict.
Result<std::shared_ptr<cuda::Local>> MakeLocal(Peers& peers, Result<cuda::Gpu*> gpu) {
  Result<std::unique_ptr<cuda::Local>> local =
      gpu.ok() ? cuda::Local::Create(**gpu, peers.size()) : gpu.status();
  JAXCOLL_TRY(peers.Share({}, local.status()).status());
  return std::shared_ptr<cuda::Local>(std::move(*local));
}

int64_t MessageBytes(const Call& call) {
  int64_t bytes = 0;
  for (const Leaf& leaf : call.leaves) bytes += std::max(leaf.input_bytes, leaf.output_bytes);
  return bytes;
}

}  // namespace

Result<std::unique_ptr<Transport>> MakeProcessGpuTransport(Peers& peers,
                                                           const void* device_memory) {
  JAXCOLL_ASSIGN(std::shared_ptr<cuda::Local> local,
                 MakeLocal(peers, cuda::Gpu::OfAddress(device_memory)));
  return nccl::MakeTransport(peers, std::move(local), /*one_process=*/false);
}

bool DirectServes(int group_size) {
  static const Result<bool> peer_access = cuda::AllHavePeerAccess();
  return group_size <= direct::kMaxRanks && peer_access.ok() && *peer_access;
}

Status MeshGpuTransport::OpenDirect(Peers& peers, const Options& options) {
  JAXCOLL_ASSIGN(
      direct_, direct::DirectTransport::Create(peers, local_, options.stream, options.xla_memory));
  return direct::SelfTest(*direct_, peers, options.stream, options.devices);
}

Status MeshGpuTransport::OpenNccl(Peers& peers) {
  JAXCOLL_ASSIGN(nccl_owner_, nccl::MakeTransport(peers, local_, /*one_process=*/true));
  nccl_ = nccl_owner_.get();
  return {};
}

Status MeshGpuTransport::Open(Peers& peers, const Options& options) {
  group_ = options.group;
  JAXCOLL_ASSIGN(local_, MakeLocal(peers, cuda::Gpu::OfStream(options.stream)));
  const cuda::ScopedContext scope(local_->gpu().context());
  const auto log = [&](Level level, const auto&... parts) {
    if (peers.rank() == 0)
      Log(level, Cat(group_, ", ", peers.size(), " GPUs: transport ", parts...));
  };
  if (options.setting == "nccl") {
    log(Level::kDebug, "nccl, as set");
    return OpenNccl(peers);
  }
  const Status tested = OpenDirect(peers, options);
  direct_passed_ = tested.ok();
  if (direct_passed_) {
    races_ = options.setting == "auto" && peers.size() > 1;
    log(Level::kDebug, "direct, which passed its self-test");
    return {};
  }
  if (options.setting == "direct") {
    return Status(tested.code(),
                  Cat("the direct transport cannot serve ", group_, ": ", tested.message(),
                      " Set JAXCOLL_TRANSPORT to auto or nccl."),
                  tested.ranks());
  }
  log(DirectServes(peers.size()) ? Level::kWarning : Level::kDebug,
      "nccl, since direct cannot serve: ", tested.message());
  return OpenNccl(peers);
}

Status MeshGpuTransport::Launch(Transport& transport, const Request& request, const Plan& plan,
                                Peers& peers) {
  if (&transport == direct()) return transport.Run(request, plan, peers);
  activity_ = request.settling ? Activity::kConnecting : Activity::kLaunching;
  const Status launched = transport.Run(request, plan, peers);
  activity_ = Activity::kNone;
  if (!launched.ok()) peers.Abandon(launched);
  return launched;
}

// The slowest rank's microseconds for one run. A call only writes its results, so it may be
// repeated.
Result<double> MeshGpuTransport::Time(Transport& transport, const Request& request,
                                      const Plan& plan, Peers& peers) {
  const auto run = [&](int times) -> Status {
    for (int i = 0; i < times; ++i) JAXCOLL_TRY(Launch(transport, request, plan, peers));
    JAXCOLL_CUDA(StreamSynchronize, request.stream);
    return {};
  };
  JAXCOLL_TRY(peers.Share({}, Launch(transport, request, plan, peers)).status());
  JAXCOLL_TRY(peers.Share({}, run(0)).status());
  const auto start = std::chrono::steady_clock::now();
  JAXCOLL_TRY(run(kTimedRuns));
  const std::chrono::nanoseconds mine = std::chrono::steady_clock::now() - start;
  JAXCOLL_ASSIGN(const std::vector<std::string> times, peers.Share(Cat(mine.count())));
  int64_t slowest = 0;
  for (const std::string& time : times) slowest = std::max<int64_t>(slowest, std::stoll(time));
  return slowest * 1e-3 / kTimedRuns;
}

std::optional<MeshGpuTransport::Class> MeshGpuTransport::Contested(const Call& call) const {
  // For counts NCCL would make the host wait, and for strided pieces it has no staging buffer.
  if (!races_ || call.pattern != Pattern::kDense) return std::nullopt;
  const int64_t bytes = MessageBytes(call);
  if (bytes < kContestedBytes) return std::nullopt;
  for (const Leaf& leaf : call.leaves) {
    if (call.StridedInput(leaf) || call.StridedOutput(leaf)) return std::nullopt;
  }
  return Class(call.route, call.splits(), call.reduction != Reduction::kNone,
               std::bit_width(static_cast<uint64_t>(bytes) - 1) / 2);
}

Result<Transport*> MeshGpuTransport::Race(const Request& request, const Plan& plan, Peers& peers) {
  const cuda::ScopedContext scope(local_->gpu().context());
  // Setting NCCL up waits for the GPU, so no rank may have a kernel that waits for another.
  JAXCOLL_CUDA(StreamSynchronize, request.stream);
  if (const Status opened = nccl_ ? Status() : OpenNccl(peers); !opened.ok()) {
    races_ = false;
    if (peers.rank() == 0) {
      Log(Level::kWarning, Cat(group_, ": transport direct for all sizes: ", opened.message()));
    }
    return direct();
  }
  JAXCOLL_ASSIGN(const double by_nccl, Time(*nccl_, request, plan, peers));
  JAXCOLL_ASSIGN(const double by_direct, Time(*direct_, request, plan, peers));
  Transport* const winner = by_nccl < kWinningRatio * by_direct ? nccl_.load() : direct();
  if (peers.rank() == 0) {
    Log(Level::kDebug, Cat(group_, ": transport ", winner->name(), " for calls like ",
                           request.call->label->description, ": direct took ", by_direct,
                           " us and nccl ", by_nccl, " us"));
  }
  return winner;
}

bool MeshGpuTransport::PlansOnDevice(const Call& call) const {
  return direct() && !Contested(call);
}

Result<std::vector<int64_t>> MeshGpuTransport::ReadCounts(const Request& request) {
  return direct() ? direct_->ReadCounts(request) : local_->ReadCounts(request);
}

Result<Transport*> MeshGpuTransport::Choose(const Request& request, const Plan& plan,
                                            Peers& peers) {
  if (!direct()) return nccl_owner_.get();
  const std::optional<Class> contested = Contested(*request.call);
  if (!contested) return direct();
  Transport*& winner = winners_[*contested];
  if (!winner) {
    JAXCOLL_ASSIGN(winner, Race(request, plan, peers));
  }
  return winner;
}

Status MeshGpuTransport::Run(const Request& request, const Plan& plan, Peers& peers) {
  JAXCOLL_ASSIGN(Transport* const chosen, Choose(request, plan, peers));
  const Status launched = Launch(*chosen, request, plan, peers);
  return request.settling ? peers.Share({}, launched).status() : launched;
}

Status MeshGpuTransport::Poll() {
  if (direct()) JAXCOLL_TRY(direct_->Poll());
  Transport* const nccl = nccl_;
  return nccl ? nccl->Poll() : Status();
}

void MeshGpuTransport::Abort() {
  if (direct()) direct_->Abort();
  if (Transport* const nccl = nccl_) nccl->Abort();
}

}  // namespace jaxcoll
