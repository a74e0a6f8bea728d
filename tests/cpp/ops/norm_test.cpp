// The RWKV-7 operators that work along a row: norms, token shifts and additions.
#include "ops/norm/norm.h"
#include "ops/elementwise/elementwise.h"
#include "ops/norm/cuda/kernels.h"
#include "ops/norm/reference.h"
#include "ops/rwkv_fixture.h"

namespace halfbyte::test {
namespace {

class RwkvRowsTest : public RwkvTest {
 protected:
  void host_norm(rwkv::Norm& norm) { host(norm.x, norm.residual, norm.weight, norm.bias); }

  rwkv::Norm random_norm(std::int64_t rows, std::int64_t width, DType x_type, DType parameter_type,
                         Spacing spacing) {
    // The mean is far from 0, which a variance from raw squares would not survive.
    return {.x = random(x_type, {rows, width}, 1, spacing, 9),
            .weight = random(parameter_type, {width}, 0.5F, spacing, 1),
            .bias = random(parameter_type, {width}, 1, spacing)};
  }

  void check_shift(const rwkv::Batch& batch, std::int64_t rows, std::int64_t width, int count,
                   DType state_type, Spacing spacing) {
    SCOPED_TRACE(concat(rows, " rows of ", width));
    rwkv::TokenShiftCall call{random_norm(rows, width, state_type, state_type, spacing), batch,
                              random(state_type, {batch.sequences + 1, width}, 1, spacing), count};
    if (state_type != DType::float32) {
      call.norm.residual = random(dtype(), {rows, width}, 1, spacing);
      call.norm.sum = blank(dtype(), {rows, width}, spacing);
    }
    for (int i = 0; i < count; ++i) {
      call.mixes[i] = random(state_type, {width}, 0.5F, spacing, 0.5F);
      call.outs[i] = blank(dtype(), {rows, width}, spacing);
    }
    RUN_RWKV_OPERATOR(token_shift, call);
    host_norm(call.norm);
    host_batch(call.batch);
    const TensorView shift = call.shift;
    host(call.shift);
    for (TensorView& mix : call.mixes) host(mix);
    const reference::Shifted expected = reference::token_shift(call);
    // A u that lies near a tie may be rounded the other way. It is below 4.
    const double noise = kFloatNoise + 4 * unit_roundoff(state_type);
    for (int i = 0; i < count; ++i) expect_near(call.outs[i], expected.outs[i], noise);
    expect_near(shift, expected.shift, noise);
    if (call.norm.sum) expect_near(call.norm.sum, expected.sum, kFloatNoise);
  }
};

TEST_P(RwkvRowsTest, SmallLayerNormsTakeAnyWidthAndChosenRows) {
  for (const std::int64_t width : {1, 77, 768, 8200}) {
    SCOPED_TRACE(width);
    const Spacing spacing = width == 77 ? Spacing{2, 1} : Spacing{8, 0};
    rwkv::LayerNormCall call{
        random_norm(3, width, dtype(), width == 768 ? DType::float32 : dtype(), spacing)};
    if (width != 8200) call.indices = integers({2, 0, 2, 1});
    const std::int64_t rows = call.indices ? 4 : 3;
    if (width != 768) {
      call.norm.residual = random(DType::float32, {3, width}, 1, spacing);
      call.norm.sum = blank(dtype(), {rows, width}, spacing);
    }
    call.out = blank(width == 768 ? DType::float32 : dtype(), {rows, width}, spacing);
    RUN_RWKV_OPERATOR(layer_norm, call);
    host_norm(call.norm);
    host(call.indices);
    const reference::Normalized expected = reference::layer_norm(call);
    expect_near(call.out, expected.out, kFloatNoise);
    if (call.norm.sum) expect_near(call.norm.sum, expected.sum, kFloatNoise);
  }
}

TEST_P(RwkvRowsTest, SmallTokenShiftsKeepSequencesApart) {
  check_shift(ragged({1, 1, 1}), 3, 768, 6, DType::float32, {});
  check_shift(ragged(Counts(11, 1)), 11, 1028, 1, DType::float32, {8, 0});
  check_shift(ragged({1, 1}), 2, 768, 6, dtype(), {});
  check_shift(ragged({9, 1, 2, 21}), 33, 77, 6, dtype(), {2, 1});
  check_shift(ragged({300, 2, 301}), 603, 16, 2, DType::float32, {});
  check_shift({.sequences = 2}, 6, 4104, 1, dtype(), {8, 0});
}

// A GPU's block then takes several rows, as many as its shared memory holds.
TEST_P(RwkvRowsTest, TokenShiftsOfLongWidePrompts) {
  check_shift(ragged({1201, 1, 3, 995}), 2200, 4100, 1, DType::float32, {8, 0});
}

// On a GPU a step has a kernel of its own.
TEST_P(RwkvRowsTest, SmallShiftsOfAPromptAndOfItsStepsAgreeBitForBit) {
  constexpr int kTokens = 3;
  constexpr int kWidth = 4200;
  rwkv::TokenShiftCall whole{random_norm(kTokens, kWidth, DType::float32, DType::float32, {}),
                             {},
                             random(DType::float32, {1, kWidth}),
                             2};
  for (int i = 0; i < whole.count; ++i) {
    whole.mixes[i] = random(DType::float32, {kWidth});
    whole.outs[i] = blank(dtype(), {kTokens, kWidth});
  }
  RUN_RWKV_OPERATOR(token_shift, whole);
  const std::vector<float> out = owner(whole.outs[1]).download();
  const std::vector<float> shift = owner(whole.shift).download();
  owner(whole.outs[1]).reset();
  owner(whole.shift).reset();
  for (int token = 0; token < kTokens; ++token) {
    rwkv::TokenShiftCall step = whole;
    for (TensorView* rows : {&step.norm.x, &step.outs[0], &step.outs[1]}) *rows = rows->slice(0, token, 1);
    EXPECT_EQ(cuda::takes_one_token_kernel(step), dtype() != DType::float32);
    RUN_RWKV_OPERATOR(token_shift, step);
  }
  EXPECT_TRUE(same_bits(owner(whole.outs[1]).download(), out));
  EXPECT_TRUE(same_bits(owner(whole.shift).download(), shift));
}

TEST_P(RwkvRowsTest, SmallAdditions) {
  for (const std::int64_t width : {7, 4100}) {
    const TensorView x = random(dtype(), {2, width});
    const TensorView y = random(DType::float32, {2, width}, 1, {.row_gap = 4});
    const TensorView out = blank(dtype(), {2, width});
    rwkv::add(x, y, out, place().stream);
    std::vector<double> sums(2 * width);
    std::ranges::transform(owner(x).initial(), owner(y).initial(), sums.begin(), std::plus<double>());
    expect_near(out, sums, kFloatNoise);
  }
  const TensorView counters = integers({0, 7});
  rwkv::advance(counters, -3, place().stream);
  EXPECT_EQ(owner(counters).download(), (std::vector<float>{-3, 4}));
}

HALFBYTE_INSTANTIATE(RwkvRowsTest, float_backends());

}  // namespace
}  // namespace halfbyte::test
