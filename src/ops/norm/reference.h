#pragma once

#include "halfbyte/rwkv_ops.h"
#include "ops/reference.h"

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

}  // namespace halfbyte::reference
