#include <sched.h>

#include <algorithm>

#include "control/mesh/meetings.h"
#include "control/processes/secret.h"
#include "core/recycle.h"
#include "ffi/mesh.h"
#include "ffi/reply.h"
#include "ffi/state.h"
#include "runtime/cpu/device.h"
#include "runtime/cpu/site.h"

namespace jaxcoll::ffi {
namespace {

namespace xf = xla::ffi;

class XlaWorkers : public Workers {
 public:
  explicit XlaWorkers(xf::ThreadPool& pool) : pool_(pool) {}

  int count() const override {
    static const int cores = [] {
      cpu_set_t set;
      return sched_getaffinity(0, sizeof(set), &set) == 0 ? CPU_COUNT(&set) : CPU_SETSIZE;
    }();
    return std::min<int64_t>(cores, pool_.num_threads());
  }
  void Schedule(std::function<void()> task) override { pool_.Schedule(std::move(task)); }

 private:
  xf::ThreadPool& pool_;
};

struct HandlerWaiter final : CpuWaiter, Reply {
  void Release(const Status& status) override { Set(status); }

  void Clear() {
    Reset();
    request.inputs.clear();
    request.outputs.clear();
    request = {.inputs = std::move(request.inputs), .outputs = std::move(request.outputs)};
  }
};

// A call or a gate.
template <bool kGate>
struct MeshSite {
  explicit MeshSite(Site site) : local(std::move(site)) {}

