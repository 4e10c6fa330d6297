#include "runtime/gpu/transport.h"

#include <bit>
#include <chrono>

#include "core/immortal.h"
#include "core/log.h"
#include "core/text.h"
#include "core/wire.h"
#include "runtime/gpu/choice.h"
#include "runtime/gpu/tag.h"

namespace jaxcoll::gpu {
namespace {

constexpr int kTimedRuns = 3;
// An idle core takes 25 s for the kernels, and every rank needs one.
constexpr std::chrono::minutes kCompileTime{5};

int64_t MessageBytes(const Call& call) {
  int64_t bytes = 0;
  for (const Leaf& leaf : call.leaves) bytes += std::max(leaf.input_bytes, leaf.output_bytes);
  return bytes;
}

bool SpansHosts(std::span<const Facts> facts) {
  return std::ranges::any_of(facts,
                             [&](const Facts& one) { return HostOf(one) != HostOf(facts[0]); });
}

struct TagOfTheEnd : Tag {
  TagOfTheEnd() : Tag("the end") {
    const auto label = std::make_shared<const Label>(Label{"the end of the program", "jaxcoll"});
    Claim(std::make_shared<const Call>(Call{.label = label}));
  }
};

}  // namespace

Result<std::unique_ptr<Transport>> GpuTransport::Create(Peers& peers, History& history,
                                                        const Options& options) {
  auto made = std::make_unique<GpuTransport>();
  JAXCOLL_TRY(made->Open(peers, history, options));
  return std::unique_ptr<Transport>(std::move(made));
}

Status GpuTransport::Open(Peers& peers, History& history, const Options& options) {
  peers.AllowSetUp(kCompileTime,
                   "The GPUs were being set up, which compiles kernels on a machine's first use.");
  group_ = history.group();
  size_ = peers.size();
  const auto begin = [&]() -> Result<Facts> {
    JAXCOLL_ASSIGN(cuda::Gpu* const gpu, options.stream ? cuda::Gpu::OfStream(options.stream)
                                                        : cuda::Gpu::OfAddress(options.xla_memory));
    const cuda::ScopedContext scope(gpu->context());
    JAXCOLL_ASSIGN(local_, cuda::Local::Create(*gpu, size_));
    if (!options.stream) {
      JAXCOLL_ASSIGN(own_stream_, cuda::CreateStream(gpu->context()));
    }
    return FactsOf(*gpu, options.xla_memory);
  };
  const Result<Facts> mine = begin();
  JAXCOLL_ASSIGN(const std::vector<Facts> facts,
                 wire::Share(peers, mine.value_or_default(), mine.status()));
  const cuda::ScopedContext scope(local_->gpu().context());
  local_->gpu().NoteSharing(Sharing(facts));
  nccl_options_ = {.crowded = options.crowded,
                   .spans_hosts = SpansHosts(facts),
                   .hides_peers = HidesPeers(facts)};

  Choice choice = Choose(options.setting, size_, facts);
  if (choice.kind != Choice::kNccl) {
    Result<std::unique_ptr<direct::DirectTransport>> made = direct::DirectTransport::Create(
        peers, local_,
        {options.stream ? options.stream : own_stream_.get(), options.xla_memory,
         /*shows_call_log=*/options.stream != nullptr});
    JAXCOLL_TRY(peers.Health());
    if (made.ok()) {
      direct_ = std::move(*made);
      reports_.emplace(direct_->signals(), history, size_);
      races_ = options.setting == "auto" && size_ > 1;
    } else {
      const char* const hint = choice.kind == Choice::kDirectIfItWorks
                                   ? "the ranks cannot see each other's GPUs, and "
                                   : "";
      choice = {Choice::kNccl, Cat(hint, "the set-up of direct failed: ", made.status().message()),
                /*surprising=*/true};
    }
  }
  if (!direct_ && options.setting == "direct") {
    return Status(Code::kUsage, Cat("transport='direct' cannot serve ", group_, ": ", choice.reason,
                                    ". Use 'auto' or 'nccl'."));
  }
  if (peers.rank() == 0) {
    Log(choice.surprising ? Level::kWarning : Level::kDebug,
        Cat(group_, ", ", size_, " GPUs: transport ", name(), ", since ", choice.reason,
            direct_ ? ", and it has passed its self-test" : ""));
  }
  return direct_ ? Status() : OpenNccl(peers);
}

Status GpuTransport::OpenNccl(Peers& peers) {
  JAXCOLL_ASSIGN(auto made, nccl::NcclTransport::Create(peers, local_, nccl_options_));
  SwapNccl(std::move(made));
  return {};
}

std::shared_ptr<nccl::NcclTransport> GpuTransport::SwapNccl(
    std::shared_ptr<nccl::NcclTransport> next) {
  std::lock_guard lock(nccl_mutex_);
  return std::exchange(nccl_, std::move(next));
}

std::shared_ptr<nccl::NcclTransport> GpuTransport::shared_nccl() const {
  std::lock_guard lock(nccl_mutex_);
  return nccl_;
}

// The slowest rank's microseconds for one run. A call only writes its results, so it may be
// repeated.
Result<double> GpuTransport::Time(Transport& transport, const Request& request, const Plan& plan,
                                  Peers& peers) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kTimedRuns; ++i) JAXCOLL_TRY(transport.Run(request, plan, peers));
  JAXCOLL_TRY(peers.Share({}).status());
  JAXCOLL_CUDA(StreamSynchronize, request.stream);
  const std::chrono::duration<double, std::micro> mine = std::chrono::steady_clock::now() - start;
  JAXCOLL_ASSIGN(const std::vector<double> times, wire::Share(peers, mine.count()));
  return std::ranges::max(times) / kTimedRuns;
}

