// RWKV-7 through the public C++ interface. The Python suite holds its arithmetic against other models.
#include <cmath>

#include "core/arithmetic.h"
#include "halfbyte/world_tokenizer.h"
#include "models/tiny_decoder.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

constexpr RwkvConfig kConfig{.vocabulary_size = 40,
                             .hidden_size = 64,
                             .intermediate_size = 128,
                             .layers = 2,
                             .decay_rank = 8,
                             .rate_rank = 16,
                             .value_rank = 12,
                             .gate_rank = 24};

std::optional<Weight> random_weight(const std::string& name) {
  if (name.ends_with("time_state")) return std::nullopt;
  const std::map<std::string, std::vector<std::int64_t>> matrices{{"emb.weight", {40, 64}},
                                                                  {"head.weight", {40, 64}},
                                                                  {"r_k", {1, 64}},
                                                                  {"receptance.weight", {64, 64}},
                                                                  {"att.key.weight", {64, 64}},
                                                                  {"att.value.weight", {64, 64}},
                                                                  {"output.weight", {64, 64}},
                                                                  {"ffn.key.weight", {128, 64}},
                                                                  {"ffn.value.weight", {64, 128}},
                                                                  {"w1", {64, 8}},
                                                                  {"w2", {8, 64}},
                                                                  {"a1", {64, 16}},
                                                                  {"a2", {16, 64}},
                                                                  {"v1", {64, 12}},
                                                                  {"v2", {12, 64}},
                                                                  {"g1", {64, 24}},
                                                                  {"g2", {24, 64}}};
  std::vector<std::int64_t> shape{64};
  for (const auto& [ending, sizes] : matrices) shape = name.ends_with(ending) ? sizes : shape;
  std::vector<float> values(shape.size() == 1 ? 64 : shape[0] * shape[1]);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const float unit = random_unit(std::hash<std::string>{}(name), i);
    values[i] = shape.size() == 1 ? unit : (unit - 0.5F) / 2;
  }
  return dense_weight(std::move(values), shape);
}

std::vector<float> logits_after(const Model& model, const std::vector<std::int32_t>& tokens,
                                const std::optional<RwkvState>& state) {
  std::vector<float> logits(tokens.size() * kConfig.vocabulary_size);
  model.logits(tokens, {logits.data(), DType::float32, {std::ssize(tokens), kConfig.vocabulary_size}}, state);
  return logits;
}

double relative_error(std::span<const float> found, std::span<const float> expected) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(found[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return std::sqrt(error / norm);
}

class SmallRwkvModel : public ModelTest {};

TEST_P(SmallRwkvModel, ResumesFromAStateAndAgreesWithTheCpu) {
  const double tolerance = on_gpu() ? 16 * unit_roundoff(dtype()) : 1e-5;
  for (const int bits : {0, 8}) {
    ModelOptions chosen = options();
    chosen.weight_bits = bits;
    const Model model(kConfig, random_weight, chosen);
    const Model cpu(kConfig, random_weight, {.weight_bits = bits, .activations = Activations::floating});
    const std::vector<float> whole = logits_after(cpu, {3, 9, 27, 1, 39}, {});
    const auto expected = std::span(whole).last(2 * kConfig.vocabulary_size);
    const std::vector<std::int32_t> start{3, 9, 27};
    EXPECT_LT(relative_error(logits_after(model, {1, 39}, cpu.prefill(start)), expected), tolerance);
    EXPECT_LT(relative_error(logits_after(cpu, {1, 39}, model.prefill(start)), expected), tolerance);
    EXPECT_GT(relative_error(logits_after(model, {1, 39}, {}), expected), 0.1);
  }
}

TEST_P(SmallRwkvModel, ReusesSlotsAndPenalizesOnlyTheRequestsThatAskForIt) {
  ModelOptions chosen = options();
  chosen.batch_invariant = true;
  chosen.max_batch = 2;
  const Model model(kConfig, random_weight, chosen);
  const std::vector<Request> requests{{.prompt = {5, 6, 7}, .max_tokens = 2},
                                      {.prompt = {8}, .max_tokens = 4, .presence_penalty = -100},
                                      {.prompt = {9, 10}, .max_tokens = 3}};
  const auto together = model.generate(requests);
  EXPECT_EQ(together[0], model.generate({requests[0]})[0]);
  EXPECT_EQ(together[1], std::vector(4, together[1][0]));
  EXPECT_NE(together[1], model.generate({{.prompt = {8}, .max_tokens = 4}})[0]);
  EXPECT_EQ(together[2], model.generate({requests[2]})[0]);
}

HALFBYTE_INSTANTIATE(SmallRwkvModel, model_backends());

TEST(RwkvModel, RefusesAStateOfAnotherShapeOrFamily) {
  const std::vector<float> zeros(std::size_t{3} * 64 * 64);
  const RwkvState state({zeros.data(), DType::float32, {3, 1, 64, 64}}, {}, {});
  const std::vector<Request> requests{{.prompt = {1}, .state = state}};
  EXPECT_EQ(error_of([&] { Model(kConfig, random_weight).generate(requests); }),
            "ArgumentError: state: expected shape [2, 1, 64, 64], found [3, 1, 64, 64]");
  EXPECT_EQ(error_of([&] { TinyDecoder().load({}).generate(requests); }),
            "UnsupportedError: state: only an RWKV-7 model has one");
  EXPECT_EQ(error_of([&] { RwkvState(state.wkv(), state.att_shift().slice(0, 0, 2), {}); }),
            "ArgumentError: att_shift: expected shape [3, 64], found [2, 64]");
}

TEST(WorldTokenizer, FallsBackToTheLastWholeToken) {
  std::vector<std::string> tokens{""};
  for (int byte = 0; byte < 256; ++byte) tokens.emplace_back(1, static_cast<char>(byte));
  tokens.insert(tokens.end(), {"ab", "abcd"});
  const WorldTokenizer tokenizer(tokens);
  const std::vector<std::int32_t> ids{257, 'c' + 1, 258, 256};
  EXPECT_EQ(tokenizer.encode("abcabcd\xFF"), ids);
  EXPECT_EQ(tokenizer.decode(ids), "abcabcd\xFF");
}

}  // namespace
}  // namespace halfbyte::test
