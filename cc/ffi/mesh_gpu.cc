#include "ffi/mesh.h"
#include "ffi/state.h"
#include "runtime/gpu_site.h"

namespace jaxcoll::ffi {
namespace {

namespace xf = xla::ffi;

// Each target needs a state type of its own.
struct BindingSite : GpuSite {
  using GpuSite::GpuSite;
};

template <typename T>
Result<std::unique_ptr<T>> MakeGpuSite(Attributes& attributes) {
  std::string transport = attributes.Text("transport");
  if (transport != "auto" && transport != "nccl" && transport != "direct") {
    attributes.Reject("transport");
  }
  JAXCOLL_ASSIGN(Site site, DecodeSite(attributes));
  return std::make_unique<T>(std::move(site), std::move(transport));
}

Result<std::unique_ptr<CapturedSite>> MakeCapturedSite(Attributes& attributes) {
  JAXCOLL_ASSIGN(Site site, DecodeSite(attributes));
  return std::make_unique<CapturedSite>(std::move(site));
}

template <typename Body>
xf::Error FailRunOnError(xf::RunId run, Body body) {
  const Status status = Guarded(body);
  return ToError(status.ok() ? status : FailRun(run.run_id, status, /*strands_others=*/false));
}

xf::Error Execute(State<GpuSite>* state, xf::RunId run, int32_t ordinal, void* stream,
                  xf::Dictionary, xf::RemainingArgs operands, xf::RemainingRets results) {
  return FailRunOnError(run, [&]() -> Status {
    const Call& call = state->value->site().call;
    Request request;
    JAXCOLL_TRY(DecodeRequest(call, operands, results, 0, request));
    JAXCOLL_ASSIGN(const uint32_t* position, LastOperand(call, operands));
    return state->value->Execute({run.run_id, ordinal, stream, position}, request);
  });
}

xf::Error Bind(State<BindingSite>* state, xf::RunId run, int32_t ordinal, void* stream,
               xf::Dictionary, xf::BufferR0<xf::U32> position,
               xf::ResultBufferR0<xf::U32> binding) {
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

XLA_FFI_DEFINE_HANDLER(kExecute, Execute, BindOnDevice<GpuSite>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(
    kBind, Bind,
    BindOnDevice<BindingSite>().Arg<xf::BufferR0<xf::U32>>().Ret<xf::BufferR0<xf::U32>>());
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
  return {MakeTarget<GpuSite, MakeGpuSite<GpuSite>>("jaxcoll_mesh_v1", "CUDA", kExecute),
          MakeTarget<BindingSite, MakeGpuSite<BindingSite>>("jaxcoll_bind_v1", "CUDA", kBind),
          MakeTarget<CapturedSite, MakeCapturedSite>("jaxcoll_captured_v1", "CUDA", kCapture)};
}

}  // namespace jaxcoll::ffi
