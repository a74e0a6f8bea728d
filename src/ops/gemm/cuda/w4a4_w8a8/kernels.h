// The GEMM kernels of SVDQuant and W8A8 layers, and their arguments. Each takes the 16-bit type of the call.
#pragma once

#include "ops/act_quant/cuda/kernels.h"
#include "ops/gemm/cuda/output.h"
#include "ops/gemm/cuda/w4a4_w8a8/layout.h"

namespace halfbyte::cuda::act_quant {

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

/// An `Epilogue`, as the tile kernels take it.
struct Finish {
  enum class Stage { none, requantize, rotate_heads, linear_attention };

  Nonlinearity nonlinearity = Nonlinearity::none;
  Combine combine = Combine::none;
  Gating gating;
  Matrix operand;
  Matrix residual_gate;           ///< A row for each batch item of the tiling.
  std::array<Matrix, 2> outputs;  ///< Both get the same values, if they have data.
  Stage stage = Stage::none;

  /// Only 4-bit codes are made here, and each channel tile is a split.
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

struct Gemm {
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
void launch_wgmma(const Queue& queue, const Gemm& gemm, DType dtype, bool paired);

/// No E4M3 operands.
void launch_mma(const Queue& queue, const Gemm& gemm, DType dtype);

/// int8 operands, without ranks. `output` stands for the GEMM's `finish`.
void launch_gemv(const Queue& queue, const Gemm& gemm, const Output& output, DType dtype);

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

}  // namespace halfbyte::cuda::act_quant
