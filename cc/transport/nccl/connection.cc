#include "transport/nccl/connection.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <thread>

#include "transport/nccl/closing.h"
#include "transport/nccl/teardown.h"

namespace jaxcoll::nccl {
namespace {

using namespace std::chrono_literals;

Status Aborted() { return Status(Code::kAborted, "the group's NCCL communicator was aborted."); }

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
  // A kernel ends once NCCL's proxy thread has its data. An abort would stop that thread at once,
  // and starve a slower host.
  const auto destroy = [state = state_, context = context_] {
    const cuda::ScopedContext scope(context);
    api().CommFinalize(state->comm);
    api().CommDestroy(state->comm);
  };
  Close(destroy, /*delays_exit=*/spans_hosts_);
}

Status Connection::Open(Peers& peers) {
  peers.AllowSetUp(kSetUpTime,
                   "NCCL was being set up. Set NCCL_DEBUG=INFO to see what it waits for.");
  UniqueId id = {};
  Status status = Load().status();
  if (status.ok() && peers.rank() == 0) status = Check(api().GetUniqueId(&id), "GetUniqueId");
  const std::string_view mine(id.bytes, peers.rank() == 0 ? sizeof(id) : 0);
  JAXCOLL_ASSIGN(const std::vector<std::string> ids, peers.Share(mine, status));
  ids[0].copy(id.bytes, sizeof(id));
  status = Initialize(peers, id);
  if (!status.ok()) Abort();
  return status;
}

// A blocking set-up waits forever for a rank whose own has failed. So it runs on another thread,
// while the ranks tell each other how it goes.
Status Connection::Initialize(Peers& peers, const UniqueId& id) {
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
    const int result = api().GroupEnd();
    // Launches would then return before their kernels are in the stream.
    const Status done =
        result == kInProgress
            ? Status(Code::kUsage,
                     "NCCL has made a communicator that does not block, which jaxcoll cannot use. "
                     "Unset NCCL_COMM_BLOCKING.")
            : Check(result, "CommInitRankConfig");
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

Status Connection::Group(cuda::Stream stream, const std::function<Status(Comm)>& enqueue) {
  std::lock_guard lock(state_->mutex);
  if (state_->aborted || !state_->comm) return Aborted();
  state_->stream = stream;
  JAXCOLL_TRY(Check(api().GroupStart(), "GroupStart"));
  const Status enqueued = enqueue(state_->comm);
  // Even after an error, or this thread's next NCCL call would join the open group.
  const Status ended = Check(api().GroupEnd(), "GroupEnd");
  if (state_->aborted) return Aborted();
  JAXCOLL_TRY(enqueued);
  return ended;
}

Status Connection::Poll() {
  const std::unique_lock lock(state_->mutex, std::try_to_lock);
  if (!lock || state_->aborted || !state_->comm) return {};
  int result = 0;
  JAXCOLL_TRY(Check(api().CommGetAsyncError(state_->comm, &result), "CommGetAsyncError"));
  return Check(result, "'s queued work");
}

// An abort within a group only raises the flag that ends kernels and blocked calls. The
// communicator is freed at the end of the group.
void Connection::Abort() {
  if (state_->aborted.exchange(true) || !state_->comm) return;
  auto drain = [state = state_, context = context_] {
    // A launch may itself be waiting for the kernels, as when the stream's queue is full. So they
    // are told to end before the mutex is taken, and before any call of the driver.
    api().GroupStart();
    api().CommAbort(state->comm);
    std::unique_lock lock(state->mutex);
    const cuda::Stream stream = state->stream;
    lock.unlock();  // No thread enters NCCL with this communicator again.
    const cuda::ScopedContext scope(context);
    if (stream) AwaitQueuedWork(context, stream);
  };
  auto free = [context = context_] {
    const cuda::ScopedContext scope(context);
    api().GroupEnd();
  };
  Start({std::move(drain), std::move(free), holds_});
}

}  // namespace jaxcoll::nccl
