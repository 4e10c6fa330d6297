#include "ffi/mesh.h"
#include "ffi/state.h"
#include "runtime/blocking_seat.h"
#include "runtime/gpu_site.h"

namespace jaxcoll::ffi {
namespace {

namespace xf = xla::ffi;

Result<std::unique_ptr<GpuSite>> MakeGpuSite(Attributes& attributes) {
  std::string transport = attributes.Text("transport");
  if (transport != "auto" && transport != "nccl" && transport != "direct") {
    attributes.Reject("transport");
  }
  const bool uniform = attributes.Has("uniform") && attributes.Choice("uniform", 1);
  JAXCOLL_ASSIGN(Site site, DecodeSite(attributes, Pattern::kTokens));
  return std::make_unique<GpuSite>(std::move(site), std::move(transport), uniform);
}

Result<std::unique_ptr<MeshSite<GpuSite>>> MakeMeshSite(Attributes& attributes) {
  auto made = std::make_unique<MeshSite<GpuSite>>();
  JAXCOLL_ASSIGN(made->local, MakeGpuSite(attributes));
  JAXCOLL_ASSIGN(made->spanning, DecodeSpan(attributes, made->local->site(), /*gpu=*/true));
  return made;
}

Result<std::unique_ptr<CapturedSite>> MakeCapturedSite(Attributes& attributes) {
  JAXCOLL_ASSIGN(Site site, DecodeSite(attributes, Pattern::kTokens));
  return std::make_unique<CapturedSite>(std::move(site));
}

template <typename Body>
xf::Error FailRunOnError(xf::RunId run, Body body) {
  const Status status = Guarded(body);
  return ToError(status.ok() ? status : FailRun(run.run_id, status, /*strands_others=*/false));
}

xf::Error Execute(State<MeshSite<GpuSite>>* state, xf::RunId run, int32_t ordinal, void* stream,
                  xf::Dictionary, xf::RemainingArgs operands, xf::RemainingRets results) {
  return FailRunOnError(run, [&]() -> Status {
    const auto& [local, spanning] = *state->value;
    const Call& call = local->site().call;
    Request request = {.stream = stream};
    JAXCOLL_TRY(DecodeRequest(call, operands, results, 0, request));
    JAXCOLL_ASSIGN(const uint32_t* position, LastOperand(call, operands));
    const GpuSite::Execution execution = {run.run_id, ordinal, stream, position};
    if (spanning) {
      JAXCOLL_ASSIGN(const int place, local->Position(execution));
      if (spanning->Enter(run.run_id, place)) {
        const auto seat = std::make_shared<BlockingSeat>();
        spanning->Submit(run.run_id, place, request, seat);
        return seat->Wait();
      }
    }
    return local->Execute(execution, request);
  });
}

xf::Error Bind(State<GpuSite>* state, xf::RunId run, int32_t ordinal, void* stream, xf::Dictionary,
               xf::BufferR0<xf::U32> position, xf::ResultBufferR0<xf::U32> binding) {
  return FailRunOnError(run, [&] {
    return state->value->Bind({run.run_id, ordinal, stream, position.typed_data()},
                              binding->typed_data());
  });
}

xf::Error Capture(State<CapturedSite>* state, void* stream, xf::Dictionary,
                  xf::RemainingArgs operands, xf::RemainingRets results) {
  return ToError(Guarded([&]() -> Status {
    const Call& call = state->value->site().call;
    Request request = {.stream = stream};
    JAXCOLL_TRY(DecodeRequest(call, operands, results, 0, request));
    JAXCOLL_ASSIGN(const uint32_t* binding, LastOperand(call, operands));
    return state->value->Launch(request, binding);
  }));
}

template <typename T>
auto BindOnDevice() {
  return xf::Ffi::Bind()
      .Ctx<xf::State<State<T>>>()
      .template Ctx<xf::RunId>()
      .template Ctx<xf::DeviceOrdinal>()
      .template Ctx<xf::PlatformStream<void*>>()
      .Attrs();
}

XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       BindOnDevice<MeshSite<GpuSite>>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(
    kBind, Bind, BindOnDevice<GpuSite>().Arg<xf::BufferR0<xf::U32>>().Ret<xf::BufferR0<xf::U32>>());
XLA_FFI_DEFINE_HANDLER(kCapture, Capture,
                       xf::Ffi::Bind()
                           .Ctx<xf::State<State<CapturedSite>>>()
                           .Ctx<xf::PlatformStream<void*>>()
                           .Attrs()
                           .RemainingArgs()
                           .RemainingRets(),
                       {xf::Traits::kCmdBufferCompatible});

}  // namespace

std::vector<Target> GpuMeshTargets() {
  return {MakeTarget<MeshSite<GpuSite>, MakeMeshSite>("jaxcoll_mesh_v1", "CUDA", kExecute),
          MakeTarget<GpuSite, MakeGpuSite>("jaxcoll_bind_v1", "CUDA", kBind),
          MakeTarget<CapturedSite, MakeCapturedSite>("jaxcoll_captured_v1", "CUDA", kCapture)};
}

}  // namespace jaxcoll::ffi
