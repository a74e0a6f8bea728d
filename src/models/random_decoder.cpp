#include "core/arithmetic.h"
#include "models/decoder.h"

namespace halfbyte::models {
namespace {

class RandomLayers final : public LayerSource {
 public:
  RandomLayers(const ModelOptions& options, const WeightFormat& block_format, std::uint64_t seed)
      : options_(options), block_format_(block_format), seed_(seed) {}

  std::vector<ops::LinearPtr> linears(const ProjectionGroup& group) override {
    WeightFormat format =
        group.role == ProjectionGroup::Role::block ? block_format_ : WeightFormat{.bits = 16};
    format.out_features = out_features(group);
    format.in_features = group.parts.front().in_features;
    if (format.ordered_columns > 0) format.ordered_columns = format.in_features;
    format.dense_dtype = activation_dtype(options_) == DType::bfloat16 ? DType::bfloat16 : DType::float16;
    return {ops::random_linear(format, random_bits(seed_, layers_made_++), linear_options(options_))};
  }

  std::vector<float> norm_weight(const std::string& /*name*/, std::int64_t size) override {
    std::vector<float> ones(size, 1.0F);
    return ones;
  }

 private:
  ModelOptions options_;
  WeightFormat block_format_;
  std::uint64_t seed_;
  std::uint64_t layers_made_ = 0;
};

}  // namespace

std::shared_ptr<const Network> random_decoder(const DecoderConfig& config, const ModelOptions& options,
                                              const WeightFormat& block_format, std::uint64_t seed) {
  RandomLayers source(options, block_format, seed);
  return make_decoder(config, options, source);
}

}  // namespace halfbyte::models
