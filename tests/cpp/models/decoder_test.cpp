#include "models/decoder.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "engine/engine.h"
#include "models/plan.h"
#include "models/tiny_decoder.h"
#include "quantize/rounding.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

class Decoder : public ModelTest {
 protected:
  /// Against the float32 logits of `expected` on the CPU.
  static void expect_logits(const TinyDecoder& found, const TinyDecoder& expected) {
    const std::vector<std::int32_t> tokens = random_tokens(70, 1);
    const std::vector<float> ours = logits_of(found.load(options()), tokens);
    const std::vector<float> exact = logits_of(expected.load({.activations = Activations::floating}), tokens);
    double error = 0;
    double norm = 0;
    for (std::size_t i = 0; i < exact.size(); ++i) {
      error += std::pow(ours[i] - exact[i], 2);
      norm += std::pow(exact[i], 2);
    }
    const double tolerance = dtype() == DType::float32 ? 1e-5 : dtype() == DType::float16 ? 5e-3 : 3e-2;
    EXPECT_LT(std::sqrt(error / norm), tolerance);
  }

  /// Quantizes the projections with the bits and the rotation of the input order that `choose` gives for
  /// each name, and compares with a dense decoder of the same values.
  static void expect_like_dense(const std::function<std::pair<int, int>(const std::string&)>& choose) {
    TinyDecoder quantized;
    TinyDecoder dense;
    for (auto& [name, weight] : quantized.weights) {
      if (!name.ends_with("proj.weight")) continue;
      const auto [bits, rotation] = choose(name);
      QuantizedMatrix matrix = quantize::round_to_nearest(std::get<DenseWeight>(weight).tensor, bits);
      if (rotation > 0) {
        matrix.input_order.resize(matrix.in_features);
        std::iota(matrix.input_order.begin(), matrix.input_order.end(), 0);
        std::rotate(matrix.input_order.begin(), matrix.input_order.begin() + rotation,
                    matrix.input_order.end());
      }
      Linear(matrix, {}).dequantize(std::get<DenseWeight>(dense.weights[name]).tensor);
      weight = std::move(matrix);
    }
    expect_logits(quantized, dense);
  }
};

TEST_P(Decoder, JoinsQuantizedProjections) {
  expect_like_dense([](const std::string&) { return std::pair(4, 0); });
}

TEST_P(Decoder, JoinsProjectionsWithTheSameInputOrder) {
  expect_like_dense([](const std::string&) { return std::pair(4, 37); });
}

TEST_P(Decoder, RunsProjectionsWithDifferentInputOrdersApart) {
  int rotation = 0;
  expect_like_dense([&](const std::string&) { return std::pair(4, ++rotation); });
}

TEST_P(Decoder, RunsProjectionsWithDifferentBitsApart) {
  expect_like_dense([](const std::string& name) {
    return std::pair(name.ends_with("k_proj.weight") || name.ends_with("up_proj.weight") ? 8 : 4, 0);
  });
}

TEST_P(Decoder, SharesATiedHeadWithTheEmbedding) {
  TinyDecoder untied;
  untied.weights["lm_head.weight"] = untied.weights["model.embed_tokens.weight"];
  TinyDecoder tied = untied;
  tied.config.tied_head = true;
  tied.weights.erase("lm_head.weight");
  expect_logits(tied, untied);
  EXPECT_LT(tied.load(options()).bytes(), untied.load(options()).bytes());
}

TEST_P(Decoder, HoldsOneLayersWeightsAtATime) {
  const TinyDecoder tiny;
  const auto lease = std::make_shared<int>();
  long most_held = 0;
  const auto read = [&](const std::string& name) {
    std::optional<Weight> weight = tiny.reader()(name);
    if (name.ends_with(".weight")) std::get<DenseWeight>(weight.value()).owner = lease;
    most_held = std::max(most_held, lease.use_count() - 1);
    return weight;
  };
  const Model model(tiny.config, read, options());
  EXPECT_EQ(most_held, 3);
  EXPECT_EQ(lease.use_count(), 1);
}

TEST_P(Decoder, RunsLayersThatDifferAndHaveOtherNames) {
  // The second layer gets a wider MLP whose added channels are zero, so the model stays the same function.
  const TinyDecoder plain;
  TinyDecoder wider;
  wider.config.layer_specs = {plain.config.layer_spec(0), plain.config.layer_spec(1)};
  MlpSpec& mlp = wider.config.layer_specs[1].mlp;
  const std::int64_t narrow = std::exchange(mlp.intermediate_size, 320);
  const std::int64_t hidden = plain.config.hidden_size;
  const auto widen = [&](const std::string& name, std::int64_t rows, std::int64_t columns,
                         const std::vector<std::int64_t>& shape) {
    const TensorView& old = std::get<DenseWeight>(plain.weights.at(name)).tensor;
    std::vector<float> values(shape.front() * (shape.size() == 2 ? shape.back() : 1));
    const std::int64_t stride = shape.size() == 2 ? shape.back() : 1;
    for (std::int64_t row = 0; row < rows; ++row) {
      std::copy_n(static_cast<const float*>(old.data) + row * columns, columns,
                  values.begin() + row * stride);
    }
    wider.weights.erase(name);
    wider.weights["other." + name] = dense_weight(values, shape);
  };
  for (LinearSpec* part : {&mlp.gate, &mlp.up}) {
    widen(part->name + ".weight", narrow, hidden, {320, hidden});
    widen(part->name + ".bias", narrow, 1, {320});
  }
  widen(mlp.down.name + ".weight", hidden, narrow, {hidden, 320});
  widen(mlp.down.name + ".bias", hidden, 1, {hidden});
  for (LinearSpec* part : {&mlp.gate, &mlp.up, &mlp.down}) part->name = "other." + part->name;

  expect_logits(wider, plain);
  wider.config.layer_specs.pop_back();
  EXPECT_THROW(wider.load(options()), ArgumentError);
}

