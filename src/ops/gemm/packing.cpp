// Makes and plans layers: checks the weights, settles the compute type, and hands them to their device.
#include "ops/gemm/packing.h"

#include "core/check_number.h"
#include "core/floats.h"
#include "device/cpu/weight_memory.h"
#include "ops/gemm/backends.h"
#include "ops/gemm/checks.h"
#include "weights/matrix.h"

namespace halfbyte::ops {
namespace {

Activations compute_type(bool w8a8, const LinearOptions& options) {
  const Activations asked = options.activations;
  if (w8a8) {
    if (asked == Activations::fp8 || asked == Activations::int4) {
      fail<UnsupportedError>("activations: fp8 and int4 need 4-bit weights, not W8A8");
    }
    if (asked != Activations::floating) return Activations::int8;
    if (options.device.kind == DeviceKind::cpu) return asked;
    fail<UnsupportedError>("activations: on a GPU, only Linear runs W8A8 weights on floats");
  }
  if (options.device.kind == DeviceKind::cpu)
    return asked == Activations::automatic ? Activations::int8 : asked;
  if (asked == Activations::int8) {
    fail<UnsupportedError>("activations: with 4-bit weights, int8 runs only on the CPU, not on ",
                           to_string(options.device));
  }
  if (asked != Activations::automatic) return asked;
  return gpu_info(options.device).hopper_kernels ? Activations::fp8 : Activations::int4;
}

void check_fp8_options(const LinearOptions& options) {
  if (!uses_gpu(options.device) || !gpu_info(options.device).hopper_kernels) {
    fail<UnsupportedError>(
        "activations: weight-only layers compute in fp8 only with the Hopper kernels, not on ",
        to_string(options.device));
  }
  if (options.batch_invariant)
    fail("activations: fp8 rounds only calls of many rows, so it is not batch_invariant");
}

/// Returns whether a layer of these weights is W8A8.
bool quantizes_inputs(const WeightFormat& format, const LinearOptions& options) {
  if (options.activations == Activations::int4)
    fail<UnsupportedError>("activations: only SVDQuant layers compute in int4");
  if (options.activations == Activations::fp8) check_fp8_options(options);
  if (format.element == Element::e4m3 && options.activations == Activations::int8) {
    fail<UnsupportedError>("activations: FP8 weights run on float activations, not on int8");
  }
  if (format.int8_inputs) return options.activations != Activations::floating;
  if (options.device.kind == DeviceKind::cuda && options.activations == Activations::int8 &&
      !format.dense()) {
    fail<UnsupportedError>("activations: int8 runs only on the CPU, not on ", to_string(options.device));
  }
  return false;
}

void check_format(const WeightFormat& format, Device device) {
  check_range("out_features", format.out_features, 1, layouts::kMaxSize);
  check_range("in_features", format.in_features, 1, layouts::kMaxSize);
  layouts::check_int8_inputs(format);
  if (format.float_codes() && (format.zero_kind != ZeroKind::symmetric || format.int8_inputs)) {
    fail("format: expected no zeros, offsets or int8_inputs with FP", format.bits(), " weights");
  }
  if (format.element == Element::float32 && device.kind == DeviceKind::cuda) {
    fail("dtype: expected float16 or bfloat16 on a GPU, found float32");
  }
  if (format.dense()) return;
  check_range("group_size", format.group_size, 1, layouts::kMaxSize);
  if (format.ordered_columns != 0)
    check_range("ordered_columns", format.ordered_columns, format.in_features, layouts::kMaxSize);
}

void check_bias(std::span<const float> bias, const WeightFormat& format) {
  if (!bias.empty() && std::ssize(bias) != format.out_features) {
    fail("bias: expected shape [", format.out_features, "], found [", bias.size(), "]");
  }
}

WeightFormat checked_format(const HostMatrix& matrix, DType gpu_dtype, Device device) {
  if (matrix.codes != nullptr) {
    layouts::validate(*matrix.codes);
  } else {
    check_host_floats("weight", matrix.dense, {kAnySize, kAnySize});
    if (!is_float(gpu_dtype)) fail("dtype: expected a float type, found ", to_string(gpu_dtype));
  }
  const WeightFormat format =
      matrix.codes != nullptr
          ? layouts::format_of(*matrix.codes)
          : dense_format(matrix.dense, device.kind == DeviceKind::cuda ? gpu_dtype : matrix.dense.dtype);
  check_format(format, device);
  check_bias(matrix.bias, format);
  return format;
}

/// A kernel's name that no call could use is refused when the layer is made.
template <class Layer>
Layer with_known_kernel(Layer layer) {
  if (!layer->options().kernel.empty()) layer->kernel(1);
  return layer;
}

}  // namespace

std::shared_ptr<void> allocate_weights(std::size_t bytes, const LinearOptions& options) {
  if (!options.allocate)
    return uses_gpu(options.device) ? Runtime::of(options.device).allocate(bytes)
                                    : cpu::allocate_weights(bytes);
  std::shared_ptr<void> memory = options.allocate(bytes);
  if (memory == nullptr || reinterpret_cast<std::uintptr_t>(memory.get()) % 256 != 0) {
    fail("allocate: expected memory that is aligned to 256 bytes, found ", memory.get());
  }
  return memory;
}

LinearPtr pack_linear(std::span<const HostMatrix> matrices, DType gpu_dtype, const LinearOptions& options) {
  constexpr int kMostMatrices = 1 << 16;
  check_range("matrices", std::ssize(matrices), 1, kMostMatrices);
  const HostMatrix& first = matrices.front();
  const LinearFormat format{checked_format(first, gpu_dtype, options.device),
                            static_cast<int>(matrices.size())};
  for (const HostMatrix& other : matrices.subspan(1)) {
    if (checked_format(other, gpu_dtype, options.device) != format ||
        (other.codes != nullptr && other.codes->input_order != first.codes->input_order)) {
      fail("matrices: expected one format and input order, found another in matrix ", &other - &first);
    }
  }
  if (quantizes_inputs(format, options)) {
    if (format.matrices > 1) fail<UnsupportedError>("matrices: a W8A8 layer has only one");
    return pack_svdq({.residual = *first.codes, .bias = {first.bias.begin(), first.bias.end()}}, options);
  }
  return with_known_kernel(HALFBYTE_CPU_OR_CUDA(options.device,
                                                cpu::pack_weight_only(matrices, format, options),
                                                cuda::pack_weight_only(matrices, format, options)));
}

LinearPtr pack_linear(const QuantizedMatrix& weight, std::span<const float> bias,
                      const LinearOptions& options) {
  return pack_linear(std::array{HostMatrix{.codes = &weight, .bias = bias}}, DType::float16, options);
}

LinearPtr pack_linear(QuantizedMatrix weight, const layouts::CodeReader& codes, std::span<const float> bias,
                      const LinearOptions& options) {
#if HALFBYTE_CUDA
  const LinearFormat format{layouts::format_of(weight)};
  if (codes && uses_gpu(options.device) && !quantizes_inputs(format, options)) {
    check_format(format, options.device);
    check_bias(bias, format);
    return with_known_kernel(cuda::pack_weight_only(std::array{HostMatrix{.codes = &weight, .bias = bias}},
                                                    format, options, codes));
  }
#endif
  layouts::read_codes(weight, codes);
  return pack_linear(weight, bias, options);
}

LinearPtr pack_dense_linear(const TensorView& weight, std::span<const float> bias, DType gpu_dtype,
                            const LinearOptions& options) {
  return pack_linear(std::array{HostMatrix{.dense = weight, .bias = bias}}, gpu_dtype, options);
}

LinearPtr pack_weight(const Weight& weight, std::span<const float> bias, DType gpu_dtype,
                      const LinearOptions& options) {
  if (const auto* dense = std::get_if<DenseWeight>(&weight))
    return pack_dense_linear(dense->tensor, bias, gpu_dtype, options);
  return pack_linear(std::get<QuantizedMatrix>(weight), bias, options);
}

SvdqPtr pack_svdq(const SvdqWeights& weights, const LinearOptions& options) {
  check_weights(weights);
  const LinearFormat format =
      svdq_format(weights, compute_type(weights.residual.int8_inputs.has_value(), options));
  return with_known_kernel(HALFBYTE_CPU_OR_CUDA(options.device, cpu::pack_svdq(weights, format, options),
                                                cuda::pack_svdq(weights, format, options)));
}

LinearPlan plan_linear(const WeightFormat& format, std::int64_t rows, const LinearOptions& options) {
  check_format(format, options.device);
  checked_rows(rows);
  if (quantizes_inputs(format, options)) {
    const LinearFormat planned{format, 1, Activations::int8};
    return HALFBYTE_CPU_OR_CUDA(options.device, cpu::plan_w8a8(planned, rows, options),
                                cuda::plan_w8a8(planned, rows, options));
  }
  return HALFBYTE_CPU_OR_CUDA(options.device, cpu::plan_weight_only({format}, rows, options),
                              cuda::plan_weight_only({format}, rows, options));
}

}  // namespace halfbyte::ops