  CpuSite local;
  std::shared_ptr<cpu::Program> program;  // Null if the program has no gates.
  cpu::Role role = cpu::Role::kMeet;
  // The rest is for a mesh that spans processes.
  GroupKey group = {};
  uint64_t number = 0;
  std::vector<RunTally*> tallies;  // By position.
  std::vector<int64_t> partners;   // As in World::Claim.
};

Result<std::shared_ptr<cpu::Program>> DecodeProgram(Attributes& attributes, const Site& site) {
  const int positions = site.partition->positions();
  JAXCOLL_ASSIGN(World::Mesh mesh,
                 DecodeMesh(attributes, /*gpu=*/false, positions, site.call.label));
  const int64_t module = attributes.Integer("module"), fingerprint = attributes.Integer("program");
  JAXCOLL_TRY(attributes.status());
  return cpu::Program::Of(module, fingerprint, std::move(mesh));
}

Result<std::unique_ptr<MeshSite<false>>> MakeCall(Attributes& attributes) {
  JAXCOLL_ASSIGN(Site site, DecodeSite(attributes));
  const bool gated = site.in_order = attributes.Has("module") || attributes.Has("devices");
  auto made = std::make_unique<MeshSite<false>>(site);
  if (!gated) return made;
  made->group = {site.partition, attributes.Text("transport")};
  made->number = attributes.Integer("site");
  JAXCOLL_ASSIGN(made->program, DecodeProgram(attributes, site));
  made->program->AddGroup(made->group);
  return made;
}

// A gate has its own attributes, and those of its program's first call.
Result<std::unique_ptr<MeshSite<true>>> MakeGate(Attributes& attributes) {
  JAXCOLL_ASSIGN(const Site first, DecodeSite(attributes));
  JAXCOLL_ASSIGN(std::shared_ptr<cpu::Program> program, DecodeProgram(attributes, first));
  const auto role = static_cast<cpu::Role>(attributes.Choice("role", 2));
  const std::string name = attributes.Text("program_name");
  Label label = *first.call.label;
  if (role == cpu::Role::kBegin) label.description += " in " + name;
  if (role == cpu::Role::kEnd) label.description = "the end of " + name;
  if (role == cpu::Role::kMeet) {
    label.description = Cat("XLA's ", attributes.Text("before"), " in ", name);
  }

  Site site = program->mesh().site;
  site.call.header.layout = processes::Fingerprint(label.description);
  site.call.label = std::make_shared<const Label>(std::move(label));
  GroupKey group = {};
  if (attributes.Has("gate_members")) {
    JAXCOLL_ASSIGN(site.partition, DecodeGateGroups(attributes, first.partition->positions()));
    site.call.size = std::ssize(site.partition->group(0).positions);
    program->AddGroup(group = {site.partition});
  }
  const std::span<const int64_t> partners = attributes.Integers("partners");
  JAXCOLL_TRY(attributes.status());
  auto made = std::make_unique<MeshSite<true>>(std::move(site));
  made->program = std::move(program);
  made->role = role;
  made->group = group;
  made->partners.assign(partners.begin(), partners.end());
  made->tallies.resize(first.partition->positions());
  return made;
}

template <bool kGate>
Status Enter(MeshSite<kGate>& site, int64_t run, int position,
             const std::shared_ptr<HandlerWaiter>& waiter, xf::ThreadPool& pool) {
  const bool begins = site.role == cpu::Role::kBegin;
  if (begins) site.program->NoteRun(run);
  if (!site.program || !site.program->spans()) {
    XlaWorkers workers(pool);
    begins ? waiter->Release({}) : site.local.Enter(run, position, waiter, workers);
    return {};
  }
  JAXCOLL_ASSIGN(cpu::Device* const device, site.program->DeviceAt(position));
  if (begins) {
    device->Begin(run, *site.program, site.local.site(), site.tallies[position], site.partners,
                  waiter);
  } else if (kGate) {
    device->Meet(run, site.group, site.local.site(), site.role, waiter);
  } else {
    waiter->request.on_mesh = true;
    waiter->request.tag = site.number;
    device->Call(run, site.group, waiter->request, waiter);
  }
  return {};
}

template <bool kGate>
std::shared_ptr<Reply> Execute(State<MeshSite<kGate>>* state, xf::RunId run, xf::ThreadPool pool,
                               xf::Dictionary, xf::RemainingArgs operands,
                               xf::RemainingRets results) {
  std::shared_ptr<HandlerWaiter> waiter = Recycled<HandlerWaiter>();
  const Status refusal = Guarded([&]() -> Status {
    state->value->local.Prefetch();
    const Site& site = state->value->local.site();
    if (!kGate) JAXCOLL_TRY(DecodeRequest(site.call, operands, results, 0, waiter->request));
    JAXCOLL_ASSIGN(const uint32_t* position, LastOperand(*site.call.label, operands));
    JAXCOLL_TRY(site.CheckPosition(*position));
    return Enter(*state->value, run.run_id, *position, waiter, pool);
  });
  if (!refusal.ok()) waiter->Release(FailRun(run.run_id, refusal));
  return waiter;
}

template <bool kGate>
void* CpuExecutor() {
  XLA_FFI_DEFINE_HANDLER(handler, Execute<kGate>,
                         xf::Ffi::Bind()
                             .template Ctx<xf::State<State<MeshSite<kGate>>>>()
                             .template Ctx<xf::RunId>()
                             .template Ctx<xf::ThreadPool>()
                             .Attrs()
                             .RemainingArgs()
                             .RemainingRets());
  return reinterpret_cast<void*>(handler);
}

// A link only orders the steps around it, by the buffers that it names.
XLA_FFI_DEFINE_HANDLER(
    kLink, [](xf::RemainingArgs, xf::RemainingRets) { return xf::Error::Success(); },
    xf::Ffi::Bind().RemainingArgs().RemainingRets());

}  // namespace

std::vector<Target> CpuMeshTargets() {
  return {MakeTarget<MeshSite<false>, MakeCall>("jaxcoll_mesh_v1", "cpu", CpuExecutor<false>()),
          MakeTarget<MeshSite<true>, MakeGate>("jaxcoll_gate_v1", "cpu", CpuExecutor<true>()),
          {"jaxcoll_link_v1", "cpu", {{"execute", reinterpret_cast<void*>(kLink)}}}};
}

}  // namespace jaxcoll::ffi
