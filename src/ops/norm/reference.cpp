#include "ops/norm/reference.h"
#include <algorithm>
#include "core/floats.h"
#include "ops/sequences.h"

namespace halfbyte::reference {
namespace {

Normalized normalize_row(const rwkv::Norm& norm, std::int64_t row) {
  Values sum = row_of(norm.x, row);
  if (norm.residual) std::ranges::transform(sum, row_of(norm.residual, row), sum.begin(), std::plus());
  return {sum, normalize(sum, all_of(norm.weight), all_of(norm.bias), norm.epsilon)};
}

}  // namespace

Normalized layer_norm(const rwkv::LayerNormCall& call) {
  Normalized all;
  const auto* indices = static_cast<const std::int32_t*>(call.indices.data);
  for (std::int64_t i = 0; i < (call.indices ? call.indices : call.norm.x).shape[0]; ++i) {
    const Normalized row = normalize_row(call.norm, call.indices ? indices[i] : i);
    append(all.sum, row.sum);
    append(all.out, row.out);
  }
  return all;
}

Shifted token_shift(const rwkv::TokenShiftCall& call) {
  const std::int64_t width = call.norm.x.shape[1];
  const rwkv::Sequences sequences(call.batch, call.norm.x.shape[0]);
  Shifted all{{}, std::vector<Values>(call.count), slots_of(call.shift)};
  for (int s = 0; s < sequences.count; ++s) {
    const auto previous = std::span(all.shift).subspan(sequences.slot(s) * width, width);
    if (sequences.fresh(s)) std::ranges::fill(previous, 0);
    for (int row = sequences.first_row(s); row < sequences.end_row(s); ++row) {
      auto [sum, u] = normalize_row(call.norm, row);
      append(all.sum, sum);
      for (double& value : u) {
        const DType dtype = call.shift.dtype;
        if (dtype != DType::float32)
          value = from_16_bits(to_16_bits(static_cast<float>(value), dtype), dtype);
      }
      for (int i = 0; i < call.count; ++i) {
        const Values mix = all_of(call.mixes[i]);
        for (std::int64_t c = 0; c < width; ++c) all.outs[i].push_back(u[c] + (previous[c] - u[c]) * mix[c]);
      }
      std::ranges::copy(u, previous.begin());
    }
  }
  return all;
}

}  // namespace halfbyte::reference
