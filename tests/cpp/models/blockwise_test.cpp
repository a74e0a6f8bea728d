// A decoder that is run and calibrated a block at a time.
#include "models/calibration.h"

#include <cmath>

#include "models/tiny_decoder.h"
#include "quantize/rounding.h"

namespace halfbyte::test {
namespace {

constexpr std::int64_t kLength = 48;

class SmallBlockwise : public BackendTest {
 protected:
  SmallBlockwise() {
    tiny_.config.layers = 1;
    tiny_.config.intermediate_size = 64;
    tiny_.config.query_heads = 2;
    tiny_.config.kv_heads = 1;
    tiny_.make_weights();
  }

  /// Each sequence by itself, from a whole model on the CPU.
  std::vector<float> whole_logits(const TinyDecoder& decoder) const {
    const Model model = decoder.load({.activations = Activations::floating});
    std::vector<float> logits;
    for (auto first = tokens_.begin(); first != tokens_.end(); first += kLength)
      std::ranges::copy(logits_of(model, {first, first + kLength}), std::back_inserter(logits));
    return logits;
  }

  double error(const std::vector<float>& found) const {
    const std::vector<float> exact = whole_logits(tiny_);
    double sum = 0;
    double norm = 0;
    for (std::size_t i = 0; i < exact.size(); ++i) {
      sum += std::pow(found[i] - exact[i], 2);
      norm += std::pow(exact[i], 2);
    }
    return std::sqrt(sum / norm);
  }

  TinyDecoder tiny_;
  std::vector<std::int32_t> tokens_ = random_tokens(2 * kLength, 1);
};

TEST_P(SmallBlockwise, GivesTheWholeModelsLogits) {
  models::Blockwise hidden(tiny_.config, GetParam().device, tokens_, kLength, tiny_.reader());
  hidden.run_next_block(tiny_.reader());
  std::vector<float> logits(tokens_.size() * tiny_.config.vocabulary_size);
  hidden.run_head(tiny_.reader(),
                  {logits.data(), DType::float32, {std::ssize(tokens_), tiny_.config.vocabulary_size}});
  EXPECT_LT(error(logits), on_gpu() ? 3e-2 : 1e-5);
}

TEST_P(SmallBlockwise, CalibratesBetterThanPlainRounding) {
  const quantize::GridRule rule{.group_size = 64};
  models::Calibration calibration;
  TinyDecoder rounded = tiny_;
  for (auto& [name, weight] : rounded.weights) {
    if (!name.ends_with("proj.weight")) continue;
    calibration.rules[name.substr(0, name.rfind('.'))] = rule;
    weight = quantize::round_to_nearest(std::get<DenseWeight>(weight).tensor, rule);
  }
  const models::QuantizedBlock block =
      models::Calibrator(tiny_.config, GetParam().device, calibration, tokens_, kLength, tiny_.reader())
          .quantize_next_block(tiny_.reader(), [](std::int64_t /*done*/) {});
  ASSERT_EQ(block.matrices.size(), 7);
  TinyDecoder fitted = tiny_;
  for (const auto& [name, matrix] : block.matrices) fitted.weights[name + ".weight"] = matrix;
  for (const auto& [name, values] : block.vectors)
    fitted.weights[name] = dense_weight(values, {std::ssize(values)});
  EXPECT_LT(error(whole_logits(fitted)), 0.6 * error(whole_logits(rounded)));
}

HALFBYTE_INSTANTIATE(SmallBlockwise, (std::vector<Backend>{{Device::cpu(), cpu::best_isa(), DType::float32},
                                                           {Device::cuda(), std::nullopt, DType::bfloat16}}));

}  // namespace
}  // namespace halfbyte::test
