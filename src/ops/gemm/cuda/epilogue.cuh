// What happens to accumulators on their way to memory.
//
// Most GEMMs are computed transposed, with channels as tensor core rows, and rows g and g + 8 are packed to
// be neighbouring channels. So a thread holds pairs: channels 2g and 2g + 1 of one token. A pair is one
// 32-bit store, and holds both inputs of a gated activation.
//
// A multiprocessor has few warps to hide latencies with, so a thread takes its pairs in batches: all of a
// batch's reads, then its arithmetic without a branch, then its stores.
#pragma once

#include <numeric>

#include "device/cuda/float_rows.cuh"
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
  return g * sigmoid(g * fmaf(gating.cubic, square, gating.slope)) * (u + gating.shift);
}

// An access reads and writes the pairs of two channels. Its rows count from the token of its origin.

/// Takes a pair as one word, if `Output::paired`. T is the type of y.
template <class T>
class WordAccess {
 public:
  using Word = std::conditional_t<std::is_same_v<T, float>, float2, std::uint32_t>;

  __device__ WordAccess(const Output& out, Place origin)
      : out_(out),
        y_(static_cast<T*>(out.y) + origin.token * out.y_stride),
        operand_(static_cast<const T*>(out.operand) + origin.token * out.operand_stride),
        channel_(origin.channel) {}

  __device__ Word read_operand(int row) const {
    return *reinterpret_cast<const Word*>(operand_ + channel_ + row * out_.operand_stride);
  }
  static __device__ float2 widen(Word word) {
    if constexpr (std::is_same_v<T, float>) {
      return word;
    } else {
      return unpack_pair<T>(word);
    }
  }
  static __device__ Word narrow(float2 pair) {
    if constexpr (std::is_same_v<T, float>) {
      return pair;
    } else {
      return pack_pair<T>(pair.x, pair.y);
    }
  }
  __device__ void write_pair(int row, float2 pair) const {
    *reinterpret_cast<Word*>(y_ + channel_ + row * out_.y_stride) = narrow(pair);
  }
  __device__ void write_product(int row, float value) const {
    (y_ + channel_ / 2)[row * out_.y_stride] = T(value);
  }

 private:
  const Output& out_;
  T* y_;
  const T* operand_;
  int channel_;
};

/// Goes element by element, for any type, alignment and width. T is the type of the activations.
template <class T>
struct ElementAccess {
  using Word = float2;

  const Output& out;
  Place origin;

  __device__ float2 read_operand(int row) const {
    const auto read = [&](int column) {
      const std::int64_t index = (origin.token + row) * out.operand_stride + column;
      return out.float32 ? static_cast<const float*>(out.operand)[index]
                         : float(static_cast<const T*>(out.operand)[index]);
    };
    return make_float2(read(origin.channel), read(min(origin.channel + 1, out.channels - 1)));
  }
  static __device__ float2 widen(float2 pair) { return pair; }
  __device__ void write_pair(int row, float2 pair) const {
    write(row, origin.channel, pair.x);
    if (origin.channel + 1 < out.channels) write(row, origin.channel + 1, pair.y);
  }
  __device__ void write_product(int row, float value) const { write(row, origin.channel / 2, value); }

 private:
  __device__ void write(int row, int column, float value) const {
    const std::int64_t index = (origin.token + row) * out.y_stride + column;
    if (out.float32) {
      static_cast<float*>(out.y)[index] = value;
    } else {
      static_cast<T*>(out.y)[index] = T(value);
    }
  }
};

/// The scale and bias of the thread's two channels. Kernels load it well before they need it.
struct ScaleAndBias {
  float4 values{};

  ScaleAndBias() = default;
  __device__ ScaleAndBias(const Output& out, int channel, std::int64_t earlier_channels = 0) {
    if (channel < out.channels)
      values = *reinterpret_cast<const float4*>(out.affine + earlier_channels + channel);
  }
  __device__ float2 apply(float2 pair) const {
    return make_float2(fmaf(pair.x, values.x, values.y), fmaf(pair.y, values.z, values.w));
  }
};

/// The epilogue of a `GemmCall` for one pair, in its three steps. A constant `combine` leaves only its own
/// code.
template <class Access>
struct PairEpilogue {
  using Operand = typename Access::Word;

  Access access;
  ScaleAndBias affine;
  Combine combine;
  const Gating& gating;

