#include "ffi/communicator.h"

#include "core/text.h"
#include "ffi/state.h"

namespace jaxcoll::ffi {
namespace {

namespace xf = xla::ffi;

struct CommunicatorSite {
  Call call;
  int64_t serial;
};

Result<std::unique_ptr<CommunicatorSite>> MakeSite(Attributes& attributes) {
  const int64_t serial = attributes.Integer("communicator");
  JAXCOLL_ASSIGN(Call call, DecodeCall(attributes));
  return std::make_unique<CommunicatorSite>(std::move(call), serial);
}

xf::Error Serve(State<CommunicatorSite>* state, int32_t ordinal, xf::Dictionary,
                xf::RemainingArgs operands, xf::RemainingRets results) {
  const Status status = Guarded([&]() -> Status {
    const auto& [call, serial] = *state->value;
    JAXCOLL_ASSIGN(const Communicator::Handle communicator, FindCommunicator(serial, call));
    Request request;
    Status refusal = DecodeOrderedRequest(call, operands, results, request);
    if (refusal.ok()) refusal = communicator->CheckDevice(call, {/*gpu=*/false, ordinal});
    return communicator->Run(request, {}, std::move(refusal)).status;
  });
  if (!status.ok()) NoteFailure(status);
  return ToError(status);
}

XLA_FFI_DEFINE_HANDLER(kServe, Serve,
                       xf::Ffi::Bind()
                           .Ctx<xf::State<State<CommunicatorSite>>>()
                           .Ctx<xf::DeviceOrdinal>()
                           .Attrs()
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace

Result<Communicator::Handle> FindCommunicator(int64_t serial, const Call& call) {
  if (Communicator::Handle found = Communicator::Find(serial)) return found;
  return Status(Code::kAborted,
                Cat(call.label->text(),
                    ": its communicator has been closed. A program keeps the one that it was "
                    "traced with, so trace it again with the new one."));
}

Status DecodeOrderedRequest(const Call& call, const xf::RemainingArgs& operands,
                            const xf::RemainingRets& results, Request& request) {
  const auto first = operands.get<xf::AnyBuffer>(0);
  const bool ordered = first.has_value() && first->element_type() == xf::DataType::TOKEN;
  return DecodeRequest(call, operands, results, ordered, request);
}

Target CpuCommunicatorTarget() {
  return MakeTarget<CommunicatorSite, MakeSite>("jaxcoll_communicator_v1", "cpu",
                                                reinterpret_cast<void*>(kServe));
}

}  // namespace jaxcoll::ffi
