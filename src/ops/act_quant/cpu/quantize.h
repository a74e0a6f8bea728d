// Rows of x into `ActivationCodes`.
#pragma once

#include "ops/act_quant/cpu/numbers.h"

namespace halfbyte::cpu {
namespace {

/// The rows that are read together.
inline constexpr int kBatchRows = 8;

/// Of 4-bit codes. Rows are padded to it.
inline constexpr int kLargestGroup = 64;

/// Up to `kBatchRows` rows of x, and what becomes of them.
struct RowBatch {
  const ActivationQuantizer& quantizer;
  TensorView x;
  ActivationCodes out;
  TensorView norm_weight;
  float norm_epsilon = 0;

  AdaptiveNorm adaptive_norm;  ///< Of the whole call, of whose rows x starts at `first_row`.
  std::int64_t first_row = 0;
  std::int64_t call_rows = 0;
};

/// For rows of x with so many columns.
inline std::int64_t batch_scratch_floats(std::int64_t columns) {
  return (kBatchRows + 1) * (round_up(columns, 128) + 16);
}

inline ActivationCodes rows_of(const ActivationCodes& codes, std::int64_t first, std::int64_t count) {
  return {codes.type, codes.codes.slice(0, first, count), codes.scales.slice(0, first, count),
          codes.low_rank ? codes.low_rank.slice(0, first, count) : TensorView()};
}

/// Calls `body(first, count, scratch)` for batches that cover `rows` rows of `columns` values.
template <class Body>
void for_each_batch(std::int64_t rows, std::int64_t columns, std::int64_t rank, const Body& body) {
  const std::int64_t cycles = kBatchRows * columns * (2 + rank / 8);
  parallel_for(ceil_div(rows, kBatchRows), cycles, [&](std::int64_t begin, std::int64_t end) {
    thread_local Scratch memory;
    auto* scratch = memory.get<float>(batch_scratch_floats(columns));
    for (std::int64_t first = begin * kBatchRows; first < end * kBatchRows; first += kBatchRows) {
      body(first, std::min<std::int64_t>(kBatchRows, rows - first), scratch);
    }
  });
}

/// A batch in float32. Its rows are padded with zeros, and one more row follows as working space.
struct BatchRows {
  float* operator[](std::int64_t row) const { return data + row * stride; }

