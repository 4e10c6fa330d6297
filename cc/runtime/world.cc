#include "runtime/world.h"

#include <numeric>
#include <set>
#include <thread>

#include "control/mesh/meetings.h"
#include "control/processes/rendezvous.h"
#include "control/verdict.h"
#include "core/immortal.h"

namespace jaxcoll {
namespace {

constexpr char kMeshName[] = "the mesh";

// By whether it is of GPUs and whether it spans processes, its devices' ids or else ordinals, and
// the position.
struct Worlds : std::map<std::tuple<bool, bool, std::vector<int64_t>, int>, World> {};

struct Joining {
  Joiner join;
};

class WaitingWaiter final : public Waiter {
 public:
  void Release(const Status& given) override {
    status = given;
    released.release();
  }

  Status status;
  std::vector<Proposal> proposals;
  std::binary_semaphore released{0};
};

// Every device's words, for those of one process that have no team yet.
Result<std::vector<Proposal>> Meet(const Site& site, int64_t run, int position,
                                   std::vector<int64_t> words) {
  const auto mine = std::make_shared<WaitingWaiter>();
  JAXCOLL_ASSIGN(const std::shared_ptr<Meeting> full,
                 Arrive({&site, run, position, {.words = std::move(words)}, mine}));
  for (size_t i = 0; full && i < full->waiters.size(); ++i) {
    static_cast<WaitingWaiter&>(*full->waiters[i]).proposals = full->round.proposals;
    full->waiters[i]->Release({});
  }
  mine->released.acquire();
  JAXCOLL_TRY(mine->status);
  return std::move(mine->proposals);
}

Result<Communicator::Handle> JoinAcross(const JoinKey& key, int rank) {
  const Joiner join = Locked<Joining>()->join;
  if (join) return join(key, rank);
  return Status(Code::kUsage,
                "this program spans processes, but was not lowered in this one. Call it through "
                "jax.jit.");
}

processes::Patience MeshPatience() { return {processes::ToDuration(MeshTimeout())}; }

}  // namespace

void SetJoiner(Joiner joiner) { Locked<Joining>()->join = std::move(joiner); }

Result<std::unique_ptr<Transport>> NoTransport(Peers&, int, History&) {
  return std::unique_ptr<Transport>();
}

Result<World::Mesh> World::Mesh::Create(bool gpu, int positions, std::shared_ptr<const Label> label,
                                        std::vector<int64_t> devices,
                                        std::vector<int64_t> processes) {
  std::vector<int64_t> members(positions);
  std::iota(members.begin(), members.end(), 0);
  JAXCOLL_ASSIGN(const Partition* const all, Partition::Intern(kMeshName, positions, members));
  return Mesh{
      gpu,
      {{.size = positions, .label = std::move(label)}, all, /*in_order=*/true, /*is_gate=*/true},
      std::move(devices),
      std::move(processes)};
}

World::World(const Mesh& mesh, int ordinal, int position)
    : devices_(mesh.devices),
      processes_(mesh.processes),
      ordinal_(ordinal),
      position_(position),
      crowded_(std::ssize(std::set(processes_.begin(), processes_.end())) < mesh.site.call.size &&
               mesh.site.call.size > 1) {}

Result<World*> World::Find(const Mesh& mesh, int64_t run, int ordinal, int position) {
  std::vector<int64_t> names = mesh.devices;
  if (names.empty()) {
    JAXCOLL_ASSIGN(const std::vector<Proposal> all, Meet(mesh.site, run, position, {ordinal}));
    for (const Proposal& each : all) names.push_back(each.words[0]);
  }
  const Locked<Worlds> worlds;
  const std::tuple key(mesh.gpu, !mesh.devices.empty(), names, position);
  return &worlds->try_emplace(key, mesh, ordinal, position).first->second;
}

World* World::Known(const Mesh& mesh, int ordinal) {
  const Locked<Worlds> worlds;
  for (auto& [key, world] : *worlds) {
    const bool same = std::get<0>(key) == mesh.gpu && world.devices_ == mesh.devices;
    if (same && world.spans() && world.ordinal_ == ordinal) return &world;
  }
  return nullptr;
}

void World::CloseAll() {
  const Locked<Worlds> worlds;
  std::vector<std::jthread> closing;  // NCCL's ranks in one process wait for each other.
  for (auto& [key, world] : *worlds) {
    if (world.spans()) closing.emplace_back(&World::Close, &world, processes::Departure::kExited);
  }
}

Team::Options World::OptionsFor(bool gpu, MakeTransport set_up) {
  return {.name = kMeshName,
          .device = {.gpu = gpu},
          .patience = MeshPatience(),
          .make_transport = std::move(set_up),
          .history = std::make_shared<History>(kMeshName),
          .of_mesh = true};
}

Result<Communicator::Handle> World::JoinInProcess(const Mesh& mesh, int64_t run,
                                                  const Team::Options& options) const {
  JAXCOLL_ASSIGN(const std::string mine,
                 position_ == 0 ? processes::MakeUniqueId(std::nullopt) : std::string());
  JAXCOLL_ASSIGN(const std::vector<Proposal> all,
                 Meet(mesh.site, run, position_, {mine.begin(), mine.end()}));
  const std::string id(all[0].words.begin(), all[0].words.end());
  processes::Patience patience = MeshPatience();
  patience.timeout = std::max<processes::Duration>(patience.timeout, kSetUpTime);
  JAXCOLL_ASSIGN(processes::Ticket ticket, processes::Join(id, all.size(), position_, patience));
  return Communicator::Create(std::move(ticket), options);
}

Team* World::Resume() {
  std::unique_lock lock(mutex_);
  const bool goes_on = team_ && !raised_;
  lock.unlock();
  if (!goes_on) return nullptr;
  team_->member().SetTimeout(MeshPatience().timeout);
  return team_.get();
}

Result<Team*> World::Join(const Mesh& mesh, int64_t run, const Team::Options& options) {
  JAXCOLL_TRY(RunFailure(run));  // A device that has left the run will not join.
  for (const auto& [key, group] : groups_) group->Inspect();  // Ends their kernels.
  JAXCOLL_ASSIGN(Communicator::Handle joined, spans() ? JoinAcross({mesh.gpu, devices_}, position_)
                                                      : JoinInProcess(mesh, run, options));
  joined->member().SetTimeout(MeshPatience().timeout);
  // No sooner: freeing locks the driver and waits for running kernels. One of XLA's, earlier in
  // this run, could have been waiting for another device of this process to launch its part.
  Close(processes::Departure::kClosed);
  postponed_ = false;
  std::lock_guard lock(mutex_);
  team_ = std::move(joined);
  raised_ = false;  // What was raised until now has ended the old teams.
  return team_.get();
}

Outcome World::TakePostponed(const std::shared_ptr<const Label>& label, const std::string* name) {
  if (!std::exchange(postponed_, false)) return {};
  Outcome own;
  for (const auto& [key, group] : groups_) {
    const Outcome next = group->TakePostponed();
    if (own.status.ok()) own = next;
  }
  if (!own.usable) return own;
  const auto all = team_->Confer({{}, label, {}, own.status}, name);
  if (!all.ok()) return Fatal(all.status());
  for (const Proposal& theirs : *all) {
    if (!theirs.refusal.ok()) return {theirs.refusal};
  }
  return {};
}

Outcome World::Agree(const Claim& claim, const std::shared_ptr<const Label>& label,
                     const std::string* name) {
  enum { kFirst, kLast, kRun, kInDoubt, kYoung, kWords };
  if (!claim.tally) claim.tally = &tallies_.Of(claim.run);
  RunTally& tally = *claim.tally;
  const Proposal mine = {
      {static_cast<uint64_t>(claim.fingerprint)},
      label,
      {tally.first, tally.last, claim.run, tally.mix_ups != mix_ups_, claim.young}};
  const auto where = [&] { return NameCall(name ? *name : team_->options().name, 0, *label); };
  while (true) {
    const Result<std::vector<Proposal>> all = team_->Confer(mine, name);
    if (!all.ok()) return Fatal(all.status());
    const auto differs = [&](const Proposal& theirs) {
      return theirs.header != mine.header || theirs.words.size() != kWords;
    };
    if (std::ranges::any_of(*all, differs)) {
      std::vector<std::string> texts;
      for (const Proposal& theirs : *all) {
        texts.push_back("begins with " +
                        NameSite(theirs.label ? *theirs.label : *label, theirs.header.layout));
      }
      ++tally.last;
      ++mix_ups_;
      const bool all_begin = std::ranges::all_of(
          *all, [](const Proposal& theirs) { return theirs.words.size() == kWords; });
      return {Status(Code::kMismatch,
                     Cat(where(), ": the ranks run different programs.\n", ListByRank(texts),
                         "Every process must call the same functions of a mesh in the same order, "
                         "and all must now go on from the same step."),
                     OddRanks(texts)),
              all_begin};
    }
    std::vector<RunClaim> claims;
    bool in_doubt = false;
    for (const Proposal& theirs : *all) {
      const auto word = [&](int index) -> uint32_t { return theirs.words[index]; };
      claims.push_back({{word(kFirst), word(kLast)}, word(kRun)});
      in_doubt |= word(kInDoubt) != 0;
    }
    const std::vector<uint32_t> runs = CountRuns(claims);
    std::vector<int> ahead;
    bool level = true;
    for (int rank = 0; rank < std::ssize(runs); ++rank) {
      if (runs[rank] > runs[position_]) ahead.push_back(rank);
      level &= runs[rank] == runs[position_];
    }
    // After a mix-up the counts do not say who is ahead, so nobody may wait for another's next run.
    if (!level && !in_doubt) {
      if (ahead.empty()) continue;
      return {Status(Code::kMismatch,
                     Cat(where(), ": this run failed on ", NameRanks(ahead),
                         " before its first call, and a later one has begun there."),
                     ahead)};
    }
    tally.last = claim.run;
    tally.mix_ups = mix_ups_;
    if (!level) {
      return {Status(Code::kMismatch,
                     Cat(where(),
                         ": since they ran different programs, the processes have not "
                         "called this one equally often. All must go on from the same step."))};
    }
    for (const Proposal& theirs : *all) claim.young |= theirs.words[kYoung] != 0;
    if (!PartnersAgree(claims, claim.partners)) {
      return {Status(Code::kMismatch,
                     Cat(where(),
                         ": XLA's own collectives in this function would wait for ever. Either "
                         "the processes have compiled it differently, as when only one prints, or "
                         "they have called it different numbers of times. Trace it alike in all, "
                         "or call jaxcoll.enable(), and restart the job."))};
    }
    return {};
  }
}

Result<Team*> World::Group(const GroupKey& key, Team::Device device,
                           const MakeTransport& transport) {
  if (const auto known = groups_.find(key); known != groups_.end()) {
    known->second->member().SetTimeout(MeshPatience().timeout);
    return known->second.get();
  }
  const Partition::Group& group = key.partition->group(position_);
  std::shared_ptr<History>& history = histories_[key.partition];
  if (!history) {
    // `history()` lists a call once in each process.
    const auto is_here = [&](int other) {
      return !spans() || processes_[other] == processes_[position_];
    };
    const bool first = *std::ranges::find_if(group.positions, is_here) == position_;
    history = first ? group.history : std::make_shared<History>(group.name);
  }
  JAXCOLL_ASSIGN(Communicator::Handle made,
                 team_->Split(group.positions[0], key.partition->rank(position_),
                              {group.name, device, MeshPatience(), transport, history,
                               /*of_mesh=*/true, team_},
                              "jaxcoll"));
  std::lock_guard lock(mutex_);
  return (groups_[key] = std::move(made)).get();
}

void World::End(const Status& cause) {
  std::lock_guard lock(mutex_);
  if (!team_) return;
  raised_ = true;
  (void)team_->member().End(cause);
  for (const auto& [key, group] : groups_) (void)group->member().End(cause);
}

void World::Close(processes::Departure how) {
  // At exit a run may be in progress on another thread, and must still find its teams.
  std::unique_lock lock(mutex_);
  const auto groups = how == processes::Departure::kExited ? groups_ : std::exchange(groups_, {});
  const auto team = how == processes::Departure::kExited ? team_ : std::exchange(team_, nullptr);
  lock.unlock();
  // All are aborted first, since closing one may wait for the kernels of another.
  for (const auto& [key, group] : groups) group->Inspect();
  for (const auto& [key, group] : groups) group->Close(how);
  if (team) team->Close(how);
}

}  // namespace jaxcoll
