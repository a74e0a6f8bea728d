#include "models/options.h"

#include "core/check.h"
#include "core/floats.h"
#include "core/runtime.h"

namespace halfbyte::models {

void validate(const ModelOptions& options) {
  Runtime::of(options.device);
  const DType dtype = activation_dtype(options);
  if (!is_float(dtype)) fail("dtype: expected a float type, found ", to_string(dtype));
  if (options.device.kind == DeviceKind::cuda && dtype == DType::float32) {
    fail("dtype: expected float16 or bfloat16 on a GPU, found float32");
  }
  const auto check_bits = [](const char* name, int bits) {
    if (bits != 0 && bits != 4 && bits != 8) fail(name, ": expected 0, 4 or 8, found ", bits);
  };
  check_bits("weight_bits", options.weight_bits);
  check_bits("kv_cache_bits", options.kv_cache_bits);
  check_bits("head_bits", options.head_bits);
}

DType activation_dtype(const ModelOptions& options) {
  return options.dtype.value_or(options.device.kind == DeviceKind::cpu ? DType::float32 : DType::float16);
}

LinearOptions linear_options(const ModelOptions& options) {
  return {options.device, options.activations, options.batch_invariant};
}

void check_fp8_use(const ModelOptions& options, bool used) {
  if (options.activations == Activations::fp8 && !used)
    fail<UnsupportedError>(
        "activations: fp8 needs layers of 4-bit or FP8 weights, and this model has none outside of experts");
}

}  // namespace halfbyte::models
