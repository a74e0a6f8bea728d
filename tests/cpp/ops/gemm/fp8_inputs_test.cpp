// Layers whose checkpoint prescribes FP8 activations, and 4-bit layers that are asked for them.
#include <algorithm>
#include <cmath>

#include "bench/native/gemm_check.h"
#include "bench/native/random_weights.h"
#include "ops/gemm/cuda/weight_only/choice.h"
#include "ops/gemm/linear_fixture.h"
#include "ops/gemm/reference.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

constexpr const char* kKernel = "wgmma-fp8";

QuantizedMatrix fp8_matrix(std::int64_t outputs, std::int64_t inputs, std::int64_t group = 128) {
  return reference::random_matrix(
      {outputs, inputs, Element::e4m3, group, ZeroKind::symmetric, 0, false, true}, 1);
}

class Fp8Inputs : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (!IsSkipped() && !gpu_info(place().device).hopper_kernels) GTEST_SKIP() << "FP8 needs Hopper";
  }

  static Layer layer_of(const QuantizedMatrix& matrix, LinearOptions options = {}) {
    options.device = GetParam().device;
    const std::vector<float> bias = random_floats(matrix.out_features, 2);
    return {ops::pack_linear(matrix, bias, options), reference::dequantize(matrix), bias};
  }

  /// Rounding the inputs costs about 2.6%. Against inputs that are rounded alike, little is left: the
  /// output's type, and the rounded inputs' own, in which the reference has them.
  void check(const Layer& layer, const CallSpec& spec) const {
    SCOPED_TRACE(describe(layer.packed->format()) + ", rows " + std::to_string(spec.rows));
    Problem problem(layer, spec, place(), dtype());
    const std::int64_t columns = layer.packed->format().in_features;
    std::vector<float> x = problem.x.download();
    for (std::int64_t i = 0; i < std::ssize(x); ++i)  // Each block has a size of its own, and some are zeros.
      x[i] *= static_cast<float>(random_bits(i / columns, i % columns / 128) % 9);
    problem.x.fill(x);
    const std::vector<float> found = problem.run(kKernel);
    EXPECT_TRUE(same_bits(problem.run(kKernel), found));
    EXPECT_LT(bench::relative_error(found, problem.expected().values, found), 0.05);
    if (spec.norm) return;
    problem.x.fill(reference::rounded_to_fp8(problem.x.download(), columns, 128));
    EXPECT_LT(bench::relative_error(found, problem.expected().values, found),
              dtype() == DType::float16 ? 1.5e-3 : 8e-3);
  }

  /// Both operands are rounded, which costs about 3.7%. The reference then gets them rounded alike.
  void check_4bit(const WeightFormat& format, const CallSpec& spec) const {
    const QuantizedMatrix matrix = reference::random_matrix(format, 1);
    const Layer exact = layer_of(matrix, {.activations = Activations::fp8});
    QuantizedMatrix unscaled = matrix;  // A channel's scale comes after the rounding.
    unscaled.channel_scales.clear();
    Layer rounded = exact;
    rounded.weight = reference::weights_in_fp8(reference::dequantize(unscaled), format.in_features);
    for (std::int64_t i = 0; i < std::ssize(rounded.weight); ++i)
      rounded.weight[i] = matrix.channel_scale(i / format.in_features).applied_to(rounded.weight[i]);
    for (const std::string tile : {"t128-k1", "t128-k2", "t256-k1", "t256-k2"}) {
      const std::string kernel = "wgmma-fp8-c128-" + tile + "-b1";
      SCOPED_TRACE(describe(exact.packed->format()) + ", rows " + std::to_string(spec.rows) + ", " + kernel);
      Problem problem(exact, spec, place(), dtype());
      std::vector<float> x = problem.x.download();
      for (std::int64_t i = 0; i < std::ssize(x); ++i)
        x[i] *= static_cast<float>((i / format.in_features + 1) % 9);
      problem.x.fill(x);
      const std::vector<float> found = problem.run(kernel);
      EXPECT_TRUE(same_bits(problem.run(kernel), found));
      EXPECT_LT(bench::relative_error(found, problem.expected().values, found), 0.07);
      if (spec.norm) continue;
      Problem alike(rounded, spec, place(), dtype());
      alike.x.fill(reference::rounded_to_fp8(problem.x.download(), format.in_features, format.in_features));
      EXPECT_LT(bench::relative_error(found, alike.expected().values, found),
                dtype() == DType::float16 ? 3e-3 : 8e-3);
    }
  }
};

