// GEMMs with dense weights that are read where they lie, in either order. Packing them into panels at each
// call would move them three times.
#include "ops/dense_gemm/dense_gemm.h"
#include <array>
#include "core/arithmetic.h"

// What follows is compiled for one instruction set.
#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

inline constexpr int kDenseTileRows = 3;
inline constexpr int kDenseTileChannels = 64;

/// A part of a `rwkv::Product`. The edge of the matrix may cut its channels short.
struct DenseTile {
  const float* x;  ///< The tile's rows after `before`, each padded with zeros.
  std::int64_t first_row;
  int rows;
  std::int64_t first_channel;
};

/// Vectors of sums for each row: with `kDenseTileRows` rows they fit 16 registers.
inline constexpr int kDenseVectors = 4;
using DenseSums = float[kDenseTileRows][kDenseTileChannels];

inline void activate(Nonlinearity activation, float* values, std::int64_t count) {
  if (activation == Nonlinearity::none) return;
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const auto x = load<Floats>(values + i);
    store(values + i, activation == Nonlinearity::tanh ? 2.0F * sigmoid(x + x) - 1.0F : sigmoid(x));
  }
}

inline void prepare_dense_input(const rwkv::Product& product, std::int64_t row, float* to) {
  const std::int64_t inputs = product.x.shape[1];
  // The padding meets weights of 0, so what the activation makes of it does not matter.
  read_row(product.x, row * product.x.strides[0], inputs, to, round_up(inputs, kRowPadding));
  activate(product.before, to, inputs);
}

/// Weights [N, K]: a vector runs along K, and its lanes are added at the end.
template <DType kDType, int kRows>
void sum_out_in(const TensorView& weight, const float* x, std::int64_t first, int channels,
                float (*sums)[kDenseTileChannels]) {
  const std::int64_t inputs = weight.shape[1];
  const std::int64_t pitch = round_up(inputs, kRowPadding);
  for (int channel = 0; channel < channels; channel += kDenseVectors) {
    std::int64_t starts[kDenseVectors];
    for (int c = 0; c < kDenseVectors; ++c) {
      starts[c] = (first + std::min(channel + c, channels - 1)) * weight.strides[0];
    }
    Floats dots[kRows][kDenseVectors] = {};
    std::int64_t k = 0;
    for (; k + kLanes <= inputs; k += kLanes) {
      HALFBYTE_UNROLL
      for (int c = 0; c < kDenseVectors; ++c) {
        const Floats w = load_floats(weight.data, kDType, starts[c] + k);
        HALFBYTE_UNROLL
        for (int r = 0; r < kRows; ++r)
          dots[r][c] = multiply_add(w, load<Floats>(x + r * pitch + k), dots[r][c]);
      }
    }
    HALFBYTE_UNROLL
    for (int i = 0; i < kRows * kDenseVectors; ++i) {
      sums[i / kDenseVectors][channel + i % kDenseVectors] =
          sum_of_lanes(dots[i / kDenseVectors][i % kDenseVectors]);
    }
    for (int c = 0; c < kDenseVectors && k < inputs; ++c) {
      const Floats w = load_tail(weight.data, kDType, starts[c] + k, inputs - k);
      for (int r = 0; r < kRows; ++r)
        sums[r][channel + c] += sum_of_lanes(w * load<Floats>(x + r * pitch + k));
    }
  }
}

/// Weights [K, N]: a vector runs along N.
template <DType kDType, int kRows>
void sum_in_out(const TensorView& weight, const float* x, std::int64_t first, int channels,
                float (*sums)[kDenseTileChannels]) {
  const std::int64_t inputs = weight.shape[0];
  const std::int64_t pitch = round_up(inputs, kRowPadding);
  int channel = 0;
  for (; channel + kDenseVectors * kLanes <= channels; channel += kDenseVectors * kLanes) {
    Floats parts[kRows][kDenseVectors] = {};
    for (std::int64_t k = 0; k < inputs; ++k) {
      HALFBYTE_UNROLL
      for (int c = 0; c < kDenseVectors; ++c) {
        const Floats w =
            load_floats(weight.data, kDType, k * weight.strides[0] + first + channel + c * kLanes);
        HALFBYTE_UNROLL
        for (int r = 0; r < kRows; ++r)
          parts[r][c] = multiply_add(w, broadcast(x[r * pitch + k]), parts[r][c]);
      }
    }
    HALFBYTE_UNROLL
    for (int i = 0; i < kRows * kDenseVectors; ++i) {
      store(&sums[i / kDenseVectors][channel + i % kDenseVectors * kLanes],
            parts[i / kDenseVectors][i % kDenseVectors]);
    }
  }
  for (; channel < channels; channel += kLanes) {
    for (int r = 0; r < kRows; ++r) {
      Floats part{};
      for (std::int64_t k = 0; k < inputs; ++k) {
        part = multiply_add(load_some(weight, k * weight.strides[0] + first + channel, channels - channel),
                            broadcast(x[r * pitch + k]), part);
      }
      store(&sums[r][channel], part);
    }
  }
}