  __device__ Operand fetch(int row) const {
    return combine == Combine::residual || combine == Combine::gate ? access.read_operand(row) : Operand{};
  }

  /// `Combine::swiglu` leaves its one result in x.
  __device__ float2 compute(float2 accumulators, Operand fetched) const {
    const float2 pair = affine.apply(accumulators);
    const float2 operand = Access::widen(fetched);
    if (combine == Combine::residual) return make_float2(pair.x + operand.x, pair.y + operand.y);
    if (combine == Combine::swiglu) return make_float2(gated(gating, pair.x, pair.y), 0);
    if (combine == Combine::gate)
      return make_float2(gated(gating, operand.x, pair.x), gated(gating, operand.y, pair.y));
    return pair;
  }

  __device__ void store(int row, float2 result) const {
    combine == Combine::swiglu ? access.write_product(row, result.x) : access.write_pair(row, result);
  }
};

/// Runs an epilogue over `kPairs` of a thread's pairs in the accumulator layout, and stores those in its
/// first `rows` rows.
template <int kPairs, class Access>
__device__ void finish_pairs(const PairEpilogue<Access>& epilogue, const float* accumulators, int rows) {
  // Two batches of operands are in flight. Only the kernels of large tiles have registers for long ones.
  constexpr int kShortBatch = 32 / sizeof(typename Access::Word);
  constexpr int kBatch = kPairs <= 32 ? std::gcd(kPairs, kShortBatch) : kPairs % 16 == 0 ? 16 : 12;
  static_assert(kPairs % kBatch == 0);
  const auto row = [](int pair) { return pair / 2 * 8 + pair % 2; };
  typename Access::Word operands[kPairs] = {};
  const auto fetch = [&](int first) {
#pragma unroll
    for (int i = first; i < first + kBatch; ++i) {
      if (row(i) < rows) operands[i] = epilogue.fetch(row(i));
    }
  };
  fetch(0);
#pragma unroll
  for (int first = 0; first < kPairs; first += kBatch) {
    if (row(first) >= rows) return;
    if (first + kBatch < kPairs) fetch(first + kBatch);
    float2 results[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float* pair = accumulators + (first + i) / 2 * 4 + i % 2;
      results[i] = epilogue.compute(make_float2(pair[0], pair[2]), operands[first + i]);
      if (epilogue.combine != Combine::swiglu) continue;
      // The compiler would otherwise move the gating into the store's branch, and so run pairs in turn.
      auto bits = bit_cast<std::uint32_t>(results[i].x);
      asm volatile("" : "+r"(bits));
      results[i].x = bit_cast<float>(bits);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (row(first + i) < rows) epilogue.store(row(first + i), results[i]);
    }
  }
}

/// The place of a thread's first pair in a warp's accumulator of 16 channels.
__device__ inline Place first_place(int first_token, int first_channel) {
  return {first_token + lane_index() % 4 * 2, first_channel + lane_index() / 4 * 2};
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
  const auto unrolled = [&]<class Access>(Access access, Combine combine) {
    finish_pairs<kCount / 2, Access>({access, affine, combine, out.gating}, accumulators,
                                     end_token - origin.token);
  };
  if (out.paired && !out.float32) {
    const WordAccess<T> access(out, origin);
    if (out.combine == Combine::none) return unrolled(access, Combine::none);
    if (out.combine == Combine::residual) return unrolled(access, Combine::residual);
    if (out.combine == Combine::swiglu) return unrolled(access, Combine::swiglu);
  } else if (out.paired) {  // Logits, and a float32 residual.
    const WordAccess<float> access(out, origin);
    if (out.combine == Combine::none) return unrolled(access, Combine::none);
    if (out.combine == Combine::residual) return unrolled(access, Combine::residual);
  }

  // The rare forms stay a loop, to keep the code small. Registers cannot be indexed, so they are shifted
  // instead.
#pragma unroll 1
  for (int block = 0; block < kCount / 4; ++block, origin.token += 8) {
    finish_pairs<2, ElementAccess<T>>({{out, origin}, affine, out.combine, out.gating}, accumulators,
                                      end_token - origin.token);
#pragma unroll
    for (int i = 0; i + 4 < kCount; ++i) accumulators[i] = accumulators[i + 4];
  }
}

}  // namespace halfbyte::cuda