TEST_P(Fp8Inputs, SmallRaggedTilesAndFusedForms) {
  check(layer_of(fp8_matrix(280, 656)), {.rows = 270, .workspace = true});
  const Layer layer = layer_of(fp8_matrix(70, 144, 144));
  check(layer, {.rows = 37, .norm = true, .combine = Combine::swiglu});
  check(layer, {.rows = 3, .x = {1, 1}, .row_scales = true, .combine = Combine::residual, .in_place = true});
}

TEST_P(Fp8Inputs, SmallEveryEpilogueInVectorsAndInElements) {
  for (const int channels : {136, 134}) {
    const Layer layer = layer_of(fp8_matrix(channels, 128));
    for (const Combine combine : {Combine::none, Combine::residual, Combine::swiglu, Combine::gate}) {
      for (const bool float32 : {false, true})
        check(layer, {.rows = 203, .combine = combine, .float32_y = float32});
    }
  }
}

TEST_P(Fp8Inputs, SmallScalesThatDifferWithinABlock) {
  // In turn: alike, by the channel's parity, different in the last channel alone, and all different.
  QuantizedMatrix matrix = fp8_matrix(128, 512);
  for (int channel = 0; channel < 128; ++channel) {
    float* scales = &matrix.scales[4 * channel];
    scales[0] = 0x1.8p-10F;  // The largest, which decides how a channel's are stored.
    scales[1] = channel % 2 == 0 ? 0x1p-10F : 0x1p-12F;
    scales[2] = channel < 127 ? 0x1p-13F : 0x1p-10F;
    scales[3] = static_cast<float>(channel + 1) * 0x1p-17F;
  }
  check(layer_of(matrix), {.rows = 77});
}

TEST_P(Fp8Inputs, ManyTilesAndLongRows) {
  check(layer_of(fp8_matrix(4200, 256)), {.rows = 1300});
  const Layer layer = layer_of(fp8_matrix(40, 8320));
  check(layer, {.rows = 129, .float32_y = true});
  check(layer, {.rows = 20, .norm = true});
}

TEST_P(Fp8Inputs, Small4BitFormatsAndFusedForms) {
  check_4bit({40, 264, Element::int4, 128}, {.rows = 9, .workspace = true});
  check_4bit({70, 144, Element::int4, 48, ZeroKind::integer, 144},
             {.rows = 7, .norm = true, .combine = Combine::swiglu});
  check_4bit({16, 160, Element::e2m1, 16},
             {.rows = 3, .x = {1, 1}, .row_scales = true, .combine = Combine::residual, .in_place = true});
}

TEST_P(Fp8Inputs, Many4BitTiles) {
  check_4bit({4200, 256, Element::int4, 64, ZeroKind::integer}, {.rows = 700});
  check_4bit({280, 655, Element::int3, 32}, {.rows = 270});
  check_4bit({280, 640, Element::e2m1, 32}, {.rows = 130});
  check_4bit({40, 4096, Element::int4, 128, ZeroKind::symmetric, 4096}, {.rows = 129, .float32_y = true});
  check_4bit({40, 30000, Element::int4, 128}, {.rows = 20, .norm = true});
}

