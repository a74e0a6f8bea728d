// Gated DeltaNet, as in Qwen3.5: a short convolution, the delta rule and a gated norm.
#pragma once

#include "device/dispatch.h"
#include "ops/sequences.h"

namespace halfbyte {

struct DeltaNetSizes {
  static constexpr int kTaps = 4;
  static constexpr int kGpuHeadSize = 128;
  static constexpr int kMaxHeadSize = 512;
  static constexpr float kKeyEpsilon = 1e-6F;

  int key_heads = 0;
  int value_heads = 0;  ///< A multiple of those.
  int key_size = 0;
  int value_size = 0;

  HALFBYTE_HOST_DEVICE constexpr int key_columns() const { return key_heads * key_size; }
  HALFBYTE_HOST_DEVICE constexpr int value_columns() const { return value_heads * value_size; }
  HALFBYTE_HOST_DEVICE constexpr int convolved_columns() const { return 2 * key_columns() + value_columns(); }

  /// Of x, where a value head's queries (part 0), keys, values and gates (part 3) begin.
  HALFBYTE_HOST_DEVICE constexpr int column(int part, int head) const {
    if (part < 2) return part * key_columns() + head / (value_heads / key_heads) * key_size;
    return 2 * key_columns() + (part - 2) * value_columns() + head * value_size;
  }

  /// A value head's state is its matrix, and then the last inputs of its three convolutions. Heads that share
  /// keys each have a copy of those, so that none waits for another. Each device has its own order within
  /// these.
  HALFBYTE_HOST_DEVICE constexpr int matrix_floats() const { return key_size * round_up(value_size, 16); }
  HALFBYTE_HOST_DEVICE constexpr int head_floats() const {
    return matrix_floats() + (kTaps - 1) * (2 * round_up(key_size, 16) + round_up(value_size, 16));
  }
  constexpr std::int64_t state_floats() const { return std::int64_t{value_heads} * head_floats(); }
};

/// Queries, keys and values pass through a causal convolution of each channel, and SiLU. Each head's q and k
/// are divided by sqrt(sum of squares + 1e-6), and q also by sqrt(key_size). Then for each token and value
/// head:
///
///     S = S * exp(-exp(decay_log) * softplus(decay + decay_bias))
///     S = S + k (sigmoid(rate) * (v - S^T k))^T
///     out = rms_norm(S^T q) * norm_weight * silu(gate)
struct DeltaNetCall {
  DeltaNetSizes sizes;

  // Contiguous matrices of one float type, which has 16 bits on a GPU.
  TensorView x;      ///< [rows, queries | keys | values | gates]
  TensorView rates;  ///< [rows, decays | rates], one of each for a value head.
  TensorView out;    ///< [rows, value_columns]

  // float32 vectors.
  TensorView convolution;  ///< `kTaps` for each of the `convolved_columns`, the last for the token itself.
  TensorView decay_logs;
  TensorView decay_biases;
  TensorView norm_weight;  ///< [value_size]
  float norm_epsilon = 0;

  rwkv::Batch batch;
  TensorView state;  ///< float32 [slots, state_floats], with any row stride that is a multiple of 4.

  /// A GPU takes the first so many sequences token by token, so that their bits do not depend on how they are
  /// cut into calls. It takes the others in chunks, whose operands are rounded to 16 bits.
  int stepped = 0;

  /// Promises that a copy, and not a kernel, has come between this call and whatever wrote its batch and its
  /// states. A GPU then reads those before earlier kernels have ended.
  bool settled_state = false;
  Stream stream;
};

namespace ops {
void delta_net(const DeltaNetCall& call);

/// Throws unless they make sense, and the device has kernels for them.
void check_sizes(Device device, const DeltaNetSizes& sizes);
}  // namespace ops

HALFBYTE_DECLARE_KERNELS(void delta_net(const DeltaNetCall& call);)

}  // namespace halfbyte
