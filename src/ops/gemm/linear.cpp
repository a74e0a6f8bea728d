#include "ops/gemm/linear.h"

#include "core/check_number.h"
#include "core/floats.h"
#include "core/runtime.h"
#include "core/tensor_checks.h"
#include "ops/gemm/backends.h"
#include "ops/gemm/w8a8_linear.h"
#include "weights/matrix.h"

namespace halfbyte::ops {
namespace {

const LinearBackend& backend_for(const WeightFormat& format, const LinearOptions& options) {
  if (options.activations == Activations::fp8 || options.activations == Activations::int4) {
    fail<UnsupportedError>("activations: only SVDQuant layers have an ",
                           options.activations == Activations::fp8 ? "fp8" : "int4", " route");
  }
  if (format.int8_inputs && options.activations != Activations::floating) return w8a8_linear_backend();
  if (options.device.kind == DeviceKind::cuda && options.activations == Activations::int8 &&
      !format.dense()) {
    fail<UnsupportedError>("activations: int8 runs only on the CPU, not on ", to_string(options.device));
  }
  return HALFBYTE_CPU_OR_CUDA(options.device, cpu_linear_backend(), cuda_linear_backend());
}

void check_size(const char* name, std::int64_t size, std::int64_t least = 1) {
  check_range(name, size, least, layouts::kMaxSize);
}

void check_format(const WeightFormat& format) {
  check_size("out_features", format.out_features);
  check_size("in_features", format.in_features);
  layouts::check_int8_inputs(format);
  if (format.dense()) {
    if (!is_float(format.dense_dtype) || format.bits != 8 * size_of(format.dense_dtype)) {
      fail("weight: expected a float type of ", format.bits, " bits, found ", to_string(format.dense_dtype));
    }
    return;
  }
  if (format.bits != 8 && (format.bits < 2 || format.bits > 4)) {
    fail("bits: expected 2, 3, 4, 8, 16 or 32, found ", format.bits);
  }
  check_size("group_size", format.group_size);
  if (format.ordered_columns != 0) check_size("ordered_columns", format.ordered_columns, format.in_features);
}

void check_bias(std::span<const float> bias, std::int64_t outputs) {
  if (!bias.empty() && std::ssize(bias) != outputs) {
    fail("bias: expected shape [", outputs, "], found [", bias.size(), "]");
  }
}

void check_call(const LinearCall& call, const WeightFormat& format, Device device) {
  check_matrix("x", call.x, {kAnySize, format.in_features}, call.x.dtype, device);
  check_activation_dtype("x", call.x, device);
  if (device.kind == DeviceKind::cuda && format.dense()) check_dtype("x", call.x, {format.dense_dtype});

  const bool halved = call.ending == Ending::swiglu;
  if (halved && format.out_features % 2 != 0) {
    fail("out_features: expected an even number for swiglu, found ", format.out_features);
  }
  const Shape shape{call.x.shape[0], format.out_features / (halved ? 2 : 1)};
  check_matrix("y", call.y, shape, call.y.dtype == DType::float32 ? DType::float32 : call.x.dtype, device);
  check_disjoint("y", call.y, "x", call.x);

  if (call.ending == Ending::add || call.ending == Ending::gate) {
    check_matrix("other", call.other, shape, call.y.dtype, device);
    const bool in_place = call.other.data == call.y.data && call.other.strides[0] == call.y.strides[0];
    if (!in_place) check_disjoint("y", call.y, "other", call.other);
  } else if (call.other) {
    fail("other: expected no tensor with this ending, found shape ", shape_text(call.other));
  }
  if (call.norm_weight) {
    check_tensor("norm_weight", call.norm_weight, {format.in_features}, DType::float32, device);
  }
  if (call.row_scales) check_tensor("row_scales", call.row_scales, {call.x.shape[0]}, DType::float32, device);
  check_workspace(call.workspace);
}

}  // namespace

void PackedLinear::run(const LinearCall& call, const std::string& kernel) const {
  check_call(call, format_, options_.device);
  if (call.x.shape[0] > 0) run_checked(call, kernel.empty() ? options_.kernel : kernel);
}

void PackedLinear::run_after_gap(std::span<const LayerCall> calls) {
  for (const auto& [layer, call] : calls) check_call(call, layer->format_, layer->options_.device);
  if (calls.empty() || calls.front().layer->run_as_one(calls)) return;
  for (const auto& [layer, call] : calls) {
    if (call.x.shape[0] > 0) layer->run_checked(call, layer->options_.kernel);
  }
}

void PackedLinear::gather_rows(const GatherCall& call) const {
  if (!format_.dense() && options_.device.kind == DeviceKind::cuda) {
    fail<UnsupportedError>("a GPU gathers rows only from dense weights, not from ", format_.bits, " bits");
  }
  check_indices(call.indices, format_.out_features, options_.device);
  check_tensor("out", call.out, {call.indices.shape[0], format_.in_features}, call.out.dtype,
               options_.device);
  check_float("out", call.out);
  if (call.indices.shape[0] > 0) gather_rows_checked(call);
}

void PackedLinear::dequantize(const TensorView& weight) const {
  check_tensor("weight", weight, {format_.out_features, format_.in_features}, DType::float32, Device::cpu());
  dequantize_checked(static_cast<float*>(weight.data));
}

LinearPtr pack_linear(const QuantizedMatrix& weight, std::span<const float> bias,
                      const LinearOptions& options) {
  layouts::validate(weight);
  check_bias(bias, weight.out_features);
  return backend_for(layouts::format_of(weight), options).pack(weight, bias, options);
}

LinearPtr pack_dense_linear(const TensorView& weight, std::span<const float> bias, DType gpu_dtype,
                            const LinearOptions& options) {
  check_tensor("weight", weight, {kAnySize, kAnySize}, weight.dtype, Device::cpu());
  check_float("weight", weight);
  check_size("out_features", weight.shape[0]);
  check_size("in_features", weight.shape[1]);
  check_bias(bias, weight.shape[0]);
  if (options.device.kind == DeviceKind::cuda && gpu_dtype != DType::float16 &&
      gpu_dtype != DType::bfloat16) {
    fail("dtype: expected float16 or bfloat16 on a GPU, found ", to_string(gpu_dtype));
  }
  return backend_for({.bits = 16}, options).pack_dense(weight, bias, gpu_dtype, options);
}

LinearPtr random_linear(const WeightFormat& format, std::uint64_t seed, const LinearOptions& options) {
  check_format(format);
  return backend_for(format, options).random(format, seed, options);
}

LinearPlan plan_linear(const WeightFormat& format, std::int64_t rows, const LinearOptions& options) {
  check_format(format);
  return backend_for(format, options).plan(format, checked_rows(rows), options);
}

}  // namespace halfbyte::ops
