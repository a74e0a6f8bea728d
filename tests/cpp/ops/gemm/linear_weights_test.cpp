// What a packed layer tells about itself: weights, rows, size and kernel.
#include <algorithm>
#include <cmath>

#include "bench/native/random_weights.h"
#include "core/floats.h"
#include "ops/gemm/linear_fixture.h"
#include "ops/reference.h"

namespace halfbyte::test {
namespace {

using enum ZeroKind;

std::vector<float> weights_of(const ops::Linear& layer) {
  const WeightFormat& format = layer.format();
  const DeviceTensor weight({}, DType::float32, {format.out_features, format.in_features});
  layer.dequantize(weight.view());
  return weight.download();
}

TEST_P(LinearTest, DequantizesExactly) {
  std::vector<WeightFormat> formats{dense(37, 301)};
  for (const int bits : {2, 3, 4, 8}) {
    for (const ZeroKind kind : {symmetric, integer, offset}) {
      for (const std::int64_t group : {16, 24, 128, 301}) {
        formats.push_back({37, 301, integer_element(bits), group, kind});
        formats.push_back({37, 301, integer_element(bits), group, kind, 330});
      }
    }
  }
  for (const WeightFormat& format : formats) {
    const Layer layer = make_layer(format);
    EXPECT_TRUE(weights_of(*layer.packed) == layer.weight) << describe(format);
  }
}

TEST_P(LinearTest, DenseWeightsOfAnyFloatType) {
  for (const DType type : {DType::float32, DType::float16, DType::bfloat16}) {
    const DeviceTensor source({}, type, {70, 200}, random_floats(70 * 200, 4, 0.1F));
    const DeviceTensor stored({}, on_gpu() ? dtype() : type, {70, 200}, source.initial());
    const Layer layer{ops::pack_dense_linear(source.view(), {}, dtype(), options(true)), stored.initial()};
    EXPECT_TRUE(weights_of(*layer.packed) == layer.weight) << to_string(type);
    check(layer, {}, {1, 11});
  }
}

TEST_P(LinearTest, SmallGatherOfWeightRows) {
  const std::vector<std::int32_t> indices{69, 0, 33, 33, 16, 1, 47};
  for (const WeightFormat& format : {dense(70, 576), dense(70, 131), WeightFormat{70, 131, Element::int8, 64},
                                     WeightFormat{70, 192, Element::int4, 32, integer, 192}}) {
    const Layer layer = make_layer(format);
    if (on_gpu() && !format.dense()) {
      EXPECT_EQ(error_of([&] { layer.packed->gather_rows({}); }),
                "UnsupportedError: a GPU gathers rows only from dense weights, not from " +
                    std::to_string(format.bits()) + " bits");
      continue;
    }
    const std::int64_t width = format.in_features;
    std::vector<float> expected;
    for (const std::int32_t index : indices) {
      expected.insert(expected.end(), layer.weight.begin() + index * width,
                      layer.weight.begin() + (index + 1) * width);
    }
    const DeviceTensor on_device(place(), {7}, indices);
    for (const DType type : {DType::float32, DType::float16, DType::bfloat16}) {
      const DeviceTensor out(place(), type, {7, width});
      layer.packed->gather_rows({.indices = on_device.view(), .out = out.view(), .stream = place().stream});
      EXPECT_TRUE(out.download() == DeviceTensor({}, type, {7, width}, expected).initial())
          << to_string(type);
    }
  }
}

TEST_P(LinearTest, SmallRandomLayers) {
  for (const WeightFormat& format : std::vector<WeightFormat>{{136, 512, Element::int4, 128},
                                                              {130, 600, Element::int4, 32, integer, 600},
                                                              {136, 512, Element::int8, 64, offset},
                                                              dense(130, 300)}) {
    SCOPED_TRACE(describe(format));
    const auto make = [&](std::uint64_t seed) {
      return reference::random_linear(format, seed, options(format.dense()));
    };
    Layer layer{make(1)};
    layer.weight = weights_of(*layer.packed);
    double squares = 0;
    for (const double value : layer.weight) squares += value * value;
    EXPECT_NEAR(std::log2(squares / static_cast<double>(format.out_features)), 0, 2);
    EXPECT_TRUE(weights_of(*make(1)) == layer.weight);
    EXPECT_FALSE(weights_of(*make(2)) == layer.weight);
    for (const std::int64_t rows : {2, 20}) {
      Problem(layer, {.rows = rows}, place(), dtype()).check({layer.packed->kernel(rows)});
    }
  }
}

TEST_P(LinearTest, PlanAgreesWithTheLayer) {
  for (const WeightFormat& format : std::vector<WeightFormat>{{512, 1024, Element::int4, 128},
                                                              {512, 1024, Element::int3, 128, integer},
                                                              {512, 1024, Element::int8, 64},
                                                              dense(512, 1024)}) {
    SCOPED_TRACE(describe(format));
    const Layer layer = make_layer(format);
    for (const std::int64_t rows : {1, 16, 300}) {
      const ops::LinearPlan plan = ops::plan_linear(format, rows, options(format.dense()));
      EXPECT_EQ(plan.kernel, layer.packed->kernel(rows));
      EXPECT_EQ(std::ranges::count(layer.packed->kernels(rows), plan.kernel), 1);
      EXPECT_EQ(plan.stored_bits, std::max(format.bits(), 4));
      EXPECT_EQ(plan.bytes, layer.packed->bytes());
      const double bits_per_weight = static_cast<double>(plan.bytes) * 8 / (512 * 1024);
      EXPECT_GE(bits_per_weight, plan.stored_bits);
      EXPECT_LE(bits_per_weight, plan.stored_bits + 0.5);
    }
  }
}

TEST_P(LinearTest, PublicLayer) {
  const QuantizedMatrix matrix = reference::random_matrix({136, 256, Element::int4, 64, integer, 256}, 9);
  const DeviceTensor bias({}, DType::float16, {136}, random_floats(136, 2));
  Layer twin = layer_of(matrix);
  twin.bias = bias.initial();
  LinearOptions named = options();
  named.kernel = kernels(twin, 30).back();
  const Linear layer(matrix, bias.view(), named);
  EXPECT_EQ(layer.kernel(30), named.kernel);
  EXPECT_EQ(layer.in_features(), 256);
  EXPECT_EQ(layer.out_features(), 136);
  EXPECT_EQ(layer.device(), place().device);
  EXPECT_GE(layer.bytes(), 136U * 256 / 2);

  const Problem problem(twin, {.rows = 30}, place(), dtype());
  const std::size_t bytes = layer.workspace_bytes(30);
  const DeviceTensor workspace(place(), DType::uint8, {static_cast<std::int64_t>(bytes)});
  layer.run(problem.x.view(), problem.y.view(), place().stream, {workspace.view().data, bytes});
  EXPECT_TRUE(matches(problem.y.download(), problem.expected()));
  workspace.check_guards();

  const DeviceTensor weight({}, DType::float32, {136, 256});
  layer.dequantize(weight.view());
  EXPECT_TRUE(weight.download() == twin.weight);
}

}  // namespace
}  // namespace halfbyte::test
