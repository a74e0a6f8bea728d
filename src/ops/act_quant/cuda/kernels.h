// The kernels that quantize activations, and their arguments. Each takes the 16-bit type of the call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "device/cuda/launch.h"
#include "ops/act_quant/act_quant.h"
#include "ops/act_quant/cuda/layout.h"

namespace halfbyte::cuda::act_quant {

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

  /// Of 8-bit codes: whether eight at a time can be stored, aligned.
  HALFBYTE_HOST_DEVICE bool in_whole_vectors() const {
    return (reinterpret_cast<std::uintptr_t>(data) | stride | width) % 8 == 0;
  }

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
  bool in_pairs = false;  ///< Integer nibbles by division, and a shift that `dtype` holds exactly.
};

/// A down projection. Each split of the columns gives a part of it, which `RankSum` adds in a fixed order.
struct Projection {
  Matrix down;
  int rank = 0;
  int rows = 0;
  float* parts = nullptr;  ///< [splits, rows, pitch()]

  HALFBYTE_HOST_DEVICE constexpr int pitch() const { return round_up(rank, 8); }
};

struct RankSum {
  const float* parts = nullptr;
  int splits = 0;
  int pitch = 0;
  int rank = 0;
  float* sums = nullptr;    ///< Optional: [rows, rank].
  void* operand = nullptr;  ///< Optional: the sums times `scales`, in 16 bits, [rows, padded_rank(rank)].
  std::array<float, LowRank::kMaxRank / LowRank::kRanksPerScale> scales{};
};

/// An `AdaptiveNorm`, or none if `scale` has no data.
struct Norm {
  Matrix scale;
  Matrix shift;
  int item_rows = 0;
  float epsilon = 0;
};

struct NormPass {
  Matrix x;
  int rows = 0;
  Norm norm;
  Matrix out;  ///< Aligned, and with room for whole vectors.
};
void run(const Queue& queue, const NormPass& pass, DType dtype);

/// Reads x once for its down projection and, if the quantizer's output has a width, its 4-bit codes.
struct GroupPass {
  static constexpr int kSplitColumns = 512;

  Matrix x;
  int rows = 0;
  Quantizer quantizer;
  Projection projection;
  Matrix wide;  ///< Optional: gets the codes times their scales instead. As in `RowPass`.
};
void run(const Queue& queue, const GroupPass& pass, DType dtype);

/// Hopper only. Reads x once for its E4M3 codes and its down projection.
struct Fp8Pass {
  static constexpr int kSplitColumns = 3072;
  static constexpr int kMaxSplits = 8;
  static constexpr int kMaxRank = 32;

  Matrix x;
  int rows = 0;
  Quantizer quantizer;
  Projection projection;
  Norm norm;              ///< Only for rows of one split, and with aligned matrices of whole vectors.
  bool constant = false;  ///< `down` and `smooth` are weights, which no earlier kernel writes.
};
void run(const Queue& queue, const Fp8Pass& pass, DType dtype);

// Each of the next three passes can also finish the down projection.

/// Turns x into the quantizer's 8-bit codes, or into (x + shift) / smooth if `wide` has data.
struct RowPass {
  Matrix x;
  int rows = 0;
  Quantizer quantizer;
  RankSum rank_sum;
  Matrix norm_weight;  ///< As in GemmCall. Only for an int8 quantizer that neither rounds nor smooths.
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

}  // namespace halfbyte::cuda::act_quant
