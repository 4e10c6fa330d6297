#include "transport/host/in_process.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>

#include "core/spin.h"
#include "transport/common/memory.h"

namespace jaxcoll::host {
namespace {

constexpr int64_t kTaskBytes = 128 << 10;
// Waking a thread takes about as long as copying this much.
constexpr int64_t kBytesPerThread = 256 << 10;

}  // namespace

Schedule::Schedule(const Call& call, std::span<const Plan> plans) {
  // In an allreduce all ranks get the same sums, so those are computed once.
  const auto is_shared = [&](int leaf) {
    return call.route == Route::kAll && call.leaves[leaf].split_bytes == 0;
  };
  std::vector<size_t> next_recv(call.size);
  for (int source = 0; source < call.size; ++source) {
    for (const Segment& send : plans[source].sends) {
      const Segment& recv = plans[send.peer].recvs[next_recv[send.peer]++];
      Task task = {Task::Kind::kCopy, send.leaf, source, send.peer, send.region, recv.region};
      if (call.reduction != Reduction::kNone) {
        if (source != 0 || (is_shared(send.leaf) && send.peer != 0)) continue;
        task.kind = is_shared(send.leaf) ? Task::Kind::kReduceForAll : Task::Kind::kReduce;
      }
      Add(task);
    }
    for (const Fill& fill : plans[source].fills) {
      const Region region = {fill.offset, fill.bytes, fill.bytes, 1};
      Add({Task::Kind::kFill, fill.leaf, source, source, region, region});
    }
  }
  if (call.reduction != Reduction::kNone) bytes_ *= call.size;
}

void Schedule::Add(Task task) {
  const int64_t bytes = task.to.bytes();
  bytes_ += bytes;
  for (task.begin = 0; task.begin < bytes; task.begin = task.end) {
    task.end = std::min(bytes, task.begin + kTaskBytes);
    tasks_.push_back(task);
  }
}

void Schedule::Execute(const Task& task, std::span<const Request* const> requests) {
  const Call& call = *requests[0]->call;
  const Leaf& leaf = call.leaves[task.leaf];
  std::byte* const output = requests[task.destination]->outputs[task.leaf];
  if (task.kind == Task::Kind::kCopy) {
    CopyPart(requests[task.source]->inputs[task.leaf], task.from, output, task.to, task.begin,
             task.end);
    return;
  }
  if (task.kind == Task::Kind::kFill) {
    FillBytes(leaf, output + task.to.offset + task.begin, task.end - task.begin);
    return;
  }
  std::vector<const std::byte*> sources(requests.size());
  for (int64_t at = task.begin, bytes; at < task.end; at += bytes) {
    const int64_t run = at / task.from.run_bytes, within = at % task.from.run_bytes;
    bytes = std::min(task.end - at, task.from.run_bytes - within);
    const int64_t offset = task.from.offset + run * task.from.stride_bytes + within;
    for (size_t rank = 0; rank < requests.size(); ++rank) {
      sources[rank] = requests[rank]->inputs[task.leaf] + offset;
    }
    Reduce(leaf.element, call.reduction, sources, output + at, bytes);
  }
  if (task.kind != Task::Kind::kReduceForAll) return;
  for (const Request* request : requests.subspan(1)) {
    std::memcpy(request->outputs[task.leaf] + task.begin, output + task.begin,
                task.end - task.begin);
  }
}

void Schedule::Run(std::span<const Request* const> requests, Workers& workers) const {
  const int64_t wanted = bytes_ / kBytesPerThread;
  const int64_t threads = wanted < 2 ? 1 : std::min<int64_t>(wanted, workers.count());
  if (threads <= 1) {
    for (const Task& task : tasks_) Execute(task, requests);
    return;
  }
  struct Progress {
    std::atomic<size_t> claimed = 0;   // Publishes only its own value.
    std::atomic<size_t> finished = 0;  // Publishes the finished tasks' output.
  };
  const auto progress = std::make_shared<Progress>();
  // A worker that starts after this call has returned claims nothing, and so touches nothing.
  const auto work = [progress, requests, tasks = std::span(tasks_)] {
    for (size_t i;
         (i = progress->claimed.fetch_add(1, std::memory_order_relaxed)) < tasks.size();) {
      Execute(tasks[i], requests);
      progress->finished.fetch_add(1, std::memory_order_release);
    }
  };
  for (int64_t i = 1; i < threads; ++i) workers.Schedule(work);
  work();
  SpinUntil([&] { return progress->finished.load(std::memory_order_acquire) == tasks_.size(); });
}

}  // namespace jaxcoll::host
