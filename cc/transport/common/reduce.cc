#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>

#include "transport/common/memory.h"

namespace jaxcoll::host {
namespace {

template <typename T>
struct Native {
  using Stored = T;
  using Wide = T;
  static T Widen(T value) { return value; }
  static T Narrow(T value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  static float Widen(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static uint16_t Narrow(float value) {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// By arithmetic, since not every supported compiler has _Float16.
struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
  static float Widen(uint16_t bits) {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    const float value = magnitude < 0x400
                            ? magnitude * 0x1p-24f
                            : std::bit_cast<float>((magnitude << 13) + (rebias << 23));
    return bits & 0x8000 ? -value : value;
  }
  static uint16_t Narrow(float value) {
    const uint16_t sign = std::signbit(value) ? 0x8000 : 0;
    const float magnitude = std::fabs(value);
    if (value != value) return 0x7e00;
    if (magnitude >= 65520.0f) return sign | 0x7c00;
    if (magnitude < 0x1p-14f) return sign | std::lrintf(magnitude * 0x1p24f);
    const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127 - 15) << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  }
};

template <Reduction kReduction, typename T>
T Combine(T a, T b) {
  if constexpr (kReduction == Reduction::kMin) {
    return b < a || b != b ? b : a;
  } else if constexpr (kReduction == Reduction::kMax) {
    return b > a || b != b ? b : a;
  } else if constexpr (std::is_integral_v<T>) {
    // Signed integers wrap around, as in XLA.
    using Unsigned = std::make_unsigned_t<decltype(a + b)>;
    const Unsigned x = a, y = b;
    return static_cast<T>(kReduction == Reduction::kSum ? x + y : x * y);
  } else {
    return kReduction == Reduction::kSum ? a + b : a * b;
  }
}

template <typename Type, Reduction kReduction>
void ReduceAs(std::span<const std::byte* const> sources, std::byte* destination, int64_t bytes) {
  using Stored = typename Type::Stored;
  constexpr int64_t kBlock = 1024;
  typename Type::Wide totals[kBlock];
  const int64_t elements = bytes / sizeof(Stored);
  for (int64_t first = 0; first < elements; first += kBlock) {
    const int64_t count = std::min(kBlock, elements - first);
    const auto block = [&](size_t source) {
      return reinterpret_cast<const Stored*>(sources[source]) + first;
    };
    const auto add = [&](const auto*... values) {
      for (int64_t i = 0; i < count; ++i) {
        typename Type::Wide total = totals[i];
        ((total = Combine<kReduction>(total, Type::Widen(values[i]))), ...);
        totals[i] = total;
      }
    };
    const Stored* const start = block(0);
    for (int64_t i = 0; i < count; ++i) totals[i] = Type::Widen(start[i]);
    size_t next = 1;
    // Several sources in one pass, so that their cache misses overlap.
    for (; next + 3 <= sources.size(); next += 3)
      add(block(next), block(next + 1), block(next + 2));
    for (; next < sources.size(); ++next) add(block(next));
    Stored* results = reinterpret_cast<Stored*>(destination) + first;
    for (int64_t i = 0; i < count; ++i) results[i] = Type::Narrow(totals[i]);
  }
}

using Reducer = void (*)(std::span<const std::byte* const>, std::byte*, int64_t);

template <typename Type>
constexpr std::array<Reducer, 4> kReducers = {
    ReduceAs<Type, Reduction::kSum>, ReduceAs<Type, Reduction::kProd>,
    ReduceAs<Type, Reduction::kMin>, ReduceAs<Type, Reduction::kMax>};

}  // namespace

void Reduce(Element element, Reduction reduction, std::span<const std::byte* const> sources,
            std::byte* destination, int64_t bytes) {
  // In the order of Element and Reduction, less the first of each.
  static constexpr std::array<Reducer, 4> kTable[] = {
      kReducers<Native<int8_t>>,   kReducers<Native<uint8_t>>, kReducers<Native<int32_t>>,
      kReducers<Native<uint32_t>>, kReducers<Native<int64_t>>, kReducers<Native<uint64_t>>,
      kReducers<Float16>,          kReducers<BFloat16>,        kReducers<Native<float>>,
      kReducers<Native<double>>};
  if (bytes == 0) return;
  kTable[static_cast<int>(element) - 1][static_cast<int>(reduction) - 1](sources, destination,
                                                                         bytes);
}

}  // namespace jaxcoll::host
