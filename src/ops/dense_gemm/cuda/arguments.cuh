// What the kernels of `rwkv::products` share: their arguments, the slow way to read, and the epilogue.
#pragma once

#include "device/cuda/float_rows.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/ptx/cp_async.cuh"
#include "ops/dense_gemm/cuda/kernels.h"

namespace halfbyte::cuda {

__device__ inline Vec4 activate(Nonlinearity activation, Vec4 values) {
  if (activation == Nonlinearity::none) return values;
  // tanh(x) = 2 sigmoid(2x) - 1
  const float scale = activation == Nonlinearity::tanh ? 2 : 1;
#pragma unroll
  for (float& value : values.at) value = fmaf(scale, sigmoid(scale * value), 1 - scale);
  return values;
}

struct DenseGemm {
  DenseGemm() = default;
  explicit DenseGemm(const rwkv::Product& product)
      : x(product.x),
        weight(product.weight),
        y(product.y),
        value(product.value),
        first_value(product.first_value),
        gate_bias(product.gate_bias),
        before(product.before),
        after(product.after),
        whole_x(x.in_units_of(8)),
        whole_weight(weight.in_units_of(8)),
        whole_epilogue(y.in_units_of(4) && value.in_units_of(4) && first_value.in_units_of(4) &&
                       gate_bias.in_units_of(4)) {}

  /// Whether 16-byte copies are all that the operands need.
  bool plain() const { return whole_x && whole_weight && before == Nonlinearity::none; }

  /// Turns four sums into y. `column` is a multiple of 4 and within the matrix.
  __device__ void finish(int row, int column, const Vec4& sums) const {
    if (whole_epilogue) return store<true>(row, column, sums, fetch<true>(row, column));
    store<false>(row, column, sums, fetch<false>(row, column));
  }

  /// Asks for what `finish_rows` will read.
  __device__ void prefetch_rows(int first_row, int rows, int column) const {
    for (int i = lane_index() % 8; value && column < y.width && i < rows; i += 8) {
      ptx::prefetch_l2(value.address(first_row + i, column));
      ptx::prefetch_l2(first_value.address(first_row + i, column));
    }
  }

  /// `sums(i)` points to the four sums of row `first_row + i`. A batch's reads are in flight together.
  template <class Sums>
  __device__ void finish_rows(int first_row, int rows, int column, Sums sums) const {
    constexpr int kBatch = 4;
    const auto vec4 = [&](int i) { return as_vec4(*reinterpret_cast<const float4*>(sums(i))); };
    if (column >= y.width) return;
    int done = 0;
#pragma unroll 1
    for (; whole_epilogue && done + kBatch <= rows; done += kBatch) {
      Residual residuals[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) residuals[i] = fetch<true>(first_row + done + i, column);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        store<true>(first_row + done + i, column, vec4(done + i), residuals[i]);
    }
#pragma unroll 1
    for (; done < rows; ++done) finish(first_row + done, column, vec4(done));
  }

  struct Residual {
    uint4 own;
    uint4 first;
    uint4 bias;
  };

  template <bool kWhole>
  __device__ Residual fetch(int row, int column) const {
    if (!value) return {};
    return {value.fetch<kWhole>(row, column), first_value.fetch<kWhole>(row, column),
            gate_bias.fetch<kWhole>(0, column)};
  }

  template <bool kWhole>
  __device__ void store(int row, int column, const Vec4& sums, const Residual& residual) const {
    Vec4 result = activate(after, sums);
    if (value) {
      const Vec4 own = to_vec4(residual.own, value.dtype);
      const Vec4 first = to_vec4(residual.first, first_value.dtype);
      const Vec4 bias = to_vec4(residual.bias, gate_bias.dtype);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        result.at[i] = fmaf(first.at[i] - own.at[i], sigmoid(bias.at[i] + result.at[i]), own.at[i]);
      }
    }
    y.store<kWhole>(row, column, result);
  }

  FloatRows x;
  FloatRows weight;
  FloatRows y;
  FloatRows value;
  FloatRows first_value;
  FloatRows gate_bias;
  Nonlinearity before;
  Nonlinearity after;
  bool whole_x;
  bool whole_weight;
  bool whole_epilogue;
};

/// The products of a call, each with a range of the grid's blocks.
struct DenseGemms {
  /// `blocks_of` gives a GEMM's blocks for one tile of rows.
  template <class Function>
  DenseGemms(const rwkv::ProductsCall& call, Function blocks_of)
      : rows(static_cast<int>(call.products[0].x.shape[0])), constant_weights(call.constant_weights) {
    for (int i = 0; i < rwkv::kMaxProducts; ++i) {
      if (i < call.count) products[i] = DenseGemm(call.products[i]);
      first_blocks[i + 1] = first_blocks[i] + (i < call.count ? blocks_of(products[i]) : 0);
      plain = plain && (i >= call.count || products[i].plain());
    }
  }

  struct Share {
    const DenseGemm& product;
    int index;
    int column_tile;
    int row_tile;
  };

  /// Blocks that read the same rows of x follow each other.
  __device__ Share share(int tile) const {
    const int block = tile % first_blocks[rwkv::kMaxProducts];
    int i = 0;
    while (block >= first_blocks[i + 1]) ++i;
    return {products[i], i, block - first_blocks[i], tile / first_blocks[rwkv::kMaxProducts]};
  }

  dim3 blocks(int tile_rows) const {
    return dim3(ceil_div(rows, tile_rows) * first_blocks[rwkv::kMaxProducts]);
  }

  DenseGemm products[rwkv::kMaxProducts] = {};
  int first_blocks[rwkv::kMaxProducts + 1] = {};
  int rows;
  bool constant_weights;
  bool plain = true;
};

/// Eight 16-bit values of a matrix that may be ragged or misaligned, after an activation. Past the width they
/// are finite.
__device__ inline uint4 fetch_eight(const FloatRows& matrix, bool whole, std::int64_t row, int column,
                                    Nonlinearity activation = Nonlinearity::none) {
  uint4 low;
  uint4 high;
  if (whole) {
    low = *matrix.vector<uint4>(row, column);
    high = make_uint4(low.z, low.w, 0, 0);
  } else {
    low = matrix.fetch<false>(row, column);
    high = matrix.fetch<false>(row, column + 4);
  }
  if (activation != Nonlinearity::none) {
    low = to_bits(activate(activation, to_vec4(low, matrix.dtype)), matrix.dtype);
    high = to_bits(activate(activation, to_vec4(high, matrix.dtype)), matrix.dtype);
  }
  return make_uint4(low.x, low.y, high.x, high.y);
}

}  // namespace halfbyte::cuda
