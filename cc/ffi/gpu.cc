// The handlers of GPU programs. XLA prepares a run, sets up each of its sites, and then executes
// them, all on one thread for each device.
#include "core/text.h"
#include "ffi/communicator.h"
#include "ffi/mesh.h"
#include "ffi/state.h"
#include "runtime/gpu/run.h"

namespace jaxcoll::ffi {
namespace {

namespace xf = xla::ffi;
using gpu::CallSite;
using gpu::Run;

// A state type serves one target.
enum Role { kHosted, kBinding, kCaptured, kCapturedAloof, kCommunicating };
template <Role>
struct GpuSite : CallSite {
  using CallSite::CallSite;
  int64_t serial = 0;  // Of a communicator.
};

template <Role kRole>
Result<std::unique_ptr<GpuSite<kRole>>> MakeMeshSite(Attributes& attributes) {
  std::string transport = attributes.Text("transport");
  if (transport != "auto" && transport != "nccl" && transport != "direct") {
    attributes.Reject("transport");
  }
  const int sharing =
      kRole == kCaptured || kRole == kCapturedAloof ? attributes.Choice("sharing", INT_MAX) : 0;
  JAXCOLL_ASSIGN(Site site, DecodeSite(attributes, /*gpu=*/true));
  auto made = std::make_unique<GpuSite<kRole>>(
      std::move(site.call), GroupKey{site.partition, std::move(transport)}, sharing);
  if (kRole == kCapturedAloof) made->StayAloof();
  return made;
}

Result<std::unique_ptr<GpuSite<kCommunicating>>> MakeCommunicatorSite(Attributes& attributes) {
  const int64_t serial = attributes.Integer("communicator");
  JAXCOLL_ASSIGN(Call call, DecodeCall(attributes, /*gpu=*/true));
  auto made = std::make_unique<GpuSite<kCommunicating>>(std::move(call), GroupKey());
  made->serial = serial;
  made->StayAloof();
  return made;
}

Result<std::unique_ptr<gpu::Program>> MakeProgram(Attributes& attributes) {
  auto made = std::make_unique<gpu::Program>();
  const auto label =
      std::make_shared<const Label>(Label{attributes.Text("description"), attributes.Source()});
  made->label = label;
  made->fingerprint = attributes.Integer("fingerprint");
  made->terms = {.order = static_cast<Order>(attributes.Choice("order", 2)),
                 .watched = attributes.Choice("watched", 1) != 0,
                 .loops = attributes.Choice("loops", 1) != 0};
  made->lockstep = attributes.Choice("lockstep", 1) != 0;
  made->late_errors = attributes.Choice("late_errors", 1) != 0;
  made->calls = attributes.Choice("calls", INT_MAX);
  const int positions = attributes.Choice("positions", 1 << 24);
  JAXCOLL_TRY(attributes.status());
  if (positions == 0) return made;
  JAXCOLL_ASSIGN(made->mesh, DecodeMesh(attributes, /*gpu=*/true, positions, label));
  return made;
}

Result<std::unique_ptr<gpu::Gate>> MakeGpuGate(Attributes& attributes) {
  auto made = std::make_unique<gpu::Gate>(std::make_shared<const Label>(
      Label{Cat("XLA's ", attributes.Text("before"), " in ", attributes.Text("program_name")),
            attributes.Source()}));
  if (attributes.Choice("nested", 1)) {
    JAXCOLL_ASSIGN(made->groups,
                   DecodeGateGroups(attributes, attributes.Choice("positions", 1 << 24)));
  }
  JAXCOLL_TRY(attributes.status());
  return made;
}

// XLA destroys it when the run has ended on this device, however it ends.
struct OpenRun {
  std::shared_ptr<Run> run;
};

xf::ErrorOr<std::unique_ptr<State<OpenRun>>> Prepare(State<gpu::Program>* state, xf::RunId id,
                                                     xf::Dictionary, xf::RemainingArgs,
                                                     xf::RemainingRets) {
  Result<std::unique_ptr<State<OpenRun>>> made =
      Guarded([&]() -> Result<std::unique_ptr<State<OpenRun>>> {
        return std::make_unique<State<OpenRun>>(
            std::make_unique<OpenRun>(Run::Open(id.run_id, *state->value)));
      });
  if (!made.ok()) return xf::Unexpected(ToError(made.status()));
  return std::move(*made);
}

// What a handler is given.
struct Visit {
  Run& run;
  gpu::Execution execution;
  const xf::RemainingArgs& operands;
  const xf::RemainingRets& results;

