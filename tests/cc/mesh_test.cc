// The CPU mesh runtime, with threads in the place of XLA's.
#include <algorithm>
#include <future>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "check.h"
#include "control/mesh/meetings.h"
#include "runtime/cpu_site.h"

namespace jaxcoll {
namespace {

constexpr int kDevices = 4;

class Threads : public Workers {
 public:
  ~Threads() override {
    for (std::thread& thread : threads_) thread.join();
  }
  int count() const override { return 3; }
  void Schedule(std::function<void()> task) override { threads_.emplace_back(std::move(task)); }

 private:
  std::vector<std::thread> threads_;
};

struct Visitor : CpuSeat {
  Visitor(const CpuSite& site, int value)
      : input(site.site().call.leaves[0].input_bytes / 4, value), output(input.size()) {
    request = {&site.site().call,
               0,
               {reinterpret_cast<std::byte*>(input.data())},
               {reinterpret_cast<std::byte*>(output.data())}};
  }
  void Release(const Status& status) override { promise.set_value(status); }

  std::vector<int> input, output;
  std::promise<Status> promise;
  std::future<Status> released = promise.get_future();
};

std::unique_ptr<CpuSite> Allreduce(int size, std::vector<int64_t> members, int64_t elements) {
  Call call = {.size = size, .reduction = Reduction::kSum};
  call.leaves = {{4 * elements, 4 * elements, 0, 0, Element::kS32}};
  call.label = std::make_shared<Label>(Label{"allreduce", "mesh_test"});
  CHECK_OK(call.Seal());
  return std::make_unique<CpuSite>(Site{call, *Partition::Intern("'x'", size, members)});
}

TEST(IndependentCallsMatchInAnyOrder) {
  std::vector<std::unique_ptr<CpuSite>> sites;
  for (int64_t elements : {1, 1, 300, 70000}) sites.push_back(Allreduce(4, {2, 0, 3, 1}, elements));
  std::vector<std::thread> devices;
  for (int position = 0; position < kDevices; ++position) {
    devices.emplace_back([&, position] {
      std::mt19937 random(position);
      std::vector<int> order = {0, 1, 2, 3};
      for (int run = 0; run < 40; ++run) {
        Threads workers;
        std::ranges::shuffle(order, random);
        std::vector<std::shared_ptr<Visitor>> visitors(sites.size());
        for (int i : order) {
          visitors[i] = std::make_shared<Visitor>(*sites[i], (run + 100 * i) * (position + 1));
          sites[i]->Enter(run, position, visitors[i], workers);
        }
        for (int i : order) {
          CHECK_OK(visitors[i]->released.get());
          CHECK(visitors[i]->output ==
                std::vector(visitors[i]->output.size(), 10 * (run + 100 * i)));
        }
      }
    });
  }
  for (std::thread& device : devices) device.join();
}

TEST(ATimeoutNamesTheAbsentRankAndFailsTheRestOfTheRun) {
  constexpr int64_t kRun = 1000;
  const auto rows = Allreduce(2, {0, 1, 2, 3}, 1), columns = Allreduce(2, {0, 2, 1, 3}, 1);
  Threads workers;
  SetMeshTimeout(0.1);
  const auto waiter = std::make_shared<Visitor>(*rows, 1),
             later = std::make_shared<Visitor>(*columns, 1);
  rows->Enter(kRun, 2, waiter, workers);
  const Status cause = waiter->released.get();
  CHECK_ERROR(cause, Code::kTimeout, "rank 1 has not arrived");
  SetMeshTimeout(600);
  columns->Enter(kRun, 1, later, workers);
  CHECK_EQ(later->released.get().ToString(), cause.ToString());
}

}  // namespace
}  // namespace jaxcoll
