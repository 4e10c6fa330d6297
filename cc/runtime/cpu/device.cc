#include "runtime/cpu/device.h"

#include <algorithm>
#include <thread>

#include "control/mesh/meetings.h"
#include "control/verdict.h"
#include "core/immortal.h"
#include "runtime/process_transport.h"

namespace jaxcoll::cpu {
namespace {

using namespace std::chrono_literals;

// A wait in a group says more than one at a gate, so it times out first.
constexpr processes::Duration kCallsGoFirst = 1s;

struct Devices : std::map<World*, Device> {};

}  // namespace

Team::Options WorldOptions() { return World::OptionsFor(/*gpu=*/false, NoTransport); }

Device& Device::Of(World& world, int position) {
  return Locked<Devices>()->try_emplace(&world, world, position).first->second;
}

void Device::Submit(int64_t run, Held waiter, std::function<Outcome()> step) {
  std::lock_guard lock(mutex_);
  steps_.push_back([this, run, waiter = std::move(waiter), step = std::move(step)] {
    Outcome outcome;
    const Status thrown = Guarded([&] { return outcome = step(), Status(); });
    if (!thrown.ok()) outcome = Fatal(thrown);
    if (outcome.status.ok()) return waiter->Release({});
    const Status cause = FailRun(run, outcome.status);
    if (!outcome.usable) world_.End(cause);
    std::unique_lock lock(mutex_);
    run_.reset();
    lock.unlock();
    waiter->Release(cause);
  });
  if (!std::exchange(serving_, true)) std::thread(&Device::Serve, this).detach();
  changed_.notify_one();
}

void Device::Serve() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !steps_.empty(); });
    const std::function<void()> step = std::move(steps_.front());
    steps_.pop_front();
    lock.unlock();
    step();
  }
}

void Device::Abandon(int64_t run, const Status& cause) {
  std::lock_guard lock(mutex_);
  if (run_ == run) world_.End(cause);
}

Status Device::Open(int64_t run, const Program& program) {
  std::unique_lock lock(mutex_);
  if (std::exchange(run_, run)) {
    world_.End({Code::kAborted,
                Cat("the device at position ", position_,
                    " left its run early, with an error of its own."),
                {position_}});
  }
  lock.unlock();
  if (!(all_ = world_.Resume())) {
    JAXCOLL_ASSIGN(all_, world_.Join(program.mesh(), run));
  }
  return {};
}

Status Device::JoinGroups(const Program& program) {
  const std::vector<int64_t>& processes = program.mesh().processes;
  teams_.clear();
  for (const GroupKey& key : program.Groups()) {
    const auto is_here = [&](int other) { return processes[other] == processes[position_]; };
    const bool local = std::ranges::all_of(key.partition->group(position_).positions, is_here);
    const RankSettings settings = {.transport = local ? "host" : key.transport};
    World::MakeTransport transport = [settings](Peers& peers, int hosts, History& history) {
      return MakeProcessTransport(peers, hosts, history, settings);
    };
    if (key.transport.empty()) transport = NoTransport;
    JAXCOLL_ASSIGN(teams_[key], world_.Group(key, {}, transport));
  }
  return {};
}

void Device::Begin(int64_t run, const Program& program, const Site& gate, RunTally*& tally,
                   std::span<const int64_t> partners, Held waiter) {
  Submit(run, std::move(waiter), [this, run, &program, &gate, &tally, partners] {
    if (const Status opened = Open(run, program); !opened.ok()) return Fatal(opened);
    const std::vector<GroupKey> groups = program.Groups();
    name_ = groups.size() == 1 ? groups[0].partition->NameOfWhole() : nullptr;
    bool young = false;
    const World::Claim claim = {program.fingerprint(), run, tally, young, partners};
    const Outcome agreed = world_.Agree(claim, gate.call.label, name_);
    return agreed.status.ok() ? Fatal(JoinGroups(program)) : agreed;
  });
}

void Device::Call(int64_t run, const GroupKey& group, Request& request, Held waiter) {
  Submit(run, std::move(waiter), [this, &group, &request] {
    Outcome outcome = teams_.at(group)->Run(request);
    // Devices of other groups must learn of it too.
    outcome.usable &= request.call->size == group.partition->positions();
    return outcome;
  });
}

void Device::Meet(int64_t run, const GroupKey& group, const Site& gate, Role role, Held waiter) {
  Submit(run, std::move(waiter), [this, &group, &gate, role] {
    Team& team = group.partition ? *teams_.at(group) : *all_;
    const std::string* name = group.partition ? nullptr : name_;
    Result<std::vector<Proposal>> all =
        team.Confer({gate.call.header, gate.call.label}, name, kCallsGoFirst);
    if (!all.ok()) return Fatal(all.status());
    const Round round = {name ? *name : team.options().name, 0, std::move(*all)};
    const Status verdict = JudgeHeaders(round, /*one_program=*/true);
    std::lock_guard lock(mutex_);
    if (role == Role::kEnd) run_.reset();
    return Fatal(verdict);
  });
}

}  // namespace jaxcoll::cpu
