#include "quantize/kernels.h"

// What follows is compiled for one instruction set.
#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

// The accumulators of a product are kTileRows x kVectors registers. A panel of b stays in the first cache
// while a block of a's rows passes it.
constexpr int kVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileColumns = kVectors * kLanes;
constexpr int kTileRows = 6;
constexpr int kBlockTiles = 32;
constexpr int kDepth = 128;

template <class T = float>
HALFBYTE_INLINE T* row_of(const TensorView& matrix, std::int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.strides[0];
}

/// Up to kTileColumns floats, and zeros after them.
struct Strip {
  Floats at[kVectors]{};

  HALFBYTE_INLINE void read(const float* from, std::int64_t count) {
    if (count < kTileColumns) {
      *this = {};
      std::memcpy(at, from, count * sizeof(float));
      return;
    }
    HALFBYTE_UNROLL
    for (int v = 0; v < kVectors; ++v) at[v] = load<Floats>(from + v * kLanes);
  }

  HALFBYTE_INLINE void write(float* to, std::int64_t count) const {
    if (count < kTileColumns) {
      std::memcpy(to, at, count * sizeof(float));
      return;
    }
    HALFBYTE_UNROLL
    for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, at[v]);
  }
};

/// Reads `count` elements of the result's row, from column `first`, as they are before the factors.
void read_source(const MatrixCopyCall& call, const TensorView& from, std::int64_t row, std::int64_t first,
                 std::int64_t count, float* values) {
  const std::int64_t i = call.rows ? static_cast<const std::int32_t*>(call.rows.data)[row] : row;
  if (!call.columns && !call.mirrored && from.strides[1] == 1)
    return read_row(from, i * from.strides[0] + first, count, values, count);
  for (std::int64_t c = first; c < first + count; ++c) {
    const std::int64_t j = call.columns ? static_cast<const std::int32_t*>(call.columns.data)[c] : c;
    const bool swap = call.mirrored && j < i;
    values[c - first] = load_float(from.data, from.dtype,
                                   (swap ? j : i) * from.strides[0] + (swap ? i : j) * from.strides[1]);
  }
}

/// Short pieces of a few rows at a time keep a transposition within the cache.
constexpr std::int64_t kCopyRows = 16;
constexpr std::int64_t kCopyColumns = 256;

void copy_rows(const MatrixCopyCall& call, std::int64_t first_row) {
  const TensorView& to = call.to;
  float values[kCopyColumns];
  float others[kCopyColumns];
  for (std::int64_t first = 0; first < to.shape[1]; first += kCopyColumns) {
    const std::int64_t count = std::min(kCopyColumns, to.shape[1] - first);
    for (std::int64_t row = first_row; row < std::min(first_row + kCopyRows, to.shape[0]); ++row) {
      read_source(call, call.from, row, first, count, values);
      if (call.minus) {
        read_source(call, call.minus, row, first, count, others);
        for (std::int64_t j = 0; j < count; ++j) values[j] -= others[j];
      }
      if (call.row_factors) {
        const float factor = static_cast<const float*>(call.row_factors.data)[row];
        for (std::int64_t j = 0; j < count; ++j) values[j] *= factor;
      }
      if (call.column_factors) {
        const float* factors = static_cast<const float*>(call.column_factors.data) + first;
        for (std::int64_t j = 0; j < count; ++j) values[j] *= factors[j];
      }
      if (call.squared_relu) {
        for (std::int64_t j = 0; j < count; ++j) values[j] *= values[j] > 0 ? values[j] : 0;
      }
      if (to.dtype == DType::uint8) {
        std::uint8_t* bytes = row_of<std::uint8_t>(to, row) + first;
        for (std::int64_t j = 0; j < count; ++j) bytes[j] = static_cast<std::uint8_t>(values[j]);
      } else {
        write_row(to, row * to.strides[0] + first, count, values);
      }
    }
  }
}

