// What happens to accumulators on their way to memory.
//
// The products are computed transposed, with channels as tensor core rows, and rows g and g + 8 are packed to
// be neighbouring channels. So a thread holds pairs: channels 2g and 2g + 1 of one token. A pair is one
// 32-bit store, and holds both inputs of a gated activation.
//
// An epilogue is a list of stages over pairs, and a final store. A stage is a struct with
//   Operand fetch(Place)               reads what it needs from memory
//   float2 apply(float2, Operand)      computes
// They are separate so that a batch of reads is in flight before the first store, which might alias them.
#pragma once

#include <numeric>

#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/max.cuh"
#include "ops/gemm/cuda/output.h"

namespace halfbyte::cuda {

/// A pair's place in the GEMM.
struct Place {
  int token;
  int channel;  ///< Even.
};

__device__ inline float silu(float x) { return __fdividef(x, 1.0F + __expf(-x)); }

__device__ inline float gated(const Gating& gating, float gate, float up) {
  const float g = -ptx::max_nan(-gate, -gating.limit);
  const float u = -ptx::max_nan(-ptx::max_nan(up, -gating.limit), -gating.limit);
  const float square = fminf(g * g, 0x1p100F);  // Finite, since `cubic` may be 0.
  return __fdividef(g, 1.0F + __expf(-g * fmaf(gating.cubic, square, gating.slope))) * (u + gating.shift);
}

/// Reads and writes pairs as single words, if `Output::paired`.
template <class T>
struct WordAccess {
  const Output& out;

  __device__ float2 read_operand(Place at) const {
    const T* operand = static_cast<const T*>(out.operand) + at.token * out.operand_stride + at.channel;
    return unpack_pair<T>(*reinterpret_cast<const std::uint32_t*>(operand));
  }
  __device__ void write_pair(Place at, float2 pair) const {
    T* y = static_cast<T*>(out.y) + at.token * out.y_stride + at.channel;
    *reinterpret_cast<std::uint32_t*>(y) = pack_pair<T>(pair.x, pair.y);
  }
  __device__ void write(int token, int column, float value) const {
    static_cast<T*>(out.y)[token * out.y_stride + column] = T(value);
  }
};

/// The same for float32.
template <>
struct WordAccess<float> {
  const Output& out;

  __device__ float2 read_operand(Place at) const {
    return *reinterpret_cast<const float2*>(static_cast<const float*>(out.operand) +
                                            at.token * out.operand_stride + at.channel);
  }
  __device__ void write_pair(Place at, float2 pair) const {
    *reinterpret_cast<float2*>(static_cast<float*>(out.y) + at.token * out.y_stride + at.channel) = pair;
  }
  __device__ void write(int token, int column, float value) const {
    static_cast<float*>(out.y)[token * out.y_stride + column] = value;
  }
};

/// Reads and writes element by element, for any type, alignment and width.
template <class T>
struct ElementAccess {
  const Output& out;

  __device__ float2 read_operand(Place at) const {
    const auto read = [&](int column) {
      const std::int64_t index = at.token * out.operand_stride + column;
      return out.float32 ? static_cast<const float*>(out.operand)[index]
                         : float(static_cast<const T*>(out.operand)[index]);
    };
    return make_float2(read(at.channel), read(min(at.channel + 1, out.channels - 1)));
  }
  __device__ void write_pair(Place at, float2 pair) const {
    write(at.token, at.channel, pair.x);
    if (at.channel + 1 < out.channels) write(at.token, at.channel + 1, pair.y);
  }
  __device__ void write(int token, int column, float value) const {
    if (out.float32) {
      static_cast<float*>(out.y)[token * out.y_stride + column] = value;
    } else {
      static_cast<T*>(out.y)[token * out.y_stride + column] = T(value);
    }
  }
};

struct NoOperand {};

/// Stage: the scale and bias of the thread's two channels. Kernels load it well before they need it.
struct ScaleAndBias {
  float4 values{};

  ScaleAndBias() = default;
  __device__ ScaleAndBias(const Output& out, int channel, std::int64_t earlier_channels = 0) {
    if (channel < out.channels)
      values = *reinterpret_cast<const float4*>(out.affine + earlier_channels + channel);
  }
  __device__ NoOperand fetch(Place) const { return {}; }
  __device__ float2 apply(float2 pair, NoOperand) const {
    return make_float2(fmaf(pair.x, values.x, values.y), fmaf(pair.y, values.z, values.w));
  }
};

/// Stage: `Combine::residual` or `Combine::gate`; nothing for the others.
template <class Access>
struct CombineWithOperand {
  Access access;
  Combine combine;

  __device__ float2 fetch(Place at) const {
    return combine == Combine::residual || combine == Combine::gate ? access.read_operand(at) : float2{};
  }
  __device__ float2 apply(float2 pair, float2 operand) const {
    if (combine == Combine::residual) return make_float2(pair.x + operand.x, pair.y + operand.y);
    if (combine == Combine::gate)
      return make_float2(gated(access.out.gating, operand.x, pair.x),
                         gated(access.out.gating, operand.y, pair.y));
    return pair;
  }
};

/// The last stage: stores the pair, or its gated product for `Combine::swiglu`.
template <class Access>
struct Store {
  Access access;
  Combine combine;

