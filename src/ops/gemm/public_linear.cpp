#include "halfbyte/linear.h"

#include "core/floats.h"
#include "core/tensor_checks.h"
#include "ops/gemm/cuda/weight_only/choice.h"
#include "ops/gemm/linear.h"

namespace halfbyte {
namespace {

std::vector<float> read_bias(const TensorView& bias, std::int64_t outputs) {
  if (!bias) return {};
  ops::check_host_floats("bias", bias, {outputs});
  return to_floats(bias);
}

}  // namespace

Linear::Linear(const QuantizedMatrix& weight, const TensorView& bias, const LinearOptions& options)
    : packed_(ops::pack_linear(weight, read_bias(bias, weight.out_features), options)) {
  if (options.activations == Activations::fp8 && !ops::has_fp8_kernel(packed_->format())) {
    fail<UnsupportedError>(
        "activations: fp8 needs weights of up to 4 bits without float offsets, or FP8 weights ",
        "with a scale for 128 inputs or more, but these have ", weight.bits, " bits in groups of ",
        weight.group_size);
  }
}

void Linear::run(const TensorView& x, const TensorView& y, Stream stream, Workspace workspace) const {
  packed_->run({.x = x, .y = y, .stream = stream, .workspace = workspace});
}

std::size_t Linear::workspace_bytes(std::int64_t rows) const {
  return packed_->workspace_bytes(ops::checked_rows(rows));
}

void Linear::dequantize(const TensorView& weight) const { packed_->dequantize(weight); }
std::string Linear::kernel(std::int64_t rows) const { return packed_->kernel(rows); }
std::int64_t Linear::in_features() const { return packed_->format().in_features; }
std::int64_t Linear::out_features() const { return packed_->format().out_features; }
Device Linear::device() const { return packed_->options().device; }
std::size_t Linear::bytes() const { return packed_->bytes(); }

}  // namespace halfbyte