  Result<Request> Decode(const Call& call) const {
    Request request = {.stream = execution.stream};
    JAXCOLL_TRY(DecodeRequest(call, operands, results, 0, request));
    return request;
  }
};

template <typename T, Status (*kBody)(T&, Visit&)>
xf::Error Handle(State<T>* state, xf::RunId id, int32_t ordinal, void* stream, xf::Dictionary,
                 xf::RemainingArgs operands, xf::RemainingRets results) {
  return ToError(Guarded([&]() -> Status {
    JAXCOLL_ASSIGN(const std::shared_ptr<Run> run, Run::Find(id.run_id));
    Visit visit = {*run, {id.run_id, ordinal, stream}, operands, results};
    const Status status = Guarded([&] { return kBody(*state->value, visit); });
    return status.ok() || run->failed() ? status : run->Fail(status);
  }));
}

template <typename T, auto kHandle, xf::ExecutionStage kStage, xf::Traits... kTraits>
void* Bound() {
  XLA_FFI_Handler* const handler = +[](XLA_FFI_CallFrame* frame) {
    static auto* const bound = xf::Ffi::Bind<kStage>()
                                   .template Ctx<xf::State<State<T>>>()
                                   .template Ctx<xf::RunId>()
                                   .template Ctx<xf::DeviceOrdinal>()
                                   .template Ctx<xf::PlatformStream<void*>>()
                                   .Attrs()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .To(kHandle, {kTraits...})
                                   .release();
    return bound->Call(frame);
  };
  return reinterpret_cast<void*>(handler);
}

template <typename T, Status (*kBody)(T&, Visit&), auto kStage = xf::ExecutionStage::kExecute>
void* Handler() {
  return Bound<T, Handle<T, kBody>, kStage>();
}

template <Role kRole>
Status Enlist(GpuSite<kRole>& site, Visit& visit) {
  return visit.run.Enlist(site, visit.execution.ordinal, [&] { return visit.Decode(site.call()); });
}

Status CallOnMesh(GpuSite<kHosted>& site, Visit& visit) {
  JAXCOLL_ASSIGN(Request request, visit.Decode(site.call()));
  JAXCOLL_ASSIGN(visit.execution.position, LastOperand(*site.call().label, visit.operands));
  return visit.run.CallOnMesh(site, visit.execution, request);
}

Status Bind(GpuSite<kBinding>& site, Visit& visit) {
  JAXCOLL_ASSIGN(visit.execution.position, LastOperand(*site.call().label, visit.operands));
  auto handle = visit.results.get<xf::BufferR0<xf::U32>>(0);
  if (!handle.has_value()) return Status(Code::kUsage, "the result must be a uint32 scalar.");
  return visit.run.Bind(site, visit.execution, (*handle)->typed_data());
}

// A command buffer replays this without the host, so it knows nothing of the run.
template <Role kRole>
xf::Error Capture(State<GpuSite<kRole>>* state, xf::RunId, int32_t ordinal, void* stream,
                  xf::Dictionary, xf::RemainingArgs operands, xf::RemainingRets results) {
  return ToError(Guarded([&]() -> Status {
    CallSite& site = *state->value;
    Request request = {.stream = stream};
    JAXCOLL_TRY(DecodeRequest(site.call(), operands, results, 0, request));
    JAXCOLL_ASSIGN(const uint32_t* handle, LastOperand(*site.call().label, operands));
    JAXCOLL_TRY(site.Complete(request, ordinal));
    return site.Launch(request, handle);
  }));
}

Status CallOnCommunicator(GpuSite<kCommunicating>& site, Visit& visit) {
  JAXCOLL_ASSIGN(Communicator::Handle communicator, FindCommunicator(site.serial, site.call()));
  Request request = {.stream = visit.execution.stream};
  Status refusal = DecodeOrderedRequest(site.call(), visit.operands, visit.results, request);
  return visit.run.CallOn(std::move(communicator), site, visit.execution, request,
                          std::move(refusal));
}

Status Judge(gpu::Program& program, Visit& visit) {
  JAXCOLL_ASSIGN(visit.execution.position, LastOperand(*program.label, visit.operands));
  return visit.run.Judge(visit.execution);
}

Status EnlistGate(gpu::Gate& gate, Visit& visit) {
  visit.run.Enlist(gate);
  return {};
}

Status Pass(gpu::Gate& gate, Visit& visit) {
  JAXCOLL_ASSIGN(visit.execution.position, LastOperand(*gate.label, visit.operands));
  return visit.run.Pass(gate, visit.execution);
}

XLA_FFI_DEFINE_HANDLER(kPrepare, Prepare,
                       xf::Ffi::BindPrepare()
                           .Ctx<xf::State<State<gpu::Program>>>()
                           .Ctx<xf::RunId>()
                           .Attrs()
                           .RemainingArgs()
                           .RemainingRets());

template <Role kRole>
void* Capturer() {
  return Bound<GpuSite<kRole>, Capture<kRole>, xf::ExecutionStage::kExecute,
               xf::Traits::kCmdBufferCompatible>();
}

template <Role kRole, auto kMake>
Target SiteTarget(std::string name, void* execute) {
  using T = GpuSite<kRole>;
  Target target = MakeTarget<T, kMake>(std::move(name), "CUDA", execute);
  // XLA visits such a site in every run, before the GPU gets any work. That takes 2 us.
  if (kRole != kCapturedAloof && kRole != kCommunicating)
    target.handlers["initialize"] = Handler<T, Enlist<kRole>, xf::ExecutionStage::kInitialize>();
  return target;
}

}  // namespace

std::vector<Target> GpuTargets() {
  Target judge = MakeTarget<gpu::Program, MakeProgram>("jaxcoll_judge_v1", "CUDA",
                                                       Handler<gpu::Program, Judge>());
  judge.handlers["prepare"] = reinterpret_cast<void*>(kPrepare);
  judge.states.push_back({&State<OpenRun>::id, &State<OpenRun>::info});
  Target gate =
      MakeTarget<gpu::Gate, MakeGpuGate>("jaxcoll_gate_v1", "CUDA", Handler<gpu::Gate, Pass>());
  gate.handlers["initialize"] = Handler<gpu::Gate, EnlistGate, xf::ExecutionStage::kInitialize>();
  return {
      SiteTarget<kHosted, MakeMeshSite<kHosted>>("jaxcoll_mesh_v1",
                                                 Handler<GpuSite<kHosted>, CallOnMesh>()),
      SiteTarget<kBinding, MakeMeshSite<kBinding>>("jaxcoll_bind_v1",
                                                   Handler<GpuSite<kBinding>, Bind>()),
      SiteTarget<kCaptured, MakeMeshSite<kCaptured>>("jaxcoll_captured_v1", Capturer<kCaptured>()),
      SiteTarget<kCapturedAloof, MakeMeshSite<kCapturedAloof>>("jaxcoll_captured_aloof_v1",
                                                               Capturer<kCapturedAloof>()),
      SiteTarget<kCommunicating, MakeCommunicatorSite>(
          "jaxcoll_communicator_v1", Handler<GpuSite<kCommunicating>, CallOnCommunicator>()),
      judge,
      gate};
}

}  // namespace jaxcoll::ffi