  __device__ void operator()(Place at, float2 pair) const {
    if (combine == Combine::swiglu) {
      access.write(at.token, at.channel / 2, gated(access.out.gating, pair.x, pair.y));
    } else {
      access.write_pair(at, pair);
    }
  }
};

/// Stages in order, then the store. It has a stage's `fetch`, and `finish` in place of `apply`.
template <class First, class... Rest>
struct StageList {
  First first;
  StageList<Rest...> rest;

  struct Operands {
    decltype(std::declval<First>().fetch(Place{})) first;
    typename StageList<Rest...>::Operands rest;
  };

  __device__ StageList(First first, Rest... rest) : first(first), rest(rest...) {}
  __device__ Operands fetch(Place at) const { return {first.fetch(at), rest.fetch(at)}; }
  __device__ void finish(Place at, float2 pair, const Operands& operands) const {
    rest.finish(at, first.apply(pair, operands.first), operands.rest);
  }
};

template <class Last>
struct StageList<Last> {
  Last store;

  using Operands = NoOperand;

  __device__ explicit StageList(Last store) : store(store) {}
  __device__ Operands fetch(Place) const { return {}; }
  __device__ void finish(Place at, float2 pair, Operands) const { store(at, pair); }
};

/// The epilogue of a `GemmCall`. A constant `combine` leaves only its own code.
template <class Access>
__device__ auto linear_epilogue(ScaleAndBias affine, Access access, Combine combine) {
  return StageList(affine, CombineWithOperand<Access>{access, combine}, Store<Access>{access, combine});
}

/// Runs an epilogue over `kPairs` of a thread's pairs in the accumulator layout, whose first is at `origin`.
template <int kPairs, class Stages>
__device__ void finish_pairs(const Stages& epilogue, const float* accumulators, Place origin, int tokens) {
  constexpr int kBatch = std::gcd(kPairs, 8);
  const auto place = [&](int pair) { return Place{origin.token + pair / 2 * 8 + pair % 2, origin.channel}; };
#pragma unroll
  for (int first = 0; first < kPairs; first += kBatch) {
    typename Stages::Operands operands[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (place(first + i).token < tokens) operands[i] = epilogue.fetch(place(first + i));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float* pair = accumulators + (first + i) / 2 * 4 + i % 2;
      if (place(first + i).token < tokens)
        epilogue.finish(place(first + i), make_float2(pair[0], pair[2]), operands[i]);
    }
  }
}

/// The place of a thread's first pair in a warp's accumulator of 16 channels.
__device__ inline Place first_place(int first_token, int first_channel) {
  return {first_token + lane_index() % 4 * 2, first_channel + lane_index() / 4 * 2};
}

/// Asks L2 for what `finish_linear` will read for a warp's 16 channels of `tokens` tokens.
__device__ inline void prefetch_operand(const Output& out, int first_token, int tokens, int first_channel) {
  if (out.operand == nullptr || first_channel >= out.channels) return;
#pragma unroll 1
  for (int token = first_token + lane_index(); token < min(first_token + tokens, out.tokens);
       token += kWarpThreads) {
    ptx::prefetch_l2(static_cast<const std::byte*>(out.operand) +
                     (token * out.operand_stride + first_channel) * (out.float32 ? 4 : 2));
  }
}

/// Finishes a `GemmCall` for a warp's accumulator, which it consumes. It stores the tokens before
/// `end_token`.
template <class T, int kCount>
__device__ void finish_linear(const Output& out, ScaleAndBias affine, float (&accumulators)[kCount],
                              Place origin, int end_token) {
  if (origin.channel >= out.channels) return;
  if (out.row_scales != nullptr) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      accumulators[i] *= out.row_scales[min(origin.token + i / 4 * 8 + i % 2, end_token - 1)];
  }
  const auto unrolled = [&](auto access, Combine combine) {
    finish_pairs<kCount / 2>(linear_epilogue(affine, access, combine), accumulators, origin, end_token);
  };
  if (out.paired && !out.float32) {
    if (out.combine == Combine::none) return unrolled(WordAccess<T>{out}, Combine::none);
    if (out.combine == Combine::residual) return unrolled(WordAccess<T>{out}, Combine::residual);
    if (out.combine == Combine::swiglu) return unrolled(WordAccess<T>{out}, Combine::swiglu);
  } else if (out.paired && (out.combine == Combine::none || out.combine == Combine::residual)) {
    return unrolled(WordAccess<float>{out}, out.combine);  // Logits, and a float32 residual.
  }

  // The rare forms stay a loop, to keep the code small. Registers cannot be indexed, so they are shifted
  // instead.
  const auto epilogue = linear_epilogue(affine, ElementAccess<T>{out}, out.combine);
#pragma unroll 1
  for (int block = 0; block < kCount / 4; ++block, origin.token += 8) {
    finish_pairs<2>(epilogue, accumulators, origin, end_token);
#pragma unroll
    for (int i = 0; i + 4 < kCount; ++i) accumulators[i] = accumulators[i + 4];
  }
}

}  // namespace halfbyte::cuda
