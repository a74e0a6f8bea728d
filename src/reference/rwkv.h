// The RWKV-7 operators in scalar double precision, with the conventions of reference.h: each returns its
// outputs, and writes nothing.
#pragma once

#include <span>
#include <vector>

#include "halfbyte/rwkv_ops.h"

namespace halfbyte::reference {

struct Normalized {
  std::vector<double> sum;
  std::vector<double> out;
};
Normalized layer_norm(const rwkv::LayerNormCall& call);

struct Shifted {
  std::vector<double> sum;
  std::vector<std::vector<double>> outs;
  std::vector<double> shift;  ///< All slots.
};
Shifted token_shift(const rwkv::TokenShiftCall& call);

std::vector<double> product(const rwkv::Product& product, rwkv::WeightOrder order);

struct Updated {
  std::vector<double> out;
  std::vector<double> state;  ///< All slots.
};
Updated update_state(const rwkv::StateUpdateCall& call);

/// `weight` is W[C, F].
std::vector<double> channel_mix(const rwkv::ChannelMixCall& call, std::span<const float> weight);

}  // namespace halfbyte::reference
