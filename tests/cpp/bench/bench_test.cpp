#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <limits>
#include <set>
#include <thread>

#include "bench/native/linear_bench.h"
#include "bench/native/model_bench.h"
#include "bench/native/random_weights.h"
#include "bench/native/streaming_read.h"
#include "bench/native/timing.h"
#include "halfbyte/error.h"
#include "models/decoder.h"
#include "models/tiny_decoder.h"
#include "support/device_tensor.h"

namespace halfbyte::bench {
namespace {

constexpr WeightFormat kFormat{
    .out_features = 300, .in_features = 256, .element = Element::int4, .group_size = 64};
const LinearOptions kExact{.activations = Activations::floating};

testing::AssertionResult is_wrong(const std::function<void()>& run) {
  try {
    run();
  } catch (const Error& error) {
    return testing::AssertionResult(std::string(error.what()).starts_with("wrong result")) << error.what();
  }
  return testing::AssertionFailure() << "the check passed";
}

TEST(CpuStreamingRead, ReadsEveryByteOnce) {
  const std::vector<float> memory = test::random_floats(1 << 20, 1);
  for (const std::size_t bytes : {0, 5, 64, 1000, 4000037}) {
    const auto* data = reinterpret_cast<const std::uint8_t*>(memory.data()) + 3;
    std::uint8_t expected = 0;
    for (std::size_t i = 0; i < bytes; ++i) expected ^= data[i];
    EXPECT_EQ(HALFBYTE_ON_DEVICE(Device::cpu(), streaming_read({}, data, bytes, {})), expected) << bytes;
  }
}

TEST(BenchTiming, TakesTheMedianAfterTheWarmUp) {
  constexpr std::array kMilliseconds{90, 80, 3, 80, 20, 3, 80, 3};
  std::size_t calls = 0;
  const double seconds = median_seconds(Device::cpu(), {}, [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(kMilliseconds.at(calls++)));
  });
  EXPECT_EQ(calls, kMilliseconds.size());
  EXPECT_GE(seconds, 0.020);
  EXPECT_LT(seconds, 0.080);
}

TEST(BenchTiming, BoundsTheReplaysOfTinyWork) {
  int calls = 0;
  median_seconds(Device::cpu(), {}, [&] { ++calls; });
  EXPECT_GT(calls, kReplays);
  EXPECT_LE(calls, kMostReplays);
}

TEST(BenchTiming, RotatesThroughEveryCopy) {
  EXPECT_EQ(copies_to_pass(100, 250), 3U);
  EXPECT_EQ(copies_to_pass(100, 300), 4U);
  EXPECT_EQ(copies_to_pass(1000, 300), 1U);
  std::vector<std::size_t> order;
  seconds_per_copy(Device::cpu(), {}, 3, [&](std::size_t copy) { order.push_back(copy); });
  ASSERT_GT(order.size(), 3U * kReplays);
  for (std::size_t i = 0; i < order.size(); ++i) EXPECT_EQ(order[i], i % 3);
}

TEST(BenchCheck, SamplesTheEndsAndManyPlacesInATile) {
  EXPECT_EQ(sample_indices(3, 8), (std::vector<std::int64_t>{0, 1, 2}));
  for (const std::int64_t size : {97, 6144}) {
    const auto indices = sample_indices(size, 96);
    ASSERT_EQ(indices.size(), 96U);
    EXPECT_EQ(indices.front(), 0);
    EXPECT_EQ(indices.back(), size - 1);
    EXPECT_EQ(std::adjacent_find(indices.begin(), indices.end(), std::greater_equal()), indices.end());
    std::set<std::int64_t> places;
    for (const std::int64_t index : indices) places.insert(index % 64);
    EXPECT_GT(places.size(), 40U);
  }
}

TEST(BenchCheck, SeesOneWrongCornerAndAnyUnwrittenChannel) {
  constexpr std::int64_t kRows = 40;
  const QuantizedMatrix matrix = reference::random_matrix(kFormat, 1);
  const auto inputs = reference::random_dense_matrix(
      {.out_features = kRows, .in_features = 256, .element = Element::float32}, 2);
  const TensorView x(inputs.data(), DType::float32, {kRows, 256});
  std::vector<float> outputs(kRows * 300);
  const TensorView y(outputs.data(), DType::float32, {kRows, 300});
  ops::pack_linear(matrix, {}, kExact)->run({.x = x, .y = y});

  const GemmCheck check(ChannelSample(matrix), x);
  EXPECT_LT(check.error(y), tolerance(DType::float32, kExact));
  const auto error_with = [&](std::size_t index, float value) {
    const float right = std::exchange(outputs[index], value);
    const double error = check.error(y);
    outputs[index] = right;
    return error;
  };
  for (const std::size_t corner : {0L, 299L, (kRows - 1) * 300, kRows * 300 - 1}) {
    EXPECT_GT(error_with(corner, outputs[corner] + 0.1F), tolerance(DType::bfloat16, kExact)) << corner;
  }
  for (std::size_t channel = 0; channel < 300; ++channel) {
    EXPECT_TRUE(std::isinf(error_with(channel, std::numeric_limits<float>::quiet_NaN()))) << channel;
  }
}

TEST(LinearBench, PassesTheRotationAndTimesEveryKernel) {
  LinearBench bench(kFormat, kExact, 200000);
  EXPECT_GT(bench.copies() * bench.layer().bytes(), 200000U);
  for (const std::string& kernel : bench.layer().kernels(5)) {
    const Measurement half = bench.measure(5, DType::float16, kernel);
    EXPECT_GT(half.seconds, 0);
    EXPECT_GT(half.error, 1e-5);  // Its own rounding: the reference is not compared with itself.
    EXPECT_LT(bench.measure(5, DType::float32, kernel).error, 1e-5);
  }
  EXPECT_THROW(bench.measure(0, DType::float16), ArgumentError);
  EXPECT_THROW(bench.measure(1, DType::float16, "no_such_kernel"), ArgumentError);
}

TEST(LinearBench, RefusesToTimeAWrongResult) {
  const QuantizedMatrix matrix = reference::random_matrix(kFormat, 1);
  QuantizedMatrix other = matrix;
  other.scales.back() *= 1.5F;
  LinearBench bench(matrix, ops::pack_linear(other, {}, kExact), 0);
  EXPECT_TRUE(is_wrong([&] { bench.measure(30, DType::float16); }));
}

const DecoderConfig kConfig{.vocabulary_size = 500,
                            .hidden_size = 128,
                            .intermediate_size = 256,
                            .layers = 2,
                            .query_heads = 2,
                            .kv_heads = 1,
                            .head_size = 64,
                            .max_context = 64};

NetworkPtr tiny_network() {
  const test::TinyDecoder tiny;
  return models::load_decoder(tiny.config, {}, tiny.reader());
}

/// A decoder whose logits are changed after each step.
class SpoiledNetwork final : public models::Network {
 public:
  using Spoil = std::function<void(const models::Step&, std::span<float>)>;
  explicit SpoiledNetwork(Spoil spoil) : spoil_(std::move(spoil)) {}

