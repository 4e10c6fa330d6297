#include "runtime/gpu/run.h"

#include "control/mesh/meetings.h"
#include "control/verdict.h"
#include "core/log.h"
#include "core/wire.h"
#include "cuda/gpu.h"
#include "runtime/gpu/choice.h"
#include "runtime/gpu/transport.h"
#include "transport/nccl/teardown.h"

namespace jaxcoll::gpu {
namespace {

using namespace std::chrono_literals;

// A wait on a GPU, or in a group, says more than one at the end of the run, so it times out first.
constexpr processes::Duration kOthersGoFirst = 1s;

thread_local std::map<int64_t, std::weak_ptr<Run>> runs_of_thread;

Result<int> ReadPosition(const Site& site, const Execution& execution) {
  JAXCOLL_ASSIGN(cuda::Gpu* const gpu, cuda::Gpu::OfStream(execution.stream));
  const cuda::ScopedContext scope(gpu->context());
  uint32_t position;
  JAXCOLL_TRY(cuda::CopyNow(&position, execution.position, sizeof(position), execution.stream));
  JAXCOLL_TRY(site.CheckPosition(position));
  return static_cast<int>(position);
}

Status Unjudged() {
  return Status(Code::kUsage,
                "this GPU program has no end that judges its calls. Make the custom call with one "
                "of jaxcoll's functions.");
}

Status Mark(Team& team, void* stream, bool meets = false) {
  return team.WithQueue([&](Queue& queue, Peers&) { return queue.Mark(stream, meets); });
}

}  // namespace

Team::Options WorldOptions(const void* xla_memory, void* stream) {
  // Kernels must leave room for those of every rank on their GPU, whatever its group.
  const auto note_sharing = [=](Peers& peers, int, History&) -> Result<std::unique_ptr<Transport>> {
    const Result<cuda::Gpu*> gpu =
        stream ? cuda::Gpu::OfStream(stream) : cuda::Gpu::OfAddress(xla_memory);
    const Result<Facts> facts = gpu.ok() ? FactsOf(**gpu, xla_memory) : gpu.status();
    JAXCOLL_ASSIGN(const std::vector<uint64_t> ids,
                   wire::Share(peers, facts.value_or_default().gpu, facts.status()));
    (*gpu)->NoteSharing(std::ranges::count(ids, facts->gpu));
    return std::unique_ptr<Transport>();
  };
  return World::OptionsFor(/*gpu=*/true, note_sharing);
}

std::shared_ptr<Run> Run::Open(int64_t id, Program& program) {
  std::erase_if(runs_of_thread, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Run> run = runs_of_thread[id].lock();
  if (!run) {
    runs_of_thread[id] = run = std::make_shared<Run>(id, program);
  } else if (run->program_ != &program) {
    // Parts that were lowered apart, of whose whole nothing is known.
    run->terms_ = {.watched = true};
    if (!run->program_->mesh) run->program_ = &program;
  }
  return run;
}

Result<std::shared_ptr<Run>> Run::Find(int64_t id) {
  const auto entry = runs_of_thread.find(id);
  if (auto run = entry == runs_of_thread.end() ? nullptr : entry->second.lock()) return run;
  return Unjudged();
}

Run::~Run() {
  (void)SettleCommunicator();
  if (!judged_ && !failed_ && program_->mesh) {
    std::unique_lock lock(program_->mutex);
    std::vector<int> position;
    if (device_ && device_->world) position = {device_->world->position()};
    lock.unlock();
    const Status cause(
        Code::kAborted,
        Cat(position.empty() ? "a device" : Cat("the device at position ", position[0]),
            " left its run before ", program_->label->description, ", with an error of its own."),
        position);
    AbandonRun(id_, cause);
    EndWorld(cause);
  }
  if (world_) world_->turn.release();
}

void Run::EndWorld(const Status& cause) const {
  std::unique_lock lock(program_->mutex);
  // Until a site is set up, the run could be that of any of the program's devices here.
  std::vector<World*> worlds;
  for (const auto& [ordinal, device] : program_->devices) {
    if (device.world && (!device_ || device_ == &device)) worlds.push_back(device.world);
  }
  lock.unlock();
  for (World* world : worlds) world->End(cause);
}

void Run::Locate(int ordinal) {
  if (device_) return;
  std::lock_guard lock(program_->mutex);
  device_ = &program_->devices[ordinal];
  young_ = device_->runs < 2;
  // By it, other processes hear of a first run that fails before its first call.
  if (!device_->world && program_->mesh) device_->world = World::Known(*program_->mesh, ordinal);
}

Status Run::Enlist(CallSite& site, int ordinal, const std::function<Result<Request>()>& decode) {
  Locate(ordinal);
  const Call& call = site.call();
  // XLA sets a program's sites up in the same order on every device.
  site.Enlist([&] {
    // A binding moves nothing, and has no number: a process that captures nothing has none.
    const int64_t number = call.leaves.empty() && !call.counted() ? -1 : program_->sites++;
    return Cat(program_->fingerprint, " ", number, " ", call.header.layout, " ",
               call.header.meaning);
  });
  if (!program_->mesh) return Unjudged();
  may_raise_ |= call.may_raise();
  auto group = std::ranges::find(groups_, site.group(), &Group::key);
  if (group == groups_.end()) group = groups_.insert(group, {site.group()});
  if (program_->mesh->devices.empty() || !site.shares_buffers()) return {};
  JAXCOLL_ASSIGN(Request request, decode());
  JAXCOLL_TRY(site.AllowStaging(ordinal, request.stream));
  JAXCOLL_TRY(site.Complete(request, ordinal));
  if (site.captured()) return site.Expose(request);
  group->shared.push_back(std::move(request));
  return {};
}

void Run::Enlist(const Gate& gate) {
  const GroupKey key = {gate.groups};
  if (gate.groups && !std::ranges::count(gates_, key, &Group::key)) gates_.push_back({key});
}

bool Run::united() const {
  return groups_.size() == 1 &&
         std::ssize(groups_[0].key.partition->group(0).positions) == program_->mesh->site.call.size;
}

// The world goes by the name of the program's group, if they have the same ranks.
const std::string* Run::name() const {
  return united() ? groups_[0].key.partition->NameOfWhole() : nullptr;
}

Status Run::Fail(const Outcome& outcome) {
  failed_ = true;
  if (!program_->mesh) {
    NoteFailure(outcome.status);
    return outcome.status;
  }
  const Status cause = FailRun(id_, outcome.status);
  // The others may be left in XLA's own collectives, and never see it.
  if (world_ && !outcome.usable && !united()) Log(Level::kError, cause.ToString());
  if (!outcome.usable) EndWorld(cause);
  return cause;
}

Outcome Run::Begin(const Execution& execution, const std::shared_ptr<const Label>& label) {
  if (begun_) return {};
  const auto join = [&]() -> Status {
    const World::Mesh& mesh = *program_->mesh;
    Locate(execution.ordinal);
    std::unique_lock lock(program_->mutex);
    World* world = device_->world;
    lock.unlock();
    if (!world) {
      JAXCOLL_ASSIGN(const int position, ReadPosition(mesh.site, execution));
      JAXCOLL_ASSIGN(world, World::Find(mesh, id_, execution.ordinal, position));
      std::lock_guard guard(program_->mutex);
      device_->world = world;
    }
    world->turn.acquire();
    world_ = world;
    if ((all_ = world_->Resume())) return {};
    JAXCOLL_ASSIGN(all_,
                   world_->Join(mesh, id_, WorldOptions(execution.position, execution.stream)));
    // All devices are here, and none launches before the run's first round.
    if (nccl::AnyHeld()) nccl::FreeHeld();
    return {};
  };
  if (const Status joined = join(); !joined.ok()) return Fatal(joined);
  if (Outcome earlier = world_->TakePostponed(label, name()); !earlier.status.ok()) return earlier;
  const World::Claim claim = {program_->fingerprint, id_, device_->tally, young_};
  if (Outcome agreed = world_->Agree(claim, label, name()); !agreed.status.ok()) return agreed;
  terms_.settling = young_ && world_->crowded();
  for (Group& group : groups_) {
    const GpuTransport::Options options = {group.key.transport, execution.position,
                                           execution.stream, world_->crowded()};
    const Result<Team*> team = world_->Group(group.key, {true, execution.ordinal},
                                             [options](Peers& peers, int, History& history) {
                                               return GpuTransport::Create(peers, history, options);
                                             });
    if (!team.ok()) return Fatal(team.status());
    group.team = *team;
    const Status shared = group.team->WithQueue([&](Queue& queue, Peers& peers) {
      return queue.ShareMemory(group.shared, peers, execution.stream);
    });
    if (!shared.ok()) return Fatal(shared);
  }
  for (Group& gate : gates_) {
    const Result<Team*> team = world_->Group(gate.key, {true, execution.ordinal}, NoTransport);
    if (!team.ok()) return Fatal(team.status());
    gate.team = *team;
  }
  // Setting a group up can wait for running kernels, so none may start before all have.
  if (terms_.settling) {
    if (const auto met = all_->Confer({.label = label}, name()); !met.ok())
      return Fatal(met.status());
  }
  begun_ = true;
  return {};
}

Result<Team*> Run::TeamOf(const CallSite& site, const Execution& execution) {
  const Outcome begun = Begin(execution, site.call().label);
  if (!begun.status.ok()) return Fail(begun);
  const auto group = std::ranges::find(groups_, site.group(), &Group::key);
  if (group != groups_.end()) return group->team;
  return Fail(Status(Code::kFailed, "this release of XLA ran a call that it had not set up."));
}

Outcome Run::Settle(Team& team, void* stream, bool meets) const {
  const Status marked = Mark(team, stream, meets);
  return marked.ok() ? team.Await() : Fatal(marked);
}

Status Run::CallOnMesh(CallSite& site, const Execution& execution, Request& request) {
  JAXCOLL_ASSIGN(Team* const team, TeamOf(site, execution));
  JAXCOLL_TRY(site.Complete(request, execution.ordinal));
  request.settling = young_;
  Outcome outcome = team->Run(request, terms_);
  if (outcome.status.ok() && outcome.waits) outcome = Settle(*team, execution.stream);
  if (++calls_ == device_->calls && outcome.status.ok() && terms_.order == Order::kUniform &&
      !captures_) {
    if (const Status marked = MarkAll(execution.stream); !marked.ok()) return Fail(marked);
    marked_at_ = calls_;
  }
  bool known_to_all = united();
  // A group that stopped by itself would leave the others waiting in XLA's collectives.
  if (!known_to_all && outcome.usable && site.call().may_raise()) {
    const bool in_step =
        terms_.order == Order::kUniform || outcome.status.code() != Code::kMismatch;
    if (in_step && !terms_.watched && !terms_.loops) {
      if (!outcome.status.ok() && withheld_.ok()) withheld_ = outcome.status, withheld_at_ = calls_;
      return {};
    }
    if (in_step && program_->lockstep) {
      outcome = Spread(outcome.status, request);
      known_to_all = true;
    }
  }
  if (outcome.status.ok()) return {};
  outcome.usable &= known_to_all;
  if (outcome.usable) {
    // An earlier call's verdict comes first, and must not be left for the next run.
    const Outcome earlier = Settle(*team, execution.stream, terms_.order == Order::kCompared);
    if (!earlier.status.ok()) outcome = earlier;
  }
  return Fail(outcome);
}

// Gives all devices the verdict of any group on this call.
Outcome Run::Spread(const Status& verdict, const Request& request) {
  Result<std::vector<Proposal>> all =
      all_->Confer({{request.tag}, request.call->label, {}, verdict}, nullptr, kOthersGoFirst);
  if (!all.ok()) return Fatal(all.status());
  Status first;
  for (Proposal& theirs : *all) {
    const Status refusal = std::exchange(theirs.refusal, {});
    if (first.ok()) first = refusal;
  }
  const Status met = JudgeHeaders({all_->options().name, 0, *all}, /*one_program=*/true);
  return met.ok() ? Outcome{first} : Fatal(met);
}

Status Run::Bind(CallSite& site, const Execution& execution, uint32_t* handle) {
  JAXCOLL_ASSIGN(Team* const team, TeamOf(site, execution));
  captures_ = true;
  return team->WithQueue(
      [&](Queue& queue, Peers&) { return queue.WriteHandle(handle, execution.stream); });
}

Outcome Run::SettleCommunicator(bool postpones) {
  const Communicator::Handle communicator = std::exchange(unsettled_, nullptr);
  if (!communicator) return {};
  const Status marked = Mark(*communicator, stream_);
  if (!marked.ok()) return Fatal(marked);
  if (!postpones) return communicator->Await();
  communicator->Postpone();
  return {};
}

Status Run::CallOn(Communicator::Handle communicator, CallSite& site, const Execution& execution,
                   Request& request, Status refusal) {
  Locate(execution.ordinal);
  // A kernel of one that has ended must not wait behind those of another.
  Outcome outcome = unsettled_ == communicator ? Outcome() : SettleCommunicator();
  if (!outcome.status.ok()) return Fail(outcome);
  if (refusal.ok()) refusal = communicator->CheckDevice(site.call(), {true, execution.ordinal});
  if (refusal.ok()) refusal = site.Complete(request, execution.ordinal);
  request.settling = young_;
  Terms terms = {.watched = terms_.watched, .loops = terms_.loops};
  if (program_->calls) terms.future = program_->calls << 32 | ++calls_;
  const bool launches = refusal.ok();
  outcome = communicator->Run(request, terms, std::move(refusal));
  if (launches && outcome.usable) {
    unsettled_ = std::move(communicator);
    stream_ = execution.stream;
  }
  if (!outcome.usable) unsettled_ = nullptr;
  if (outcome.waits || !outcome.status.ok()) {
    if (const Outcome earlier = SettleCommunicator(); !earlier.status.ok()) outcome = earlier;
  }
  return outcome.status.ok() ? Status() : Fail(outcome);
}

Status Run::MarkAll(void* stream) const {
  for (const Group& group : groups_) {
    JAXCOLL_TRY(Mark(*group.team, stream, terms_.order == Order::kCompared));
  }
  return {};
}

Outcome Run::Finish(const std::shared_ptr<const Label>& label, void* stream, bool postpones) {
  // Kernels of one process that are all queued, in one order, cannot fail but for their counts.
  bool vouches = !world_->spans() && terms_.order == Order::kUniform && !may_raise_;
  for (const Group& group : groups_) {
    const Status asked = group.team->WithQueue(
        [&](Queue& queue, Peers&) { return vouches &= queue.CanVouch(), Status(); });
    if (!asked.ok()) return Fatal(asked);
  }
  if (marked_at_ != calls_ || captures_) {
    if (const Status marked = MarkAll(stream); !marked.ok()) return Fatal(marked);
  }
  const auto meet = [&](int64_t word, Status refusal) {
    return all_->Confer({{}, label, {word}, std::move(refusal)}, name(), kOthersGoFirst);
  };
  enum Ending { kWaits, kVouches, kPostpones };
  // `jaxcoll.check` meets no other process, so it would miss the refusal of another's group.
  postpones &= united() || !may_raise_;
  const Ending mine = vouches ? kVouches : postpones ? kPostpones : kWaits;
  Result<std::vector<Proposal>> all = meet(mine, {});
  if (!all.ok()) return Fatal(all.status());
  const auto agrees = [&](const Proposal& one) { return one.words == std::vector<int64_t>{mine}; };
  const Ending ending = std::ranges::all_of(*all, agrees) ? mine : kWaits;
  if (ending == kPostpones) {
    for (const Group& group : groups_) group.team->Postpone();
    world_->Postpone();
    return {};
  }
  if (ending == kVouches) {
    for (const Group& group : groups_) {
      const Status vouched =
          group.team->WithQueue([](Queue& queue, Peers&) { return queue.Vouch(), Status(); });
      if (!vouched.ok()) return Fatal(vouched);
    }
    return {};
  }
  Status refusal = withheld_;
  for (const Group& group : groups_) {
    const Outcome outcome = group.team->Await();
    if (!outcome.usable) return outcome;
    if (refusal.ok()) refusal = outcome.status;
  }
  if (united()) return {refusal};
  all = meet(withheld_at_, refusal);
  if (!all.ok()) return Fatal(all.status());
  // Later calls may have failed only for what the first one left.
  const auto order = [](const Proposal& one) { return std::pair(one.refusal.ok(), one.words); };
  return {std::ranges::min_element(*all, {}, order)->refusal};
}

Status Run::Pass(const Gate& gate, const Execution& execution) {
  if (groups_.empty()) return {};  // XLA has dropped all calls.
  Outcome outcome = Begin(execution, program_->label);
  if (outcome.status.ok() && gate.groups) {
    Team& team = *std::ranges::find(gates_, GroupKey{gate.groups}, &Group::key)->team;
    outcome = Fatal(team.Confer({.label = gate.label}, nullptr, kOthersGoFirst).status());
  } else if (outcome.status.ok()) {
    outcome = Finish(gate.label, execution.stream);
  }
  return outcome.status.ok() ? Status() : Fail(outcome);
}

Status Run::Judge(const Execution& execution) {
  Locate(execution.ordinal);
  const bool postpones = program_->late_errors && !terms_.watched;
  Outcome outcome = SettleCommunicator(postpones);
  if (outcome.status.ok() && !groups_.empty()) {
    outcome = Begin(execution, program_->label);
    if (outcome.status.ok()) outcome = Finish(program_->label, execution.stream, postpones);
  }
  if (!outcome.status.ok()) return Fail(outcome);
  // XLA may put a call after this if only a callback reads its result.
  terms_.watched = true;
  if (!std::exchange(judged_, true)) {
    ++device_->runs;
    device_->calls = calls_;
  }
  return {};
}

}  // namespace jaxcoll::gpu
