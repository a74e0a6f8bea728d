// The kernels of SVDQuant and W8A8 layers, and their arguments. Each takes the 16-bit type of the call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/common/launch.h"
#include "cuda/common/output.h"
#include "cuda/scaled/layout.h"

namespace halfbyte::cuda::scaled {

/// Rows of floats. A vector is a matrix whose rows are all the same.
struct Matrix {
  void* data = nullptr;
  std::int64_t stride = 0;
  int width = 0;
  bool float32 = false;  ///< Otherwise it has the call's type.
  bool aligned = false;  ///< Every row starts on a multiple of 16 bytes.

  static Matrix of(const TensorView& tensor) {
    if (!tensor) return {};
    const std::int64_t stride = tensor.rank == 2 && tensor.shape[0] > 1 ? tensor.strides[0] : 0;
    const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
    return {tensor.data, stride, static_cast<int>(tensor.shape[tensor.rank - 1]),
            tensor.dtype == DType::float32, address % 16 == 0 && stride * size_of(tensor.dtype) % 16 == 0};
  }
};

/// `ActivationCodes`, with any stride. That of 4-bit codes and their address are multiples of 8.
struct Codes {
  CodeType type = CodeType::int4;
  std::uint8_t* data = nullptr;
  std::int64_t stride = 0;
  float* scales = nullptr;
  int width = 0;

  // Of 4-bit codes.
  HALFBYTE_HOST_DEVICE constexpr int group_shift() const { return type == CodeType::e2m1 ? 4 : 6; }
  HALFBYTE_HOST_DEVICE constexpr int groups() const { return ((width - 1) >> group_shift()) + 1; }
};

/// An `ActivationQuantizer`, without its down projection.
struct Quantizer {
  DType dtype = DType::float32;
  float shift = 0;
  Matrix smooth;
  Int8Inputs int8;
  bool by_reciprocal = false;
  bool glu = false;
  Codes out;
};

/// A down projection. Each slice of the columns gives a part of it, which `RankSum` adds in a fixed order.
struct Projection {
  Matrix down;
  int rank = 0;
  int rows = 0;
  float* parts = nullptr;  ///< [slices, rows, pitch()]

  HALFBYTE_HOST_DEVICE constexpr int pitch() const { return round_up(rank, 8); }
};

struct RankSum {
  const float* parts = nullptr;
  int slices = 0;
  int pitch = 0;
  int rank = 0;
  float* sums = nullptr;    ///< Optional: [rows, rank].
  void* operand = nullptr;  ///< Optional: the sums times `scales`, in 16 bits, [rows, padded_rank(rank)].
  std::array<float, LowRank::kMaxRank / LowRank::kRanksPerScale> scales{};
};

/// Reads x once for its down projection and, if the quantizer's output has a width, its 4-bit codes.
struct GroupPass {
  static constexpr int kSliceColumns = 512;

  Matrix x;
  int rows = 0;
  Quantizer quantizer;
  Projection projection;
  Matrix wide;  ///< Optional: gets the codes times their scales instead. As in `RowPass`.
};
void run(const Queue& queue, const GroupPass& pass, DType dtype);

// Each of the next three passes can also finish the down projection.

/// Turns x into the quantizer's 8-bit codes, or into (x + shift) / smooth if `wide` has data.
struct RowPass {
  Matrix x;
  int rows = 0;
  Quantizer quantizer;
  RankSum rank_sum;
  Matrix norm_weight;  ///< As in LinearCall. Only for an int8 quantizer that neither rounds nor smooths.
  float norm_epsilon = 0;
  Matrix wide;  ///< Aligned, and with room for whole vectors.
};
void run(const Queue& queue, const RowPass& pass, DType dtype);

/// Writes 4-bit codes times their scales in 16 bits, or copies 8-bit codes.
struct CodePass {
  Codes codes;
  int rows = 0;
  RankSum rank_sum;
  std::uint8_t* out = nullptr;  ///< Optional. Aligned, and with room for whole vectors.
  std::int64_t out_stride = 0;
};
void run(const Queue& queue, const CodePass& pass, DType dtype);

/// Writes 4-bit weights times their scales as E4M3 or in 16 bits, with the same rows and columns.
struct Expansion {
  WeightLayout layout;
  const std::uint8_t* codes;
  const std::uint16_t* scales;
  const float* factors;
  bool fp8;
  void* out;
  int rows;  ///< Of the activations.
  RankSum rank_sum;
};
void run(const Queue& queue, const Expansion& expansion, DType dtype);

/// Rows that start on multiples of 16 bytes. What lies past `bytes` or `rows` counts as zeros.
struct Operand {
  const void* data = nullptr;
  std::int64_t stride = 0;
  int rows = 0;
  int bytes = 0;
};

enum class OperandKind { wide, e4m3, int8, int4, uint4 };

/// An `Epilogue`, and the endings of a `LinearCall`.
struct Finish {
  enum class Stage { none, requantize, rotate_heads, linear_attention };

  Nonlinearity nonlinearity = Nonlinearity::none;
  Ending ending = Ending::none;
  Matrix other;
  std::array<Matrix, 2> outputs;  ///< Both get the same values, if they have data.
  Stage stage = Stage::none;

  /// Only 4-bit codes are made here, and each channel tile is a slice.
  Quantizer quantizer;
  Projection projection;

  std::array<Matrix, 2> head_weights;  ///< Of Q and of K.
  Matrix rotary;
  int rotary_rows = 0;
  float epsilon = 0;
  float* pool = nullptr;

  /// [token tiles, heads, 33, 32]. The outputs get relu(Q).
  float* attention_parts = nullptr;
};

struct Product {
  OperandKind kind = OperandKind::wide;
  Operand activations;
  Operand weights;
  Tiling tiling{};

  /// One for each token with 8-bit operands, and for each group of it with 4-bit ones.
  const float* activation_scales = nullptr;
  const std::uint16_t* weight_scales = nullptr;  ///< With 4-bit operands.
  WeightLayout layout{};
  const ChannelAffine* affine = nullptr;
  const std::int32_t* zero_terms = nullptr;  ///< Optional, with int8 operands.

  Operand low_rank;
  Operand up;
  std::uint64_t live_ranks = 0;  ///< A bit for each 16 ranks. The others are skipped.

  Finish finish;
};

/// Hopper only, and no 4-bit operands. `paired` blocks share their weight tiles.
void wgmma_product(const Queue& queue, const Product& product, DType dtype, bool paired);

/// No E4M3 operands.
void mma_product(const Queue& queue, const Product& product, DType dtype);

/// int8 operands, without ranks. `output` stands for the product's `finish`.
void gemv_product(const Queue& queue, const Product& product, const Output& output, DType dtype);

/// Turns relu(Q) in y into the result of `LinearAttention`.
struct AttentionPass {
  static constexpr int kSums = (LinearAttention::kHeadSize + 1) * LinearAttention::kHeadSize;

  Matrix y;
  Tiling tiling;
  const float* parts;
  float epsilon;
  float* sums;  ///< Optional.
};
void run(const Queue& queue, const AttentionPass& pass, DType dtype);

}  // namespace halfbyte::cuda::scaled
