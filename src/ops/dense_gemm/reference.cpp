#include "ops/dense_gemm/reference.h"
#include <cmath>
#include "core/floats.h"

namespace halfbyte::reference {
namespace {

double activate(Nonlinearity activation, double value) {
  if (activation == Nonlinearity::none) return value;
  return activation == Nonlinearity::tanh ? std::tanh(value) : sigmoid(value);
}

}  // namespace

std::vector<double> product(const rwkv::Product& product, rwkv::WeightOrder order) {
  const TensorView& weight = product.weight;
  const int out_axis = order == rwkv::WeightOrder::out_in ? 0 : 1;
  Values y;
  for (std::int64_t row = 0; row < product.x.shape[0]; ++row) {
    Values x = row_of(product.x, row);
    for (double& value : x) value = activate(product.before, value);
    for (std::int64_t n = 0; n < weight.shape[out_axis]; ++n) {
      double sum = 0;
      for (std::int64_t k = 0; k < std::ssize(x); ++k) {
        sum += x[k] * load_float(weight.data, weight.dtype,
                                 n * weight.strides[out_axis] + k * weight.strides[1 - out_axis]);
      }
      sum = activate(product.after, sum);
      if (product.value) {
        const auto at = [&](const TensorView& tensor) -> double {
          return load_float(tensor.data, tensor.dtype, (tensor.rank == 2 ? row * tensor.strides[0] : 0) + n);
        };
        sum = std::lerp(at(product.value), at(product.first_value), sigmoid(at(product.gate_bias) + sum));
      }
      y.push_back(sum);
    }
  }
  return y;
}

}  // namespace halfbyte::reference
