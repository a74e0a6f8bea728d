// The launchers of the linear kernels. M is tokens and N is channels throughout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "device/cuda/launch.h"
#include "device/cuda/tile_scheduler.h"
#include "device/cuda/with_bits.h"
#include "ops/gather/gather.h"
#include "ops/gemm/cuda/output.h"
#include "ops/gemm/cuda/weight_only/input_order.h"
#include "ops/gemm/cuda/weight_only/kernel_config.h"

namespace halfbyte::ops {
class Linear;
}

namespace halfbyte::cuda {

/// Activations, and what must happen to them before they meet the tiles' columns.
struct Input {
  const void* x;
  std::int64_t stride;
  int tokens;
  int features;
  bool aligned;  ///< Every row starts on a multiple of 16 bytes.
  InputOrder order;
  const float* norm_weight;  ///< Null without a norm.
  float norm_epsilon;

  /// Whether TMA can take x as it is.
  HALFBYTE_HOST_DEVICE bool plain() const {
    return aligned && order.low == nullptr && norm_weight == nullptr;
  }
};

struct Gemm {
  Input input;
  const std::byte* tiles;
  TileLayout layout;
  Output output;
  DType dtype;
  RowGroups groups;  ///< The tiles and the `affine` of each matrix follow those of the one before.
};

/// What a weight-only layer makes of a call.
Gemm gemm_of(const ops::Linear& layer, const GemmCall& call);

/// Writes the input as contiguous rows of `columns` values, a multiple of 8: normalized, reordered and
/// padded.
void prepare_input(const Queue& queue, const Input& input, DType dtype, int columns, void* prepared);

inline constexpr std::size_t kMaxJointGemms = 3;

/// Takes any input, and up to `kMaxJointGemms` of one layout, type and number of tokens, or one grouped one.
void launch_gemv(const Queue& queue, std::span<const Gemm> gemms, const KernelConfig& config);

// These take a plain input.
void launch_mma(const Queue& queue, const Gemm& gemm, const KernelConfig& config);
template <int kBits>
void launch_wgmma(const Queue& queue, const Gemm& gemm, const KernelConfig& config);

// The launchers above pass float codes on to these, which are compiled apart.
void launch_float_gemv(const Queue& queue, std::span<const Gemm> gemms, const KernelConfig& config);
void launch_float_mma(const Queue& queue, const Gemm& gemm, const KernelConfig& config);
void launch_e2m1_wgmma(const Queue& queue, const Gemm& gemm, const KernelConfig& config);
void launch_e4m3_wgmma(const Queue& queue, const Gemm& gemm, const KernelConfig& config);

/// Writes an input that has no order as `Fp8Input` describes it, normalized and with the output's row scales
/// in its own. The GEMM takes that in its place.
void round_input(const Queue& queue, const Gemm& gemm, void* rounded);
void launch_fp8(const Queue& queue, const Gemm& gemm, const void* rounded);

/// Writes any input as `Fp8Rows` describes it, with the output's row scales in its own. The GEMM then takes
/// the codes as its input, and those scales as its row scales.
void round_rows(const Queue& queue, const Gemm& gemm, int columns, void* rounded);
void launch_4bit_fp8_wgmma(const Queue& queue, const Gemm& gemm, const KernelConfig& config);

/// Rows of dense weights of type `dtype`.
void gather_weight_rows(const GatherCall& call, const std::byte* tiles, const TileLayout& layout,
                        DType dtype);

}  // namespace halfbyte::cuda
