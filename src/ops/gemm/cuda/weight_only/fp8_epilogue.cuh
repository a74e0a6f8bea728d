// The epilogue of a `GemmCall` for accumulators whose rows are tokens, as the FP8 GEMM has them.
//
// Each 16 columns are a panel's even channels and then its odd ones. So in each panel a lane holds four
// neighbouring channels, which are one store, of four tokens.
#pragma once

#include "ops/gemm/cuda/epilogue.cuh"

namespace halfbyte::cuda {

/// A lane's share of 128 tokens by 128 channels.
struct TokenMajorTile {
  static constexpr int kPanels = 8;
  static constexpr int kRows = 4;

  float halves[2][kPanels * 8] = {};  ///< The accumulators of 64 tokens each.

  /// Counted from the lane's first token.
  static __device__ constexpr int token(int row) { return row / 2 * 64 + row % 2 * 8; }

  __device__ float2 pair(int panel, int row, int index) const {
    const float* even = &halves[row / 2][panel * 8 + row % 2 * 2 + index];
    return make_float2(even[0], even[4]);
  }
};

/// Y is the type of y. Each four channels of y and of the operand must be one aligned vector.
template <class Y, Combine kCombine>
__device__ void finish_vectors(const Output& out, const TokenMajorTile& tile, Place origin) {
  using Access = WordAccess<Y>;
  struct alignas(4 * sizeof(Y)) Operands {
    typename Access::Word pairs[2];
  };
  constexpr int kAhead = 8 / sizeof(Y);  // Panels whose reads are in flight.
  const auto inside = [&](int panel, int row) {
    return origin.channel + 16 * panel < out.channels && origin.token + tile.token(row) < out.tokens;
  };
  const Y* operand = static_cast<const Y*>(out.operand) + origin.token * out.operand_stride + origin.channel;
  Y* y = static_cast<Y*>(out.y) + origin.token * out.y_stride;
  ScaleAndBias affines[tile.kPanels][2];
  Operands operands[tile.kPanels][tile.kRows] = {};
  const auto fetch = [&](int panel) {
#pragma unroll
    for (int i = 0; i < 2; ++i) affines[panel][i] = ScaleAndBias(out, origin.channel + 16 * panel + 2 * i);
#pragma unroll
    for (int row = 0; row < tile.kRows; ++row) {
      if (kCombine != Combine::residual || !inside(panel, row)) continue;
      operands[panel][row] =
          *reinterpret_cast<const Operands*>(operand + tile.token(row) * out.operand_stride + 16 * panel);
    }
  };
#pragma unroll
  for (int panel = 0; panel < kAhead; ++panel) fetch(panel);
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    float2 results[tile.kRows][2];
#pragma unroll
    for (int i = 0; i < 2 * tile.kRows; ++i) {
      const PairEpilogue<Access> epilogue{{out, origin}, affines[panel][i % 2], kCombine, out.gating};
      results[i / 2][i % 2] =
          epilogue.compute(tile.pair(panel, i / 2, i % 2), operands[panel][i / 2].pairs[i % 2]);
    }
    if (panel + kAhead < tile.kPanels) fetch(panel + kAhead);
#pragma unroll
    for (int row = 0; row < tile.kRows; ++row) {
      if (!inside(panel, row)) continue;
      const auto [first, second] = results[row];
      Y* to = y + tile.token(row) * out.y_stride;
      if constexpr (kCombine == Combine::swiglu) {
        *reinterpret_cast<typename Access::Word*>(to + origin.channel / 2 + 8 * panel) =
            Access::narrow(make_float2(first.x, second.x));
      } else {
        *reinterpret_cast<Operands*>(to + origin.channel + 16 * panel) = {Access::narrow(first),
                                                                          Access::narrow(second)};
      }
    }
  }
}

/// Whether `finish_vectors` can take this output.
inline bool has_vectors_of_four(const Output& out) {
  const auto aligned = [&](const void* data, std::int64_t stride) {
    return reinterpret_cast<std::uintptr_t>(data) % (out.float32 ? 16 : 8) == 0 && stride % 4 == 0;
  };
  return out.channels % 4 == 0 && aligned(out.y, out.y_stride) && aligned(out.operand, out.operand_stride);
}

/// `origin` is the place of the lane's first accumulator. It consumes the tile, and leaves out
/// `Output::row_scales`.
template <class T>
__device__ void finish_token_major(const Output& out, bool vectors, TokenMajorTile& tile, Place origin) {
  if (vectors && !out.float32) {
    if (out.combine == Combine::none) return finish_vectors<T, Combine::none>(out, tile, origin);
    if (out.combine == Combine::residual) return finish_vectors<T, Combine::residual>(out, tile, origin);
    if (out.combine == Combine::swiglu) return finish_vectors<T, Combine::swiglu>(out, tile, origin);
  } else if (vectors) {
    if (out.combine == Combine::none) return finish_vectors<float, Combine::none>(out, tile, origin);
    if (out.combine == Combine::residual) return finish_vectors<float, Combine::residual>(out, tile, origin);
  }

  // The rare forms are a loop, as in `finish_linear`.
#pragma unroll 1
  for (int panel = 0; panel < tile.kPanels; ++panel, origin.channel += 16) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Place place{origin.token, origin.channel + 2 * i};
      const PairEpilogue<ElementAccess<T>> epilogue{
          {out, place}, {out, place.channel}, out.combine, out.gating};
#pragma unroll
      for (int row = 0; row < tile.kRows; ++row) {
        const int token = tile.token(row);
        if (place.channel < out.channels && place.token + token < out.tokens)
          epilogue.store(token, epilogue.compute(tile.pair(0, row, i), epilogue.fetch(token)));
      }
    }
#pragma unroll
    for (auto& half : tile.halves) {
#pragma unroll
      for (int i = 0; i + 8 < tile.kPanels * 8; ++i) half[i] = half[i + 8];
    }
  }
}

}  // namespace halfbyte::cuda
