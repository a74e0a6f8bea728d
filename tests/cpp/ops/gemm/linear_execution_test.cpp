// Linear layers under repetition, streams, graphs and threads.
#include <cmath>
#include <deque>
#include <thread>

#include "bench/native/random_weights.h"
#include "ops/gemm/linear_fixture.h"

namespace halfbyte::test {
namespace {

TEST_P(LinearTest, RepeatsItsBitsOverPoisonedOutputs) {
  const Layer layer = make_layer({512, 256, Element::int4, 128});
  const Problem problem(layer, {.rows = 8}, place(), dtype());
  const std::vector<float> first = problem.run();
  ASSERT_TRUE(matches(first, problem.expected()));
  for (int i = 0; i < 1000; ++i) ASSERT_TRUE(same_bits(problem.run(), first)) << "run " << i;
}

TEST_P(LinearTest, EveryKernelRepeatsItsBits) {
  const Layer layer = make_layer({392, 2048, Element::int4, 128, ZeroKind::integer});
  for (const std::int64_t rows : {3, 45}) {
    const Problem problem(layer, {.rows = rows, .float32_y = true}, place(), dtype());
    for (const std::string& kernel : kernels(layer, rows)) {
      const std::vector<float> first = problem.run(kernel);
      for (int i = 0; i < 5; ++i)
        ASSERT_TRUE(same_bits(problem.run(kernel), first)) << kernel << " M=" << rows;
    }
  }
}

TEST_P(LinearTest, BatchInvariantRowsKeepTheirBits) {
  const std::int64_t size = on_gpu() ? 4096 : 320;
  for (const WeightFormat& format :
       {WeightFormat{size, size, Element::int4, 128},
        WeightFormat{200, 1100, Element::int8, 32, ZeroKind::offset, 1120}, dense(200, 1100)}) {
    LinearOptions invariant = options(format.dense());
    invariant.batch_invariant = on_gpu();  // The CPU needs no asking.
    const Layer layer{reference::random_linear(format, 1, invariant)};
    for (const bool fused : {false, true}) {
      const Problem problem(
          layer,
          {.rows = 257, .norm = fused, .combine = fused ? Combine::swiglu : Combine::none, .float32_y = true},
          place(), dtype());
      const std::vector<float> whole = problem.run();
      const std::int64_t columns = problem.y.view().shape[1];
      for (const auto& [first, count] : {std::pair{0, 1}, {256, 1}, {5, 2}, {9, 7}, {100, 17}, {31, 70}}) {
        GemmCall call = problem.call();
        call.x = call.x.slice(0, first, count);
        call.y = call.y.slice(0, 0, count);
        problem.y.reset();
        layer.packed->run(call);
        const std::vector<float> part = problem.y.download();
        EXPECT_TRUE(same_bits(std::span(part).first(count * columns),
                              std::span(whole).subspan(first * columns, count * columns)))
            << describe(format) << " fused=" << fused << ", " << count << " rows from " << first;
      }
    }
  }
}

TEST_P(LinearTest, ReplaysACapturedCallOnNewInput) {
  const Layer layer = make_layer({136, 1024, Element::int4, 128}, true);
  for (const CallSpec& spec : std::vector<CallSpec>{{.rows = 2},
                                                    {.rows = 40},
                                                    {.rows = 40, .norm = true},
                                                    {.rows = 40, .norm = true, .workspace = true}}) {
    Problem problem(layer, spec, place(), dtype());
    std::uint64_t seed = 10;
    for (const std::string& kernel : kernels(layer, spec.rows)) {
      const auto replay =
          runtime().capture(place().stream, [&] { layer.packed->run(problem.call(), kernel); });
      for (int i = 0; i < 2; ++i) {
        problem.x.fill(random_floats(spec.rows * 1024, ++seed));
        problem.y.reset();
        replay();
        const std::vector<float> replayed = problem.y.download();
        ASSERT_TRUE(same_bits(replayed, problem.run(kernel))) << kernel << " M=" << spec.rows;
      }
    }
  }
}

// On Hopper the first three make one launch at up to four rows. The last has another format.
TEST_P(LinearTest, SmallCallsAfterAGapKeepTheirOwnOperands) {
  const WeightFormat format{136, 1064, Element::int8, 128};
  const std::vector<Layer> layers{
      layer_of(reference::random_matrix(format, 1), true), layer_of(reference::random_matrix(format, 2)),
      layer_of(reference::random_matrix(format, 3)), make_layer(dense(136, 1064))};
  for (const std::int64_t rows : {1, 4, 5}) {
    for (const auto& [first, count] : {std::pair{0, 3}, {2, 2}, {3, 1}}) {
      std::deque<Problem> problems;
      std::vector<ops::LayerCall> calls;
      for (int i = first; i < first + count; ++i) {
        const CallSpec spec{
            .rows = rows, .norm = i == 1, .combine = i == 2 ? Combine::residual : Combine::none};
        calls.push_back(
            {layers[i].packed.get(), problems.emplace_back(layers[i], spec, place(), dtype(), i).call()});
      }
      ops::Linear::run_after_gap(calls);
      for (const Problem& problem : problems)
        EXPECT_TRUE(matches(problem.y.download(), problem.expected()))
            << rows << " rows, from layer " << first;
    }
  }
}

// Each layer has tiles for a third of the card. The call after them reads the first one's result.
TEST_P(LinearTest, SmallCallsSideBySideEndBeforeTheNext) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU runs them in turn";
  const std::int64_t size = std::int64_t{gpu_info(place().device).multiprocessors} / 3 * 128;
  const Layer layer = make_layer({size, size, Element::int4, 128});
  std::deque<Problem> problems;
  std::vector<ops::LayerCall> calls;
  calls.reserve(3);
  for (int i = 0; i < 3; ++i)
    calls.push_back(
        {layer.packed.get(), problems.emplace_back(layer, CallSpec{.rows = 7}, place(), dtype(), i).call()});
  Problem next(layer, {.rows = 7}, place(), dtype());
  GemmCall follower = next.call();
  follower.x = calls.front().call.y;
  ops::Linear::run_after_gap(calls);
  layer.packed->run(follower);
  for (const Problem& problem : problems) EXPECT_TRUE(matches(problem.y.download(), problem.expected()));
  next.x.fill(problems.front().y.download());
  EXPECT_TRUE(matches(next.y.download(), next.expected()));
}

TEST_P(LinearTest, SmallAnInfiniteGateStaysInfinite) {
  const Layer layer = make_layer({16, 128, Element::int4, 128});
  Problem problem(layer, {.rows = 2}, place(), dtype());
  const std::vector<float> up = problem.run();
  GemmCall call = problem.call();
  call.epilogue.gate = call.y;
  problem.y.fill(std::vector<float>(up.size(), INFINITY));
  layer.packed->run(call);
  const std::vector<float> found = problem.y.download();
  for (std::size_t i = 0; i < up.size(); ++i) EXPECT_EQ(found[i], up[i] * INFINITY) << i;
}

TEST_P(LinearTest, DependentCallsOnOneStreamDoNotOverlap) {
  const std::int64_t size = on_gpu() ? 2048 : 128;
  const Layer layer = make_layer({size, size, Element::int4, 128, ZeroKind::integer});
  for (const std::int64_t rows : {1, 6, 48}) {
    const Problem problem(layer, {.rows = rows, .norm = true, .workspace = true}, place(), dtype());
    for (const std::string& kernel : kernels(layer, rows)) {
      // Each call reads what the last one wrote, and overwrites what that one read.
      const auto chain = [&](bool waiting) {
        GemmCall call = problem.call();
        for (int step = 0; step < 9; ++step) {
          call.norm_weight = step % 3 == 0 ? problem.call().norm_weight : TensorView();
          call.epilogue.residual = step % 4 == 1 ? call.y : TensorView();
          layer.packed->run(call, kernel);
          if (waiting) runtime().synchronize(call.stream);
          std::swap(call.x, call.y);
        }
      };
      const auto result_of = [&](const std::function<void()>& work) {
        problem.x.reset();
        problem.y.reset();
        work();
        return problem.y.download();
      };
      const std::vector<float> expected = result_of([&] { chain(true); });
      ASSERT_TRUE(expected == expected) << kernel << " gave a NaN";
      EXPECT_TRUE(same_bits(result_of([&] { chain(false); }), expected)) << kernel << " M=" << rows;
      const auto replay = runtime().capture(place().stream, [&] { chain(false); });
      EXPECT_TRUE(same_bits(result_of(replay), expected)) << kernel << " in a graph, M=" << rows;
    }
  }
}

TEST_P(LinearTest, ServesSeveralThreadsAndStreams) {
  const Layer layer = make_layer({264, 512, Element::int4, 64, ZeroKind::integer, 512}, true);
  std::vector<std::thread> threads;
  for (const std::int64_t rows : {1, 5, 24, 70}) {
    threads.emplace_back([&layer, rows, backend = GetParam()] {
      const std::string error = error_of([&] {
        const auto stream = Runtime::of(backend.device).create_stream();
        const Problem problem(layer, {.rows = rows, .norm = true}, {backend.device, {stream.get()}},
                              backend.dtype, rows);
        const Expected expected = problem.expected();
        for (int i = 0; i < 10; ++i) ASSERT_TRUE(matches(problem.run(), expected)) << "M=" << rows;
      });
      EXPECT_EQ(error, "no error");
    });
  }
  for (std::thread& thread : threads) thread.join();
}

TEST_P(LinearTest, RunsOnTheDefaultStream) {
  const Layer layer = make_layer({136, 256, Element::int4, 128});
  for (const std::int64_t rows : {1, 40}) {
    Problem(layer, {.rows = rows, .norm = true}, {place().device}, dtype())
        .check({layer.packed->kernel(rows)});
  }
}

TEST_P(LinearTest, TakesColumnRangesOfOneBuffer) {
  const Layer layer = make_layer({64, 128, Element::int4, 128});
  const Problem apart(layer, {.rows = 9}, place(), dtype());
  const std::vector<float> x = apart.x.initial();
  std::vector<float> joined(9 * 192);
  for (int m = 0; m < 9; ++m) std::copy_n(&x[m * 128], 128, &joined[m * 192]);
  const DeviceTensor both(place(), dtype(), {9, 192}, joined);
  layer.packed->run(
      {.x = both.view().slice(1, 0, 128), .y = both.view().slice(1, 128, 64), .stream = place().stream});
  const std::vector<float> y = apart.run();
  for (int m = 0; m < 9; ++m) std::copy_n(&y[m * 64], 64, &joined[m * 192 + 128]);
  EXPECT_TRUE(same_bits(both.download(), joined));
}

TEST_P(LinearTest, TakesRepeatedAndReversedRows) {
  const Layer layer = make_layer({136, 256, Element::int4, 128});
  for (const std::int64_t rows : {4, 20}) {
    for (const std::int64_t step : {0, -1}) {
      Problem problem(layer, {.rows = rows}, place(), dtype());
      GemmCall call = problem.call();
      call.x.data = call.x.slice(0, rows - 1, 1).data;
      call.x.strides[0] *= step;
      layer.packed->run(call);
      const std::vector<float> found = problem.y.download();

      const std::vector<float> x = problem.x.initial();
      std::vector<float> seen(x.size());
      for (std::int64_t m = 0; m < rows; ++m)
        std::copy_n(&x[(rows - 1 + m * step) * 256], 256, &seen[m * 256]);
      problem.x.fill(seen);
      EXPECT_TRUE(matches(found, problem.expected())) << "M=" << rows << " step=" << step;
    }
  }
}

}  // namespace
}  // namespace halfbyte::test
