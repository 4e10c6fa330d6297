#include "control/processes/rendezvous.h"

#include <algorithm>
#include <map>
#include <thread>

#include "control/processes/network.h"
#include "control/processes/unique_id.h"
#include "core/wire.h"

namespace jaxcoll::processes {
namespace {

constexpr int64_t kMaxRanks = 1 << 20;

// One attempt to bring a group together.
class Gathering {
 public:
  explicit Gathering(Network& network) : network_(network) {}

  void Handle(const Network::Event& event) {
    if (event.frame) {
      if (const auto* application = std::get_if<Application>(&*event.frame)) {
        Receive(event.peer, *application);
      }
      return;
    }
    for (const auto& [rank, guest] : guests_) {
      if (guest.peer != event.peer) continue;
      return Fail(Status(Code::kPeerLost,
                         Cat("rank ", rank, " left while it waited for the others to join."),
                         {rank}));
    }
  }

  void CheckClock() {
    if (over() || guests_.empty() || !failure_.ok()) return;
    const auto now = Clock::now();
    if (now < std::min(deadline_, warn_at_)) return;
    std::vector<int> missing;
    for (int rank = 0; rank < size_; ++rank) {
      if (!guests_.contains(rank)) missing.push_back(rank);
    }
    const std::string text = Cat(NameRanks(missing), " of ", size_,
                                 missing.size() == 1 ? " has" : " have", " not joined after ");
    if (now >= deadline_) {
      Fail(Status(Code::kTimeout,
                  Cat(text, InSeconds(timeout_),
                      ". Check that every rank starts, and gets the same id: one that was made "
                      "without host= is good on its own machine only. If a host cannot reach the "
                      "id's address, set JAXCOLL_HOST for rank 0."),
                  missing));
    } else {
      network_.Send(guests_.begin()->second.peer, Warning{Cat(text, InSeconds(warning_), ".")});
      warn_at_ = Clock::time_point::max();
    }
  }

  // After a failure it goes on for a while, to tell the ranks that are yet to come.
  bool over() const {
    if (failure_.ok()) return admitted_;
    return (size_ > 0 && applications_ >= size_) || Clock::now() >= forget_at_;
  }

  bool idle() const { return applications_ == 0; }

 private:
  struct Guest {
    int peer;
    Contact contact;
  };

  void Receive(int peer, const Application& application) {
    ++applications_;
    const Status fault = Enrol(peer, application);
    if (!fault.ok()) Fail(fault);
    if (!failure_.ok()) return network_.Send(peer, Failure{failure_});
    if (std::ssize(guests_) < size_) return;
    const Result<Digest> salt = RandomDigest();
    if (!salt.ok()) return Fail(salt.status());
    Admission admission = {.salt = *salt};
    for (const auto& [rank, guest] : guests_) admission.contacts.push_back(guest.contact);
    Dismiss(admission);
    admitted_ = true;
  }

  Status Enrol(int peer, const Application& application) {
    if (application.version != kProtocolVersion) {
      return Status(Code::kUsage, Cat("a rank speaks protocol version ", application.version,
                                      ", but the process that made the id speaks version ",
                                      kProtocolVersion, ". Install the same jaxcoll everywhere."));
    }
    const std::optional<Applicant> applicant = wire::Decode<Applicant>(application.applicant);
    if (!applicant) return Status(Code::kFailed, "a rank sent a damaged request to join.");
    const int64_t size = applicant->size, earlier_size = size_;
    const int rank = std::clamp<int64_t>(applicant->rank, INT32_MIN, INT32_MAX);
    const std::vector<int> culprit = rank < 0 ? std::vector<int>() : std::vector{rank};
    // Otherwise either number may be the wrong one, and says nothing of how many will come.
    if (0 <= rank && rank < size && size <= kMaxRanks) size_ = std::max(size_, size);
    if (!failure_.ok()) return failure_;
    NotePatience(*applicant);

    if (const Status& refusal = applicant->refusal; !refusal.ok()) {
      return Status(refusal.code(), Cat("rank ", rank, " cannot join: ", refusal.message()),
                    culprit);
    }
    if (size < 1 || size > kMaxRanks) {
      return Status(
          Code::kUsage,
          Cat("rank ", rank, " passed nranks=", size, ". It must be 1 to ", kMaxRanks, "."),
          culprit);
    }
    if (rank < 0 || rank >= size) {
      return Status(Code::kUsage,
                    Cat("rank=", applicant->rank, " is out of range for nranks=", size,
                        ". Number the ranks from 0 to ", size - 1, "."),
                    culprit);
    }
    if (!guests_.empty() && size != earlier_size) {
      std::vector<int> ranks;
      for (const auto& [earlier, guest] : guests_) ranks.push_back(earlier);
      const std::string text = Cat("rank ", rank, " passed nranks=", size, ", but ",
                                   NameRanks(ranks), " passed nranks=", earlier_size);
      ranks.push_back(rank);
      return Status(Code::kMismatch, text + ". Pass the same on every rank.", ranks);
    }
    if (!guests_.try_emplace(rank, peer, applicant->contact).second) {
      return Status(Code::kUsage,
                    Cat("rank ", rank, " is taken twice. Give each process a rank of its own."),
                    culprit);
    }
    return {};
  }

