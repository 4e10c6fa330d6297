#include "transport/nccl/connection.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <future>
#include <thread>

#include "transport/nccl/teardown.h"

namespace jaxcoll::nccl {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

Status Aborted() { return Status(Code::kAborted, "the group's NCCL communicator was aborted."); }

// From 2.22, an abort within a group only raises the flag that ends kernels and blocked calls. The
// communicator is freed at the end of the group.
bool AbortsInTwoSteps() {
  int version = 0;
  return api().GetVersion(&version) == 0 && version >= 22200;
}

// Unlike synchronizing the stream, it waits for nothing that is queued later.
void AwaitQueuedWork(cuda::Context context, cuda::Stream stream) {
  const Result<cuda::Handle> event = cuda::CreateEvent(context);
  if (!event.ok() || cuda::driver().EventRecord(event->get(), stream) != 0) return;
  while (cuda::driver().EventQuery(event->get()) == cuda::kNotReady) {
    std::this_thread::sleep_for(1ms);
  }
}

}  // namespace

Connection::~Connection() {
  if (state_->aborted || !state_->comm) return;
  std::lock_guard lock(state_->mutex);
  const cuda::ScopedContext scope(context_);
  // Finalizing sends what NCCL still holds for the network. Aborting then frees the communicator
  // without waiting for the peers, as destroying it would.
  const Clock::time_point deadline = Clock::now() + 2s;
  if (Check(api().CommFinalize(state_->comm), "CommFinalize").ok()) {
    (void)Settle("CommFinalize", [&] { return Clock::now() < deadline ? Status() : Aborted(); });
  }
  api().CommAbort(state_->comm);
}

Status Connection::Open(Peers& peers) {
  UniqueId id = {};
  Status status = Load().status();
  if (status.ok() && peers.rank() == 0) status = Check(api().GetUniqueId(&id), "GetUniqueId");
  const std::string_view mine(id.bytes, peers.rank() == 0 ? sizeof(id) : 0);
  JAXCOLL_ASSIGN(const std::vector<std::string> ids, peers.Share(mine, status));
  ids[0].copy(id.bytes, sizeof(id));
  status = blocking_ ? InitializeAside(peers, id) : peers.Share({}, Initialize(peers, id)).status();
  if (!status.ok()) Abort();
  return status;
}

Status Connection::Initialize(Peers& peers, const UniqueId& id) {
  std::lock_guard lock(state_->mutex);
  Config config = {.blocking = false};
  JAXCOLL_TRY(
      Check(api().CommInitRankConfig(&state_->comm, peers.size(), id, peers.rank(), &config),
            "CommInitRankConfig"));
  return Settle("CommInitRankConfig", [&] { return peers.Health(); });
}

// A blocking set-up waits forever for a rank whose own has failed. So it runs on another thread,
// while the ranks tell each other how it goes.
Status Connection::InitializeAside(Peers& peers, const UniqueId& id) {
  std::promise<void> made;
  std::promise<Status> ended;
  const std::future<void> making = made.get_future();
  const std::shared_future<Status> outcome = ended.get_future();
  std::thread([state = state_, context = context_, size = peers.size(), rank = peers.rank(), id,
               made = std::move(made), ended = std::move(ended)]() mutable {
    std::lock_guard lock(state->mutex);
    const cuda::ScopedContext scope(context);
    // In a group, the communicator is handed out before the wait, and so can be aborted.
    Config config;
    api().GroupStart();
    const Status begun = Check(api().CommInitRankConfig(&state->comm, size, id, rank, &config),
                               "CommInitRankConfig");
    made.set_value();
    const Status done = Check(api().GroupEnd(), "CommInitRankConfig");
    ended.set_value(begun.ok() ? done : begun);
  }).detach();

  making.wait();
  while (true) {
    const bool over = outcome.wait_for(5ms) == std::future_status::ready;
    JAXCOLL_ASSIGN(const std::vector<std::string> states,
                   peers.Share(over ? "" : "busy", over ? outcome.get() : peers.Health()));
    if (std::ranges::all_of(states, &std::string::empty)) return {};
  }
}

Status Connection::Settle(const char* function, const std::function<Status()>& health) {
  if (blocking_) return {};
  for (const Clock::time_point start = Clock::now();;) {
    int result = 0;
    JAXCOLL_TRY(Check(api().CommGetAsyncError(state_->comm, &result), "CommGetAsyncError"));
    if (result != kInProgress) return Check(result, function);
    JAXCOLL_TRY(health());
    if (state_->aborted) return Aborted();
    if (Clock::now() - start < 1ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(100us);
    }
  }
}

Status Connection::Group(Peers& peers, cuda::Stream stream,
                         const std::function<Status(Comm)>& enqueue) {
  std::lock_guard lock(state_->mutex);
  if (state_->aborted || !state_->comm) return Aborted();
  state_->stream = stream;
  JAXCOLL_TRY(Check(api().GroupStart(), "GroupStart"));
  const Status enqueued = enqueue(state_->comm);
  // Even after an error, or this thread's next NCCL call would join the open group.
  const Status ended = Check(api().GroupEnd(), "GroupEnd");
  if (state_->aborted) return Aborted();
  JAXCOLL_TRY(enqueued);
  JAXCOLL_TRY(ended);
  return Settle("GroupEnd", [&] { return peers.Health(); });
}

Status Connection::Poll() {
  const std::unique_lock lock(state_->mutex, std::try_to_lock);
  if (!lock || state_->aborted || !state_->comm) return {};
  int result = 0;
  JAXCOLL_TRY(Check(api().CommGetAsyncError(state_->comm, &result), "CommGetAsyncError"));
  return Check(result, "'s queued work");
}

void Connection::Abort(std::function<void()> first) {
  if (state_->aborted.exchange(true) || !state_->comm) return;
  const bool in_two_steps = AbortsInTwoSteps();
  auto drain = [=, state = state_, context = context_, blocking = blocking_] {
    first();
    // A blocking launch may itself be waiting for the kernels, as when the stream's queue is full.
    // So they are told to end before the mutex is taken, and before any call of the driver.
    const bool early = in_two_steps && blocking;
    if (in_two_steps) api().GroupStart();
    if (early) api().CommAbort(state->comm);
    std::unique_lock lock(state->mutex);
    const cuda::Stream stream = state->stream;
    lock.unlock();  // No thread enters NCCL with this communicator again.
    const cuda::ScopedContext scope(context);
    if (!early) api().CommAbort(state->comm);
    if (in_two_steps && stream) AwaitQueuedWork(context, stream);
  };
  auto free = [=, context = context_] {
    const cuda::ScopedContext scope(context);
    if (in_two_steps) api().GroupEnd();
  };
  Start({std::move(drain), std::move(free), /*held=*/blocking_});
}

}  // namespace jaxcoll::nccl
