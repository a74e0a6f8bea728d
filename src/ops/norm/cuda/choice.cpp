#include <algorithm>
#include <span>

#include "core/tensor_checks.h"
#include "ops/norm/cuda/kernels.h"

namespace halfbyte::cuda {

bool takes_one_token_kernel(const rwkv::TokenShiftCall& call) {
  constexpr std::int64_t kMostRows = 256;
  const auto in_vec4s = [](const TensorView& tensor, DType dtype) {
    return tensor.dtype == dtype && ops::starts_on_16_bytes(tensor) &&
           (tensor.rank == 1 || tensor.strides[0] % 4 == 0);
  };
  const auto is_plain = [&](const TensorView& tensor) { return in_vec4s(tensor, DType::float32); };
  const rwkv::Norm& norm = call.norm;
  const DType dtype = call.outs[0].dtype;
  return norm.x.shape[0] == call.batch.sequences && call.batch.sequences <= kMostRows &&
         norm.x.shape[1] % 4 == 0 && !norm.residual && !norm.sum && dtype != DType::float32 &&
         std::ranges::all_of(std::array{norm.x, norm.weight, norm.bias, call.shift}, is_plain) &&
         std::ranges::all_of(std::span(call.mixes).first(call.count), is_plain) &&
         std::ranges::all_of(std::span(call.outs).first(call.count),
                             [&](const TensorView& out) { return in_vec4s(out, dtype); });
}

}  // namespace halfbyte::cuda
