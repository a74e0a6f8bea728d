// Decoders with experts, and with Granite's scales.
#include <algorithm>
#include <cmath>
#include <regex>

#include "core/floats.h"
#include "models/tiny_decoder.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

class ExpertsModel : public ModelTest {
 protected:
  static TinyDecoder mixture(int experts, int top_k) {
    TinyDecoder tiny;
    tiny.config.intermediate_size = 64;
    tiny.config.experts = experts;
    tiny.config.top_k = top_k;
    tiny.make_weights();
    return tiny;
  }

  static void expect_logits(const TinyDecoder& found, const TinyDecoder& expected) {
    const std::vector<std::int32_t> tokens = random_tokens(5, 1);
    const std::vector<float> exact = logits_of(expected.load({}), tokens);
    const double tolerance = dtype() == DType::float32 ? 1e-5 : dtype() == DType::float16 ? 5e-3 : 3e-2;
    EXPECT_TRUE(
        matches(logits_of(found.load(options()), tokens),
                {{exact.begin(), exact.end()}, std::vector(exact.size(), 10 * tolerance), tolerance}));
  }

  static void multiply(TinyDecoder& tiny, const std::string& pattern, float factor) {
    const std::regex names(pattern);
    for (auto& [name, weight] : tiny.weights) {
      if (!std::regex_search(name, names)) continue;
      const TensorView tensor = std::get<DenseWeight>(weight).tensor;
      std::vector<float> values = to_floats(tensor);
      for (float& value : values) value *= factor;
      weight = dense_weight(values, {tensor.shape.begin(), tensor.shape.begin() + tensor.rank});
    }
  }
};

TEST_P(ExpertsModel, SmallMixtureOfEqualExpertsIsTheirMlp) {
  const TinyDecoder dense = mixture(0, 0);
  TinyDecoder tiny = mixture(3, 2);
  const std::regex expert(R"(experts\.\d\.)");
  for (auto& [name, weight] : tiny.weights) {
    if (!name.ends_with("mlp.gate.weight")) weight = dense.weights.at(std::regex_replace(name, expert, ""));
  }
  expect_logits(tiny, dense);
}

TEST_P(ExpertsModel, SmallScalesActAsScaledWeights) {
  TinyDecoder scaled = mixture(2, 2);
  scaled.config.norm_epsilon = 1;
  TinyDecoder folded = scaled;
  scaled.config.embedding_scale = 1.5F;
  scaled.config.residual_scale = 0.3F;
  scaled.config.logit_scale = 0.7F;
  scaled.config.layer_specs = {folded.config.layer_spec(0), folded.config.layer_spec(1)};
  for (LayerSpec& layer : scaled.config.layer_specs) layer.attention.score_scale = 0.25;
  multiply(folded, "embed_tokens", 1.5F);
  multiply(folded, "o_proj|down_proj", 0.3F);
  multiply(folded, "lm_head", 0.7F);
  multiply(folded, "q_proj", 2);
  expect_logits(scaled, folded);
}

TEST_P(ExpertsModel, SmallBatchInvariantRequestsAgreeAloneAndTogether) {
  ModelOptions invariant = options();
  invariant.batch_invariant = true;
  invariant.weight_bits = 4;
  const Model model = mixture(4, 2).load(invariant);
  std::vector<Request> requests(3, {.max_tokens = 3});
  for (int i = 0; i < 3; ++i) requests[i].prompt = random_tokens(5 + i, i);
  const auto together = model.generate(requests);
  EXPECT_EQ(model.generate({requests[1]}).front(), together[1]);
  const std::vector<float> longer = logits_of(model, random_tokens(18, 1));
  const std::vector<float> shorter = logits_of(model, random_tokens(2, 1));
  EXPECT_TRUE(same_bits(shorter, std::span(longer).first(shorter.size())));
}

TEST_P(ExpertsModel, HoldsOneExpertsWeightsAtATime) {
  const TinyDecoder tiny = mixture(6, 2);
  const auto lease = std::make_shared<int>();
  long most_held = 0;
  const auto read = [&](const std::string& name) {
    std::optional<Weight> weight = tiny.reader()(name);
    if (name.find(".experts.") != std::string::npos) std::get<DenseWeight>(weight.value()).owner = lease;
    if (name.ends_with(".weight")) most_held = std::max(most_held, lease.use_count() - 1);
    return weight;
  };
  const Model model(tiny.config, read, options());
  EXPECT_EQ(most_held, 3);
}

TEST_P(ExpertsModel, RefusesImpossibleMixtures) {
  TinyDecoder tiny = mixture(3, 4);
  EXPECT_EQ(error_of([&] { tiny.load(options()); }), "ArgumentError: top_k: expected 1 to 3, found 4");
  tiny.config.top_k = 1;
  tiny.config.layer_specs = {tiny.config.layer_spec(0), tiny.config.layer_spec(1)};
  tiny.config.layer_specs[1].mlp.up.name = "up";
  EXPECT_EQ(error_of([&] { tiny.load(options()); }),
            "ArgumentError: layer_specs: expected {} in the name of an expert's matrix, found up");
}

HALFBYTE_INSTANTIATE(ExpertsModel, model_backends());

}  // namespace
}  // namespace halfbyte::test
