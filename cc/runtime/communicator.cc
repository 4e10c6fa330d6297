#include "runtime/communicator.h"

#include <atomic>
#include <map>
#include <set>

#include "control/processes/regroup.h"
#include "control/verdict.h"
#include "core/hash.h"
#include "core/immortal.h"

namespace jaxcoll {
namespace {

using namespace processes;

// For calls that cannot be named. Only their threads are compared.
constexpr Origin kAnyLine = {.line = 1};

std::atomic<int64_t> serials = 0;  // Publishes only its own value.

struct Registry : std::map<int64_t, Communicator::Handle> {};

Registry AllOpen() { return *Locked<Registry>(); }

std::string Describe(Team::Device device) {
  return Cat(device.gpu ? "GPU " : "CPU device ", device.ordinal);
}

}  // namespace

Communicator::Communicator(std::unique_ptr<Member> member, Options options,
                           std::vector<int> parent_ranks)
    : Team(std::move(member), std::move(options)),
      serial_(++serials),
      parent_ranks_(std::move(parent_ranks)) {}

Result<Communicator::Handle> Communicator::Create(Ticket ticket, Options options,
                                                  std::vector<int> parent_ranks) {
  const std::string where =
      (options.of_mesh ? "setting up " : "making the communicator ") + options.name;
  Result<std::unique_ptr<Member>> member = Member::Create(std::move(ticket), options.patience);
  if (!member.ok()) return member.status().Within(where);
  const auto made = std::make_shared<Communicator>(std::move(*member), std::move(options),
                                                   std::move(parent_ranks));
  if (const Status status = made->SetUp(); !status.ok()) return status.Within(where);
  return (*Locked<Registry>())[made->serial()] = made;
}

Communicator::Handle Communicator::Find(int64_t serial) {
  const Locked<Registry> registry;
  const auto entry = registry->find(serial);
  return entry == registry->end() ? nullptr : entry->second;
}

void Communicator::InspectAll() {
  for (const auto& [serial, communicator] : AllOpen()) communicator->Inspect();
}

void Communicator::NotePostponed() {
  std::set<std::string> noted;  // A process may hold several ranks of a group.
  for (const auto& [serial, communicator] : AllOpen()) {
    const Status verdict = communicator->TakePostponed().status;
    if (!verdict.ok() && noted.insert(communicator->options().name).second) NoteFailure(verdict);
  }
}

Status Communicator::CheckDevice(const jaxcoll::Call& call, Device device) const {
  if (device == options_.device) return {};
  return Status(Code::kUsage, Cat(call.label->text(), " runs on ", Describe(device),
                                  ", but the communicator has ", Describe(options_.device),
                                  ". Put the arrays there with jax.device_put(x, comm.device)."));
}

void Communicator::WatchForCycles() {
  channel_.cycles().Enlist(2 * options_.device.ordinal + options_.device.gpu);
}

Status Communicator::HostCall(Label label, Origin origin, Status refusal,
                              const std::function<Status()>& body) {
  const auto shared = std::make_shared<const Label>(std::move(label));
  refusal = RefusalOf(std::move(refusal));
  const auto agreed = [&](int64_t) -> Outcome {
    const Header header = {.layout = Fingerprint(shared->description)};
    const auto round = channel_.Post({header, shared, {}, std::move(refusal)});
    Status status = round.ok() ? JudgeHeaders(**round) : round.status();
    if (!status.ok()) return {status, /*usable=*/round.ok()};
    status = body();
    return {status, /*usable=*/status.ok() || member().Ended().ok()};
  };
  return Call(shared, origin, agreed).status;
}

Status Communicator::Barrier(std::string source, uint64_t line, const std::string& name) {
  const Label label = {name.empty() ? "comm.barrier()" : Cat("comm.barrier() name=", name),
                       std::move(source)};
  return HostCall(label, {line, name.empty() ? 0 : Hash::Of(name)}, {}, [] { return Status(); });
}

Result<int64_t> Communicator::Resync(int64_t step, std::string source) {
  const auto label = std::make_shared<const Label>(Label{"comm.resync()", std::move(source)});
  const auto meet = [&](int64_t) -> Outcome {
    // A round in which some ranks make other calls fails those, and tells them to resync.
    while (true) {
      steps().BeginResync();
      const auto round = channel_.Post({{}, label, {step}});
      if (!round.ok()) return Fatal(round.status());
      if (!(*round)->out_of_step.ok()) continue;
      for (const Proposal& theirs : (*round)->proposals) {
        for (const int64_t word : theirs.words) step = std::max(step, word);
      }
      return {};
    }
  };
  JAXCOLL_TRY(Call(label, std::nullopt, meet).status);
  return step;
}

Result<std::vector<std::string>> Communicator::Share(std::string_view bytes, std::string source) {
  std::vector<std::string> shared;
  JAXCOLL_TRY(HostCall({"comm.share()", std::move(source)}, kAnyLine, {}, [&]() -> Status {
    JAXCOLL_ASSIGN(shared, channel_.Share(bytes));
    return {};
  }));
  return shared;
}

Result<Communicator::Handle> Communicator::Split(std::optional<int64_t> color, int64_t key,
                                                 Options options, std::string source,
                                                 Status refusal) {
  std::optional<Subgroup> subgroup;
  JAXCOLL_TRY(
      HostCall({"comm.split()", std::move(source)}, kAnyLine, std::move(refusal), [&]() -> Status {
        JAXCOLL_ASSIGN(subgroup, processes::Split(channel_, color, key));
        return {};
      }));
  if (!subgroup) return Handle();
  return Create(std::move(subgroup->ticket), std::move(options), std::move(subgroup->parent_ranks));
}

Result<Communicator::Handle> Communicator::Shrink() {
  const std::unique_lock lock = Interrupt(Departure::kShrank);
  const std::string where = "shrinking " + options_.name;
  if (closed_) return Status(Code::kAborted, where + ": it has been closed.");
  Result<Subgroup> survivors = processes::Shrink(member());
  Inspect();  // The new transport must not queue behind the old one's work.
  const Result<Handle> successor = survivors.ok() ? Create(std::move(survivors->ticket), options_,
                                                           std::move(survivors->parent_ranks))
                                                  : survivors.status().Within(where);
  // Only now do all members have the decision, so none can take this for being left out.
  CloseLocked(successor.ok() ? Departure::kShrank : Departure::kClosed);
  return successor;
}

void Communicator::Close(Departure how) {
  const std::unique_lock lock = Interrupt(how);
  CloseLocked(how);
}

void Communicator::CloseLocked(Departure how) {
  if (closed_) return;
  Leave(how);
  Locked<Registry>()->erase(serial_);
}

}  // namespace jaxcoll
