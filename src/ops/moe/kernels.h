// The kernels around the grouped GEMMs of a mixture of experts.
//
// A pair is one of a token's top_k choices. Pairs are sorted by their expert's place, which is its number
// unless experts differ in format, and each has one row in the sorted matrices. These have float32 on the CPU
// and the activations' type on a GPU, and their rows start on multiples of 16 bytes.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "device/dispatch.h"
#include "halfbyte/experts.h"
#include "ops/gemm/linear.h"

namespace halfbyte {

/// Element `index` of an int32 or int64 array.
HALFBYTE_HOST_DEVICE inline std::int64_t expert_number(const void* numbers, DType dtype, std::int64_t index) {
  return dtype == DType::int64 ? static_cast<const std::int64_t*>(numbers)[index]
                               : static_cast<const std::int32_t*>(numbers)[index];
}

/// Routes the tokens, sorts the pairs, and copies each token to the rows of its pairs.
struct DispatchCall {
  /// A GPU counts the pairs of so many tokens in one block.
  static constexpr int kChunkTokens = 32;

  ExpertsConfig config;
  TensorView x;            ///< [M, H]
  TensorView norm_weight;  ///< Optional, as in GemmCall.
  float norm_epsilon = 0;
  TensorView logits;  ///< Contiguous float32 [M, experts], or else:
  Routing routing;
  TensorView places;         ///< Optional int32 [experts].
  TensorView expert_scales;  ///< Optional float32 [experts]: multiplies the weights that the logits give.

  // Outputs.
  TensorView pair_rows;     ///< int32 [M, top_k]; -1 for a pair without an expert.
  TensorView pair_weights;  ///< float32 [M, top_k]
  TensorView row_starts;    ///< int32 [experts + 1], by place.
  TensorView sorted;        ///< [M * top_k, H]

  TensorView counts;  ///< Scratch: int32 [chunks, experts].
  Stream stream;
};

/// out[r, c] = x[r, orders[i, c]] for the rows r of each matrix i, or 0 where the order has -1.
struct ReorderCall {
  TensorView x;
  TensorView orders;      ///< int32 [matrices, columns]
  TensorView row_starts;  ///< As in GemmCall.
  TensorView out;
  Stream stream;
};

/// y[t] = residual[t] + (sum over s of pair_weights[t, s] * sorted[pair_rows[t, s]]
///                       + sigmoid(shared_logits[t]) * shared[t])
struct CombineCall {
  TensorView sorted;
  TensorView pair_rows;
  TensorView pair_weights;

  // Optional.
  TensorView shared;         ///< [M, H], laid out as a sorted matrix.
  TensorView shared_logits;  ///< Contiguous float32 [M, 1]
  TensorView residual;       ///< It may be y.

  TensorView y;
  Stream stream;
};

HALFBYTE_DECLARE_KERNELS(void dispatch_tokens(const DispatchCall& call);
                         void reorder_inputs(const ReorderCall& call);
                         void combine_experts(const CombineCall& call);)

namespace cuda {
/// On Hopper, takes the place of `dispatch_tokens`, both grouped GEMMs and `combine_experts`. The first GEMM
/// reads the tokens themselves. Returns false, having done nothing, unless they are few enough for that to be
/// faster.
bool run_few_tokens(const DispatchCall& dispatch, const ops::LayerCall& gate_up, const ops::LayerCall& down,
                    const CombineCall& combine);
}  // namespace cuda

}  // namespace halfbyte
