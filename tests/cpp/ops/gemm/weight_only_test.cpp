// Every linear kernel against the reference, over formats, shapes and fused forms.
#include <cmath>

#include "bench/native/random_weights.h"
#include "core/arithmetic.h"
#include "core/floats.h"
#include "ops/gemm/linear_fixture.h"
#include "ops/reference.h"
#include "support/formats.h"

namespace halfbyte::test {
namespace {

using enum ZeroKind;
using Formats = std::vector<WeightFormat>;

// The tests named Small reach every GPU kernel in few launches, for compute-sanitizer.
TEST_P(LinearTest, SmallEveryKernel) {
  for (const WeightFormat& format :
       Formats{{264, 1064, Element::int4, 128, integer}, {264, 1064, Element::int8, 32}, dense(264, 1064)}) {
    check_each_kernel_once(make_layer(format, true));
  }
}

// Each GPU kernel has a main loop for symmetric weights, one for zeros, and one for everything else.
TEST_P(LinearTest, EveryMainLoopOfEveryKernel) {
  for (const int bits : {4, 8}) {
    for (const auto& [group, kind] : {std::pair{128, symmetric}, {64, integer}, {16, offset}}) {
      check(make_layer({136, 4500, element_of(bits), group, kind}), {}, {3, on_gpu() ? 60 : 7});
    }
  }
}

TEST_P(LinearTest, SmallFusedForms) {
  for (const WeightFormat& format :
       Formats{{270, 301, Element::int4, 64, offset, 320}, {272, 384, Element::int4, 128}}) {
    const Layer layer = make_layer(format, true);
    for (const CallSpec& spec : std::vector<CallSpec>{
             {.rows = 1, .norm = true, .combine = Combine::swiglu},
             {.rows = 3, .x = {1, 1}, .y = {1, 1}, .combine = Combine::residual, .in_place = true},
             {.rows = 3, .row_scales = true},
             {.rows = 35, .row_scales = true, .combine = Combine::residual, .float32_y = true},
             {.rows = 35, .norm = true, .combine = Combine::swiglu, .workspace = true},
             {.rows = 2, .combine = Combine::swiglu, .gating = Gating::clamped(0.5F)},
             {.rows = 5, .combine = Combine::gate, .gating = Gating::gelu()},
             {.rows = 35, .x = {1, 1}, .combine = Combine::gate, .float32_y = true},
         }) {
      Problem(layer, spec, place(), dtype()).check({layer.packed->kernel(spec.rows)});
    }
  }
}

TEST_P(LinearTest, BitsAndZeroKinds) {
  for (const int bits : {2, 3, 4, 8}) {
    for (const ZeroKind kind : {symmetric, integer, offset}) {
      check(make_layer({144, 640, element_of(bits), 128, kind}), {}, {1, 19});
    }
  }
}

TEST_P(LinearTest, GroupSizes) {
  // 600 leaves a short last group of each size but 24, and is one group itself.
  for (const std::int64_t group : {16, 24, 32, 48, 64, 128, 256, 600, 4096}) {
    for (const int bits : {4, 8}) {
      for (const ZeroKind kind : {symmetric, integer, offset}) {
        check(make_layer({72, 600, element_of(bits), group, kind}), {.rows = kind == integer ? 21 : 3});
      }
    }
  }
}

TEST_P(LinearTest, InputOrders) {
  for (const WeightFormat& format : Formats{{136, 512, Element::int4, 128, integer, 512},
                                            {136, 500, Element::int4, 32, symmetric, 608},
                                            {136, 333, Element::int8, 24, offset, 350},
                                            {136, 250, Element::int3, 64, integer, 256}}) {
    const Layer layer = make_layer(format);
    check(layer, {}, {1, 8, 33});
    check(layer, {.norm = true, .workspace = true}, {2, 33});
  }
  for (const std::int64_t inputs : {14336, 20001, 70001}) {
    const Layer layer = make_layer({16, inputs, Element::int4, 128, symmetric, round_up(inputs, 128)});
    check(layer, {}, {1, 5});
    check(layer, {.rows = 2, .norm = true});
  }
}

TEST_P(LinearTest, NegativeAndZeroScales) {
  for (const int bits : {4, 8}) {
    for (const ZeroKind kind : {symmetric, integer, offset}) {
      QuantizedMatrix matrix = reference::random_matrix({136, 384, element_of(bits), 64, kind}, 5);
      for (std::size_t i = 0; i < matrix.scales.size(); ++i) {
        const float factor = i % 11 == 0 ? 0.0F : i % 5 < 2 ? -1.0F : 1.0F;
        matrix.scales[i] *= factor;
        if (kind == offset) matrix.offsets[i] *= factor;
      }
      check(layer_of(matrix), {}, {2, 20});
    }
  }
}

TEST_P(LinearTest, ScalesOfEveryFloatType) {
  for (const DType type : {DType::float16, DType::bfloat16, DType::float32}) {
    QuantizedMatrix matrix = reference::random_matrix({256, 256, Element::int4, 64, integer}, 6);
    // Only float16's own scales stay within its range.
    const float factor = type == DType::float16 ? 1.0F : 1.2345e-7F;
    for (float& scale : matrix.scales) {
      float stored = 0;
      store_float(&stored, type, 0, scale * factor);
      scale = load_float(&stored, type, 0);
    }
    const Layer layer = layer_of(matrix);
    check(layer, {.float32_y = type != DType::float16}, {1, 20});
    std::vector<float> weight(layer.weight.size());
    layer.packed->dequantize({weight.data(), DType::float32, {256, 256}});
    EXPECT_TRUE(weight == layer.weight) << to_string(type);
  }
}

TEST_P(LinearTest, RaggedSizes) {
  for (const auto& [outputs, inputs] : std::vector<std::pair<std::int64_t, std::int64_t>>{
           {1, 1}, {1, 130}, {7, 7}, {15, 129}, {17, 127}, {32, 256}, {33, 72}, {130, 200}, {257, 577}}) {
    for (const WeightFormat& format : Formats{{outputs, inputs, Element::int4, 128},
                                              {outputs, inputs, Element::int8, 32, integer},
                                              dense(outputs, inputs)}) {
      check(make_layer(format, outputs % 2 == 1), {}, {1, 13});
    }
  }
}

TEST_P(LinearTest, LongRowsThatFillNoTile) {
  check(make_layer({128, 10944, Element::int4, 64, integer}), {}, {1, 8, 17});
  check(make_layer({128, 7392, Element::int8, 7392}), {}, {1, 17});
  check(make_layer({40, 28672, Element::int4, 128}), {.norm = true}, {1, 4, 9});
  check(make_layer(dense(40, 9000)), {}, {2, 17});
}

TEST_P(LinearTest, RowCounts) {
  const Layer layer = make_layer({136, 520, Element::int4, 128, integer}, true);
  check(layer, {}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 97, 128, 129, 193, 256, 257, 530});
  for (const WeightFormat& format :
       Formats{{136, 520, Element::int4, 128}, {136, 520, Element::int8, 64}, dense(136, 520)}) {
    check(make_layer(format), {}, {1, 2, 3, 4, 5, 6, 8, 16, 50, 270});
  }
}

TEST_P(LinearTest, NoRows) {
  const Layer layer = make_layer({40, 64, Element::int4, 32}, true);
  EXPECT_TRUE(Problem(layer, {.rows = 0}, place(), dtype()).run().empty());
  const Device device = GetParam().device;
  EXPECT_NO_THROW(
      layer.packed->run({{nullptr, dtype(), {0, 64}, device}, {nullptr, dtype(), {0, 40}, device}}));
}

TEST_P(LinearTest, MoreTilesThanMultiprocessors) {
  if (!on_gpu()) {
    check(make_layer({4100, 264, Element::int4, 128}), {}, {1, 30});
    return;
  }
  check(make_layer({8200, 264, Element::int4, 128, integer}, true), {.rows = 1100});
  for (const WeightFormat& format :
       Formats{{40008, 520, Element::int4, 128}, {20008, 520, Element::int8, 128}, dense(20008, 520)}) {
    check(make_layer(format, true), {}, {1, 7});
  }
  check(make_layer({4096, 4096, Element::int4, 128}), {.combine = Combine::residual, .in_place = true},
        {1, 16, 70});
}

TEST_P(LinearTest, StridedAndMisalignedTensors) {
  for (const WeightFormat& format : Formats{{136, 512, Element::int4, 128}, dense(136, 512)}) {
    const Layer layer = make_layer(format, true);
    for (const Spacing spacing :
         {Spacing{64, 0}, Spacing{8, 8}, Spacing{0, 1}, Spacing{3, 0}, Spacing{2, 4}}) {
      check(layer, {.x = spacing, .workspace = spacing.offset > 0}, {4, 37});
      check(layer, {.y = spacing}, {4, 37});
    }
  }
}

TEST_P(LinearTest, NoLargestRowCountIsSetInAdvance) {
  check(make_layer({256, 256, Element::int4, 128, integer, 256}), {}, {1, 2960});
}

TEST_P(LinearTest, Norm) {
  for (const WeightFormat& format :
       Formats{{136, 576, Element::int4, 64}, {136, 1001, Element::int8, 128, integer}, dense(136, 576)}) {
    const Layer layer = make_layer(format, true);
    check(layer, {.norm = true}, {1, 8, 40});
    check(layer, {.x = {5, 3}, .norm = true, .workspace = true}, {3, 40});
  }
}

TEST_P(LinearTest, Epilogues) {
  // 302 outputs give swiglu an odd number of columns.
  for (const WeightFormat& format :
       Formats{{272, 264, Element::int4, 128}, {302, 264, Element::int8, 128, integer}, dense(272, 264)}) {
    const Layer layer = make_layer(format, true);
    for (const Combine combine : {Combine::none, Combine::residual, Combine::gate, Combine::swiglu}) {
      check(layer, {.combine = combine}, {1, 70});
      check(layer, {.row_scales = true, .combine = combine}, {3, 133});
      check(layer, {.combine = combine, .in_place = true, .float32_y = true}, {5, 21});
      check(layer, {.y = {8, 0}, .norm = true, .combine = combine, .in_place = true}, {4, 21});
      check(layer, {.y = {3, 1}, .other = {8, 0}, .combine = combine}, {6, 21});
      check(layer, {.other = {1, 1}, .combine = combine, .float32_y = combine == Combine::gate}, {2, 21});
    }
  }
}

TEST_P(LinearTest, PartialSumsAreWiderThanFloat16) {
  QuantizedMatrix matrix{64, 256, 4, 128};
  for (int i = 0; i < 64 * 256; ++i) matrix.codes.push_back(i % 256 < 128 ? 9 : 7);
  matrix.scales.assign(64 * 2, 1);
  const Layer layer = layer_of(matrix);
  for (const std::int64_t rows : {1, 8, 64}) {
    Problem problem(layer, {.rows = rows}, place(), dtype());
    problem.x.fill(std::vector<float>(rows * 256, 1024));
    for (const std::string& kernel : kernels(layer, rows)) {
      EXPECT_TRUE(problem.run(kernel) == std::vector<float>(rows * 64, 0)) << kernel << " M=" << rows;
    }
  }
}

TEST_P(LinearTest, ExtremeCodesDoNotSaturate) {
  for (const int bits : {4, 8}) {
    QuantizedMatrix matrix{64, 128, bits, 128};
    matrix.codes.assign(64 * 128, (1 << bits) - 1);
    matrix.scales.assign(64, 0x1p-6F);
    matrix.zeros.assign(64, 0);
    const Layer layer = layer_of(matrix);
    for (const float value : {1.0F, -1.0F}) {
      Problem problem(layer, {.rows = 3}, place(), dtype());
      problem.x.fill(std::vector<float>(3 * 128, value));
      problem.check(kernels(layer, 3));
    }
  }
}

TEST_P(LinearTest, NanStaysInItsRowAndZeroGivesTheBias) {
  const Layer layer = make_layer({72, 200, Element::int4, 64, integer}, true);
  for (const std::int64_t rows : {4, 20}) {
    Problem problem(layer, {.rows = rows}, place(), dtype());
    std::vector<float> x = problem.x.initial();
    x[200 + 77] = NAN;
    std::fill_n(&x[400], 200, 0.0F);
    problem.x.fill(x);
    problem.check(kernels(layer, rows));
  }
}

TEST_P(LinearTest, OffsetsBeyond32Bits) {
  if (!on_gpu()) GTEST_SKIP() << "takes 4 GB, and too long on a CPU";
  constexpr std::int64_t kOutputs = 28672;
  const Layer layer = make_layer({kOutputs, 256, Element::int4, 128});
  const Problem ends(layer, {.rows = 2}, place(), dtype());
  const Expected expected = ends.expected();
  for (const std::int64_t rows : {10752, 75008}) {
    const auto x_memory = runtime().allocate(rows * 256 * 2);
    const auto y_memory = runtime().allocate(rows * kOutputs * 2);
    const GemmCall call{.x = {x_memory.get(), dtype(), {rows, 256}, place().device},
                        .y = {y_memory.get(), dtype(), {rows, kOutputs}, place().device},
                        .stream = place().stream};
    // Rows 0 and 1 of the small problem are the first and the last of the large one.
    const auto copy_ends = [&](const TensorView& to, const TensorView& from) {
      for (const std::int64_t end : {0, 1}) {
        runtime().copy(to.slice(0, end * (to.shape[0] - 1), 1).data,
                       from.slice(0, end * (from.shape[0] - 1), 1).data, from.shape[1] * 2, call.stream);
      }
    };
    runtime().fill(call.x.data, 0, rows * 256 * 2, call.stream);
    copy_ends(call.x, ends.x.view());
    for (const std::string& kernel : kernels(layer, rows)) {
      ends.y.reset();
      copy_ends(call.y, ends.y.view());
      layer.packed->run(call, kernel);
      copy_ends(ends.y.view(), call.y);
      EXPECT_TRUE(matches(ends.y.download(), expected)) << kernel << " M=" << rows;
    }
  }
}

}  // namespace
}  // namespace halfbyte::test
