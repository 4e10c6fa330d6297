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

struct Stretch {
  Pace* pace = nullptr;
  Clock::time_point start;
};
thread_local Stretch stretch;

void TimedRelease(Seat& seat, Pace& pace) {
  stretch = {&pace, Clock::now()};
  seat.Release({});
  NoteCallEntered();
}

// Seats that one thread is working through.
struct Batch {
  std::vector<std::shared_ptr<Seat>> seats;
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

}  // namespace

void NoteCallEntered() {
  Pace* const pace = std::exchange(stretch.pace, nullptr);
  if (pace && Clock::now() - stretch.start > kQuick) {
    pace->slow_rounds.store(1, std::memory_order_relaxed);
  }
}

void Resume(std::vector<std::shared_ptr<Seat>> seats, const std::shared_ptr<Pace>& pace,
            Workers& workers) {
  std::erase(seats, nullptr);
  if (seats.empty()) return;
  const int slow_rounds = pace->slow_rounds.load(std::memory_order_relaxed);
  if (slow_rounds > 0 && workers.count() > 0) {
    pace->slow_rounds.store(slow_rounds - 1, std::memory_order_relaxed);
    for (std::shared_ptr<Seat>& seat : seats) {
      workers.Schedule([seat = std::move(seat), pace] { TimedRelease(*seat, *pace); });
    }
    return;
  }
  Batch batch = {std::move(seats)};
  Rescuer& rescuer = Immortal<Rescuer>();
  rescuer.Add(batch);
  while (const std::shared_ptr<Seat> seat = batch.Claim()) TimedRelease(*seat, *pace);
  rescuer.Remove(batch);
}

}  // namespace jaxcoll
