#include "ffi/decode.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <optional>

#include "control/processes/secret.h"
#include "core/text.h"
#include "ffi/sources.h"

namespace jaxcoll::ffi {
namespace {

using xla::ffi::AnyBuffer;
using xla::ffi::DataType;

constexpr char kWayOut[] = ". Make the custom call with one of jaxcoll's functions.";
constexpr size_t kLeafWords = 9;

template <typename Enum>
Enum DecodeEnum(Attributes& attributes, std::string_view name, Enum last) {
  return static_cast<Enum>(attributes.Choice(name, static_cast<int64_t>(last)));
}

int Narrow(int64_t value) { return value < -1 || value > INT_MAX ? INT_MIN : value; }

std::vector<Leaf> DecodeLeaves(Attributes& attributes) {
  std::span<const int64_t> words = attributes.Integers("leaves");
  std::vector<Leaf> leaves;
  for (; words.size() >= kLeafWords; words = words.subspan(kLeafWords)) {
    if (words[4] < 0 || words[4] > static_cast<int64_t>(Element::kF64)) break;
    Leaf& leaf = leaves.emplace_back(Leaf{words[0], words[1], words[2], words[3],
                                          static_cast<Element>(words[4]), words[5], words[6] != 0});
    std::memcpy(leaf.fill.data(), &words[7], leaf.fill.size());
  }
  if (!words.empty()) attributes.Reject("leaves");
  return leaves;
}

void DecodeMessages(Attributes& attributes, Call& call) {
  std::istringstream descriptions(attributes.Text("messages"));
  int64_t next_leaf = 0;
  for (const auto& [name, messages] : {std::pair("sends", &call.sends), {"recvs", &call.recvs}}) {
    const std::span<const int64_t> words = attributes.Integers(name);
    for (size_t i = 0; i + 1 < words.size(); i += 2) {
      Message message = {Narrow(words[i]), Narrow(next_leaf), Narrow(words[i + 1])};
      if (!std::getline(descriptions, message.description)) attributes.Reject("messages");
      next_leaf += message.leaves;
      messages->push_back(std::move(message));
    }
  }
}

// Whether `buffer` holds `element`s. Complex numbers add up as pairs of reals.
bool Holds(const AnyBuffer& buffer, Element element) {
  constexpr DataType kTypes[] = {DataType::INVALID, DataType::S8,  DataType::U8,  DataType::S32,
                                 DataType::U32,     DataType::S64, DataType::U64, DataType::F16,
                                 DataType::BF16,    DataType::F32, DataType::F64};
  const DataType type = buffer.element_type();
  return element == Element::kBytes || type == kTypes[static_cast<int>(element)] ||
         (type == DataType::PRED && element == Element::kU8) ||
         (type == DataType::C64 && element == Element::kF32) ||
         (type == DataType::C128 && element == Element::kF64);
}

// -1 for the types that XLA may pack several to a byte.
int64_t SizeBytes(const AnyBuffer& buffer) {
  using enum DataType;
  // A newer XLA may have more types, of which ByteWidth knows nothing.
  constexpr DataType kKnown[] = {PRED,          S8,         U8,         S16,    U16,      S32,
                                 U32,           S64,        U64,        F16,    BF16,     F32,
                                 F64,           C64,        C128,       F8E5M2, F8E4M3,   F8E4M3FN,
                                 F8E4M3B11FNUZ, F8E5M2FNUZ, F8E4M3FNUZ, F8E3M4, F8E8M0FNU};
  const bool known = std::ranges::find(kKnown, buffer.element_type()) != std::end(kKnown);
  return known ? buffer.size_bytes() : -1;
}

std::optional<IndexType> IndexTypeOf(const AnyBuffer& buffer) {
  constexpr DataType kTypes[] = {DataType::S32, DataType::U32, DataType::S64, DataType::U64};
  const auto* const found = std::ranges::find(kTypes, buffer.element_type());
  if (found == std::end(kTypes)) return std::nullopt;
  return static_cast<IndexType>(found - kTypes);
}

// Hands out a call frame's buffers in order.
class Frame {
 public:
  Frame(const xla::ffi::RemainingArgs& operands, const xla::ffi::RemainingRets& results,
        size_t first)
      : operands_(operands), results_(results), next_operand_(first), next_result_(first) {}

  std::optional<AnyBuffer> Operand() {
    last_ = {"operand ", next_operand_};
    if (next_operand_ >= operands_.size()) return std::nullopt;
    const auto buffer = operands_.get<AnyBuffer>(next_operand_++);
    return buffer.has_value() ? std::optional(*buffer) : std::nullopt;
  }

