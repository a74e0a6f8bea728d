#include "ops/scale/scale.h"

#include "ops/reference.h"
#include "ops/rwkv_fixture.h"

namespace halfbyte::test {
namespace {

using ScaleTest = RwkvTest;

TEST_P(ScaleTest, SmallRowsWithAndWithoutEachPart) {
  for (const std::int64_t width : {7, 2052}) {
    for (const bool all : {false, true}) {
      ScaleCall call{.x = random(dtype(), {3, width}, 5),
                     .y = random(dtype(), {3, width}),
                     .norm_weight = all ? random(DType::float32, {width}) : TensorView(),
                     .norm_epsilon = 0.5F,
                     .adds = all,
                     .factor = 1.5F,
                     .soft_cap = all ? 2.0F : 0};
      run(ops::scale, HALFBYTE_ON_ISA(GetParam().isa, scale), call);
      const TensorView y = call.y;
      host(call.x, call.y, call.norm_weight);
      std::vector<double> expected;
      for (int row = 0; row < 3; ++row) {
        reference::Values values = reference::row_of(call.x, row);
        reference::rms_norm(values, call.norm_weight, call.norm_epsilon);
        std::ranges::transform(
            values, reference::row_of(call.y, row), std::back_inserter(expected),
            [&](double x, double earlier) { return all ? 2 * std::tanh(0.75 * (x + earlier)) : 1.5 * x; });
      }
      expect_near(y, expected, kFloatNoise);
    }
  }
}

HALFBYTE_INSTANTIATE(ScaleTest, float_backends());

}  // namespace
}  // namespace halfbyte::test
