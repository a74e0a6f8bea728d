// An RWKV-7 model's weights, as the operators take them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "halfbyte/model.h"
#include "halfbyte/rwkv_ops.h"
#include "models/weight_memory.h"
#include "ops/gemm/linear.h"

namespace halfbyte::models {

/// Throws unless the sizes make sense and, in the second form, the options suit an RWKV-7 model.
void validate(const RwkvConfig& config);
void validate(const RwkvConfig& config, const ModelOptions& options);

/// The low-rank branches. That of the value is last, as the first layer has none.
enum Branch : std::uint8_t { kDecay, kRate, kGate, kValue, kBranches };
std::array<std::int64_t, kBranches> branch_ranks(const RwkvConfig& config);

struct NormWeights {
  TensorView weight;
  TensorView bias;
};

/// Vectors are float32 [C], and keep their names from the checkpoint.
struct TimeMixWeights {
  NormWeights norm;
  std::array<TensorView, rwkv::kMaxMixes> mixes;  ///< For r, k, and then for each Branch.
  ops::LinearPtr receptance;
  ops::LinearPtr key;
  ops::LinearPtr value;
  ops::LinearPtr output;

  int branches = 0;
  std::array<TensorView, kBranches> down;  ///< [rank, C]
  std::array<TensorView, kBranches> up;    ///< In `up_order`, which is the faster one on the device.
  rwkv::WeightOrder up_order = rwkv::WeightOrder::out_in;

  TensorView w0, a0, v0, k_k, k_a, r_k;
  NormWeights head_norm;
  TensorView initial_state;  ///< Only in a state-tuned checkpoint.
};

struct ChannelMixWeights {
  NormWeights norm;
  TensorView mix;
  ops::LinearPtr key;
  rwkv::ChannelMix value;
};

struct RwkvWeights : WeightMemory {
  TensorView embedding;  ///< In the checkpoint's type: its values can be too small for float16.
  NormWeights first_norm;
  std::vector<TimeMixWeights> time_mixes;
  std::vector<ChannelMixWeights> channel_mixes;
  NormWeights last_norm;
  ops::LinearPtr head;
};

/// What is to be loaded, where that is not the whole model.
struct RwkvPart {
  bool embedding = false;
  int layer = 0;
  bool time_mix = false;
  bool channel_mix = false;
  bool head = false;
};

/// Checks, rounds and packs one matrix at a time.
RwkvWeights load_rwkv_weights(const RwkvConfig& config, const ModelOptions& options,
                              const WeightReader& reader, const RwkvPart* part = nullptr);

}  // namespace halfbyte::models
