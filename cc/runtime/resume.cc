#include "runtime/resume.h"

#include <chrono>
#include <mutex>
#include <thread>

#include "control/ticker.h"
#include "core/immortal.h"
#include "core/spin.h"

namespace jaxcoll {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// About the cost of waking a thread.
constexpr auto kQuick = 25us;
// A parked rank may hold up the very call that its peers are waiting at.
constexpr auto kLongestPark = 1ms;
// Parked ranks are not timed, so a site gets another try after this many rounds.
constexpr int kSlowRounds = 32;

// Seats that one thread is working through.
struct Batch {
  Batch(std::vector<std::shared_ptr<Seat>> seats, std::shared_ptr<Pace> pace)
      : seats(std::move(seats)), pace(std::move(pace)) {}

  std::vector<std::shared_ptr<Seat>> seats;
  std::shared_ptr<Pace> pace;
  std::atomic<size_t> claimed = 0;  // Publishes only its own value.
  bool seen = false;                // By the watchdog, under its lock.

  std::shared_ptr<Seat> Claim() {
    const size_t i = claimed.fetch_add(1, std::memory_order_relaxed);
    return i < seats.size() ? seats[i] : nullptr;
  }
};

class Rescuer {
 public:
  void Add(Batch& batch) {
    {
      std::lock_guard lock(lock_);
      batches_.push_back(&batch);
    }
    ticker_.Poke();
  }

  void Remove(Batch& batch) {
    std::lock_guard lock(lock_);
    std::erase(batches_, &batch);
  }

 private:
  bool Rescue() {
    std::vector<std::shared_ptr<Seat>> stranded;
    std::unique_lock lock(lock_);
    for (Batch* batch : batches_) {
      if (!std::exchange(batch->seen, true)) continue;
      while (std::shared_ptr<Seat> seat = batch->Claim()) stranded.push_back(std::move(seat));
    }
    const bool busy = !batches_.empty();
    lock.unlock();
    // Each gets a thread, since it may block until the others run too.
    for (std::shared_ptr<Seat>& seat : stranded) {
      std::thread([seat = std::move(seat)] { seat->Release({}); }).detach();
    }
    return busy;
  }

  SpinLock lock_;
  std::vector<Batch*> batches_;
  Ticker ticker_{2ms, [this] { return Rescue(); }};
};

// What a thread that releases seats has still to do. Handlers that it reaches add to that.
struct Shift {
  std::vector<std::unique_ptr<Batch>> batches;
  Clock::time_point since;  // Of the present release, not counting work done for a whole group.

  void Add(std::vector<std::shared_ptr<Seat>> seats, std::shared_ptr<Pace> pace) {
    Immortal<Rescuer>().Add(
        *batches.emplace_back(std::make_unique<Batch>(std::move(seats), std::move(pace))));
  }
};
thread_local Shift* shift = nullptr;

void Work(std::vector<std::shared_ptr<Seat>> seats, std::shared_ptr<Pace> pace) {
  Shift mine;
  Shift* const outer = std::exchange(shift, &mine);
  mine.Add(std::move(seats), std::move(pace));
  for (; !mine.batches.empty(); mine.batches.erase(mine.batches.begin())) {
    Batch& batch = *mine.batches.front();
    mine.since = Clock::now();
    while (const std::shared_ptr<Seat> seat = batch.Claim()) {
      seat->Release({});
      const Clock::time_point now = Clock::now();
      if (now - std::exchange(mine.since, now) > kQuick) {
        batch.pace->slow_rounds.store(kSlowRounds, std::memory_order_relaxed);
      }
    }
    Immortal<Rescuer>().Remove(batch);
  }
  shift = outer;
}

}  // namespace

void ParkingSeat::ParkIfSlow(const Pace& pace) {
  parks_ = !shift && pace.slow_rounds.load(std::memory_order_relaxed) > 0;
}

void ParkingSeat::Linger() {
  if (!parks_) return;
  std::unique_lock lock(mutex_);
  released_.wait_for(lock, kLongestPark, [this] { return gone_; });
  gone_ = true;
}

bool ParkingSeat::ReleaseIfParked() {
  if (!parks_) return false;
  {
    std::lock_guard lock(mutex_);
    if (std::exchange(gone_, true)) return false;
    Release({});
  }
  released_.notify_one();
  return true;
}

void Resume(std::vector<std::shared_ptr<Seat>> seats, int own, const std::shared_ptr<Pace>& pace,
            Workers& workers, Clock::time_point began) {
  if (shift) shift->since += Clock::now() - began;
  const auto schedule = [&](std::vector<std::shared_ptr<Seat>> some) {
    workers.Schedule([some = std::move(some), pace]() mutable { Work(std::move(some), pace); });
  };
  const int slow_rounds = pace->slow_rounds.load(std::memory_order_relaxed);
  const std::shared_ptr<Seat> mine = std::move(seats[own]);
  std::erase_if(seats, [](const std::shared_ptr<Seat>& seat) {
    return !seat || static_cast<ParkingSeat&>(*seat).ReleaseIfParked();
  });
  if (slow_rounds == 0 && !seats.empty()) {
    seats.push_back(mine);
    return shift ? shift->Add(std::move(seats), pace) : schedule(std::move(seats));
  }
  pace->slow_rounds.store(seats.empty() ? std::max(slow_rounds - 1, 0) : 0,
                          std::memory_order_relaxed);
  for (std::shared_ptr<Seat>& seat : seats) schedule({std::move(seat)});
  // Its handler has not returned, so this runs nothing.
  mine->Release({});
}

}  // namespace jaxcoll
