#include "transport/direct/transport.h"

#include <atomic>
#include <thread>

#include "transport/direct/self_test.h"

namespace jaxcoll::direct {

Result<std::unique_ptr<DirectTransport>> DirectTransport::Create(Peers& peers,
                                                                 std::shared_ptr<cuda::Local> local,
                                                                 const Options& options) {
  cuda::Gpu& gpu = local->gpu();
  auto made = std::make_unique<DirectTransport>(std::move(local));
  made->rank_ = peers.rank();
  JAXCOLL_ASSIGN(made->memory_, PeerMemory::Create(peers, gpu, options.xla_memory));
  JAXCOLL_TRY(peers.Share({}, made->Prepare(peers, options)).status());
  if (const Status tested = SelfTest(*made, peers, options.stream); !tested.ok()) {
    made->Abort();
    return tested;
  }
  JAXCOLL_TRY(peers.Share({}, made->memory_->WriteWindows(options.stream)).status());
  return made;
}

Status DirectTransport::Prepare(const Peers& peers, const Options& options) {
  cuda::Gpu& gpu = local_->gpu();
  JAXCOLL_ASSIGN(launcher_, Launcher::Of(gpu));
  JAXCOLL_ASSIGN(signals_, cuda::AllocatePinned(gpu.context(), sizeof(Signals)));
  constexpr Bits kStart = kFirstEpoch * kLaunchWeight;
  Mailbox::Own own = {kStart, kStart, 0, rank_, options.shows_call_log, &signals()};
  for (int rank = 0; rank < peers.size(); ++rank) own.peers[rank] = memory_->mailbox(rank);
  JAXCOLL_CUDA(MemsetD32Async, mailbox(), 0, sizeof(Mailbox) / 4, options.stream);
  JAXCOLL_TRY(cuda::CopyNow(&mailbox()->own, &own, sizeof own, options.stream));
  return memory_->WriteWindows(options.stream, /*for_test=*/true);
}

DirectTransport::~DirectTransport() {
  if (!signals_) return;
  const cuda::ScopedContext scope(local_->gpu().context());
  if (unmarked_ && !Mark(local_->stream()).ok()) return;
  while (std::atomic_ref(signals().reached).load() < marks_ &&
         cuda::driver().StreamQuery(local_->stream()) == cuda::kNotReady) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

Status DirectTransport::Offer(const Request& request) {
  if (request.on_mesh || !memory_->spans()) return {};
  const Call& call = *request.call;
  JAXCOLL_TRY(staging_.Expose(request));
  if (staging_.outgrown()) {
    JAXCOLL_CUDA(StreamSynchronize, local_->stream());
    staging_.Trim();
  }
  // A rank reads its news only in a call, so it gets none from those that it has no call with.
  for (const Message& message : call.sends) JAXCOLL_TRY(memory_->SendNews(message.peer));
  for (int peer = 0; call.pattern != Pattern::kMessages && peer < call.size; ++peer) {
    JAXCOLL_TRY(memory_->SendNews(peer));
  }
  return {};
}

Status DirectTransport::Run(const Request& given, const Plan& plan, Peers&) {
  if (given.on_mesh) return Launch(given);
  JAXCOLL_TRY(local_->Enter(given.stream));
  JAXCOLL_TRY(memory_->ReadNews(given.stream));
  std::optional<Request> staged;
  if (staging_.has_buffer()) staged.emplace(given).staging = &staging_;
  const Request& request = staged ? *staged : given;
  unmarked_ = true;
  return request.call->pattern == Pattern::kMessages
             ? launcher_->Deliver(request, plan, mailbox(), pair_launches_)
             : launcher_->Launch(request, {mailbox()});
}

Status DirectTransport::Launch(const Request& request) {
  JAXCOLL_TRY(local_->Enter(request.stream));
  unmarked_ = true;
  return launcher_->Launch(request, {mailbox()});
}

Status DirectTransport::WriteHandle(uint32_t* handle, cuda::Stream stream) {
  JAXCOLL_TRY(local_->Enter(stream));
  unmarked_ = true;
  JAXCOLL_CUDA(MemsetD32Async, handle, reinterpret_cast<uintptr_t>(mailbox()) >> kHandleShift, 1,
               stream);
  return {};
}

Status DirectTransport::Mark(cuda::Stream stream) {
  unmarked_ = false;
  JAXCOLL_TRY(local_->Enter(stream));
  JAXCOLL_TRY(launcher_->Mark({mailbox(), marks_ + 1}, stream));
  ++marks_;
  return {};
}

Result<bool> DirectTransport::Reached() {
  if (std::atomic_ref(signals().reached).load() < marks_) return false;
  const Bits total = signals().crossed_bytes;
  crossed_bytes += total - std::exchange(counted_bytes_, total);
  if (std::atomic_ref(signals().fault).load() == Fault::kNone) return true;
  return Status(Code::kFailed, "its GPU work was cut short.");
}

void DirectTransport::Vouch() { std::atomic_ref(signals().vouched).store(marks_); }

void DirectTransport::Abort() { std::atomic_ref(signals().abort).store(1); }

}  // namespace jaxcoll::direct