/// `depth` columns of a from `first`, as tiles [depth, kTileRows].
void pack_rows(const MatrixProductCall& call, std::int64_t block, std::int64_t first, std::int64_t depth,
               float* tiles) {
  const TensorView& a = call.a;
  const std::int64_t end = std::min<std::int64_t>((block + 1) * kBlockTiles, ceil_div(a.shape[0], kTileRows));
  for (std::int64_t tile = block * kBlockTiles; tile < end; ++tile) {
    for (std::int64_t i = 0; i < kTileRows; ++i) {
      const float* from = row_of(a, std::min(tile * kTileRows + i, a.shape[0] - 1)) + first * a.strides[1];
      for (std::int64_t k = 0; k < depth; ++k)
        tiles[(tile * depth + k) * kTileRows + i] = from[k * a.strides[1]] * call.factor;
    }
  }
}

HALFBYTE_INLINE void multiply_tile(const float* tile, const Strip* panel, std::int64_t depth,
                                   const TensorView& c, std::int64_t row, std::int64_t column) {
  Floats sums[kTileRows][kVectors]{};
  for (std::int64_t k = 0; k < depth; ++k) {
    HALFBYTE_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      const Floats value = broadcast(tile[k * kTileRows + i]);
      HALFBYTE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[i][v] = multiply_add(value, panel[k].at[v], sums[i][v]);
    }
  }
  HALFBYTE_UNROLL
  for (int i = 0; i < kTileRows; ++i) {
    if (row + i >= c.shape[0]) break;
    Strip strip;
    strip.read(row_of(c, row + i) + column, c.shape[1] - column);
    HALFBYTE_UNROLL
    for (int v = 0; v < kVectors; ++v) strip.at[v] += sums[i][v];
    strip.write(row_of(c, row + i) + column, c.shape[1] - column);
  }
}

void multiply_panel(const MatrixProductCall& call, const float* tiles, std::int64_t column,
                    std::int64_t first, std::int64_t depth, std::int64_t first_row, std::int64_t end_row) {
  if (call.upper) end_row = std::min(end_row, column + kTileColumns);
  if (first_row >= end_row) return;
  Strip panel[kDepth];
  for (std::int64_t k = 0; k < depth; ++k)
    panel[k].read(row_of(call.b, first + k) + column, call.b.shape[1] - column);
  for (std::int64_t row = first_row; row < end_row; row += kTileRows)
    multiply_tile(tiles + row * depth, panel, depth, call.c, row, column);
}

float row_squares(const TensorView& x, std::int64_t row) {
  Floats sums{};
  for (std::int64_t j = 0; j < x.shape[1]; j += kLanes) {
    const Floats values = load_some(x, row * x.strides[0] + j, x.shape[1] - j);
    sums = multiply_add(values, values, sums);
  }
  return sum_of_lanes(sums);
}

HALFBYTE_INLINE void round_strip(const SubstitutionCall& call, std::int64_t k, std::int64_t column,
                                 Strip& x) {
  const std::int64_t count = call.x.shape[1] - column;
  const std::int32_t group = static_cast<const std::int32_t*>(call.groups.data)[k];
  const float factor = static_cast<const float*>(call.factors.data)[k];
  Strip weights;
  Strip scales;
  Strip zeros;
  weights.read(row_of(call.weights, k) + column, count);
  scales.read(row_of(call.scales, group) + column, count);
  zeros.read(row_of(call.zeros, group) + column, count);
  HALFBYTE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Floats step = scales.at[v] / factor;
    const Floats level = ((weights.at[v] + x.at[v]) / step + kRounder) - kRounder;
    const Floats code = -larger(broadcast(-call.top), -larger(Floats{}, level + zeros.at[v]));
    x.at[v] = (code - zeros.at[v]) * step - weights.at[v];
    weights.at[v] = code;
  }
  weights.write(row_of(call.weights, k) + column, count);
}

