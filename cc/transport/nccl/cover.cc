#include "transport/nccl/cover.h"

#include <future>
#include <thread>
#include <utility>

#include "core/text.h"

namespace jaxcoll::nccl {
namespace {

// CUDA lets any call block behind another thread's, which may be waiting for the very kernel that
// is to be aborted. So the query is made on a thread that can be left behind.
void AwaitEvent(void* event, cuda::Context context,
                std::chrono::steady_clock::time_point deadline) {
  std::packaged_task<void()> poll([=] {
    const cuda::ScopedContext scope(context);
    while (cuda::driver().EventQuery(event) == cuda::kNotReady &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  const std::future<void> ended = poll.get_future();
  std::thread(std::move(poll)).detach();
  ended.wait_until(deadline);
}

}  // namespace

Status Cover::Open(Peers& peers, cuda::Context context, Backlog& backlog) {
  backlog_ = &backlog;
  Result<cuda::Handle> event = cuda::CreateEvent(context);
  if (event.ok()) event_ = std::move(*event);
  JAXCOLL_ASSIGN(const std::vector<std::string> addresses,
                 peers.Share(Cat(reinterpret_cast<uintptr_t>(this)), event.status()));
  for (const std::string& address : addresses) {
    ranks_.push_back(reinterpret_cast<const Cover*>(std::stoull(address)));
  }
  return {};
}

Status Cover::Note(const Request& request) {
  if (std::exchange(owed_, request.covered) && !request.covered) {
    JAXCOLL_CUDA(EventRecord, event_.get(), request.stream);
    follower_ = backlog_->queued() + 1;
  }
  return {};
}

std::function<void()> Cover::Waiter(std::chrono::milliseconds patience) const {
  return [ranks = ranks_, patience] {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    for (const Cover* rank : ranks) {
      if (rank->backlog_->completed() >= rank->follower_) continue;
      AwaitEvent(rank->event_.get(), rank->event_.get_deleter().context, deadline);
    }
  };
}

}  // namespace jaxcoll::nccl