TEST_P(Decoder, SmallLayersMayDifferInTheirHeads) {
  // The first layer gets a KV head for each query head, by repeating the shared ones.
  const TinyDecoder plain;
  TinyDecoder repeated;
  repeated.config.layer_specs = {plain.config.layer_spec(0), plain.config.layer_spec(1)};
  AttentionSpec& attention = repeated.config.layer_specs[0].attention;
  const int shared = std::exchange(attention.kv_heads, attention.query_heads);
  for (const std::string& module : {attention.key.name, attention.value.name}) {
    for (const std::string& name : {module + ".weight", module + ".bias"}) {
      const TensorView& old = std::get<DenseWeight>(plain.weights.at(name)).tensor;
      const std::int64_t size = old.elements() / shared;
      std::vector<float> values;
      for (int head = 0; head < attention.query_heads; ++head) {
        const float* first =
            static_cast<const float*>(old.data) + head * shared / attention.query_heads * size;
        values.insert(values.end(), first, first + size);
      }
      std::vector<std::int64_t> shape{std::int64_t{attention.query_heads} * attention.head_size};
      if (old.rank == 2) shape.push_back(old.shape[1]);
      repeated.weights[name] = dense_weight(values, shape);
    }
  }
  expect_logits(repeated, plain);
}

TEST_P(Decoder, RefusesLogitsThatAreNotFinite) {
  TinyDecoder tiny;
  const std::int64_t hidden = tiny.config.hidden_size;
  // Each value is finite, and the products with them are not.
  tiny.weights["model.norm.weight"] = dense_weight(std::vector<float>(hidden, 3e38F), {hidden});
  const Model model = tiny.load(options());
  EXPECT_THROW(logits_of(model, random_tokens(3, 1)), Error);
}

HALFBYTE_INSTANTIATE(Decoder, model_backends());

TEST(DecoderErrors, NameTheWeight) {
  const std::string name = "model.layers.1.mlp.up_proj.weight";
  TinyDecoder tiny;
  const auto load = [&] { tiny.load({}); };
  QuantizedMatrix matrix = quantize::round_to_nearest(std::get<DenseWeight>(tiny.weights[name]).tensor, 4);
  matrix.scales.pop_back();
  tiny.weights[name] = matrix;
  EXPECT_EQ(error_of(load), "CheckpointError: " + name + ": scales: expected 192 x 1 values, found 191");
  tiny.weights[name] = dense_weight(std::vector<float>(6), {2, 3});
  EXPECT_EQ(error_of(load),
            "CheckpointError: " + name + ": expected shape [192, 128] from the config, found [2, 3]");
  tiny.weights.erase(name);
  EXPECT_EQ(error_of(load), "CheckpointError: " + name + ": this weight is missing");
}

TEST(DecoderErrors, NameTheOption) {
  const TinyDecoder tiny;
  EXPECT_EQ(error_of([&] { tiny.load({.weight_bits = 3}); }),
            "ArgumentError: weight_bits: expected 0, 4 or 8, found 3");
  EXPECT_EQ(error_of([&] { tiny.load({.head_bits = 6}); }),
            "ArgumentError: head_bits: expected 0, 4 or 8, found 6");
  EXPECT_EQ(error_of([&] { tiny.load({.kv_cache_bits = 16}); }),
            "ArgumentError: kv_cache_bits: expected 0, 4 or 8, found 16");
  EXPECT_EQ(error_of([&] { tiny.load({.max_batch = 0}); }),
            "ArgumentError: max_batch: expected at least 1, found 0");
  EXPECT_THROW(Model(DecoderConfig{}, tiny.reader()), ArgumentError);
  EXPECT_THROW(Model(tiny.config, nullptr), ArgumentError);
  DecoderConfig unnamed = tiny.config;
  unnamed.final_norm.clear();
  EXPECT_THROW(Model(unnamed, tiny.reader()), ArgumentError);
}

TEST(DecoderPlan, JoinsOnlyEqualInputOrdersAndStatesWidening) {
  const TinyDecoder tiny;
  const auto formats = [&](const std::string& name) -> models::StoredFormat {
    const TensorView& weight = std::get<DenseWeight>(tiny.weights.at(name + ".weight")).tensor;
    if (!name.ends_with("proj")) return {{weight.shape[0], weight.shape[1], Element::float16}};
    return {{weight.shape[0], weight.shape[1], Element::int3, 64, ZeroKind::integer, weight.shape[1]},
            name == "model.layers.1.self_attn.v_proj" ? 2 : 1};
  };
  const std::vector<models::PlannedLayer> layers = models::plan_decoder(tiny.config, {}, formats, 64);
  std::vector<std::int64_t> rows;
  rows.reserve(layers.size());
  for (const models::PlannedLayer& layer : layers) rows.push_back(layer.format.out_features);
  EXPECT_EQ(rows, (std::vector<std::int64_t>{200, 512, 128, 384, 128, 256, 128, 128, 128, 384, 128, 200}));
  EXPECT_EQ(layers[1].format.bits(), 3);
  EXPECT_EQ(layers[1].decode.stored_bits, 4);
}

}  // namespace
}  // namespace halfbyte::test
