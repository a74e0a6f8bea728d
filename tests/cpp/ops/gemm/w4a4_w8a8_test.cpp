// The products and epilogues of SVDQuant and W8A8 layers against the reference. The tests named Small reach
// every GPU kernel in few launches.
#include <cmath>
#include <thread>

#include "ops/gemm/w4a4_w8a8_fixture.h"

namespace halfbyte::test {
namespace {

using enum Nonlinearity;

TEST_P(SvdqGemmTest, SmallEveryRoute) {
  for (const LayerKind& kind : kinds(true)) {
    check(make_layer(kind, 40, 192, kind.weights == CodeType::int8 ? 0 : 24), {.rows = 9, .workspace = true});
  }
}

TEST_P(SvdqGemmTest, SmallEveryEpilogue) {
  for (const LayerKind& kind : kinds(false)) {
    const SvdqPair layer = make_layer(kind, 96, 64, 16);
    check(layer, {.rows = 5, .input = Input::any_codes, .nonlinearity = glu});
    check(layer, {.rows = 5, .nonlinearity = gelu, .stage = Stage::requantization, .next_rank = 16});
    check(layer, {.rows = 6, .stage = Stage::linear_attention, .batch = 2});
    check(make_layer(kind, 384, 64, 0), {.rows = 6, .stage = Stage::rotated_heads, .batch = 2});
  }
}

// On a GPU the next layer's down projection comes in slices of two widths. The last tile is ragged.
TEST_P(SvdqGemmTest, SmallRequantizationOfSeveralTiles) {
  const SvdqPair layer = make_layer(kinds(false).front(), 1480, 64, 16);
  check(layer, {.rows = 5, .nonlinearity = gelu, .stage = Stage::requantization, .next_rank = 40});
}

TEST_P(SvdqGemmTest, SmallLinearEpilogues) {
  const SvdqPair layer = make_layer(kW8a8, 34, 200, 0);
  for (const Combine combine : {Combine::residual, Combine::gate, Combine::swiglu}) {
    check(layer, {.rows = 3, .norm = combine != Combine::residual, .combine = combine});
  }
}

TEST_P(SvdqGemmTest, SmallAdaptiveNorm) {
  for (const LayerKind& kind : kinds(false)) {
    const SvdqPair layer = make_layer(kind, 40, 520, 32);
    check(layer, {.rows = 45, .workspace = true, .batch = 3, .adaptive_norm = true});
    check(layer, {.rows = 3, .x = {3, 1}, .adaptive_norm = true});
    check(make_layer(kind, 8, 76, 48), {.rows = 4, .nonlinearity = gelu, .batch = 4, .adaptive_norm = true});
  }
}

TEST_P(SvdqGemmTest, SmallGatedResidual) {
  for (const LayerKind& kind : kinds(false)) {
    const SvdqPair layer = make_layer(kind, 296, 64, kind.weights == CodeType::int8 ? 0 : 16);
    const auto gated = [&](SvdqSpec spec) {
      spec.combine = Combine::residual;
      spec.residual_gate = true;
      check(layer, spec);
    };
    gated({.rows = 22, .workspace = true, .batch = 2});
    gated({.rows = 5, .input = Input::quantized_x, .in_place = true});
    gated({.rows = 3, .x = {3, 1}, .y = {8, 0}, .batch = 3});
    gated({.rows = 2, .float32_y = true});
  }
}

TEST_P(SvdqGemmTest, SmallRowsOfSeveralSplits) {
  for (const LayerKind& kind : kinds(false)) {
    if (kind.compute != Activations::fp8) continue;
    check(make_layer(kind, 8, 6160, 24), {.rows = 43, .workspace = true});
    check(make_layer(kind, 8, 3072, 32), {.rows = 44, .batch = 2, .adaptive_norm = true});
  }
}

TEST_P(SvdqGemmTest, ABlockOfADiffusionTransformer) {
  for (const LayerKind& kind : kinds(false)) {
    check(make_layer(kind, on_gpu() ? 520 : 72, 3072, 32), {.rows = on_gpu() ? 390 : 102,
                                                            .workspace = true,
                                                            .batch = 3,
                                                            .combine = Combine::residual,
                                                            .adaptive_norm = true,
                                                            .residual_gate = true});
  }
}

TEST_P(SvdqGemmTest, SmallWithSeveralTilesAndLapsOfTheRing) {
  if (on_gpu()) check(make_layer(kW8a8, 264, 600, 16), {.rows = 260});
  check(make_layer(kW8a8, 8, 12400, 0), {.rows = 2, .norm = true});
}

TEST_P(SvdqGemmTest, SeveralTiles) {
  for (const LayerKind& kind : kinds(true)) {
    if (on_gpu()) {
      check(make_layer(kind, 776, 1216, 32), {.rows = 389, .workspace = true});
    } else {
      check(make_layer(kind, 70, 600, 32), {.rows = 107});
    }
  }
}

TEST_P(SvdqGemmTest, MoreTilesThanMultiprocessors) {
  for (const LayerKind& kind : kinds(false)) {
    check(make_layer(kind, on_gpu() ? 3328 : 96, 64, 16), {.rows = on_gpu() ? 1400 : 200});
  }
}

TEST_P(SvdqGemmTest, LongSums) {
  for (const LayerKind& kind : kinds(false))
    check(make_layer(kind, 24, 12288, 16), {.rows = 7, .float32_y = true});
}

TEST_P(SvdqGemmTest, RaggedSizes) {
  for (const LayerKind& kind : kinds(true)) {
    for (const auto [rows, outputs, inputs] :
         {std::array{1, 1, 1}, {4, 7, 17}, {0, 40, 64}, {129, 33, 65}, {3, 257, 129}, {16, 128, 128}}) {
      check(make_layer(kind, outputs, inputs, rows % 2 * 5), {.rows = rows, .workspace = true});
    }
  }
}

TEST_P(SvdqGemmTest, StridedAndUnalignedRows) {
  for (const LayerKind& kind : kinds(false)) {
    const SvdqPair layer = make_layer(kind, 72, 192, 16);
    check(layer, {.rows = 19, .x = {8, 0}, .y = {24, 8}});
    check(layer, {.rows = 19, .x = {3, 1}, .y = {1, 3}});
    check(layer, {.rows = 19, .x = {0, 1}, .y = {1, 1}, .float32_y = true});
  }
}

TEST_P(SvdqGemmTest, AnyRankWithItsScales) {
  for (const LayerKind& kind : kinds(false)) {
    for (const std::int64_t rank : {0, 16, 24, 48, 144}) {
      SvdqSpec spec{.rows = 10, .rank_scales = random_floats((rank + 15) / 16, 9, 2)};
      if (rank > 32) spec.rank_scales[1] = 0;
      check(make_layer(kind, 72, 136, rank), spec);
    }
    check(make_layer(kind, 8, 64, LowRank::kMaxRank), {.rows = 3});
  }
}

TEST_P(SvdqGemmTest, TakesCodes) {
  for (const LayerKind& kind : kinds(true)) {
    for (const Input input : {Input::quantized_x, Input::any_codes}) {
      check(make_layer(kind, 40, 256, 32), {.rows = 131, .input = input, .workspace = true});
      check(make_layer(kind, 41, 91, 0), {.rows = 5, .input = input, .float32_y = true});
    }
  }
}

TEST_P(SvdqGemmTest, AbsentVectorsAndUnusualScales) {
  for (const LayerKind& kind : kinds(true)) {
    SvdqPair layer{make_weights(kind, 40, 200, 16)};
    SvdqWeights& weights = layer.weights;
    weights.bias.clear();
    // The other way round from `make_weights`.
    weights.smooth.assign(weights.smooth.empty() ? 200 : 0, 0.75F);
    if (!weights.e2m1) weights.channel_scales = random_floats(40, 11, 2);
    // A row of zero scales, and negative ones.
    const std::int64_t groups = weights.residual.groups();
    std::fill_n(&weights.residual.scales[3 * groups], groups, 0.0F);
    for (std::int64_t i = 5 * groups; i < 9 * groups; i += 2) weights.residual.scales[i] *= -1;
    layer.packed = ops::pack_svdq(weights, options(kind));
    check(layer, {.rows = 11});
  }
}

TEST_P(SvdqGemmTest, SumsBeyondSixteenBits) {
  // The largest products, all of one sign, with activations at both ends of their range.
  for (const LayerKind& kind : kinds(true)) {
    // Errors that all point one way are beyond the tolerances of the compute types that round an operand or a
    // sum.
    const bool exact = kind.weights == CodeType::int8 ? kind.compute == Activations::int8
                                                      : !on_gpu() && kind.compute != Activations::int8;
    if (!exact) continue;
    SvdqPair layer{make_weights(kind, 8, 1024, 0)};
    std::vector<std::uint8_t>& codes = layer.weights.residual.codes;
    const int top = kind.weights == CodeType::e2m1 ? 7 : (1 << bits_of(kind.weights)) - 1;
    std::fill(codes.begin(), codes.begin() + 4096, top);
    std::fill(codes.begin() + 4096, codes.end(), kind.weights == CodeType::e2m1 ? 15 : 0);
    layer.weights.smooth.clear();
    layer.packed = ops::pack_svdq(layer.weights, options(kind));
    SvdqProblem problem(layer, {.rows = 2}, place(), dtype());
    std::vector<float> x(2048, 3);
    std::fill_n(x.begin(), 1024, -3.0F);
    problem.x.fill(x);
    problem.check(kernels(layer, 2));
  }
}

TEST_P(SvdqGemmTest, Nonlinearities) {
  for (const LayerKind& kind : kinds(false)) {
    const SvdqPair layer = make_layer(kind, 274, 72, 16);
    for (const Nonlinearity nonlinearity : {gelu, silu, glu}) {
      check(layer, {.rows = on_gpu() ? 131 : 9, .nonlinearity = nonlinearity});
      check(layer, {.rows = 4, .y = {3, 1}, .float32_y = true, .nonlinearity = nonlinearity});
    }
  }
}

TEST_P(SvdqGemmTest, Requantization) {
  for (const LayerKind& kind : kinds(false)) {
    check(make_layer(kind, on_gpu() ? 640 : 128, 64, 32), {.rows = 133,
                                                           .workspace = true,
                                                           .nonlinearity = gelu,
                                                           .stage = Stage::requantization,
                                                           .next_rank = 48});
    if (on_gpu()) {  // On an H100 the last round's tiles are halved.
      check(make_layer(kind, 4352, 64, 16), {.rows = 1000, .stage = Stage::requantization, .next_rank = 32});
    }
    const SvdqPair layer = make_layer(kind, 277, 72, 16);
    for (const CodeType type :
         {CodeType::int4, CodeType::uint4, CodeType::e2m1, CodeType::int8, CodeType::e4m3}) {
      check(layer, {.rows = 5,
                    .y = {1, 1},
                    .nonlinearity = gelu,
                    .stage = Stage::requantization,
                    .next_type = type,
                    .next_rank = 24});
      check(layer, {.rows = 3,
                    .input = Input::quantized_x,
                    .float32_y = true,
                    .stage = Stage::requantization,
                    .next_type = type});
    }
  }
}

TEST_P(SvdqGemmTest, RotatedHeads) {
  for (const LayerKind& kind : kinds(false)) {
    const SvdqPair layer = make_layer(kind, 384, 64, 16);
    check(layer,
          {.rows = on_gpu() ? 448 : 134, .workspace = true, .stage = Stage::rotated_heads, .batch = 2});
    check(layer, {.rows = 0, .stage = Stage::rotated_heads});
    check(layer,
          {.rows = 5, .y = {1, 1}, .float32_y = true, .nonlinearity = silu, .stage = Stage::rotated_heads});
    check(make_layer(kind, 1152, 64, 0),
          {.rows = 7, .stage = Stage::rotated_heads, .optional_output = false});
  }
}

TEST_P(SvdqGemmTest, LinearAttention) {
  for (const LayerKind& kind : kinds(false)) {
    const SvdqPair layer = make_layer(kind, on_gpu() ? 672 : 192, 64, 16);
    check(layer,
          {.rows = on_gpu() ? 450 : 111, .workspace = true, .stage = Stage::linear_attention, .batch = 3});
    check(layer, {.rows = 0, .stage = Stage::linear_attention});
    check(layer, {.rows = 4, .y = {1, 1}, .float32_y = true, .stage = Stage::linear_attention, .batch = 4});
    check(layer,
          {.rows = 9, .nonlinearity = silu, .stage = Stage::linear_attention, .optional_output = false});
  }
}

TEST_P(SvdqGemmTest, W8a8InputsWithNormAndEpilogues) {
  for (const Int8Inputs inputs :
       {Int8Inputs{}, {.levels = 127.5F}, {.scale = 0.01F}, {.scale = 0.02F, .zero = 100}}) {
    const SvdqPair layer =
        make_layer({CodeType::int8, Activations::int8, false, inputs}, on_gpu() ? 266 : 42, 530, 0);
    for (const Combine combine : {Combine::none, Combine::residual, Combine::gate, Combine::swiglu}) {
      const bool other = combine == Combine::residual || combine == Combine::gate;
      check(layer, {.rows = 1, .workspace = true, .norm = true, .combine = combine, .in_place = other});
      check(layer, {.rows = on_gpu() ? 140 : 14, .norm = true, .combine = combine});
      check(layer, {.rows = 6, .x = {1, 1}, .y = {3, 1}, .float32_y = true, .combine = combine});
    }
  }
}

TEST_P(SvdqGemmTest, W8a8OfRankZeroTakesEitherType) {
  SvdqPair layer{make_weights(kW8a8, 40, 96, 0)};
  layer.weights.dtype = dtype() == DType::float16 ? DType::bfloat16 : DType::float16;
  layer.packed = ops::pack_svdq(layer.weights, options(kW8a8));
  check(layer, {.rows = 5});
  check(layer, {.rows = 5, .input = Input::quantized_x});
}

TEST_P(SvdqGemmTest, ANanSpoilsOnlyItsRow) {
  for (const LayerKind& kind : kinds(true)) {
    if (kind.int8.scale != 0) continue;
    const SvdqPair layer = make_layer(kind, 40, 192, 0);
    SvdqProblem problem(layer, {.rows = 6}, place(), dtype());
    const std::vector<float> clean = problem.run();
    std::vector<float> x = problem.x.initial();
    x[3 * 192 + 70] = std::nanf("");
    problem.x.fill(x);
    std::vector<float> found = problem.run();
    for (int i = 3 * 40; i < 4 * 40; ++i) {
      EXPECT_FALSE(std::isfinite(found[i])) << layer.packed->kernel(6);
      found[i] = clean[i];
    }
    EXPECT_TRUE(same_bits(found, clean)) << layer.packed->kernel(6);
  }
}

std::vector<SvdqSpec> specs_of_every_stage(std::int64_t rows) {
  return {{.rows = rows, .float32_y = true},
          {.rows = rows,
           .workspace = true,
           .nonlinearity = gelu,
           .stage = Stage::requantization,
           .next_rank = 32},
          {.rows = rows, .stage = Stage::rotated_heads},
          {.rows = rows, .stage = Stage::linear_attention}};
}

TEST_P(SvdqGemmTest, RepeatsItsBits) {
  const std::int64_t rows = on_gpu() ? 256 : 16;
  for (const LayerKind& kind : kinds(false)) {
    const SvdqPair layer = make_layer(kind, on_gpu() ? 3072 : 384, on_gpu() ? 3072 : 64, 32);
    for (const SvdqSpec& spec : specs_of_every_stage(rows)) {
      const SvdqProblem problem(layer, spec, place(), dtype());
      for (const std::string& kernel : kernels(layer, rows, problem.call().epilogue)) {
        const std::vector<float> first = problem.run(kernel);
        const int runs = spec.stage == Stage::none ? 100 : 10;
        for (int i = 0; i < (on_gpu() ? runs : 2); ++i)
          ASSERT_TRUE(same_bits(problem.run(kernel), first)) << kernel << " run " << i;
      }
    }
  }
}

TEST_P(SvdqGemmTest, BatchInvariantRowsKeepTheirBits) {
  for (const LayerKind& kind : kinds(false)) {
    LinearOptions invariant = options(kind);
    invariant.batch_invariant = on_gpu();  // The CPU needs no asking.
    SvdqPair layer{make_weights(kind, 40, 1100, 32)};
    layer.packed = ops::pack_svdq(layer.weights, invariant);
    const SvdqProblem problem(layer, {.rows = 137, .float32_y = true}, place(), dtype());
    const std::vector<float> whole = problem.run();
    for (const auto& [first, count] : {std::pair{0, 1}, {136, 1}, {93, 7}}) {
      GemmCall call = problem.call();
      call.x = call.x.slice(0, first, count);
      call.y = call.y.slice(0, 0, count);
      layer.packed->run(call);
      const std::vector<float> part = problem.outputs();
      EXPECT_TRUE(
          same_bits(std::span(part).first(count * 40), std::span(whole).subspan(first * 40, count * 40)))
          << layer.packed->kernel(count);
    }
  }
}

TEST_P(SvdqGemmTest, ReplaysACapturedCallOnNewInput) {
  for (const LayerKind& kind : kinds(false)) {
    const SvdqPair layer = make_layer(kind, 384, 64, 32);
    for (SvdqSpec spec : specs_of_every_stage(6)) {
      spec.rank_scales = {0.5F, 2};
      SvdqProblem problem(layer, spec, place(), dtype());
      for (const std::string& kernel : kernels(layer, 6, problem.call().epilogue)) {
        const auto replay =
            runtime().capture(place().stream, [&] { layer.packed->run(problem.call(), kernel); });
        for (const int seed : {12, 13}) {
          problem.x.fill(uneven_rows(6, 64, seed));
          problem.reset();
          replay();
          const std::vector<float> replayed = problem.outputs();
          ASSERT_TRUE(same_bits(replayed, problem.run(kernel))) << kernel;
        }
      }
    }
  }
}

TEST_P(SvdqGemmTest, DependentCallsOnOneStreamDoNotOverlap) {
  const std::int64_t size = on_gpu() ? 1024 : 64;
  for (const LayerKind& kind : kinds(false)) {
    const SvdqPair layer = make_layer(kind, size, size, 16);
    const SvdqProblem problem(layer, {.rows = on_gpu() ? 300 : 9, .workspace = true}, place(), dtype());
    // Each call reads what the last one wrote, and overwrites what that one read, and its workspace.
    const auto chain = [&](bool waiting) {
      problem.x.reset();
      GemmCall call = problem.call();
      for (int step = 0; step < 5; ++step, std::swap(call.x, call.y)) {
        layer.packed->run(call);
        if (waiting) runtime().synchronize(call.stream);
      }
      return problem.outputs();
    };
    EXPECT_TRUE(same_bits(chain(false), chain(true))) << layer.packed->kernel(9);
  }
}

TEST_P(SvdqGemmTest, ServesSeveralThreadsAndStreams) {
  const SvdqPair layer = make_layer({}, 72, 256, 16);
  std::vector<std::thread> threads;
  for (const std::int64_t rows : {1, 24, 70}) {
    threads.emplace_back([&layer, rows, backend = GetParam()] {
      const std::string error = error_of([&] {
        const auto stream = Runtime::of(backend.device).create_stream();
        SvdqProblem(layer, {.rows = rows}, {backend.device, {stream.get()}}, backend.dtype)
            .check(std::vector<std::string>(5));
      });
      EXPECT_EQ(error, "no error");
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace
}  // namespace halfbyte::test
