#include "ffi/mesh.h"

#include "core/text.h"

namespace jaxcoll::ffi {

namespace xf = xla::ffi;

Result<Site> DecodeSite(Attributes& attributes, Pattern last) {
  Site site;
  JAXCOLL_ASSIGN(site.call, DecodeCall(attributes, last));
  if (site.call.pattern == Pattern::kMessages) attributes.Reject("pattern");
  const std::string name = attributes.Text("group");
  const std::span<const int64_t> members = attributes.Integers("members");
  JAXCOLL_TRY(attributes.status());
  JAXCOLL_ASSIGN(site.partition, Partition::Intern(name, site.call.size, members));
  return site;
}

Result<std::unique_ptr<span::SpanSite>> DecodeSpan(Attributes& attributes, const Site& site,
                                                   bool gpu) {
  const std::span<const int64_t> devices = attributes.Integers("devices");
  const std::span<const int64_t> processes = attributes.Integers("processes");
  if (devices.empty()) return std::unique_ptr<span::SpanSite>();
  if (site.call.pattern == Pattern::kTokens) attributes.Reject("pattern");
  const span::SpanSite::Placement placement = {gpu,
                                               attributes.Text("transport"),
                                               attributes.Integer("program"),
                                               {devices.begin(), devices.end()},
                                               {processes.begin(), processes.end()}};
  JAXCOLL_TRY(attributes.status());
  return span::SpanSite::Create(site, placement);
}

Result<const uint32_t*> LastOperand(const Call& call, const xf::RemainingArgs& operands) {
  if (!operands.empty()) {
    const auto buffer = operands.get<xf::BufferR0<xf::U32>>(operands.size() - 1);
    if (buffer.has_value()) return buffer->typed_data();
  }
  return Status(Code::kUsage, Cat("the last operand of '", call.label->description,
                                  "' must be the device's position, as a uint32 scalar."));
}

std::vector<Target> MeshTargets() {
  std::vector<Target> targets = GpuMeshTargets();
  targets.push_back(CpuMeshTarget());
  return targets;
}

}  // namespace jaxcoll::ffi
