// A decoder block's attention for callers that keep their activations on the host and need no cache.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "halfbyte/model.h"
#include "models/decoder_steps.h"
#include "ops/attention/attention.h"
#include "quantize/float_matrix.h"

namespace halfbyte::models {

/// Takes whole sequences of one length, one at a time.
class SequenceAttention {
 public:
  /// The norm weights are empty unless the config has `qk_norm`.
  SequenceAttention(const AttentionStep& step, std::int64_t tokens, std::span<const float> query_norm,
                    std::span<const float> key_norm, float norm_epsilon, Device device);

  /// From the outputs of q_proj, k_proj and v_proj side by side, to the input of o_proj. Both are float32
  /// host matrices.
  void run(const TensorView& qkv, const TensorView& heads) const;

 private:
  quantize::DeviceArray qkv_;
  quantize::DeviceArray heads_;
  std::vector<quantize::DeviceArray> arrays_;  ///< Owns all else that the call refers to.
  AttentionCall call_;
};

}  // namespace halfbyte::models
