#include "core/text.h"
#include "ffi/decode.h"
#include "ffi/state.h"
#include "runtime/communicator.h"

namespace jaxcoll::ffi {
namespace {

namespace xf = xla::ffi;

constexpr char kTarget[] = "jaxcoll_communicator_v1";

template <bool kGpu>
struct CommunicatorSite {
  Call call;
  int64_t serial;
};

template <bool kGpu>
Result<std::unique_ptr<CommunicatorSite<kGpu>>> MakeSite(Attributes& attributes) {
  const int64_t serial = attributes.Integer("communicator");
  JAXCOLL_ASSIGN(Call call, DecodeCall(attributes));
  return std::make_unique<CommunicatorSite<kGpu>>(std::move(call), serial);
}

// An ordered call has a token as its first operand and its first result.
size_t CountTokens(const xf::RemainingArgs& operands) {
  if (operands.empty()) return 0;
  const auto first = operands.get<xf::AnyBuffer>(0);
  return first.has_value() && first->element_type() == xf::DataType::TOKEN;
}

template <bool kGpu>
xf::Error Serve(void* stream, State<CommunicatorSite<kGpu>>* state, int32_t ordinal, xf::Dictionary,
                xf::RemainingArgs operands, xf::RemainingRets results) {
  return ToError(Guarded([&]() -> Status {
    const auto& [call, serial] = *state->value;
    const Communicator::Handle communicator = Communicator::Find(serial);
    if (!communicator) {
      const Status closed(Code::kAborted,
                          Cat(call.label->description, " (", call.label->source,
                              "): its communicator has been closed. A program keeps the one that "
                              "it was traced with, so trace it again with the new one."));
      NoteFailure(closed);
      return closed;
    }
    Request request = {.call = &call, .stream = stream};
    Status refusal = DecodeRequest(call, operands, results, CountTokens(operands), request);
    return communicator->Run(request, {kGpu, ordinal}, std::move(refusal));
  }));
}

xf::Error ServeOnCpu(State<CommunicatorSite<false>>* state, int32_t ordinal,
                     xf::Dictionary attributes, xf::RemainingArgs operands,
                     xf::RemainingRets results) {
  return Serve<false>(nullptr, state, ordinal, attributes, operands, results);
}

XLA_FFI_DEFINE_HANDLER(kServeOnCpu, ServeOnCpu,
                       xf::Ffi::Bind()
                           .Ctx<xf::State<State<CommunicatorSite<false>>>>()
                           .Ctx<xf::DeviceOrdinal>()
                           .Attrs()
                           .RemainingArgs()
                           .RemainingRets());

XLA_FFI_DEFINE_HANDLER(kServeOnGpu, Serve<true>,
                       xf::Ffi::Bind()
                           .Ctx<xf::PlatformStream<void*>>()
                           .Ctx<xf::State<State<CommunicatorSite<true>>>>()
                           .Ctx<xf::DeviceOrdinal>()
                           .Attrs()
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace

std::vector<Target> CommunicatorTargets() {
  return {MakeTarget<CommunicatorSite<false>, MakeSite<false>>(kTarget, "cpu", kServeOnCpu),
          MakeTarget<CommunicatorSite<true>, MakeSite<true>>(kTarget, "CUDA", kServeOnGpu)};
}

}  // namespace jaxcoll::ffi
