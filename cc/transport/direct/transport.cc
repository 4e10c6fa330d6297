#include "transport/direct/transport.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/text.h"
#include "transport/direct/faults.h"

namespace jaxcoll::direct {

// What each rank tells the others. They share an address space.
struct DirectTransport::Card {
  cuda::Gpu* gpu;
  const void* xla_memory;
  Mailbox* mailboxes;
  Signals* signals;
};

namespace {

Status Reach(cuda::Gpu& gpu, cuda::Gpu& peer, const void* xla_memory) {
  constexpr int kAlreadyEnabled = 704, kAccessFlags = 16, kReadAndWrite = 3;
  if (gpu.context() != peer.context()) {
    int can = 0;
    JAXCOLL_CUDA(DeviceCanAccessPeer, &can, gpu.device(), peer.device());
    if (!can) {
      return Status(Code::kFailed,
                    Cat("GPU ", gpu.device(), " has no peer access to GPU ", peer.device(), "."));
    }
    const int enabled = cuda::driver().CtxEnablePeerAccess(peer.context(), 0);
    if (enabled != kAlreadyEnabled) JAXCOLL_TRY(cuda::Check(enabled, "CtxEnablePeerAccess"));
  }
  // With CUDA's virtual-memory API, which XLA may use, access is granted for each allocation.
  uint64_t access = 0;
  JAXCOLL_CUDA(PointerGetAttribute, &access, kAccessFlags, xla_memory);
  if (access == kReadAndWrite) return {};
  return Status(Code::kFailed, Cat("XLA has not opened its memory on GPU ", peer.device(),
                                   " to GPU ", gpu.device(), "."));
}

}  // namespace

Status DirectTransport::Allocate(Card& card, int rank, cuda::Stream stream) {
  cuda::Gpu& gpu = local_->gpu();
  JAXCOLL_ASSIGN(launcher_, Launcher::Of(gpu));
  constexpr size_t kBytes = kTestBytes + std::extent_v<decltype(bindings_)> * sizeof(Mailbox);
  JAXCOLL_ASSIGN(memory_, cuda::AllocateOnDevice(gpu.context(), kBytes));
  JAXCOLL_CUDA(MemsetD32Async, memory_.get(), 0, kBytes / 4, stream);
  JAXCOLL_CUDA(StreamSynchronize, stream);
  if (rank == 0) {
    JAXCOLL_ASSIGN(own_signals_, cuda::AllocatePinned(gpu.context(), sizeof(Signals)));
  }
  card.mailboxes = reinterpret_cast<Mailbox*>(test_memory() + kTestBytes);
  card.signals = static_cast<Signals*>(own_signals_.get());
  return {};
}

Status DirectTransport::Connect(const std::vector<Card>& cards, cuda::Stream stream) {
  for (const Card& card : cards) JAXCOLL_TRY(Reach(local_->gpu(), *card.gpu, card.xla_memory));
  for (size_t lane = 0; lane < std::size(bindings_); ++lane) {
    Binding binding = {rank_, size_, signals_};
    for (int peer = 0; peer < size_; ++peer) binding.mailboxes[peer] = cards[peer].mailboxes + lane;
    JAXCOLL_ASSIGN(bindings_[lane], launcher_->Add(binding, stream));
  }
  return {};
}

Result<std::unique_ptr<DirectTransport>> DirectTransport::Create(Peers& peers,
                                                                 std::shared_ptr<cuda::Local> local,
                                                                 cuda::Stream stream,
                                                                 const void* xla_memory) {
  if (peers.size() > kMaxRanks) {
    return Status(Code::kUsage, Cat("it serves at most ", kMaxRanks, " ranks."));
  }
  const cuda::ScopedContext scope(local->gpu().context());
  Card mine = {&local->gpu(), xla_memory};
  auto transport = std::make_unique<DirectTransport>(std::move(local));
  transport->rank_ = peers.rank();
  transport->size_ = peers.size();
  const Status allocated = transport->Allocate(mine, peers.rank(), stream);
  JAXCOLL_ASSIGN(const std::vector<std::string> shared,
                 peers.Share({reinterpret_cast<const char*>(&mine), sizeof(mine)}, allocated));
  std::vector<Card> cards(shared.size());
  for (size_t i = 0; i < shared.size(); ++i) std::memcpy(&cards[i], shared[i].data(), sizeof(Card));
  transport->signals_ = cards[0].signals;
  JAXCOLL_TRY(peers.Share({}, transport->Connect(cards, stream)).status());
  return transport;
}

bool DirectTransport::JudgesCounts(const Call& call) {
  return call.pattern == Pattern::kRows && !call.drops && call.alarm.empty() &&
         std::ranges::count(call.has_index, true) == 1;  // Only send counts.
}

Result<std::vector<int64_t>> DirectTransport::ReadCounts(const Request& request) {
  if (!request.launches_first) return local_->ReadCounts(request);
  return local_->ReadCounts(request, [&] { return launcher_->Launch(request, {bindings_[0]}); });
}

Status DirectTransport::Run(const Request& request, const Plan&, Peers&) {
  if (request.launches_first) return {};
  const cuda::ScopedContext scope(local_->gpu().context());
  JAXCOLL_TRY(local_->Enter(request.stream));
  return launcher_->Launch(request, {bindings_[0]});
}

Status DirectTransport::WriteCapturedBinding(unsigned* destination, cuda::Stream stream) const {
  const cuda::ScopedContext scope(local_->gpu().context());
  JAXCOLL_CUDA(MemsetD32Async, destination, bindings_[1], 1, stream);
  return {};
}

Status DirectTransport::Poll() { return ReadFault(*signals_, size_); }

void DirectTransport::Abort() { std::atomic_ref(signals_->abort).store(1); }

void DirectTransport::SetTimeout(double seconds) {
  const std::atomic_ref timeout(signals_->timeout_ns);
  const unsigned long long wanted = std::min(seconds, 1e9) * 1e9;
  // All ranks read this cache line in every call.
  if (timeout.load() != wanted) timeout.store(wanted);
}

bool DirectTransport::Waiting() const {
  return std::atomic_ref(signals_->reports[rank_].waiting).load();
}

}  // namespace jaxcoll::direct
