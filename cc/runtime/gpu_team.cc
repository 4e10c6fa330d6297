#include "runtime/gpu_team.h"

#include <algorithm>
#include <list>
#include <map>
#include <thread>

#include "control/mesh/meetings.h"
#include "control/ticker.h"
#include "core/factions.h"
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
    if (team) team->trail_.Read();
    if (!team || team->retired()) team = &all_.emplace_back(name, std::ssize(key.second));
    watchdog_.Poke();
    return *team;
  }

  void TakeFaults(const std::function<void(const Status&)>& report) {
    std::lock_guard lock(mutex_);
    for (const auto& [key, team] : current_) {
      if (team->retired()) continue;
      team->Inspect();
      if (team->fault_.ok()) continue;
      report(team->fault_);
      team->Retire(team->fault_);
    }
    untaken_faults = false;
  }

  void ReadTrails() {
    std::lock_guard lock(mutex_);
    for (const auto& [key, team] : current_) team->trail_.Read();
  }

  Status FaultOf(const GpuTeam& team) {
    std::lock_guard lock(mutex_);
    return team.fault_;
  }

  std::atomic<bool> untaken_faults = false;  // Publishes only its own value.

 private:
  bool Watch() {
    ReadTrails();
    std::lock_guard lock(mutex_);
    for (const auto& [key, team] : current_) {
      if (team->retired()) continue;
      team->Inspect();
      team->WatchLaggards();
      if (team->retired()) continue;
      team->WatchLaunches();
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
    team->Retire(opened);
    return opened;
  }
  member.open = true;
  return team;
}

void GpuTeam::TakeFaults(const std::function<void(const Status&)>& report) {
  Immortal<GpuTeams>().TakeFaults(report);
}

void GpuTeam::ReadTrails() { Immortal<GpuTeams>().ReadTrails(); }

void GpuTeam::Member::Count(const std::shared_ptr<const Label>& label) {
  run_length.Count();
  std::lock_guard lock(label_lock_);
  label_ = label;
  ++calls;
}

std::string GpuTeam::Member::DescribeLastCall() {
  std::lock_guard lock(label_lock_);
  if (!label_) return "has queued no call";
  return Cat("has queued ", calls.load(), " calls, the last ", label_->description, " (",
             label_->source, ")");
}

std::string GpuTeam::ListLastCalls() {
  std::vector<std::string> texts;
  for (Member& member : members_) texts.push_back(member.DescribeLastCall());
  return ListByRank(texts);
}

bool GpuTeam::Suspect(int rank) {
  direct::DirectTransport* const direct = members_[rank].transport.direct();
  return Immortal<GpuTeams>().untaken_faults || (direct && !direct->Poll().ok());
}

void GpuTeam::AwaitLaggards(int rank) {
  const auto caught_up = [&](const Member& member) { return member.calls >= members_[rank].calls; };
  const auto over = [&] { return retired() || std::ranges::all_of(members_, caught_up); };
  const auto deadline = std::chrono::steady_clock::now() + 2ms;
  SpinUntil([&] { return over() || std::chrono::steady_clock::now() > deadline; });
  while (!over()) std::this_thread::sleep_for(100us);
}

Status GpuTeam::Explain(const Status& failure, int rank) {
  if (retired()) return end_;
  if (Status fault = Immortal<GpuTeams>().FaultOf(*this); !fault.ok()) return fault;
  return Status(failure.code(), Cat("rank ", rank, " of ", name_, ": ", failure.message()), {rank});
}

void GpuTeam::Retire(const Status& cause) {
  std::call_once(retiring_, [&] {
    end_ = cause;
    retired_ = true;
    // Such a run must not go on with a new team, as if its covered calls had been made.
    for (Member& member : members_) {
      const int64_t run = member.covering_run;
      if (run != kNoRun) (void)FailRun(run, cause, /*strands_others=*/false);
    }
    for (Member& member : members_) {
      if (member.open) member.transport.Abort();
    }
  });
}

void GpuTeam::Fail(const Status& cause) {
  if (!fault_.ok()) return;
  const bool lists = cause.code() == Code::kTimeout && members_[0].calls;
  fault_ = Status(cause.code(),
                  Cat("earlier GPU work on ", name_, " failed: ", cause.message(),
                      lists ? "\nOutside command buffers:\n" + ListLastCalls() : ""),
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

}  // namespace jaxcoll