std::optional<GpuTransport::Class> GpuTransport::Contested(const Call& call) const {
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

Result<Transport*> GpuTransport::Race(const Request& original, const Plan& plan, Peers& peers) {
  Request request = original;
  request.settling = true;
  // Setting NCCL up waits for the GPU, so no rank may have a kernel that waits for another.
  JAXCOLL_TRY(peers.Share({}).status());
  JAXCOLL_CUDA(StreamSynchronize, request.stream);
  peers.AllowSetUp(kSetUpTime,
                   "NCCL was being timed beside direct. JAXCOLL_TRANSPORT=direct leaves it out.");
  const bool was_open = nccl_ != nullptr;
  if (const Status opened = was_open ? Status() : OpenNccl(peers); !opened.ok()) {
    JAXCOLL_TRY(peers.Health());
    races_ = false;
    if (peers.rank() == 0) {
      Log(Level::kWarning, Cat(group_, ": transport direct for all sizes: ", opened.message()));
    }
    return direct_.get();
  }
  const auto pick = [&](bool on_nccl) -> Transport* {
    if (on_nccl) return nccl_.get();
    return direct_.get();
  };
  const auto time = [&](bool on_nccl) { return Time(*pick(on_nccl), request, plan, peers); };
  JAXCOLL_ASSIGN(const Times times, TimeBoth(time));
  Transport* const winner = pick(times.nccl_wins());
  if (peers.rank() == 0) {
    Log(Level::kDebug, Cat(group_, ": transport ", winner->name(), " for calls like ",
                           request.call->label->description, ": direct took ", times.direct,
                           " us and nccl ", times.nccl, " us"));
  }
  // NCCL's buffers take hundreds of megabytes. Freeing them locks out the other ranks of a process.
  if (winner == direct_.get() && !was_open && !nccl_options_.crowded) SwapNccl(nullptr);
  return winner;
}

bool GpuTransport::PlansOnDevice(const Call& call) const { return direct_ && !Contested(call); }

Result<std::vector<int64_t>> GpuTransport::ReadCounts(const Request& request) {
  return local_->ReadCounts(request);
}

Status GpuTransport::Offer(const Request& request) {
  const cuda::ScopedContext scope(local_->gpu().context());
  return direct_ ? direct_->Offer(request) : Status();
}

Status GpuTransport::Run(const Request& request, const Plan& plan, Peers& peers) {
  const cuda::ScopedContext scope(local_->gpu().context());
  Transport* chosen = direct_.get();
  if (!direct_) {
    if (request.call->pattern == Pattern::kTokens) return WriteHandle(nullptr, nullptr);
    chosen = nccl_.get();
  } else if (const std::optional<Class> contested = Contested(*request.call)) {
    Transport*& winner = winners_[*contested];
    if (!winner) {
      JAXCOLL_ASSIGN(winner, Race(request, plan, peers));
    }
    chosen = winner;
  }
  used_nccl_ |= chosen != direct_.get();
  return chosen->Run(request, plan, peers);
}

Status GpuTransport::Poll() {
  if (reports_) {
    reports_->ReadCallLog();
    JAXCOLL_TRY(reports_->Fault());
  }
  const auto nccl = shared_nccl();
  return nccl ? nccl->Poll() : Status();
}

void GpuTransport::Abort() {
  if (direct_) direct_->Abort();
  if (const auto nccl = shared_nccl()) nccl->Abort();
}

Status GpuTransport::Mark(void* stream, bool meets) {
  if (!direct_) return {};
  const cuda::ScopedContext scope(local_->gpu().context());
  if (meets) {
    const Call nothing = {.size = size_};
    constexpr int64_t kNotLogged = -1;
    JAXCOLL_TRY(direct_->Launch({.call = &nothing,
                                 .stream = stream,
                                 .tag = Immortal<TagOfTheEnd>().value(),
                                 .entry = kNotLogged,
                                 .on_mesh = true}));
  }
  return direct_->Mark(stream);
}

Result<bool> GpuTransport::Reached() {
  Result<bool> reached = direct_ ? direct_->Reached() : Result<bool>(true);
  if (!reached.ok()) return reports_->Fault();
  if (*reached && used_nccl_) reached = nccl_->Reached();
  if (!reached.ok()) return reached;
  if (*reached) used_nccl_ = false;
  // After a fault in any kernel, the GPU reaches nothing.
  if (!*reached && ++polls_ % 4096 == 0) {
    const cuda::ScopedContext scope(local_->gpu().context());
    const int state = cuda::driver().StreamQuery(local_->stream());
    if (state != cuda::kNotReady) JAXCOLL_TRY(cuda::Check(state, "StreamQuery"));
  }
  return reached;
}

Status GpuTransport::ShareMemory(std::span<const Request> requests, Peers& peers, void* stream) {
  if (!direct_ || !direct_->memory().spans()) return {};
  const cuda::ScopedContext scope(local_->gpu().context());
  for (const Request& request : requests) JAXCOLL_TRY(request.staging->Expose(request));
  for (int peer = 0; peer < size_; ++peer) JAXCOLL_TRY(direct_->memory().SendNews(peer));
  JAXCOLL_TRY(peers.Share({}).status());
  return direct_->memory().ReadNews(stream);
}

Status GpuTransport::WriteHandle(uint32_t* handle, void* stream) {
  if (!direct_) {
    return Status(
        Code::kUsage,
        "the program was compiled for the direct transport, which has turned out not to "
        "serve these GPUs. JAXCOLL_LOG=debug gives the reason. Set JAXCOLL_TRANSPORT=nccl.");
  }
  const cuda::ScopedContext scope(local_->gpu().context());
  return direct_->WriteHandle(handle, stream);
}

std::optional<Stall> GpuTransport::stall() const {
  if (std::optional<Stall> stall = reports_ ? reports_->stall() : std::nullopt) return stall;
  const auto nccl = shared_nccl();
  const uint64_t number = nccl ? nccl->unfinished() : 0;
  if (number == 0) return std::nullopt;
  return Stall{.id = number, .call = "a call on NCCL", .connecting = nccl->connecting()};
}

}  // namespace jaxcoll::gpu
