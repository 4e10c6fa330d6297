#include "runtime/gpu_team.h"

#include <algorithm>
#include <list>
#include <map>

#include "control/interrupt.h"
#include "control/mesh/meetings.h"
#include "control/ticker.h"
#include "core/immortal.h"
#include "core/log.h"
#include "core/text.h"

namespace jaxcoll {

using namespace std::chrono_literals;

class GpuTeams {
 public:
  // The setting, and the ranks' ordinals.
  using Key = std::pair<std::string, std::vector<std::string>>;

  GpuTeam& Find(const Key& key, const std::string& name) {
    std::lock_guard lock(mutex_);
    GpuTeam*& team = current_[key];
    if (!team || team->retired()) team = &all_.emplace_back(name, std::ssize(key.second));
    watchdog_.Poke();
    return *team;
  }

  std::vector<Status> TakeFaults() {
    std::lock_guard lock(mutex_);
    std::vector<Status> faults;
    for (const auto& [key, team] : current_) {
      if (team->retired()) continue;
      team->Inspect();
      if (team->fault_.ok()) continue;
      faults.push_back(team->fault_);
      team->Retire();
    }
    untaken_faults = false;
    return faults;
  }

  std::atomic<bool> untaken_faults = false;  // Publishes only its own value.

 private:
  bool Watch() {
    std::lock_guard lock(mutex_);
    for (const auto& [key, team] : current_) {
      if (team->retired()) continue;
      team->Inspect();
      team->WatchLaggards();
      if (team->retired()) continue;
      team->WatchWaits();
      if (!team->fault_.ok()) untaken_faults = true;
    }
    return true;
  }

  std::mutex mutex_;
  std::list<GpuTeam> all_;
  std::map<Key, GpuTeam*> current_;
  Ticker watchdog_{50ms, [this] { return Watch(); }};
};

Result<GpuTeam*> GpuTeam::Join(Peers& peers, int ordinal,
                               const MeshGpuTransport::Options& options) {
  JAXCOLL_ASSIGN(std::vector<std::string> ordinals, peers.Share(Cat(ordinal)));
  // Rank 0 alone decides, for a team may be retired at any moment.
  GpuTeam* team = nullptr;
  if (peers.rank() == 0) {
    team = &Immortal<GpuTeams>().Find({options.setting, std::move(ordinals)}, options.group);
  }
  JAXCOLL_ASSIGN(const std::vector<std::string> chosen,
                 peers.Share({reinterpret_cast<const char*>(&team), sizeof(team)}));
  chosen[0].copy(reinterpret_cast<char*>(&team), sizeof(team));

  Member& member = team->member(peers.rank());
  std::lock_guard lock(member.mutex);
  if (member.open) return team;
  if (Status opened = member.transport.Open(peers, options); !opened.ok()) {
    team->Retire();
    return opened;
  }
  member.open = true;
  return team;
}

std::vector<Status> GpuTeam::TakeFaults() { return Immortal<GpuTeams>().TakeFaults(); }

bool GpuTeam::Suspect(int rank) {
  direct::DirectTransport* const direct = members_[rank].transport.direct();
  return Immortal<GpuTeams>().untaken_faults || (direct && !direct->Poll().ok());
}

void GpuTeam::Retire() {
  if (retired_.exchange(true)) return;
  for (Member& member : members_) {
    if (member.open) member.transport.Abort();
  }
}

void GpuTeam::Fail(const Status& cause) {
  if (!fault_.ok()) return;
  fault_ = Status(cause.code(), Cat("earlier GPU work on ", name_, " failed: ", cause.message()),
                  cause.ranks());
  Log(Level::kError, fault_.ToString());
  for (Member& member : members_) {
    if (member.open) member.transport.Abort();
  }
}

void GpuTeam::Inspect() {
  for (Member& member : members_) {
    if (!fault_.ok() || !member.open) continue;
    if (const Status status = member.transport.Poll(); !status.ok()) Fail(status);
  }
}

// Ranks that have run ahead wait on their GPUs, and at no meeting whose watchdog would see it.
void GpuTeam::WatchLaggards() {
  const auto [slowest, fastest] = std::ranges::minmax_element(
      members_, {}, [](const Member& member) { return member.calls.load(); });
  const int64_t calls = slowest->calls;
  if (calls == fastest->calls) return lag_.reset();
  const auto now = std::chrono::steady_clock::now();
  if (!lag_ || lag_->calls != calls) lag_ = Lag{calls, now};
  const std::chrono::duration<double> waited = now - lag_->since;
  const bool interrupted = Interrupted(lag_->since), overdue = waited.count() >= MeshTimeout();
  if (lag_->since == now) return;

  // While their mutexes are held, the late ranks can make no call that would miss the failure.
  std::vector<std::unique_lock<std::mutex>> locks;
  std::vector<int> late;
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    Member& member = members_[rank];
    if (member.calls != calls) continue;
    if (!locks.emplace_back(member.mutex, std::try_to_lock) || member.calls != calls) return;
    late.push_back(rank);
  }
  if (slowest->calls != calls || !slowest->run) return;
  if (!RunFailure(*slowest->run).ok()) return Retire();
  if (!interrupted && !overdue && (waited < 30s || lag_->warned)) return;
  const std::string absence =
      Cat("on ", name_, ", ", NameRanks(late), late.size() == 1 ? " has" : " have",
          " not arrived at the call after ", slowest->label->description, " (",
          slowest->label->source, ")");
  if (!interrupted && !overdue) {
    lag_->warned = true;
    return Log(Level::kWarning, absence + " after 30 s.");
  }
  const Status cause =
      interrupted ? Status(Code::kAborted, Cat("Ctrl-C ended the wait: ", absence, "."), late)
                  : Status(Code::kTimeout,
                           Cat(absence, " within ", MeshTimeout(),
                               " s. If the rank is only slow, "
                               "raise the timeout with jaxcoll.configure."),
                           late);
  (void)FailRun(*slowest->run, cause, /*strands_others=*/true);
  Retire();
}

void GpuTeam::WatchWaits() {
  std::vector<int> others;
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    Member& member = members_[rank];
    if (!member.open || !member.transport.direct() || !member.transport.direct()->Waiting()) {
      others.push_back(rank);
    }
  }
  const auto now = std::chrono::steady_clock::now();
  if (others.size() == members_.size()) {
    waiting_since_.reset();
    warned_ = false;
    return;
  }
  if (!waiting_since_) waiting_since_ = now;
  if (lag_) return;
  if (Interrupted(*waiting_since_)) {
    Fail(Status(Code::kAborted, Cat("Ctrl-C ended the wait for ", NameRanks(others), "."), others));
  } else if (now - *waiting_since_ >= 30s && !std::exchange(warned_, true)) {
    Log(Level::kWarning,
        Cat("The GPUs of ", name_, " have waited 30 s for ", NameRanks(others), "."));
  }
}

}  // namespace jaxcoll