  std::optional<AnyBuffer> Result() {
    last_ = {"result ", next_result_};
    if (next_result_ >= results_.size()) return std::nullopt;
    auto buffer = results_.get<AnyBuffer>(next_result_++);
    return buffer.has_value() ? std::optional(**buffer) : std::nullopt;
  }

  // About the buffer that was asked for last.
  Status Unfit(const Call& call, std::string_view wanted) const {
    return Status(Code::kUsage, Cat(last_.first, last_.second, " of '", call.label->description,
                                    "' must be ", wanted, kWayOut));
  }

 private:
  const xla::ffi::RemainingArgs& operands_;
  const xla::ffi::RemainingRets& results_;
  size_t next_operand_;
  size_t next_result_;
  std::pair<const char*, size_t> last_;
};

bool HasResult(const Call& call, size_t leaf) {
  if (call.pattern != Pattern::kTokens || leaf + 2 < call.leaves.size()) return true;
  return leaf + 2 == call.leaves.size() ? call.tokens.scored : call.tokens.WireBytes() > 0;
}

Status DecodeTokens(const Call& call, Frame& frame, Request& request) {
  const auto take = [&]<typename T>(int64_t bytes, const T*& pointer) -> Status {
    const std::optional<AnyBuffer> buffer = frame.Operand();
    if (!buffer || SizeBytes(*buffer) != bytes) return frame.Unfit(call, Cat(bytes, " bytes"));
    pointer = static_cast<const T*>(buffer->untyped_data());
    return {};
  };
  JAXCOLL_TRY(take(2ll * call.tokens.gaps * sizeof(int), request.tokens.gaps));
  const bool has_factor = call.tokens.FactorRowBytes();
  return has_factor ? take(call.tokens.FactorBytes(), request.tokens.factor) : Status();
}

}  // namespace

void Attributes::Reject(std::string_view name) {
  if (!status_.ok()) return;
  status_ = Status(Code::kUsage, Cat("the attribute '", name, "' is missing or invalid", kWayOut));
}

int64_t Attributes::Integer(std::string_view name) {
  const auto value = dictionary_.get<int64_t>(name);
  if (!value.has_value()) Reject(name);
  return value.has_value() ? *value : 0;
}

int64_t Attributes::Choice(std::string_view name, int64_t last) {
  const int64_t value = Integer(name);
  if (value >= 0 && value <= last) return value;
  Reject(name);
  return 0;
}

std::string Attributes::Text(std::string_view name) {
  const auto value = dictionary_.get<std::string_view>(name);
  if (!value.has_value()) Reject(name);
  return std::string(value.has_value() ? *value : "");
}

std::string Attributes::Source() { return SourceOf(Text("source")); }

Status Attributes::CheckFormat() {
  const int64_t format = Has("format") ? Integer("format") : 0;
  if (format == kFormat) return {};
  return Status(Code::kUsage,
                Cat("this program was compiled by ", format > kFormat ? "a newer" : "an older",
                    " release of jaxcoll: its calls have format ", format, ", not ", kFormat,
                    ". Compile it again. To keep a program across releases, use jax.export."));
}

std::span<const int64_t> Attributes::Integers(std::string_view name) {
  if (!dictionary_.contains(name)) return {};
  const auto value = dictionary_.get<xla::ffi::Span<const int64_t>>(name);
  if (value.has_value()) return {value->begin(), value->size()};
  Reject(name);
  return {};
}

Result<Call> DecodeCall(Attributes& attributes, bool gpu) {
  Call call;
  call.label =
      std::make_shared<const Label>(Label{attributes.Text("description"), attributes.Source()});
  call.header.meaning = attributes.Integer("meaning");
  if (attributes.Has("scope")) {
    call.origin.line = attributes.Integer("scope") ^ processes::Fingerprint(call.label->source);
  }
  if (attributes.Has("name")) call.origin.name = attributes.Integer("name");
  call.pattern = DecodeEnum(attributes, "pattern", gpu ? Pattern::kTokens : Pattern::kMessages);
  call.size = attributes.Choice("size", INT_MAX);
  call.leaves = DecodeLeaves(attributes);
  if (attributes.Has("max_sms")) call.max_sms = attributes.Choice("max_sms", INT_MAX);
  if (attributes.Has("limit")) call.limit = attributes.Text("limit");
  if (call.pattern == Pattern::kDense) {
    call.route = DecodeEnum(attributes, "route", gpu ? Route::kPairs : Route::kByLeaf);
    call.root = attributes.Choice("root", INT_MAX);
    call.reduction = DecodeEnum(attributes, "reduction", Reduction::kMax);
    for (int64_t source : attributes.Integers("sources")) call.sources.push_back(Narrow(source));
  } else if (call.counted()) {
    call.input_rows = attributes.Integer("input_rows");
    call.output_rows = attributes.Integer("output_rows");
    call.slices = attributes.Integer("slices");
    call.drops = attributes.Choice("drops", 1);
    if (attributes.Has("alarm")) call.alarm = attributes.Text("alarm");
    const int64_t indices = attributes.Choice("indices", (1 << kIndexSlots) - 1);
    for (int slot = 0; slot < kIndexSlots; ++slot) call.has_index[slot] = indices >> slot & 1;
  } else if (call.pattern == Pattern::kTokens) {
    const auto number = [&](const char* name, int most = INT_MAX) -> int {
      return attributes.Choice(name, most);
    };
    call.tokens = {.step = DecodeEnum(attributes, "step", TokenStep::kCollect),
                   .count = number("tokens"),
                   .choices = number("choices"),
                   .capacity = number("capacity"),
                   .gaps = number("gaps"),
                   .width = number("width", 1 << 29),
                   .token_format = DecodeEnum(attributes, "token_format", Format::kS8),
                   .row_format = DecodeEnum(attributes, "row_format", Format::kS8),
                   .wire_format = DecodeEnum(attributes, "wire_format", Format::kS8),
                   .terms = number("terms", 2),
                   .scored = number("scored", 1) != 0,
                   .scales = number("scales", 1 << 29)};
    if (attributes.Has("alarm")) call.alarm = attributes.Text("alarm");
  } else {
    DecodeMessages(attributes, call);
  }
  JAXCOLL_TRY(attributes.status());
  JAXCOLL_TRY(call.Seal());
  return call;
}

Status DecodeRequest(const Call& call, const xla::ffi::RemainingArgs& operands,
                     const xla::ffi::RemainingRets& results, size_t first, Request& request) {
  Frame frame(operands, results, first);
  request.call = &call;
  request.inputs.resize(call.leaves.size());
  request.outputs.resize(call.leaves.size());

  const auto take = [&](const std::optional<AnyBuffer>& buffer, int64_t bytes, Element element,
                        auto& pointer) -> Status {
    if (!buffer || SizeBytes(*buffer) != bytes || !Holds(*buffer, element)) {
      return frame.Unfit(call, Cat(bytes, " bytes of the dtype that the call names"));
    }
    pointer = static_cast<std::byte*>(buffer->untyped_data());
    return {};
  };
  const bool messages = call.pattern == Pattern::kMessages;
  const size_t first_received = call.recvs.empty() ? call.leaves.size() : call.recvs[0].first_leaf;
  for (size_t i = 0; i < call.leaves.size(); ++i) {
    const Leaf& leaf = call.leaves[i];
    if (!messages || i < first_received) {
      JAXCOLL_TRY(take(frame.Operand(), leaf.input_bytes, leaf.element, request.inputs[i]));
    }
    if ((!messages || i >= first_received) && HasResult(call, i)) {
      JAXCOLL_TRY(take(frame.Result(), leaf.output_bytes, leaf.element, request.outputs[i]));
    }
    // XLA's own all-reduce works in place. Ours reads its operand while it writes its result.
    if (call.pattern == Pattern::kDense && leaf.input_bytes &&
        request.inputs[i] == request.outputs[i]) {
      return frame.Unfit(call, "another buffer than its operand");
    }
  }
  if (call.pattern == Pattern::kTokens) return DecodeTokens(call, frame, request);

  for (int slot = 0; call.counted() && slot < kIndexSlots; ++slot) {
    if (call.has_index[slot]) {
      const std::optional<AnyBuffer> buffer = frame.Operand();
      const std::optional<IndexType> type = buffer ? IndexTypeOf(*buffer) : std::nullopt;
      if (!type || std::cmp_not_equal(buffer->element_count(), call.size * call.slices)) {
        return frame.Unfit(call, Cat(call.size * call.slices, " integers of 32 or 64 bits"));
      }
      request.indices[slot] = {buffer->untyped_data(), *type};
    }
    if (call.pattern == Pattern::kRows) {
      const std::optional<AnyBuffer> buffer = frame.Result();
      if (!buffer || !IndexTypeOf(*buffer) || SizeBytes(*buffer) != call.size * 4) {
        return frame.Unfit(call, Cat(call.size, " integers of 32 bits"));
      }
      request.tallies[slot] = static_cast<uint32_t*>(buffer->untyped_data());
    }
  }

  if (const auto scratch = frame.Result(); scratch && scratch->element_type() == DataType::U8) {
    request.scratch = {static_cast<std::byte*>(scratch->untyped_data()), scratch->element_count()};
  }
  return {};
}

xla::ffi::Error ToError(const Status& status) {
  if (status.ok()) return xla::ffi::Error::Success();
  // One code for all classes, which JAX raises as JaxRuntimeError. It makes some others ValueError.
  return xla::ffi::Error::Internal(status.ToString());
}

}  // namespace jaxcoll::ffi
