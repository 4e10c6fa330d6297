#include "transport/direct/peer_memory/peer_memory.h"

#include <algorithm>

#include "core/text.h"
#include "core/wire.h"

namespace jaxcoll::direct {

struct PeerMemory::Card {
  int64_t process;
  cuda::Gpu* gpu;
  const void* xla_memory;
  uintptr_t mailbox;
};

namespace {

// For a GPU of this process.
Status Reach(cuda::Gpu& gpu, cuda::Gpu& peer, const void* xla_memory) {
  constexpr int kAlreadyEnabled = 704, kAccessFlags = 16, kReadAndWrite = 3;
  if (gpu.context() != peer.context()) {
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

template <typename T>
Status Keep(Result<T> result, T& place) {
  JAXCOLL_ASSIGN(place, std::move(result));
  return {};
}

}  // namespace

Result<std::unique_ptr<PeerMemory>> PeerMemory::Create(Peers& peers, cuda::Gpu& gpu,
                                                       const void* xla_memory) {
  const int rank = peers.rank();
  auto made = std::make_unique<PeerMemory>(gpu, rank);
  made->peers_.resize(peers.size());
  Status status = Keep(Allocation::Create(gpu, sizeof(Mailbox)), made->peers_[rank].mailbox);
  const Card mine = {getpid(), &gpu, xla_memory, reinterpret_cast<uintptr_t>(made->mailbox(rank))};
  JAXCOLL_ASSIGN(const std::vector<Card> cards, wire::Share(peers, mine, status));
  JAXCOLL_ASSIGN(made->sockets_, HandleSockets::Connect(peers));

  status = made->SendMailbox(cards);
  if (status.ok() && rank == 0) {
    status = Keep(SharedSegment::Create("news", kMaxRanks * sizeof(uint64_t)), made->counters_);
  }
  JAXCOLL_ASSIGN(const std::vector<std::string> names,
                 peers.Share(status.ok() && rank == 0 ? made->counters_.name() : "", status));
  status = made->OpenMailboxes();
  if (status.ok() && rank != 0) status = Keep(SharedSegment::Open(names[0]), made->counters_);
  JAXCOLL_TRY(peers.Share({}, status).status());
  return made;
}

// Ranks of this process map it too, so that none depends on when another lets go of its own.
Status PeerMemory::SendMailbox(const std::vector<Card>& cards) {
  HandleSockets::Notice notice = {{.bytes = peers_[rank_].mailbox.bytes()}};
  JAXCOLL_ASSIGN(notice.memory, Export(mailbox(rank_)));
  for (int rank = 0; rank < std::ssize(cards); ++rank) {
    const Card& card = cards[rank];
    peers_[rank].own_mailbox = card.mailbox;
    peers_[rank].in_process = card.process == cards[rank_].process;
    spans_ |= !peers_[rank].in_process;
    if (rank == rank_) continue;
    if (peers_[rank].in_process) JAXCOLL_TRY(Reach(gpu_, *card.gpu, card.xla_memory));
    JAXCOLL_TRY(sockets_.Send(rank, notice));
  }
  return {};
}

Status PeerMemory::OpenMailboxes() {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank == rank_) continue;
    JAXCOLL_ASSIGN(const std::optional<HandleSockets::Notice> notice, sockets_.Receive(rank));
    if (!notice) return Status(Code::kFailed, Cat("rank ", rank, " sent no mailbox."), {rank});
    JAXCOLL_ASSIGN(peers_[rank].mailbox,
                   Allocation::Open(gpu_, notice->memory, notice->chunk.bytes));
  }
  return {};
}

bool PeerMemory::HasNews(int rank) const {
  return !peers_[rank].in_process && peers_[rank].sent_version != exports_.version();
}

Status PeerMemory::SendNews(int rank) {
  if (!HasNews(rank)) return {};
  Peer& peer = peers_[rank];
  peer.sent_version = exports_.version();
  const std::vector<Chunk> live = exports_.List();
  const auto lacks = [](const std::vector<Chunk>& chunks, const Chunk& chunk) {
    return !std::ranges::count(chunks, chunk.serial, &Chunk::serial);
  };
  // The freed ones first, for a new one may have their addresses.
  for (const Chunk& chunk : peer.sent) {
    if (lacks(live, chunk)) JAXCOLL_TRY(sockets_.Send(rank, {chunk}));
  }
  for (const Chunk& chunk : live) {
    if (!lacks(peer.sent, chunk)) continue;
    JAXCOLL_ASSIGN(Descriptor memory, Export(reinterpret_cast<const void*>(chunk.begin)));
    JAXCOLL_TRY(sockets_.Send(rank, {chunk, std::move(memory)}));
  }
  peer.sent = live;
  ++news(rank);
  return {};
}

Status PeerMemory::Apply(Peer& peer, const HandleSockets::Notice& notice) {
  const Chunk& chunk = notice.chunk;
  auto mirror = std::ranges::find(peer.mirrors, chunk.range_begin, &Mirror::begin);
  if (!notice.memory.valid()) {
    if (mirror == peer.mirrors.end()) return {};
    (*mirror)->chunks.erase(chunk.serial);
    if ((*mirror)->chunks.empty()) peer.mirrors.erase(mirror);
    return {};
  }
  if (mirror == peer.mirrors.end()) {
    if (std::ssize(peer.mirrors) == kMaxWindows - 1) {
      return Status(Code::kFailed,
                    Cat("a rank's operands lie in more than ", kMaxWindows - 1,
                        " separate allocations. Set JAXCOLL_TRANSPORT=nccl for such a program."));
    }
    JAXCOLL_ASSIGN(Range addresses, Reserve(gpu_, chunk.range_bytes));
    mirror = peer.mirrors.insert(
        mirror, std::make_unique<Mirror>(Mirror{chunk.range_begin, std::move(addresses)}));
  }
  std::byte* const address = (*mirror)->addresses.get() + (chunk.begin - chunk.range_begin);
  JAXCOLL_ASSIGN((*mirror)->chunks[chunk.serial],
                 Import(gpu_, notice.memory, address, chunk.bytes));
  return {};
}

Status PeerMemory::ReadNews(cuda::Stream stream) {
  const uint64_t sent = news(rank_);
  if (std::exchange(news_read_, sent) == sent) return {};
  JAXCOLL_CUDA(StreamSynchronize, stream);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    while (!peers_[rank].in_process) {
      JAXCOLL_ASSIGN(const std::optional<HandleSockets::Notice> notice, sockets_.Receive(rank));
      if (!notice) break;
      JAXCOLL_TRY(Apply(peers_[rank], *notice));
    }
  }
  return WriteWindows(stream);
}

Status PeerMemory::WriteWindows(cuda::Stream stream, bool for_test) {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const Peer& peer = peers_[rank];
    std::vector<Window> windows;
    const auto add = [&](uintptr_t begin, size_t bytes, const std::byte* here) {
      windows.push_back({begin, bytes, reinterpret_cast<uintptr_t>(here) - begin});
    };
    if (for_test) add(peer.own_mailbox, peer.mailbox.bytes(), peer.mailbox.data());
    if (peer.in_process) add(0, SIZE_MAX, nullptr);
    for (const std::unique_ptr<Mirror>& mirror : peer.mirrors) {
      add(mirror->begin, mirror->addresses.get_deleter().bytes, mirror->addresses.get());
    }
    windows.push_back({});
    JAXCOLL_TRY(cuda::CopyNow(mailbox(rank_)->windows[rank], windows.data(),
                              windows.size() * sizeof(Window), stream));
  }
  return {};
}

}  // namespace jaxcoll::direct
