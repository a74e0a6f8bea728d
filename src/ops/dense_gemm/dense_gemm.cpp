#include "ops/dense_gemm/dense_gemm.h"
#include "core/check_number.h"
#include "ops/operands.h"

namespace halfbyte::rwkv {
namespace {

using namespace ops;

void check_product(const Product& product, const ProductsCall& call, Operands& operands) {
  for (const Nonlinearity function : {product.before, product.after}) {
    if (function != Nonlinearity::none && function != Nonlinearity::tanh &&
        function != Nonlinearity::sigmoid) {
      fail<UnsupportedError>("before, after: these GEMMs have only tanh and sigmoid");
    }
  }
  check_extent("x", product.x);
  const std::int64_t rows = call.products[0].x.shape[0];
  const std::int64_t inputs = product.x.shape[1];
  const bool out_in = call.order == WeightOrder::out_in;
  operands.input("x", product.x, {rows, inputs});
  operands.input("weight", product.weight, {out_in ? kAnySize : inputs, out_in ? inputs : kAnySize});
  if (operands.on_gpu()) {
    check_activation_dtype("weight", product.weight, operands.device());
    check_dtype("weight", product.weight, {call.products[0].weight.dtype});
    check_dtype("x", product.x, {product.weight.dtype});
  }
  const std::int64_t outputs = product.weight.shape[out_in ? 0 : 1];
  operands.output("y", product.y, {rows, outputs});
  check_extent("y", product.y);
  if (!product.value && !product.first_value && !product.gate_bias) return;
  operands.input_or_same("value", product.value, {rows, outputs}, product.y);
  operands.input("first_value", product.first_value, {rows, outputs});
  operands.input("gate_bias", product.gate_bias, {outputs});
}

}  // namespace

void products(const ProductsCall& call) {
  check_range("count", call.count, 1, kMaxProducts);
  Operands operands(call.products[0].x.device);
  for (int i = 0; i < call.count; ++i) check_product(call.products[i], call, operands);
  operands.check_apart();
  if (call.products[0].x.shape[0] > 0) HALFBYTE_ON_DEVICE(operands.device(), products(call));
}

}  // namespace halfbyte::rwkv
