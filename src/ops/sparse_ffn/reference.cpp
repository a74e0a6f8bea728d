#include "ops/sparse_ffn/reference.h"
#include <numeric>

namespace halfbyte::reference {

std::vector<double> channel_mix(const rwkv::ChannelMixCall& call, std::span<const float> weight) {
  const std::int64_t inputs = call.hidden.shape[1];
  Values y;
  for (std::int64_t row = 0; row < call.hidden.shape[0]; ++row) {
    Values q = row_of(call.hidden, row);
    for (double& value : q) value = value <= 0 ? 0 : value * value;
    Values sums = call.residual ? row_of(call.residual, row) : Values(weight.size() / inputs);
    for (std::size_t n = 0; n < sums.size(); ++n) {
      sums[n] += std::inner_product(q.begin(), q.end(), &weight[n * inputs], 0.0);
    }
    append(y, sums);
  }
  return y;
}

}  // namespace halfbyte::reference
