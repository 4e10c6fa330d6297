#include "transport/nccl/connection.h"

#include <chrono>
#include <cstring>
#include <thread>

namespace jaxcoll::nccl {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

Status Aborted() { return Status(Code::kAborted, "the group's NCCL communicator was aborted."); }

}  // namespace

Connection::~Connection() {
  std::lock_guard lock(mutex_);
  if (!comm_) return;
  const cuda::ScopedContext scope(context_);
  // Finalizing sends what NCCL still holds for the network. Aborting then frees the communicator
  // without waiting for the peers, as destroying it would.
  const Clock::time_point deadline = Clock::now() + 2s;
  if (Check(api().CommFinalize(comm_), "CommFinalize").ok()) {
    (void)Settle("CommFinalize", [&] { return Clock::now() < deadline ? Status() : Aborted(); });
  }
  api().CommAbort(comm_);
}

Status Connection::Open(Peers& peers) {
  UniqueId id = {};
  Status status = Load().status();
  if (status.ok() && peers.rank() == 0) status = Check(api().GetUniqueId(&id), "GetUniqueId");
  const std::string_view mine(id.bytes, peers.rank() == 0 ? sizeof(id) : 0);
  JAXCOLL_ASSIGN(const std::vector<std::string> ids, peers.Share(mine, status));
  ids[0].copy(id.bytes, sizeof(id));
  {
    std::lock_guard lock(mutex_);
    Config config = {.blocking = blocking_};
    status = Check(api().CommInitRankConfig(&comm_, peers.size(), id, peers.rank(), &config),
                   "CommInitRankConfig");
    if (status.ok()) status = Settle("CommInitRankConfig", [&] { return peers.Health(); });
  }
  status = peers.Share({}, status).status();
  if (!status.ok()) Abort();
  return status;
}

Status Connection::Settle(const char* function, const std::function<Status()>& health) {
  if (blocking_) return {};
  for (const Clock::time_point start = Clock::now();;) {
    int state = 0;
    JAXCOLL_TRY(Check(api().CommGetAsyncError(comm_, &state), "CommGetAsyncError"));
    if (state != kInProgress) return Check(state, function);
    JAXCOLL_TRY(health());
    if (aborted_) return Aborted();
    if (Clock::now() - start < 1ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(100us);
    }
  }
}

Status Connection::Group(Peers& peers, const std::function<Status(Comm)>& enqueue) {
  std::lock_guard lock(mutex_);
  if (!comm_ || aborted_) return Aborted();
  JAXCOLL_TRY(Check(api().GroupStart(), "GroupStart"));
  const Status enqueued = enqueue(comm_);
  // Even after an error, or this thread's next NCCL call would join the open group.
  const Status ended = Check(api().GroupEnd(), "GroupEnd");
  JAXCOLL_TRY(enqueued);
  JAXCOLL_TRY(ended);
  return Settle("GroupEnd", [&] { return peers.Health(); });
}

Status Connection::Poll() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !comm_) return {};
  int state = 0;
  JAXCOLL_TRY(Check(api().CommGetAsyncError(comm_, &state), "CommGetAsyncError"));
  return Check(state, "'s queued work");
}

void Connection::Abort(std::function<void()> first) {
  aborted_ = true;
  std::lock_guard lock(mutex_);
  if (!comm_) return;
  // An abort waits for the GPU's kernels, which may be waiting for another rank's abort.
  std::thread([context = context_, comm = std::exchange(comm_, nullptr), first = std::move(first)] {
    const cuda::ScopedContext scope(context);
    first();
    api().CommAbort(comm);
  }).detach();
}

}  // namespace jaxcoll::nccl