  const models::NetworkInfo& info() const override { return inner_->info(); }
  std::size_t scratch_bytes(const models::StepSize& size) const override {
    return inner_->scratch_bytes(size);
  }
  void forward(const models::Step& step) const override {
    inner_->forward(step);
    spoil_(step, std::span(static_cast<float*>(step.logits.data), step.logits.elements()));
  }

 private:
  std::shared_ptr<const models::Network> inner_ = tiny_network();
  Spoil spoil_;
};

void check_spoiled(const SpoiledNetwork::Spoil& spoil) {
  check_logits(std::make_shared<SpoiledNetwork>(spoil), tiny_network(), {}, {.sequences = 3, .context = 300});
}

TEST(ModelBench, RefusesWrongDecodeStepsAndNaNs) {
  EXPECT_NO_THROW(check_spoiled([](const models::Step&, std::span<float>) {}));
  EXPECT_TRUE(is_wrong([] {
    check_spoiled([](const models::Step& step, std::span<float> logits) {
      if (step.max_new_tokens == 1) std::reverse(logits.begin(), logits.end());
    });
  }));
  // A fault that prefill and decode share, and that only a long context shows.
  EXPECT_TRUE(is_wrong([] {
    check_spoiled([](const models::Step& step, std::span<float> logits) {
      const auto* lengths = static_cast<const std::int32_t*>(step.lengths.data);
      if (lengths[0] > 256) std::reverse(logits.begin(), logits.end());
    });
  }));
  // The engine itself refuses to sample from a whole row of NaNs.
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  EXPECT_THROW(check_spoiled([](const models::Step&, std::span<float> logits) {
                 std::ranges::fill(logits, float{kNan});
               }),
               Error);
  EXPECT_TRUE(is_wrong([] {
    check_spoiled([](const models::Step&, std::span<float> logits) {
      for (std::size_t i = 0; i < logits.size(); i += 200) logits[i] = kNan;
    });
  }));
}

TEST(ModelBench, CountsTheCacheApart) {
  const ModelMeasurement one =
      measure_decoder(kConfig, {}, {.others = kFormat}, {.sequences = 1, .context = 100});
  const ModelMeasurement four =
      measure_decoder(kConfig, {}, {.others = kFormat}, {.sequences = 4, .context = 100});
  EXPECT_GT(one.seconds, 0);
  EXPECT_EQ(four.memory.weight_bytes, one.memory.weight_bytes);
  EXPECT_GE(four.memory.cache_bytes, 4U * 100 * kConfig.layers * 2 * kConfig.head_size * 4);
  EXPECT_GT(four.memory.cache_bytes, one.memory.cache_bytes);
  EXPECT_GE(one.memory.cache_bytes, 100U * kConfig.layers * 2 * kConfig.head_size * 2);
}

}  // namespace
}  // namespace halfbyte::bench
