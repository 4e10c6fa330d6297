#include "transport/nccl/cover.h"

#include <chrono>
#include <thread>
#include <utility>

#include "core/text.h"

namespace jaxcoll::nccl {

Status Cover::Open(Peers& peers, cuda::Context context) {
  Result<cuda::Handle> event = cuda::CreateEvent(context);
  if (event.ok()) own_ = std::move(*event);
  JAXCOLL_ASSIGN(const std::vector<std::string> addresses,
                 peers.Share(Cat(reinterpret_cast<uintptr_t>(own_.get())), event.status()));
  for (const std::string& address : addresses) {
    events_.push_back(reinterpret_cast<void*>(std::stoull(address)));
  }
  return {};
}

Status Cover::Note(const Request& request) {
  if (std::exchange(owed_, request.covered) && !request.covered) {
    JAXCOLL_CUDA(EventRecord, own_.get(), request.stream);
  }
  return {};
}

std::function<void()> Cover::Waiter() const {
  return [events = events_] {
    using namespace std::chrono_literals;
    // If NCCL itself has failed, they never end.
    const auto deadline = std::chrono::steady_clock::now() + 30s;
    for (void* const event : events) {
      while (cuda::driver().EventQuery(event) == cuda::kNotReady &&
             std::chrono::steady_clock::now() < deadline) {
        std::this_thread::sleep_for(1ms);
      }
    }
  };
}

}  // namespace jaxcoll::nccl