template <DType kDType>
void sum_dense_tile(const rwkv::Product& product, rwkv::WeightOrder order, const DenseTile& tile,
                    int channels, DenseSums& sums) {
  const bool out_in = order == rwkv::WeightOrder::out_in;
  if (tile.rows == kDenseTileRows) {
    const auto sum = out_in ? sum_out_in<kDType, kDenseTileRows> : sum_in_out<kDType, kDenseTileRows>;
    return sum(product.weight, tile.x, tile.first_channel, channels, sums);
  }
  const auto sum = out_in ? sum_out_in<kDType, 1> : sum_in_out<kDType, 1>;
  for (int r = 0; r < tile.rows; ++r) {
    sum(product.weight, tile.x + r * round_up(product.x.shape[1], kRowPadding), tile.first_channel, channels,
        sums + r);
  }
}

inline void multiply_dense_tile(const rwkv::Product& product, rwkv::WeightOrder order,
                                const DenseTile& tile) {
  const auto channels =
      static_cast<int>(std::min<std::int64_t>(kDenseTileChannels, product.y.shape[1] - tile.first_channel));
  DenseSums sums = {};
  const DType dtype = product.weight.dtype;
  (dtype == DType::float32   ? sum_dense_tile<DType::float32>
   : dtype == DType::float16 ? sum_dense_tile<DType::float16>
                             : sum_dense_tile<DType::bfloat16>)(product, order, tile, channels, sums);
  for (int r = 0; r < tile.rows; ++r) {
    const auto start = [&](const TensorView& matrix) {
      return (tile.first_row + r) * matrix.strides[0] + tile.first_channel;
    };
    activate(product.after, sums[r], channels);
    for (int c = 0; product.value && c < channels; c += kLanes) {
      const Floats bias = load_some(product.gate_bias, tile.first_channel + c, channels - c);
      const Floats value = load_some(product.value, start(product.value) + c, channels - c);
      const Floats first = load_some(product.first_value, start(product.first_value) + c, channels - c);
      store(&sums[r][c], multiply_add(first - value, sigmoid(bias + load<Floats>(&sums[r][c])), value));
    }
    write_row(product.y, start(product.y), channels, sums[r]);
  }
}

/// Rows that are prepared together, and then share each fetch of the weights.
constexpr std::int64_t kSlabRows = 16 * kDenseTileRows;

void multiply_slab(const rwkv::ProductsCall& call, std::int64_t first_row, std::int64_t rows) {
  // Where each GEMM starts, among the floats of a prepared row and among the blocks of channels.
  std::array<std::int64_t, rwkv::kMaxProducts + 1> inputs{};
  std::array<std::int64_t, rwkv::kMaxProducts + 1> blocks{};
  for (int i = 0; i < call.count; ++i) {
    inputs[i + 1] = inputs[i] + round_up(call.products[i].x.shape[1], kRowPadding);
    blocks[i + 1] = blocks[i] + ceil_div(call.products[i].y.shape[1], kDenseTileChannels);
  }
  thread_local Scratch memory;
  auto* slab = memory.get<float>(rows * inputs[call.count]);
  const auto input_row = [&](int i, std::int64_t row) {
    return slab + inputs[i] * rows + row * (inputs[i + 1] - inputs[i]);
  };
  parallel_for(rows, inputs[call.count] / 2, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      for (int i = 0; i < call.count; ++i) {
        prepare_dense_input(call.products[i], first_row + row, input_row(i, row));
      }
    }
  });

  const std::int64_t tiles = ceil_div(rows, kDenseTileRows);
  const std::int64_t cycles = 16 * inputs[call.count] / call.count + 500;
  parallel_for(blocks[call.count] * tiles, cycles, [&](std::int64_t begin, std::int64_t end) {
    int i = 0;
    for (std::int64_t item = begin; item < end; ++item) {
      while (item / tiles >= blocks[i + 1]) ++i;
      const std::int64_t row = item % tiles * kDenseTileRows;
      multiply_dense_tile(call.products[i], call.order,
                          {input_row(i, row), first_row + row,
                           static_cast<int>(std::min<std::int64_t>(rows - row, kDenseTileRows)),
                           (item / tiles - blocks[i]) * kDenseTileChannels});
    }
  });
}

}  // namespace

void HALFBYTE_ISA::products(const rwkv::ProductsCall& call) {
  const std::int64_t rows = call.products[0].x.shape[0];
  for (std::int64_t first = 0; first < rows; first += kSlabRows) {
    multiply_slab(call, first, std::min(kSlabRows, rows - first));
  }
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
