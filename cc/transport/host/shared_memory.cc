#include "transport/host/shared_memory.h"

#include <sched.h>

#include <algorithm>
#include <cstring>

#include "core/doorbell.h"
#include "core/shared_segment.h"
#include "core/spin.h"
#include "core/text.h"
#include "transport/common/memory.h"
#include "transport/common/wire.h"
#include "transport/host/loan.h"

namespace jaxcoll::host {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kLine = 64;  // Every entry of a ring starts on a cache line.
constexpr int64_t kInboxBytes = 4 << 20;
constexpr int64_t kMaxRingBytes = 1 << 20;
constexpr int64_t kStepBytes = 64 << 10;  // The reader starts on one while the next is written.
constexpr int64_t kMinLoanBytes = 64 << 10;
constexpr int kMaxRanks = 4096;
constexpr auto kSpinTime = 3us;  // A peer that is running answers a small call within this.
// The peers have agreed on the call, so they are at work. One read of a loan takes less than this.
constexpr auto kYieldTime = 1ms;

static_assert(sizeof(Loan) <= kLine);

// Bytes since the start. `written` publishes the ring's contents. `read` frees them, and ends the
// loans among them.
struct Counters {
  alignas(kLine) std::atomic<int64_t> written;
  alignas(kLine) std::atomic<int64_t> read;
};

// What one rank receives through: a doorbell, then counters for each source, then their rings.
class Inbox {
 public:
  static int64_t RingBytes(int size) {
    return std::min(kInboxBytes / size / kLine * kLine, kMaxRingBytes);
  }
  static int64_t Bytes(int size) { return kLine + size * (sizeof(Counters) + RingBytes(size)); }

  Inbox(SharedSegment segment, int size)
      : segment_(std::move(segment)), size_(size), ring_bytes_(RingBytes(size)) {}

  // Ring it after changing a counter that the owner may be waiting for.
  Doorbell& doorbell() const { return *reinterpret_cast<Doorbell*>(segment_.data()); }
  Counters& counters(int source) const {
    return reinterpret_cast<Counters*>(segment_.data() + kLine)[source];
  }
  std::byte* At(int source, int64_t position) const {
    return segment_.data() + kLine + size_ * sizeof(Counters) + source * ring_bytes_ +
           position % ring_bytes_;
  }

 private:
  SharedSegment segment_;
  int size_;
  int64_t ring_bytes_;
};

// A span goes into the ring as its bytes, padded to a line. Where loans are possible, a long span
// starts with a line that holds a Loan instead; if its buffer is null, the bytes follow after all.
class SharedMemoryWire final : public Wire {
 public:
  explicit SharedMemoryWire(const Peers& peers)
      : rank_(peers.rank()), ring_bytes_(Inbox::RingBytes(peers.size())), links_(peers.size()) {}

  Status Connect(Peers& peers, bool direct_reads) {
    const int size = peers.size();
    Result<SharedSegment> mine = SharedSegment::Create("data", Inbox::Bytes(size));
    const Pledge pledge = lender_.pledge();
    std::string card(reinterpret_cast<const char*>(&pledge), sizeof(pledge));
    if (mine.ok()) card += mine->name();
    JAXCOLL_ASSIGN(const std::vector<std::string> cards, peers.Share(card, mine.status()));

    Status opened;
    for (int peer = 0; peer < size && opened.ok(); ++peer) {
      opened = Open(peer, cards[peer]);
      direct_reads = direct_reads && opened.ok() && Borrower::Holds(links_[peer].pledge);
    }
    JAXCOLL_ASSIGN(const std::vector<std::string> votes,
                   peers.Share(direct_reads ? "reads" : "", opened));
    lends_ = std::ranges::count(votes, "reads") == size;
    return {};
  }

  Result<Progress> Send(int peer, Outgoing& queue) override {
    Link& link = links_[peer];
    const Inbox& inbox = inboxes_[peer];
    Counters& counters = inbox.counters(rank_);
    const int64_t start = link.written;
    // The peer's counter is in its cache, so look at it only when the last look will not do.
    if (link.freed < link.lent || start + kStepBytes - link.freed > ring_bytes_) {
      link.freed = counters.read.load();
    }
    const int64_t limit = std::min(start + kStepBytes, link.freed + ring_bytes_);

    while (!queue.empty() && link.written < limit) {
      const Span<const std::byte>& span = queue.front();
      std::byte* entry = inbox.At(rank_, link.written);
      if (!link.sending && MayLend(span.bytes())) {
        const Loan loan = Lender::Suits(span.region) ? span : Loan{};
        std::memcpy(entry, &loan, sizeof(loan));
        link.written += kLine;
        link.sending = !loan.buffer;
        if (link.sending) continue;
        link.lent = link.written;
        queue.Consume(span.bytes());
        continue;
      }
      const int64_t bytes = Fit(span.bytes(), link.written, limit);
      Pack(span.buffer, span.region, span.begin, span.begin + bytes, entry);
      link.written += Padded(bytes);
      link.sending = bytes < span.bytes();
      queue.Consume(bytes);
    }

    const bool moved = link.written != start;
    if (moved) {
      counters.written.store(link.written);
      inbox.doorbell().Ring();
    }
    return Report(queue.empty() && link.freed >= link.lent, moved);
  }

