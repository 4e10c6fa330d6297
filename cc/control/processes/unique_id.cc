#include "control/processes/unique_id.h"

#include "core/shared_segment.h"
#include "core/wire.h"

namespace jaxcoll::processes {
namespace {

constexpr std::string_view kMagic = "jaxcoll:";

}  // namespace

std::string UniqueId::Encode() const {
  const std::string body = std::string(kMagic) + wire::Encode(*this);
  return body + wire::Encode(Fingerprint(body));
}

Result<UniqueId> UniqueId::Decode(std::string_view bytes) {
  UniqueId id;
  if (bytes.starts_with(kMagic) && wire::Reader(bytes.substr(kMagic.size()))(id) &&
      id.Encode() == bytes) {
    return id;
  }
  const size_t expected = id.Encode().size();
  const std::string fault = bytes.empty() ? "empty"
                            : bytes.size() == expected
                                ? "damaged"
                                : Cat("damaged: it has ", bytes.size(), " bytes, not ", expected);
  return Status(Code::kUsage,
                Cat("Communicator: the unique id is ", fault,
                    ". Pass every rank the bytes that jaxcoll.unique_id() returned, unchanged."));
}

uint64_t ThisMachine() { return Fingerprint(MachineKey()); }

}  // namespace jaxcoll::processes
