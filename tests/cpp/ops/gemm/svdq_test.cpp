// SvdqLinear with its LoRAs, SvdqMlp, W8A8 weights in Linear, and what all of them refuse.
#include "halfbyte/svdq.h"

#include <cmath>

#include "bench/native/random_weights.h"
#include "core/check.h"
#include "ops/gemm/linear.h"
#include "ops/gemm/reference.h"
#include "ops/gemm/w4a4_w8a8_fixture.h"
#include "ops/reference.h"
#include "weights/code_values.h"
#include "weights/join.h"

namespace halfbyte::test {
namespace {

template <class Layer>
std::vector<float> result_of(const Layer& layer, const DeviceTensor& x, std::int64_t outputs, Place place) {
  const DeviceTensor y(place, x.view().dtype, {x.view().shape[0], outputs});
  if constexpr (std::is_same_v<Layer, SvdqLinear>) {
    layer.run(x.view(), y.view(), {}, place.stream);
  } else {
    layer.run(x.view(), y.view(), place.stream);
  }
  return y.download();
}

TEST_P(SvdqGemmTest, SmallLoraAtStrengthZeroGivesTheBaseBits) {
  const DeviceTensor x(place(), dtype(), {5, 64}, uneven_rows(5, 64, 1));
  for (const LayerKind& kind : kinds(false)) {
    const SvdqLinear base(make_weights(kind, 40, 64, kind.weights == CodeType::int8 ? 0 : 24), options(kind));
    const SvdqLinear muted = base.with_lora("a", reference::random_low_rank(40, 64, 4, 2), 0);
    EXPECT_TRUE(same_bits(result_of(muted, x, 40, place()), result_of(base, x, 40, place())))
        << base.kernel(5);
  }
}

TEST_P(SvdqGemmTest, LorasLeaveNoTrace) {
  const DeviceTensor x(place(), dtype(), {9, 200}, uneven_rows(9, 200, 1));
  const auto y = [&](const SvdqLinear& layer) { return result_of(layer, x, 40, place()); };
  const LowRank a = reference::random_low_rank(40, 200, 4, 2);
  const LowRank b = reference::random_low_rank(40, 200, 130, 3);
  for (const LayerKind& kind : kinds(false)) {
    for (const std::int64_t rank : {0, 24}) {
      const SvdqLinear base(make_weights(kind, 40, 200, rank), options(kind));
      SCOPED_TRACE(concat(base.kernel(9), " R=", rank));
      const SvdqLinear halved = base.with_lora("a", a).with_lora_strength("a", 0.5F);
      EXPECT_FALSE(same_bits(y(halved), y(base)));
      EXPECT_TRUE(same_bits(y(halved), y(base.with_lora("a", a, 0.5F))));
      EXPECT_TRUE(same_bits(y(halved.with_lora_strength("a", 0)), y(base)));

      const SvdqLinear both = halved.with_lora("b", b, -2);
      EXPECT_EQ(both.rank(), (rank + 15) / 16 * 16 + 16 + 130);
      EXPECT_TRUE(same_bits(y(both.with_lora_strength("b", 0)), y(halved)));
      EXPECT_TRUE(same_bits(y(both.without_lora("b")), y(halved)));
      EXPECT_TRUE(same_bits(y(both.without_lora("a")), y(base.with_lora("b", b, -2))));
      const SvdqLinear neither = both.without_lora("a").without_lora("b");
      EXPECT_EQ(neither.rank(), rank);
      EXPECT_EQ(neither.bytes(), base.bytes());
      EXPECT_TRUE(same_bits(y(neither), y(base)));
    }
  }
}

TEST_P(SvdqGemmTest, ReadsBackTheDenseLayer) {
  const DeviceTensor x(place(), dtype(), {4, 150}, uneven_rows(4, 150, 1));
  const LowRank lora = reference::random_low_rank(37, 150, 3, 2);
  for (const LayerKind& kind : kinds(true)) {
    const SvdqWeights weights = make_weights(kind, 37, 150, 20);
    const SvdqLinear base(weights, options(kind));
    EXPECT_EQ(base.weights().residual.codes, weights.residual.codes);
    EXPECT_TRUE(same_bits(result_of(SvdqLinear(base.weights(), options(kind)), x, 37, place()),
                          result_of(base, x, 37, place())));
    if (kind.weights == CodeType::int8) continue;

    std::vector<float> dense(37 * 150);
    std::vector<float> bias(37);
    base.with_lora("a", lora, 0.75F)
        .dequantize({dense.data(), DType::float32, {37, 150}}, {bias.data(), DType::float32, {37}});
    const std::vector<double> found = reference::linear({.x = x.host()}, dense, bias);

    const SvdqWeights alone{
        .residual = {37, 150, 4, 64, std::vector<std::uint8_t>(37 * 150), std::vector<float>(37 * 3)},
        .low_rank = lora,
        .dtype = weights.dtype};
    const std::vector<double> first =
        reference::svdq_accumulators({.x = x.host()}, weights, Activations::floating).values;
    const std::vector<double> second =
        reference::svdq_accumulators({.x = x.host()}, alone, Activations::floating).values;
    for (std::size_t i = 0; i < found.size(); ++i)
      ASSERT_NEAR(found[i], first[i] + 0.75 * second[i], 1e-5) << base.kernel(4);
  }
}

TEST_P(SvdqGemmTest, Int4WeightsStayUnderThreeTenthsOfSixteenBits) {
  const SvdqWeights weights = make_weights({}, 3072, 3072, 32);
  const SvdqLinear layer(weights, {GetParam().device});
  EXPECT_LT(layer.bytes(), 0.3 * 2 * 3072 * 3072);
  EXPECT_GT(layer.bytes(), 3072 * 3072 / 2);
}

TEST_P(SvdqGemmTest, SmallMlpIsItsTwoLayers) {
  const DeviceTensor x(place(), dtype(), {5, 64}, uneven_rows(5, 64, 1));
  for (LayerKind kind : kinds(false)) {
    const SvdqLinear fc1(make_weights(kind, 136, 64, 16), options(kind));
    kind.shifted = kind.weights == CodeType::int4;
    const SvdqLinear fc2(make_weights(kind, 24, 136, 24), options(kind));
    const SvdqMlp mlp(fc1, fc2);

    // Codes are made from rows of the layer's type.
    const bool rounds = kind.compute == Activations::int4 && dtype() == DType::float32;
    DeviceTensor hidden(place(), dtype(), {5, 136});
    fc1.run(x.view(), hidden.view(), {Nonlinearity::gelu}, place().stream);
    std::vector<float> values = hidden.download();
    for (float& value : values) value = round_to_dtype(value, rounds ? layer_dtype() : dtype());
    hidden.fill(values);
    const std::vector<float> apart = result_of(fc2, hidden, 24, place());

    const std::size_t bytes = mlp.workspace_bytes(5);
    const DeviceTensor workspace(place(), DType::uint8, {static_cast<std::int64_t>(bytes)});
    const DeviceTensor y(place(), dtype(), {5, 24});
    mlp.run(x.view(), y.view(), place().stream, {workspace.view().data, bytes});
    workspace.check_guards();
    // A down projection that is summed in another order may be rounded the other way.
    const double tolerance = on_gpu() ? 8 * unit_roundoff(dtype()) : 0;
    EXPECT_TRUE(matches(y.download(), {{apart.begin(), apart.end()}, std::vector(apart.size(), tolerance)}))
        << fc2.kernel(5);
    EXPECT_TRUE(same_bits(result_of(mlp, x, 24, place()), y.download()));
  }
}

TEST_P(SvdqGemmTest, LinearRunsW8a8WeightsOnEitherRoute) {
  const DeviceTensor x(place(), dtype(), {5, 96}, uneven_rows(5, 96, 1));
  const SvdqWeights weights = make_weights({CodeType::int8, Activations::int8, false, {0.02F, 5}}, 40, 96, 0);
  const TensorView bias(weights.bias.data(), DType::float32, {40});
  LinearOptions chosen = options(kW8a8);
  const std::vector<float> wanted = result_of(SvdqLinear(weights, chosen), x, 40, place());
  for (const Activations activations : {Activations::automatic, Activations::int8}) {
    chosen.activations = activations;
    const Linear layer(weights.residual, bias, chosen);
    EXPECT_TRUE(same_bits(result_of(layer, x, 40, place()), wanted));
    std::vector<float> dense(40 * 96);
    layer.dequantize({dense.data(), DType::float32, {40, 96}});
    EXPECT_EQ(dense, reference::dequantize(weights.residual));
  }

  const WeightFormat format{
      .out_features = 40, .in_features = 96, .element = Element::int8, .group_size = 96, .int8_inputs = true};
  const ops::LinearPtr random = reference::random_linear(format, 1, chosen);
  EXPECT_EQ(ops::plan_linear(format, 5, chosen).kernel, random->kernel(5));
  EXPECT_EQ(ops::plan_linear(format, 5, chosen).bytes, random->bytes());

  QuantizedMatrix weight_only = weights.residual;
  weight_only.int8_inputs.reset();
  const LinearOptions floats{GetParam().device, Activations::floating};
  EXPECT_TRUE(same_bits(result_of(Linear(weights.residual, bias, floats), x, 40, place()),
                        result_of(Linear(weight_only, bias, floats), x, 40, place())));
}

TEST(W8a8, JoinsOnlyLayersThatRoundTheirInputsAlike) {
  QuantizedMatrix first = reference::random_svdq_weights(svdq_format(4, 8, CodeType::int8), 1).residual;
  first.int8_inputs = Int8Inputs{0.5F, 3};
  QuantizedMatrix second = first;
  EXPECT_EQ(layouts::interleave_rows(first, second).int8_inputs, first.int8_inputs);
  second.int8_inputs = Int8Inputs{0.25F, 3};
  EXPECT_FALSE(layouts::can_join(first, second));
  second.int8_inputs.reset();
  EXPECT_FALSE(layouts::can_join(first, second));
}

TEST(SvdqErrors, NameWhatIsWrongWithTheWeights) {
  const auto refusal = [](void (*spoil)(SvdqWeights&), CodeType type = CodeType::int4,
                          const LinearOptions& options = {}) {
    SvdqWeights weights =
        reference::random_svdq_weights(svdq_format(8, 128, type, 2, false, DType::float16), 1);
    spoil(weights);
    return error_of([&] { const SvdqLinear layer(weights, options); });
  };
  EXPECT_EQ(refusal([](auto& w) { w.residual.scales.pop_back(); }),
            "ArgumentError: scales: expected 8 x 2 values, found 15");
  EXPECT_EQ(refusal([](auto& w) { w.e2m1 = true; }),
            "ArgumentError: residual: expected 4 bits in groups of 16, or int8_inputs, found 4 bits in "
            "groups of 64");
  EXPECT_EQ(refusal([](auto& w) { w.smooth[5] = 0; }),
            "ArgumentError: smooth: expected factors that can be divided by, found 0");
  EXPECT_EQ(refusal([](auto& w) { w.bias.resize(7); }), "ArgumentError: bias: expected 8 values, found 7");
  EXPECT_EQ(refusal([](auto& w) { w.low_rank.up[0] = 1e5; }),
            "ArgumentError: up: expected values that are finite in float16, found 100000");
  EXPECT_EQ(refusal([](auto& w) { w.low_rank.rank = 1025; }),
            "ArgumentError: rank: expected 0 to 1024, found 1025");
  EXPECT_EQ(refusal([](auto& w) { w.shifted = true; }, CodeType::e2m1),
            "ArgumentError: shifted: expected int4 weights, found e2m1");
  EXPECT_EQ(refusal([](auto& w) { w.residual.int8_inputs = Int8Inputs{.zero = 1}; }, CodeType::int8),
            "ArgumentError: input zero: expected 0 without a fixed scale, found 1");
  EXPECT_EQ(refusal([](auto& w) { w.residual.int8_inputs = Int8Inputs{}; }),
            "ArgumentError: int8_inputs: expected 8 bits in one group, found 4 bits in groups of 64");
  EXPECT_EQ(refusal([](auto&) {}, CodeType::int8, {.activations = Activations::fp8}),
            "UnsupportedError: activations: fp8 and int4 need 4-bit weights, not W8A8");
  EXPECT_TRUE(refusal([](auto&) {}, CodeType::int4, {.kernel = "none"})
                  .starts_with("ArgumentError: kernel: expected, for this layer and call, one of "));
}

TEST(SvdqErrors, NameWhatIsWrongWithACallAndLeaveTheLayerUsable) {
  const SvdqWeights weights = reference::random_svdq_weights(svdq_format(384, 64, CodeType::int4, 16), 1);
  const SvdqLinear layer(weights, {.activations = Activations::int4});
  const DeviceTensor x({}, DType::float32, {6, 64}, uneven_rows(6, 64, 1));
  const DeviceTensor y({}, DType::float32, {6, 384});
  const std::vector<float> before = result_of(layer, x, 384, {});
  const auto with = [&](const Epilogue& epilogue) {
    return error_of([&] { layer.run(x.view(), y.view(), epilogue); });
  };

  const std::vector<float> ones(6 * 128, 1);
  const TensorView norm(ones.data(), DType::float32, {128});
  const auto table = [&](std::int64_t rows) {
    return TensorView(ones.data(), DType::float32, {rows, 64, 2});
  };
  EXPECT_EQ(with({.stage = RotatedHeads{norm, norm, 0, table(4)}}),
            "ArgumentError: rotary: expected a length that divides the 6 rows, found shape [4, 64, 2]");
  EXPECT_EQ(with({.stage = RotatedHeads{norm, {}, 0, table(6)}}),
            "ArgumentError: key_norm_weight: expected shape [128], found []");
  EXPECT_EQ(with({.stage = RotatedHeads{norm, norm, 0, table(6), {y.view().data, DType::float32, {1, 256}}}}),
            "ArgumentError: y: expected memory of its own, found an overlap with pool");
  EXPECT_EQ(with({Nonlinearity::glu}), "ArgumentError: y: expected shape [6, 192], found [6, 384]");
  EXPECT_EQ(with({Nonlinearity::glu, LinearAttention{6}}),
            "ArgumentError: epilogue: expected no stage after a GLU, found one");
  EXPECT_EQ(with({.stage = LinearAttention{}}), "ArgumentError: tokens: expected at least 1, found 0");

  const DeviceCodes codes({}, CodeType::int4, 6, 64, 16);
  EXPECT_EQ(with({.stage = Requantization{{CodeType::uint4}, codes.view()}}),
            "ArgumentError: out.type: expected uint4 codes, found int4");
  ActivationCodes wrong = codes.view();
  wrong.scales = wrong.scales.slice(0, 0, 5);
  EXPECT_EQ(error_of([&] { layer.run(wrong, y.view()); }),
            "ArgumentError: scales: expected shape [6, 1], found [5, 1]");
  EXPECT_EQ(error_of([&] { SvdqLinear(weights).run(codes.view(), y.view()); }),
            "ArgumentError: x: expected floats for this layer's compute type, found codes");
  EXPECT_EQ(error_of([&] { quantize_activations(x.view(), {}, codes.view()); }),
            "ArgumentError: out.low_rank: expected no tensor at rank 0, found shape [6, 16]");
  EXPECT_EQ(error_of([&] { quantize_activations(x.view(), {.glu = true}, codes.view()); }),
            "ArgumentError: glu: expected int8 codes, found int4");
  EXPECT_EQ(error_of([&] { layer.run(y.view(), y.view()); }),
            "ArgumentError: x: expected shape [any, 64], found [6, 384]");

  const SvdqLinear tuned = layer.with_lora("a", reference::random_low_rank(384, 64, 2, 1));
  EXPECT_EQ(error_of([&] { (void)tuned.with_rank_scales({1}); }),
            "ArgumentError: rank_scales: expected 2 values, found 1");
  EXPECT_EQ(error_of([&] { (void)tuned.without_lora("b"); }),
            "ArgumentError: name: expected one of the layer's LoRAs ('a'), found 'b'");
  EXPECT_EQ(error_of([&] { (void)tuned.with_lora("a", {}); }),
            "ArgumentError: name: expected one that no LoRA of the layer has, found 'a'");
  EXPECT_EQ(error_of([&] { (void)tuned.with_lora("b", reference::random_low_rank(384, 60, 2, 1)); }),
            "ArgumentError: down: expected 128 values, found 120");
  EXPECT_EQ(error_of([&] { const SvdqMlp mlp(layer, layer); }),
            "ArgumentError: fc2: expected 384 inputs, found 64");
  EXPECT_TRUE(same_bits(result_of(layer, x, 384, {}), before));
}

}  // namespace
}  // namespace halfbyte::test