  Result<Progress> Receive(int peer, Incoming& queue) override {
    Link& link = links_[peer];
    const Inbox& inbox = inboxes_[rank_];
    Counters& counters = inbox.counters(peer);
    const int64_t start = link.read;
    const int64_t limit = std::min(start + kStepBytes, counters.written.load());

    bool borrowed = false;
    while (!queue.empty() && link.read < limit && !borrowed) {
      const Span<std::byte>& span = queue.front();
      const std::byte* entry = inbox.At(peer, link.read);
      if (!link.receiving && (link.borrowed || MayLend(span.bytes()))) {
        Loan loan;
        std::memcpy(&loan, entry, sizeof(loan));
        link.receiving = !loan.buffer;
        if (loan.buffer) {
          JAXCOLL_ASSIGN(const int64_t bytes,
                         borrower_.Read(link.pledge, loan, link.borrowed, span));
          // The lender is gone. The control plane is about to say why.
          if (bytes == 0) break;
          borrowed = true;
          link.borrowed = bytes < span.bytes() ? link.borrowed + bytes : 0;
          queue.Consume(bytes);
        }
        if (!link.borrowed) link.read += kLine;
        continue;
      }
      const int64_t bytes = Fit(span.bytes(), link.read, limit);
      Unpack(entry, span.buffer, span.region, span.begin, span.begin + bytes);
      link.read += Padded(bytes);
      link.receiving = bytes < span.bytes();
      queue.Consume(bytes);
    }

    if (link.read != start) {
      counters.read.store(link.read);
      inboxes_[peer].doorbell().Ring();
    }
    return Report(queue.empty(), borrowed || link.read != start);
  }

  void Wait(std::chrono::nanoseconds stalled) override {
    Doorbell& doorbell = inboxes_[rank_].doorbell();
    if (stalled < kSpinTime) {
      CpuRelax();
    } else if (stalled < kYieldTime) {
      sched_yield();
    } else if (!armed_) {
      // The caller looks at the counters once more. A change that it misses rings the bell.
      doorbell.Arm();
      armed_ = true;
    } else {
      doorbell.Sleep(20ms);
      armed_ = false;
    }
  }

  void Abandon() override { lender_.Withdraw(); }

 private:
  // This rank's side of a pair. Positions are as in Counters.
  struct Link {
    Pledge pledge;
    int64_t written = 0;
    int64_t freed = 0;  // The peer has read at least this far.
    int64_t lent = 0;   // The end of the last loan.
    int64_t read = 0;
    int64_t borrowed = 0;  // How much of the loan at `read` has been copied.
    // Whether the front span has begun to travel as bytes.
    bool sending = false;
    bool receiving = false;
  };

  Status Open(int peer, std::string_view card) {
    const int size = std::ssize(links_);
    const size_t pledge_bytes = std::min(card.size(), sizeof(Pledge));
    std::memcpy(&links_[peer].pledge, card.data(), pledge_bytes);
    JAXCOLL_ASSIGN(SharedSegment segment, SharedSegment::Open(card.substr(pledge_bytes)));
    if (segment.bytes() < Inbox::Bytes(size)) {
      return Status(Code::kFailed, Cat("the shared memory of rank ", peer, " is too small."),
                    {peer});
    }
    inboxes_.emplace_back(std::move(segment), size);
    return {};
  }

  // For less, the sender need not wait, and two copies take no longer than one by the kernel.
  bool MayLend(int64_t bytes) const {
    return lends_ && bytes >= std::max(ring_bytes_ / 2, kMinLoanBytes);
  }

  // How many of `bytes` lie together from `position` on, before `limit`.
  int64_t Fit(int64_t bytes, int64_t position, int64_t limit) const {
    return std::min({bytes, limit - position, ring_bytes_ - position % ring_bytes_});
  }

  static int64_t Padded(int64_t bytes) { return (bytes + kLine - 1) / kLine * kLine; }

  const int rank_;
  const int64_t ring_bytes_;
  std::vector<Link> links_;
  std::vector<Inbox> inboxes_;
  Lender lender_;
  Borrower borrower_;
  bool lends_ = false;
  bool armed_ = false;  // Whether the doorbell was set, and the counters looked at since.
};

}  // namespace

Result<std::unique_ptr<Transport>> MakeSharedMemoryTransport(Peers& peers, bool direct_reads) {
  if (peers.size() > kMaxRanks) {
    return Status(Code::kUsage, Cat("the host transport serves at most ", kMaxRanks, " ranks, not ",
                                    peers.size(), ". Use the mpi transport."));
  }
  auto wire = std::make_unique<SharedMemoryWire>(peers);
  JAXCOLL_TRY(wire->Connect(peers, direct_reads));
  return MakeWireTransport("host", std::move(wire), peers.rank(), peers.size());
}

}  // namespace jaxcoll::host