TEST_P(Fp8Inputs, SmallANanStaysInItsRow) {
  const Layer four_bits =
      layer_of(reference::random_matrix({16, 128, Element::int4, 128}, 1), {.activations = Activations::fp8});
  for (const auto& [layer, kernel] :
       {std::pair{layer_of(fp8_matrix(16, 128)), kKernel}, {four_bits, "wgmma-fp8-c128-t128-k1-b1"}}) {
    Problem problem(layer, {.rows = 3}, place(), dtype());
    std::vector<float> x = problem.x.download();
    x[5] = NAN;
    x[2 * 128] = INFINITY;
    problem.x.fill(x);
    const std::vector<float> y = problem.run(kernel);
    for (std::size_t i = 0; i < y.size(); ++i) EXPECT_EQ(std::isfinite(y[i]), i / 16 == 1) << kernel << i;
  }
}

TEST_P(Fp8Inputs, SmallAskingIsRefusedWhereItCannotBeMet) {
  const auto refusal = [&](const WeightFormat& format, LinearOptions options) {
    options.activations = Activations::fp8;
    return error_of([&] { Linear(reference::random_matrix(format, 1), {}, options); });
  };
  const WeightFormat four_bits{16, 128, Element::int4, 128};
  EXPECT_NE(refusal(four_bits, {}).find("only with the Hopper kernels"), std::string::npos);
  EXPECT_NE(refusal(four_bits, {.device = place().device, .batch_invariant = true}).find("batch_invariant"),
            std::string::npos);
  for (const WeightFormat& format : {WeightFormat{16, 128, Element::int8, 128},
                                     WeightFormat{16, 128, Element::int4, 128, ZeroKind::offset}}) {
    EXPECT_NE(refusal(format, {.device = place().device}).find("fp8 needs weights"), std::string::npos);
  }
}

TEST_P(Fp8Inputs, SmallOnlyAsPrescribedAndAllowed) {
  const auto offered = [](const QuantizedMatrix& matrix, const LinearOptions& options) {
    return std::ranges::count(layer_of(matrix, options).packed->kernels(4096), kKernel) > 0;
  };
  QuantizedMatrix matrix = fp8_matrix(16, 128);
  EXPECT_TRUE(offered(matrix, {}));
  EXPECT_FALSE(offered(matrix, {.activations = Activations::floating}));
  EXPECT_FALSE(offered(matrix, {.batch_invariant = true}));
  EXPECT_FALSE(offered(fp8_matrix(16, 128, 64), {}));
  matrix.fp8_inputs = false;
  EXPECT_FALSE(offered(matrix, {}));
  EXPECT_TRUE(offered(matrix, {.activations = Activations::fp8}));
  const Layer four_bits = layer_of(reference::random_matrix({16, 128, Element::int4, 128}, 1));
  for (const std::string& kernel : four_bits.packed->kernels(4096)) EXPECT_FALSE(kernel.starts_with(kKernel));
}

HALFBYTE_INSTANTIATE(Fp8Inputs, (std::vector<Backend>{{Device::cuda(), std::nullopt, DType::float16},
                                                      {Device::cuda(), std::nullopt, DType::bfloat16}}));

TEST(Fp8Choice, TakesPromptsButNotDecoding) {
  const GpuInfo h100{"H100", 90, true, 132, 227 * 1024, 3.35e12};
  for (const Element element : {Element::e4m3, Element::int4}) {
    const auto rounds = [&](int tokens) {
      const cuda::TileLayout layout = cuda::TileLayout::of({28672, 4096, element, 128});
      const auto kernels =
          ops::weight_only_kernels({.layout = layout, .tokens = tokens, .may_round_input = true}, h100);
      return ops::choose_kernel(kernels, {}).name.starts_with(kKernel);
    };
    for (const int tokens : {1, 16, 64}) EXPECT_FALSE(rounds(tokens)) << tokens;
    for (const int tokens : {512, 4096}) EXPECT_TRUE(rounds(tokens)) << tokens;
  }
}

}  // namespace
}  // namespace halfbyte::test
