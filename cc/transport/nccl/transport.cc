#include "transport/nccl/transport.h"

#include <algorithm>
#include <optional>

#include "transport/nccl/backlog.h"
#include "transport/nccl/connection.h"
#include "transport/nccl/cover.h"
#include "transport/nccl/staging.h"

namespace jaxcoll::nccl {
namespace {

constexpr int kUint8 = 1;

// Whether NCCL has a collective for the call. The others go as sends and receives.
bool IsNative(const Call& call) {
  if (call.pattern != Pattern::kDense || call.size == 1) return false;
  if (call.reduction != Reduction::kNone) return true;
  if (call.splits()) return call.route == Route::kAll && api().AlltoAll;
  return call.route == Route::kAll || call.route == Route::kFromRoot;
}

Status EnqueueNative(const Call& call, const Leaf& leaf, const StagedLeaf& at, Comm comm,
                     void* stream) {
  const size_t count = call.PieceBytes(leaf) / ElementBytes(leaf.element);
  if (count == 0) return {};
  if (call.reduction == Reduction::kNone) {
    if (call.route == Route::kFromRoot) {
      return Check(api().Broadcast(at.input, at.output, count, kUint8, call.root, comm, stream),
                   "Broadcast");
    }
    const auto exchange = leaf.split_bytes ? api().AlltoAll : api().AllGather;
    return Check(exchange(at.input, at.output, count, kUint8, comm, stream),
                 leaf.split_bytes ? "AlltoAll" : "AllGather");
  }
  // ncclDataType_t by Element, and ncclRedOp_t by Reduction.
  constexpr int kTypes[] = {kUint8, 0, kUint8, 2, 3, 4, 5, 6, 9, 7, 8};
  constexpr int kOps[] = {0, 0, 1, 3, 2};
  const int type = kTypes[static_cast<int>(leaf.element)];
  const int op = kOps[static_cast<int>(call.reduction)];
  if (call.route == Route::kToRoot) {
    return Check(api().Reduce(at.input, at.output, count, type, op, call.root, comm, stream),
                 "Reduce");
  }
  const auto reduce = leaf.split_bytes ? api().ReduceScatter : api().AllReduce;
  return Check(reduce(at.input, at.output, count, type, op, comm, stream),
               leaf.split_bytes ? "ReduceScatter" : "AllReduce");
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(std::shared_ptr<cuda::Local> local, bool one_process)
      : local_(std::move(local)),
        one_process_(one_process),
        connection_(local_->gpu().context(), /*blocking=*/one_process) {}

  ~NcclTransport() override {
    if (backlog_ && !backlog_->Drain()) Abort();
  }

  Status Open(Peers& peers) {
    const cuda::ScopedContext scope(local_->gpu().context());
    Result<cuda::Handle> memory = cuda::AllocatePinned(local_->gpu().context(), kPinnedBytes);
    JAXCOLL_TRY(peers.Share({}, memory.status()).status());
    pinned_ = std::move(*memory);
    backlog_.emplace(*static_cast<cuda::Progress*>(pinned_.get()));
    if (one_process_) JAXCOLL_TRY(cover_.Open(peers, local_->gpu().context(), *backlog_));
    return peers.size() > 1 ? connection_.Open(peers) : Status();
  }

  std::string_view name() const override { return "nccl"; }

  Result<std::vector<int64_t>> ReadCounts(const Request& request) override {
    return local_->ReadCounts(request);
  }

  Status Run(const Request& request, const Plan& plan, Peers& peers) override {
    const cuda::ScopedContext scope(local_->gpu().context());
    JAXCOLL_TRY(local_->Enter(request.stream));
    if (one_process_ && request.call->counted() && !std::exchange(all_connected_, true)) {
      const Status connected = ConnectAllPairs(request.stream, peers);
      if (!connected.ok()) peers.Abandon(connected);
      JAXCOLL_TRY(peers.Share({}, connected).status());
    }
    JAXCOLL_TRY(cover_.Note(request));
    JAXCOLL_TRY(Move(request, plan, peers));
    if (request.covered) return {};
    // An aborted NCCL kernel just ends, long after its handler told XLA that all was well.
    return local_->CompleteOrPoison(request, &backlog_->progress(), backlog_->Add(peers.timeout()));
  }

  Status Poll() override {
    JAXCOLL_TRY(connection_.Poll());
    return backlog_->Check();
  }

  void Abort() override {
    backlog_->Abort();
    connection_.Abort(cover_.Waiter());
  }

 private:
  static constexpr size_t kPinnedBytes = 256;

  Status Move(const Request& request, const Plan& plan, Peers& peers);
  Status ConnectAllPairs(void* stream, Peers& peers);

  const std::shared_ptr<cuda::Local> local_;
  const bool one_process_;
  cuda::Handle pinned_;  // A Progress, and spare bytes for ConnectAllPairs.
  Connection connection_;
  std::optional<Backlog> backlog_;
  Cover cover_;
  bool all_connected_ = false;
};

Status NcclTransport::Move(const Request& request, const Plan& plan, Peers& peers) {
  const Call& call = *request.call;
  JAXCOLL_ASSIGN(const std::vector<StagedLeaf> staged, Stage(request));
  const bool native = IsNative(call);

  std::vector<cuda::Move> last;
  local_->AddFillsAndTallies(request, plan, last);
  // A kernel of ours copies the rank's own piece faster than NCCL, but is not worth a launch.
  const bool stages = std::ranges::any_of(staged, &StagedLeaf::unpacked);
  const int own = !native && (!last.empty() || stages || call.size == 1) ? request.rank : -1;
  if (own >= 0) AddOwnPieces(request, plan, last);
  for (const cuda::Move& move : UnpackingMoves(request, plan, staged, own)) last.push_back(move);

  JAXCOLL_TRY(local_->Run(PackingMoves(request, plan, staged, own), request.stream));
  const auto enqueue = [&](Comm comm) -> Status {
    if (native) {
      for (size_t i = 0; i < staged.size(); ++i) {
        JAXCOLL_TRY(EnqueueNative(call, call.leaves[i], staged[i], comm, request.stream));
      }
      return {};
    }
    // NCCL pairs sends with receives by order. A plan leaves empty ones out on both sides.
    for (const Segment& send : plan.sends) {
      if (send.peer == own) continue;
      JAXCOLL_TRY(Check(api().Send(staged[send.leaf].Source(send), send.region.bytes(), kUint8,
                                   send.peer, comm, request.stream),
                        "Send"));
    }
    for (const Segment& recv : plan.recvs) {
      if (recv.peer == own) continue;
      JAXCOLL_TRY(Check(api().Recv(staged[recv.leaf].Destination(recv), recv.region.bytes(), kUint8,
                                   recv.peer, comm, request.stream),
                        "Recv"));
    }
    return {};
  };
  if (call.size > 1) JAXCOLL_TRY(connection_.Group(peers, request.stream, enqueue));
  return local_->Run(last, request.stream);
}

// NCCL connects on first use, with calls that can wait for a running kernel of this process.
// A counted call may skip a pair at first, and use it later.
Status NcclTransport::ConnectAllPairs(void* stream, Peers& peers) {
  if (peers.size() == 1) return {};
  char* const unused = static_cast<char*>(pinned_.get()) + kPinnedBytes / 2;
  return connection_.Group(peers, stream, [&](Comm comm) -> Status {
    for (int peer = 0; peer < peers.size(); ++peer) {
      if (peer == peers.rank()) continue;
      JAXCOLL_TRY(Check(api().Send(unused, 1, kUint8, peer, comm, stream), "Send"));
      JAXCOLL_TRY(Check(api().Recv(unused + 16, 1, kUint8, peer, comm, stream), "Recv"));
    }
    return {};
  });
}

}  // namespace

Result<std::unique_ptr<Transport>> MakeTransport(Peers& peers, std::shared_ptr<cuda::Local> local,
                                                 bool one_process) {
  auto transport = std::make_unique<NcclTransport>(std::move(local), one_process);
  JAXCOLL_TRY(transport->Open(peers));
  return std::unique_ptr<Transport>(std::move(transport));
}

}  // namespace jaxcoll::nccl
