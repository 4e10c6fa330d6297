#include "control/processes/frames.h"

#include <algorithm>

#include "core/wire.h"

namespace jaxcoll::processes {
namespace {

template <size_t Index = 0>
std::optional<Frame> DecodeAlternative(size_t index, std::string_view bytes) {
  if constexpr (Index == std::variant_size_v<Frame>) {
    return std::nullopt;
  } else {
    if (index != Index) return DecodeAlternative<Index + 1>(index, bytes);
    return wire::Decode<std::variant_alternative_t<Index, Frame>>(bytes);
  }
}

}  // namespace

std::string EncodeFrame(const Frame& frame) {
  const uint8_t index = frame.index();
  return std::visit([&](const auto& body) { return wire::Encode(index, body); }, frame);
}

std::optional<Frame> DecodeFrame(std::string_view bytes) {
  if (bytes.empty()) return std::nullopt;
  return DecodeAlternative(static_cast<uint8_t>(bytes[0]), bytes.substr(1));
}

std::string Clip(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return std::string(text);
  size_t end = bytes - 3;
  while (end > 0 && (text[end] & 0xc0) == 0x80) --end;
  return std::string(text.substr(0, end)) + "...";
}

Status Clip(const Status& status, size_t bytes) {
  if (status.ok()) return status;
  std::vector<int> ranks = status.ranks();
  ranks.resize(std::min(ranks.size(), bytes / sizeof(int)));
  return Status(status.code(), Clip(status.message(), bytes), std::move(ranks));
}

}  // namespace jaxcoll::processes
