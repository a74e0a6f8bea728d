#include "ops/gemm/w8a8_linear.h"

#include "core/check.h"
#include "ops/gemm/scaled_backends.h"
#include "weights/code_values.h"
#include "weights/matrix.h"
#include "weights/random_matrix.h"

namespace halfbyte::ops {
namespace {

class W8a8Linear final : public PackedLinear {
 public:
  W8a8Linear(const WeightFormat& format, ScaledPtr layer)
      : PackedLinear(format, layer->options()), layer_(std::move(layer)) {}

  std::size_t workspace_bytes(std::int64_t rows, bool /*normed*/) const override {
    return layer_->workspace_bytes(rows, {});
  }
  std::string kernel(std::int64_t rows) const override { return layer_->kernel(rows); }
  std::vector<std::string> kernels(std::int64_t rows) const override { return layer_->kernels(rows); }
  std::size_t bytes() const override { return layer_->bytes(); }

 private:
  void run_checked(const LinearCall& call, const std::string& kernel) const override {
    if (call.row_scales) fail<UnsupportedError>("row_scales: a W8A8 layer takes none");
    layer_->run({.x = call.x,
                 .y = call.y,
                 .norm_weight = call.norm_weight,
                 .norm_epsilon = call.norm_epsilon,
                 .ending = call.ending,
                 .other = call.other,
                 .stream = call.stream,
                 .workspace = call.workspace},
                kernel);
  }

  /// Only dense layers get here.
  void gather_rows_checked(const GatherCall& /*call*/) const override {}

  void dequantize_checked(float* weight) const override {
    const SvdqWeights weights = layer_->weights();
    const std::uint8_t* code = weights.residual.codes.data();
    for (std::int64_t n = 0; n < format().out_features; ++n) {
      const float scale =
          weights.residual.scales[n] * (weights.channel_scales.empty() ? 1 : weights.channel_scales[n]);
      for (std::int64_t k = 0; k < format().in_features; ++k)
        *weight++ = weight_value(CodeType::int8, *code++) * scale;
    }
  }

  ScaledPtr layer_;
};

LinearPtr pack(const QuantizedMatrix& weight, std::span<const float> bias, const LinearOptions& options) {
  return std::make_shared<W8a8Linear>(
      layouts::format_of(weight),
      pack_scaled({.residual = weight, .bias = {bias.begin(), bias.end()}}, options));
}

LinearPtr random(const WeightFormat& format, std::uint64_t seed, const LinearOptions& options) {
  return pack(reference::random_matrix(format, seed), {}, options);
}

LinearPlan plan(const WeightFormat& format, std::int64_t rows, const LinearOptions& options) {
  const ScaledFormat scaled{.out_features = format.out_features,
                            .in_features = format.in_features,
                            .weights = CodeType::int8,
                            .route = Activations::int8};
  return scaled_backend(options.device).plan(scaled, rows, options);
}

}  // namespace

const LinearBackend& w8a8_linear_backend() {
  static constexpr LinearBackend kBackend{pack, nullptr, random, plan};
  return kBackend;
}

}  // namespace halfbyte::ops
