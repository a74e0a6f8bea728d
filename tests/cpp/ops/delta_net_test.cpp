// Gated DeltaNet. The state's layout is each device's own, so it is checked by the outputs of later calls.
#include "ops/recurrence/reference.h"
#include "ops/rwkv_fixture.h"

namespace halfbyte::test {
namespace {

class DeltaNetTest : public RwkvTest {
 protected:
  DeltaNetCall random_call(const DeltaNetSizes& sizes, std::int64_t rows, std::int64_t slots = 1) {
    return {.sizes = sizes,
            .x = random(dtype(), {rows, sizes.convolved_columns() + sizes.value_columns()}, 2),
            .rates = random(dtype(), {rows, std::int64_t{2} * sizes.value_heads}, 3),
            .out = blank(dtype(), {rows, sizes.value_columns()}),
            .convolution =
                random(DType::float32, {std::int64_t{sizes.convolved_columns()} * DeltaNetSizes::kTaps}),
            .decay_logs = random(DType::float32, {sizes.value_heads}, 1, {}, -3),
            .decay_biases = random(DType::float32, {sizes.value_heads}),
            .norm_weight = random(DType::float32, {sizes.value_size}),
            .norm_epsilon = 1e-6F,
            .state = blank(DType::float32, {slots, sizes.state_floats()}, {.row_gap = 4})};
  }

  /// The rows between two `starts` are one sequence.
  std::vector<double> expected(DeltaNetCall call, const Counts& starts) {
    host(call.x, call.rates, call.convolution, call.decay_logs, call.decay_biases, call.norm_weight);
    std::vector<double> all;
    for (std::size_t s = 0; s + 1 < starts.size(); ++s)
      reference::append(all, reference::delta_net(rows_of(call, starts[s], starts[s + 1] - starts[s])));
    return all;
  }

  static DeltaNetCall rows_of(DeltaNetCall call, std::int64_t first, std::int64_t count) {
    for (TensorView* matrix : {&call.x, &call.rates, &call.out}) *matrix = matrix->slice(0, first, count);
    return call;
  }

  void run_call(const DeltaNetCall& call) {
    run(ops::delta_net, HALFBYTE_ON_ISA(GetParam().isa, delta_net), call);
  }

  /// One sequence in several calls, of which those up to `most_stepped` tokens go token by token.
  void run_in_pieces(const DeltaNetCall& whole, const Counts& pieces, int most_stepped) {
    owner(whole.out).reset();
    for (std::int32_t first = 0; const std::int32_t count : pieces) {
      DeltaNetCall call = rows_of(whole, first, count);
      call.batch.lengths = integers({first += count});
      call.stepped = count <= most_stepped ? 1 : 0;
      run_call(call);
    }
  }
};

TEST_P(DeltaNetTest, SmallAnyCutOfASequenceAgreesWithTheReference) {
  const DeltaNetCall call = random_call({1, 2, 128, 128}, 170);
  const std::vector<double> wanted = expected(call, {0, 170});
  for (const Counts& pieces : {Counts{170}, Counts{2, 1, 17, 1, 1, 2, 16, 130}}) {
    run_in_pieces(call, pieces, 1);
    expect_chunked(call.out, wanted, 0);
  }
}

TEST_P(DeltaNetTest, SmallStepsAreExactAndIndependentOfTheCut) {
  const DeltaNetCall call = random_call({1, 1, 128, 128}, 9);
  run_in_pieces(call, {9}, 9);
  expect_near(call.out, expected(call, {0, 9}), kFloatNoise);
  const std::vector<float> whole = owner(call.out).download();
  run_in_pieces(call, {1, 1, 5, 2}, 9);
  EXPECT_TRUE(same_bits(owner(call.out).download(), whole));
}

TEST_P(DeltaNetTest, SmallSequencesAreKeptApart) {
  DeltaNetCall call = random_call({2, 2, 128, 128}, 41, 5);
  call.batch = {4, integers({0, 1, 2, 22, 41}), integers({4, 0, 3, 1}), integers({1, 1, 20, 19})};
  call.stepped = 2;
  run_call(call);
  expect_chunked(call.out, expected(call, {0, 1, 2, 22, 41}), 0);
}

TEST_P(DeltaNetTest, OneRepeatedTokenAndDecaysFromNoneToTotal) {
  for (const float decay_log : {-20.0F, -3.0F, 8.0F}) {
    DeltaNetCall call = random_call({1, 2, 128, 128}, 1500);
    call.x = repeated(call.x);
    call.rates = repeated(random(dtype(), {1500, 4}, 1, {}, 4));
    call.decay_logs = random(DType::float32, {2}, 0, {}, decay_log);
    run_in_pieces(call, {1000, 500}, 0);
    expect_chunked(call.out, expected(call, {0, 1500}), 1500);
  }
}

TEST_P(DeltaNetTest, OtherSizesRunOnTheCpuAlone) {
  const DeltaNetCall call = random_call({2, 6, 22, 37}, 12);
  if (on_gpu()) {
    EXPECT_EQ(error_of([&] { ops::delta_net(call); }),
              "UnsupportedError: key_size: expected 128 on a GPU, found 22");
    return;
  }
  run_in_pieces(call, {5, 1, 6}, 0);
  expect_near(call.out, expected(call, {0, 12}), kFloatNoise);
}

HALFBYTE_INSTANTIATE(DeltaNetTest, float_backends());

}  // namespace
}  // namespace halfbyte::test
