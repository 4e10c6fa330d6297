#include "transport/nccl/progress.h"

#include <algorithm>
#include <condition_variable>

namespace jaxcoll::nccl {

Progress::Progress(cuda::Context context)
    : context_(context), observer_([this](std::stop_token stop) {
        std::mutex mutex;
        std::condition_variable_any never;
        std::unique_lock lock(mutex);
        while (!never.wait_for(lock, stop, std::chrono::milliseconds(20),
                               [&] { return stop.stop_requested(); })) {
          if (unfinished()) CatchUp();
        }
      }) {}

Status Progress::EndOn(cuda::Stream stream) {
  std::lock_guard lock(mutex_);
  if (spare_.empty()) {
    JAXCOLL_ASSIGN(cuda::Handle event, cuda::CreateEvent(context_));
    spare_.push_back(std::move(event));
  }
  JAXCOLL_CUDA(EventRecord, spare_.back().get(), stream);
  pending_.push_back(std::move(spare_.back()));
  spare_.pop_back();
  return {};
}

void Progress::CatchUp() {
  const cuda::ScopedContext scope(context_);
  std::lock_guard lock(mutex_);
  const auto first_open = std::ranges::partition_point(pending_, [](const cuda::Handle& event) {
    return cuda::driver().EventQuery(event.get()) == 0;
  });
  ended_ += first_open - pending_.begin();
  std::move(pending_.begin(), first_open, std::back_inserter(spare_));
  pending_.erase(pending_.begin(), first_open);
}

}  // namespace jaxcoll::nccl
