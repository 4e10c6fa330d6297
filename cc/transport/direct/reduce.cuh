// Reductions. A rank reads its share of every input, combines them in rank order, and writes the
// result to each rank that wants it. So all ranks get the same bits, in every run.
#pragma once

#include "transport/direct/dense.cuh"

namespace jaxcoll::direct {

template <typename T, typename W = T>
struct Native {
  using Stored = T;
  using Wide = W;
  static __forceinline__ W Widen(T value) { return value; }
  static __forceinline__ T Narrow(W value) { return value; }
};

struct Float16 {
  using Stored = unsigned short;
  using Wide = float;
  static __forceinline__ float Widen(Stored bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static __forceinline__ Stored Narrow(float value) {
    Stored bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
};

struct BFloat16 {
  using Stored = unsigned short;
  using Wide = float;
  static __forceinline__ float Widen(Stored bits) { return __uint_as_float(unsigned{bits} << 16); }
  static __forceinline__ Stored Narrow(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T values[kCount];
};

// One tile's buffers. Lane i holds rank i's input, and the i-th output.
struct Operands {
  const char* input;
  char* output;
  int inputs;
  int outputs;
  Reduction reduction;
};

template <typename Type, int kCount>
__forceinline__ void Accumulate(Reduction reduction, typename Type::Wide (&totals)[kCount],
                                const Vector<typename Type::Stored, kCount>& next) {
  if (reduction == Reduction::kSum) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals[i] += Type::Widen(next.values[i]);
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const typename Type::Wide a = totals[i], b = Type::Widen(next.values[i]);
    const bool wins = b != b || (reduction == Reduction::kMin ? b < a : b > a);
    totals[i] = reduction == Reduction::kProd ? a * b : wins ? b : a;
  }
}

template <typename Type, int kCount>
__forceinline__ void ReduceVectors(const Operands& operands, const Walk& from, int bytes) {
  using Values = Vector<typename Type::Stored, kCount>;
  // Loads in flight. Only the wide path is worth the code.
  constexpr int kBatch = sizeof(Values) == 16 && sizeof(typename Type::Stored) > 1 ? 4 : 1;
#pragma unroll 1
  for (int first = 0; first < bytes; first += kWarp * sizeof(Values)) {
    const int at = first + Lane() * sizeof(Values);
    const Bytes offset = from(at);
    typename Type::Wide totals[kCount];
#pragma unroll 1
    for (int rank = 0; rank < operands.inputs; rank += kBatch) {
      Values batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const char* const input = FromLane(operands.input, rank + i);
        if (at < bytes && rank + i < operands.inputs) {
          batch[i] = *reinterpret_cast<const Values*>(input + offset);
        }
      }
      if (rank == 0) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) totals[i] = Type::Widen(batch[0].values[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (rank + i > 0 && rank + i < operands.inputs) {
          Accumulate<Type>(operands.reduction, totals, batch[i]);
        }
      }
    }
    Values result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) result.values[i] = Type::Narrow(totals[i]);
#pragma unroll 1
    for (int i = 0; i < operands.outputs; ++i) {
      char* const output = FromLane(operands.output, i);
      if (at < bytes) *reinterpret_cast<Values*>(output + at) = result;
    }
  }
}

template <typename Type>
__noinline__ void ReduceAs(Operands operands, Walk from, int bytes) {
  const unsigned odd =
      LowBits(operands.input) | LowBits(operands.output) | from.misalignment() | bytes;
  if (__all_sync(kAllLanes, odd % 16 == 0)) {
    ReduceVectors<Type, 16 / sizeof(typename Type::Stored)>(operands, from, bytes);
  } else {
    ReduceVectors<Type, 1>(operands, from, bytes);
  }
}

__forceinline__ void ReduceTile(Element element, const Operands& operands, const Walk& from,
                                int bytes) {
  switch (element) {
    case Element::kS8:
      return ReduceAs<Native<signed char, int>>(operands, from, bytes);
    case Element::kS32:
      return ReduceAs<Native<int>>(operands, from, bytes);
    case Element::kU32:
      return ReduceAs<Native<unsigned>>(operands, from, bytes);
    case Element::kS64:
      return ReduceAs<Native<long long>>(operands, from, bytes);
    case Element::kU64:
      return ReduceAs<Native<unsigned long long>>(operands, from, bytes);
    case Element::kF16:
      return ReduceAs<Float16>(operands, from, bytes);
    case Element::kBF16:
      return ReduceAs<BFloat16>(operands, from, bytes);
    case Element::kF32:
      return ReduceAs<Native<float>>(operands, from, bytes);
    case Element::kF64:
      return ReduceAs<Native<double>>(operands, from, bytes);
    default:
      return ReduceAs<Native<unsigned char, unsigned>>(operands, from, bytes);
  }
}

__forceinline__ void ReducePieces(const CallArguments& call, const LeafArguments* leaves,
                                  const Session& session) {
  const int rank = session.binding.rank;
  ForOwnLeaves(call, leaves, [&](int index, Share& share) {
    const LeafArguments& leaf = leaves[index];
    const bool splits = leaf.runs.split_bytes, to_root = call.route == Route::kToRoot;
    const int outputs = splits || to_root ? 1 : call.size;
    const int receiver = to_root ? call.root : LanePeer(session);
    const char* const input =
        Lane() < call.size ? Load(session.From(Lane()).leaves[index].input) : nullptr;
    char* const output = Load(session.From(receiver).leaves[index].output);
    const Strided piece = Piece(input, leaf, leaf.runs.split_bytes, rank, call.size);

    const Bytes parts = (leaf.unit_bytes + kReduceBytes - 1) / kReduceBytes;
    const Bytes begin = splits ? 0 : parts * rank / call.size;
    const Bytes end = splits ? parts : parts * (rank + 1) / call.size;
    for (Bytes part = begin + share.next; part < end; part += share.stride) {
      const Bytes position = part * kReduceBytes;
      ReduceTile(static_cast<Element>(leaf.element),
                 {piece.base, output + position, call.size, outputs, call.reduction},
                 Walk(piece.run_bytes, piece.stride_bytes, position),
                 min(leaf.unit_bytes - position, kReduceBytes));
    }
    if (to_root && rank != call.root) {
      FillRuns(share, leaf.output, Lane() ? 0 : leaf.output_bytes, {});
    }
  });
}

}  // namespace jaxcoll::direct