  float* data;
  std::int64_t stride;
  std::int64_t count;
  std::int64_t width;
  std::int64_t padded;
};

/// Writes rows * down^T. Lanes are columns here, since `down` may be anybody's tensor.
inline void project_down(const BatchRows& rows, const TensorView& down, float* out) {
  constexpr int kColumns = 512;
  constexpr int kRows = 4;
  constexpr int kRanks = 3;
  static_assert(kBatchRows % kRows == 0);
  const std::int64_t rank = down.shape[0];
  std::memset(rows[rows.count], 0, (round_up(rows.count, kRows) - rows.count) * rows.stride * sizeof(float));
  std::memset(out, 0, rows.count * rank * sizeof(float));
  alignas(kLineBytes) float weights[kRanks][kColumns];
  for (std::int64_t first = 0; first < rows.width; first += kColumns) {
    const std::int64_t columns = std::min<std::int64_t>(kColumns, rows.width - first);
    for (std::int64_t r = 0; r < rank; r += kRanks) {
      for (int j = 0; j < kRanks; ++j) {
        read_row(down, (r + j) * down.strides[0] + first, r + j < rank ? columns : 0, weights[j],
                 round_up(columns, kLanes));
      }
      for (std::int64_t m = 0; m < rows.count; m += kRows) {
        Floats sums[kRows][kRanks] = {};
        for (std::int64_t k = 0; k < columns; k += kLanes) {
          HALFBYTE_UNROLL
          for (int i = 0; i < kRows; ++i) {
            const auto x = load<Floats>(rows[m + i] + first + k);
            HALFBYTE_UNROLL
            for (int j = 0; j < kRanks; ++j)
              sums[i][j] = multiply_add(x, load<Floats>(weights[j] + k), sums[i][j]);
          }
        }
        HALFBYTE_UNROLL
        for (int i = 0; i < kRows; ++i) {
          HALFBYTE_UNROLL
          for (int j = 0; j < kRanks; ++j) {
            if (m + i < rows.count && r + j < rank) out[(m + i) * rank + r + j] += sum_of_lanes(sums[i][j]);
          }
        }
      }
    }
  }
}

inline void smooth_row(float* row, const BatchRows& rows, const ActivationQuantizer& quantizer) {
  const DType dtype = quantizer.dtype;
  const std::int64_t factors = quantizer.smooth.elements();
  for (std::int64_t k = 0; k < rows.width; k += kLanes) {
    const Floats smooth =
        factors > 0 ? load_within(quantizer.smooth.data, DType::float32, k, factors, 1) : broadcast(1);
    const Floats shifted = load<Floats>(row + k) + quantizer.shift;
    store(row + k, quantizer.type == CodeType::e4m3 ? shifted * (1.0F / smooth)
                                                    : rounded_to(dtype, rounded_to(dtype, shifted) / smooth));
  }
  for (std::int64_t k = rows.width; k < rows.padded; ++k) row[k] = 0;
}

/// Row m of the batch, which is padded with zeros and stays so.
inline void apply_adaptive_norm(const RowBatch& batch, std::int64_t m, float* row) {
  const AdaptiveNorm& norm = batch.adaptive_norm;
  const std::int64_t width = batch.x.shape[1];
  const DType dtype = batch.x.dtype;
  Floats sums{};
  for (std::int64_t k = 0; k < width; k += kLanes) sums += load<Floats>(row + k);
  const float mean = sum_of_lanes(sums) / static_cast<float>(width);
  Floats squares{};
  for (std::int64_t k = 0; k < width; k += kLanes) {
    const Floats centred = load_within(row, DType::float32, k, width, mean) - mean;
    squares = multiply_add(centred, centred, squares);
    store(row + k, centred);
  }
  const float factor = 1 / std::sqrt(sum_of_lanes(squares) / static_cast<float>(width) + norm.epsilon);

  const std::int64_t item = (batch.first_row + m) / (batch.call_rows / norm.scale.shape[0]);
  const auto of_item = [&](const TensorView& matrix, std::int64_t k) {
    const std::int64_t first = item * matrix.strides[0];
    return load_within(matrix.data, dtype, first + k, first + width, 0);
  };
  for (std::int64_t k = 0; k < width; k += kLanes) {
    const Floats normed = rounded_to(dtype, load<Floats>(row + k) * factor);
    store(row + k, rounded_to(dtype, multiply_add(normed, of_item(norm.scale, k), of_item(norm.shift, k))));
  }
}

/// Writes the batch's down projection, and returns the values u that its codes are made from.
inline BatchRows read_batch(const RowBatch& batch, float* scratch) {
  const ActivationQuantizer& quantizer = batch.quantizer;
  const std::int64_t columns = batch.x.shape[1];
  const std::int64_t width = quantizer.glu ? columns / 2 : columns;
  const BatchRows rows{scratch, batch_scratch_floats(columns) / (kBatchRows + 1), batch.x.shape[0], width,
                       round_up(width, kLargestGroup)};
  for (std::int64_t m = 0; m < rows.count; ++m) {
    float* row = rows[m];
    read_row(batch.x, m * batch.x.strides[0], columns, row, round_up(columns, 2 * kLanes));
    if (batch.norm_weight)
      rms_norm(row, width, static_cast<const float*>(batch.norm_weight.data), batch.norm_epsilon);
    if (batch.adaptive_norm.scale) apply_adaptive_norm(batch, m, row);
    for (std::int64_t k = 0; quantizer.glu && k < width; k += kLanes) {
      const Pairs pairs(row + 2 * k);
      store(row + k, rounded_to(quantizer.dtype, pairs.even * rounded_to(quantizer.dtype, gelu(pairs.odd))));
    }
  }
  if (quantizer.down && batch.out.low_rank)
    project_down(rows, quantizer.down, static_cast<float*>(batch.out.low_rank.data));
  for (std::int64_t m = 0; m < rows.count; ++m) smooth_row(rows[m], rows, quantizer);
  return rows;
}

/// Infinite if any value is not finite.
HALFBYTE_INLINE float largest_magnitude(const float* values, int count) {
  Floats largest{};
  for (int k = 0; k < count; k += kLanes) {
    const auto magnitudes = Floats(load<Words>(values + k) & 0x7FFFFFFF);
    largest = larger(largest, magnitudes < kInfinity ? magnitudes : broadcast(kInfinity));
  }
  return largest_lane(largest);
}

/// Writes a byte for each of `count` values, which are whole vectors, and returns their scale.
template <CodeType kType>
HALFBYTE_INLINE float quantize_group(const float* u, int count, const ActivationQuantizer& quantizer,
                                     std::int8_t* codes) {
  constexpr bool kInt8 = kType == CodeType::int8;
  constexpr bool kMinifloat = kType == CodeType::e2m1 || kType == CodeType::e4m3;
  constexpr int kHighest = kInt8 ? 127 : (kType == CodeType::uint4 ? 15 : 7);
  constexpr int kLowest = kType == CodeType::uint4 ? 0 : -kHighest - 1;
  const float levels = kMinifloat ? Minifloat<kType>::kLargest : (kInt8 ? quantizer.int8.levels : kHighest);
  const float a = largest_magnitude(u, count);
  float s = kInt8 || quantizer.by_reciprocal ? a / levels : a * (1 / levels);
  if (kInt8 && quantizer.int8.scale != 0) s = quantizer.int8.scale;
  if (s < std::numeric_limits<float>::min()) {
    std::memset(codes, 0, count);
    return 0;
  }

  if constexpr (kType == CodeType::e4m3) {
    for (int k = 0; k < count; k += kLanes)
      store_bytes(codes + k, Minifloat<kType>::codes(load<Floats>(u + k) * (1 / s)));
    return s;
  } else if constexpr (kType == CodeType::e2m1) {
    s = std::min(s, kLargestE4m3);
    for (int k = 0; k < count; k += kLanes)
      store_bytes(codes + k, Minifloat<kType>::codes(load<Floats>(u + k) / s));
    return a == kInfinity ? a : from_e4m3(to_e4m3(s));
  } else {
    const DType dtype = quantizer.dtype;
    const int zero = quantizer.int8.zero;
    float reciprocal = 0;
    if (quantizer.by_reciprocal) reciprocal = round_to_dtype(levels / a, dtype);
    if (reciprocal == kInfinity) reciprocal = levels / a;
    for (int k = 0; k < count; k += kLanes) {
      const auto values = load<Floats>(u + k);
      const Floats steps = reciprocal != 0 ? rounded_to(dtype, values * reciprocal) : values / s;
      store_bytes(codes + k, round_to_ints(clamped(steps, kLowest - zero, kHighest - zero)) + zero);
    }
    return round_to_dtype(s, dtype);
  }
}

template <CodeType kType>
void quantize_batch_as(const RowBatch& batch, const BatchRows& rows) {
  const ActivationCodes& out = batch.out;
  const auto group = static_cast<int>(group_size_of(kType, rows.padded));
  const std::int64_t row_bytes = out.codes.shape[1];
  auto* bytes = reinterpret_cast<std::int8_t*>(rows[kBatchRows]);
  for (std::int64_t m = 0; m < rows.count; ++m) {
    float* scales = static_cast<float*>(out.scales.data) + m * out.scales.shape[1];
    for (std::int64_t k = 0; k < rows.width; k += group)
      *scales++ = quantize_group<kType>(rows[m] + k, group, batch.quantizer, bytes + k);
    std::uint8_t* codes = static_cast<std::uint8_t*>(out.codes.data) + m * row_bytes;
    if constexpr (bits_of(kType) == 8) {
      std::memcpy(codes, bytes, row_bytes);
    } else {
      for (std::int64_t i = 0; i < row_bytes; ++i)
        codes[i] = (bytes[2 * i] & 15) | (bytes[2 * i + 1] & 15) << 4;
    }
  }
}

inline void quantize_batch(const RowBatch& batch, float* scratch) {
  const BatchRows rows = read_batch(batch, scratch);
  switch (batch.quantizer.type) {
    case CodeType::int4:
      return quantize_batch_as<CodeType::int4>(batch, rows);
    case CodeType::uint4:
      return quantize_batch_as<CodeType::uint4>(batch, rows);
    case CodeType::e2m1:
      return quantize_batch_as<CodeType::e2m1>(batch, rows);
    case CodeType::int8:
      return quantize_batch_as<CodeType::int8>(batch, rows);
    case CodeType::e4m3:
      return quantize_batch_as<CodeType::e4m3>(batch, rows);
  }
}

}  // namespace
}  // namespace halfbyte::cpu