  void NotePatience(const Applicant& applicant) {
    const auto bounded = [](int64_t ms) { return std::clamp<Duration>(Duration(ms), 0ms, 87600h); };
    const auto now = Clock::now();
    if (const Duration timeout = bounded(applicant.timeout_ms); now + timeout < deadline_) {
      timeout_ = timeout;
      deadline_ = now + timeout;
    }
    if (guests_.empty()) {
      warning_ = bounded(applicant.warning_ms);
      warn_at_ = now + warning_;
    }
  }

  void Fail(const Status& fault) {
    if (!failure_.ok()) return;
    failure_ = fault.Within("Communicator");
    forget_at_ = Clock::now() + timeout_;
    Dismiss(Failure{failure_});
  }

  void Dismiss(const Frame& reply) {
    for (const auto& [rank, guest] : guests_) network_.Send(guest.peer, reply);
    guests_.clear();
  }

  Network& network_;
  std::map<int, Guest> guests_;  // By rank.
  int64_t size_ = 0;             // The largest that a rank has named, with a place in it.
  int64_t applications_ = 0;
  bool admitted_ = false;
  Status failure_;
  Duration timeout_ = Patience().timeout, warning_ = Patience().warning;
  Clock::time_point deadline_ = Clock::time_point::max(), warn_at_, forget_at_;
};

void Serve(std::unique_ptr<Network> network, bool reusable) {
  std::optional<Gathering> gathering(*network);
  const auto restart_if_over = [&] {
    if (reusable && gathering->over()) gathering.emplace(*network);
  };
  while (!gathering->over()) {
    for (const Network::Event& event : network->Poll(gathering->idle() ? 1s : 50ms)) {
      if (!gathering->over()) gathering->Handle(event);
      restart_if_over();
    }
    gathering->CheckClock();
    restart_if_over();
  }
  network->Drain([](int) { return true; });
}

}  // namespace

Result<std::string> MakeUniqueId(const std::optional<std::string>& host, bool reusable) {
  const auto unusable = [&](Code code, const std::string& why) {
    if (!host) return Status(code, "unique_id: " + why);
    return Status(code, Cat("unique_id: host='", *host, "' cannot be used: ", why,
                            " Name an address of this machine that the other hosts can reach."));
  };
  const Result<Address> address = host ? Address::Resolve(*host) : Address::Loopback();
  if (!address.ok()) return unusable(Code::kUsage, address.status().message() + ".");
  Result<Socket> listener = Socket::Listen(*address);
  if (!listener.ok()) return unusable(listener.status().code(), listener.status().message());

  UniqueId id = {.address = listener->address(), .machine = host ? 0 : ThisMachine()};
  JAXCOLL_ASSIGN(id.secret, RandomDigest());
  JAXCOLL_ASSIGN(
      std::unique_ptr<Network> network,
      Network::Create(
          {.secret = id.secret, .listener = std::move(*listener), .timeout = Patience().timeout}));
  std::thread(Serve, std::move(network), reusable).detach();
  return id.Encode();
}

}  // namespace jaxcoll::processes