/// `triangle` is a contiguous copy, whose rows and columns are in the order of the steps.
void substitute_strip(const SubstitutionCall& call, const float* triangle, std::int64_t column) {
  const std::int64_t rows = call.x.shape[0];
  Strip solved[SubstitutionCall::kMaxRows];
  for (std::int64_t step = 0; step < rows; ++step) {
    const std::int64_t k = call.upper ? rows - 1 - step : step;
    Strip x;
    x.read(row_of(call.x, k) + column, call.x.shape[1] - column);
    for (std::int64_t j = 0; j < step; ++j) {
      const Floats share = broadcast(-triangle[step * rows + j]);
      HALFBYTE_UNROLL
      for (int v = 0; v < kVectors; ++v) x.at[v] = multiply_add(share, solved[j].at[v], x.at[v]);
    }
    HALFBYTE_UNROLL
    for (Floats& values : x.at) values /= triangle[step * rows + step];
    if (call.weights) round_strip(call, k, column, x);
    solved[step] = x;
    x.write(row_of(call.x, k) + column, call.x.shape[1] - column);
  }
}

}  // namespace

void HALFBYTE_ISA::copy_matrix(const MatrixCopyCall& call) {
  for_each_row(ceil_div(call.to.shape[0], kCopyRows), kCopyRows * call.to.shape[1],
               [&](std::int64_t piece) { copy_rows(call, piece * kCopyRows); });
}

void HALFBYTE_ISA::add_product(const MatrixProductCall& call) {
  constexpr std::int64_t kBlockRows = std::int64_t{kBlockTiles} * kTileRows;
  constexpr std::int64_t kTaskRows = 4 * kBlockRows;
  const std::int64_t rows = call.c.shape[0];
  const std::int64_t panels = ceil_div(call.c.shape[1], kTileColumns);
  thread_local Scratch memory;
  auto* tiles = memory.get<float>(round_up(rows, kTileRows) * kDepth);
  for (std::int64_t first = 0; first < call.b.shape[0]; first += kDepth) {
    const std::int64_t depth = std::min<std::int64_t>(kDepth, call.b.shape[0] - first);
    for_each_row(ceil_div(rows, kBlockRows), 2 * kBlockRows * depth,
                 [&](std::int64_t block) { pack_rows(call, block, first, depth, tiles); });
    for_each_row(ceil_div(rows, kTaskRows) * panels, 2 * std::min(rows, kTaskRows) * depth,
                 [&](std::int64_t task) {
                   // Long and short panels of a triangle take turns.
                   const std::int64_t turn = task % panels;
                   const std::int64_t panel = turn % 2 == 0 ? turn / 2 : panels - 1 - turn / 2;
                   const std::int64_t row = task / panels * kTaskRows;
                   multiply_panel(call, tiles, panel * kTileColumns, first, depth, row,
                                  std::min(row + kTaskRows, rows));
                 });
  }
}

void HALFBYTE_ISA::sum_row_squares(const RowSquaresCall& call) {
  for_each_row(call.x.shape[0], call.x.shape[1],
               [&](std::int64_t row) { static_cast<float*>(call.out.data)[row] = row_squares(call.x, row); });
}

void HALFBYTE_ISA::substitute(const SubstitutionCall& call) {
  const std::int64_t rows = call.x.shape[0];
  const auto place = [&](std::int64_t step) { return call.upper ? rows - 1 - step : step; };
  float triangle[SubstitutionCall::kMaxRows * SubstitutionCall::kMaxRows];
  for (std::int64_t i = 0; i < rows; ++i) {
    for (std::int64_t j = 0; j <= i; ++j)
      triangle[i * rows + j] = row_of(call.triangle, place(i))[place(j) * call.triangle.strides[1]];
  }
  for_each_row(ceil_div(call.x.shape[1], kTileColumns), 4 * rows * rows,
               [&](std::int64_t strip) { substitute_strip(call, triangle, strip * kTileColumns); });
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
