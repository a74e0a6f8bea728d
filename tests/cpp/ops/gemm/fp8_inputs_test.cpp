// Layers whose checkpoint prescribes FP8 activations.
#include <algorithm>
#include <cmath>

#include "bench/native/gemm_check.h"
#include "bench/native/random_weights.h"
#include "ops/gemm/cuda/weight_only/choice.h"
#include "ops/gemm/linear_fixture.h"
#include "ops/gemm/reference.h"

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
    problem.x.fill(reference::rounded_to_fp8(problem.x.download(), columns));
    EXPECT_LT(bench::relative_error(found, problem.expected().values, found),
              dtype() == DType::float16 ? 1.5e-3 : 8e-3);
  }
};

TEST_P(Fp8Inputs, SmallRaggedTilesAndFusedForms) {
  check(layer_of(fp8_matrix(280, 656)), {.rows = 270, .workspace = true});
  const Layer layer = layer_of(fp8_matrix(70, 144, 144));
  check(layer, {.rows = 37, .norm = true, .combine = Combine::swiglu});
  check(layer, {.rows = 3, .x = {1, 1}, .row_scales = true, .combine = Combine::residual, .in_place = true});
}

TEST_P(Fp8Inputs, ManyTilesAndLongRows) {
  check(layer_of(fp8_matrix(4200, 256)), {.rows = 1300});
  const Layer layer = layer_of(fp8_matrix(40, 8320));
  check(layer, {.rows = 129, .float32_y = true});
  check(layer, {.rows = 20, .norm = true});
}

TEST_P(Fp8Inputs, SmallANanStaysInItsRow) {
  const Layer layer = layer_of(fp8_matrix(16, 128));
  Problem problem(layer, {.rows = 3}, place(), dtype());
  std::vector<float> x = problem.x.download();
  x[5] = NAN;
  x[2 * 128] = INFINITY;
  problem.x.fill(x);
  const std::vector<float> y = problem.run(kKernel);
  for (std::size_t i = 0; i < y.size(); ++i) EXPECT_EQ(std::isfinite(y[i]), i / 16 == 1) << i;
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
}

HALFBYTE_INSTANTIATE(Fp8Inputs, (std::vector<Backend>{{Device::cuda(), std::nullopt, DType::float16},
                                                      {Device::cuda(), std::nullopt, DType::bfloat16}}));

TEST(Fp8Choice, TakesPromptsButNotDecoding) {
  const GpuInfo h100{"H100", 90, true, 132, 227 * 1024, 3.35e12};
  const auto chosen = [&](int tokens) {
    const cuda::TileLayout layout = cuda::TileLayout::of({28672, 4096, Element::e4m3, 128});
    return ops::choose_kernel(
               ops::weight_only_kernels({.layout = layout, .tokens = tokens, .may_round_input = true}, h100),
               {})
        .name;
  };
  for (const int tokens : {1, 16, 64}) EXPECT_NE(chosen(tokens), kKernel);
  for (const int tokens : {512, 4096}) EXPECT_EQ(chosen(tokens), kKernel);
}

}  // namespace
}  // namespace halfbyte::test
