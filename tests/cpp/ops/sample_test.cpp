// Sampling and gathering.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/arithmetic.h"
#include "core/check.h"
#include "ops/gather/gather.h"
#include "ops/gather/reference.h"
#include "ops/reference.h"
#include "ops/sample/reference.h"
#include "ops/sample/sample.h"
#include "support/backends.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

/// A list in staging memory, where the engine has them.
template <class T>
struct Staged {
  Staged(Runtime& runtime, const std::vector<T>& values)
      : memory(runtime.allocate_staging(std::span(values).size_bytes())),
        list(static_cast<T*>(memory.get()), values.size()) {
    std::ranges::copy(values, list.begin());
  }

  std::shared_ptr<void> memory;
  std::span<T> list;
};

/// The checked operator, or else the kernel of an instruction set that it would not choose.
#define HALFBYTE_ON_BACKEND(...)                 \
  (on_gpu() || GetParam().isa == cpu::best_isa() \
       ? ops::__VA_ARGS__                        \
       : HALFBYTE_ON_ISA(GetParam().isa.value_or(cpu::Isa::portable), __VA_ARGS__))

class SampleTest : public BackendTest {
 protected:
  /// Draws `draws` tokens from the same logits, each with its own seed, and holds them against the reference.
  std::vector<float> draw(const std::vector<float>& logits, const std::vector<SamplingRow>& settings,
                          int draws) const {
    std::vector<SamplingRow> rows;
    std::vector<float> repeated;
    for (int i = 0; i < draws; ++i) {
      for (SamplingRow row : settings) {
        row.seed = random_bits(logits.size(), rows.size());
        rows.push_back(row);
        repeated.insert(repeated.end(), logits.begin(), logits.end());
      }
    }
    const DeviceTensor input(place(), DType::float32, {std::ssize(rows), std::ssize(logits)}, repeated);
    const DeviceTensor tokens(place(), DType::int32, {std::ssize(rows)});
    const auto on_device = runtime().allocate(std::span(rows).size_bytes());
    runtime().copy_now(on_device.get(), rows.data(), std::span(rows).size_bytes());
    const SampleCall call{input.view(), static_cast<const SamplingRow*>(on_device.get()), tokens.view(),
                          place().stream};
    runtime().capture(call.stream, [&] { HALFBYTE_ON_BACKEND(sample(call)); })();

    std::vector<float> found = tokens.download();
    const std::vector<std::int32_t> expected = reference::sample({input.host(), rows.data()});
    const auto i = std::ranges::mismatch(found, expected).in1 - found.begin();
    if (i < std::ssize(found)) {
      ADD_FAILURE() << "row " << i << " drew " << found[i] << ", not " << expected[i] << ", of "
                    << logits.size() << " at temperature " << rows[i].temperature << ", top_p "
                    << rows[i].top_p << ", top_k " << rows[i].top_k;
    }
    return found;
  }

  std::set<float> drawn(const std::vector<float>& logits, const SamplingRow& row) const {
    const std::vector<float> tokens = draw(logits, {row}, 300);
    return {tokens.begin(), tokens.end()};
  }

  /// Of four rows: random, full of ties, nearly all minus infinity or NaN, and not finite.
  void check_logprobs(std::int64_t size) const {
    std::vector<float> values = random_floats(4 * size, size, 9);
    for (std::int64_t i = 0; i < size; ++i) {
      values[size + i] = std::round(values[size + i]);
      if (i != 1) values[2 * size + i] = i % 2 == 0 ? NAN : -INFINITY;
    }
    values[3 * size + 2] = INFINITY;
    const DeviceTensor logits(place(), DType::float32, {4, size}, values);
    const std::vector<std::int32_t> chosen{2, 0, 1, 0};
    const DeviceTensor tokens(place(), {4}, chosen);
    const auto top = static_cast<std::int32_t>(std::min<std::int64_t>(size, LogprobRow::kMaxTop));
    const Staged<LogprobRow> rows(runtime(), {{2, top}, {0, top}, {3, 1}, {1, top}, {0, 0}});
    const LogprobCall call{logits.view(), tokens.view(), rows.list, place().stream};
    HALFBYTE_ON_BACKEND(logprobs(call));
    runtime().synchronize(call.stream);

    for (const LogprobRow& row : rows.list) {
      SCOPED_TRACE(concat("row ", row.row, " of ", size));
      if (row.row == 3) {
        EXPECT_TRUE(std::isnan(row.logprob));
        continue;
      }
      const std::vector<double> expected = reference::log_softmax(logits.host().slice(0, row.row, 1));
      std::vector<std::int32_t> order(size);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater{}, [&](std::int32_t token) { return expected[token]; });
      EXPECT_NEAR(row.logprob, expected[chosen[row.row]], 1e-5);
      for (int i = 0; i < row.top; ++i) {
        EXPECT_EQ(row.top_tokens[i], order[i]);
        EXPECT_TRUE(row.top_logprobs[i] == expected[order[i]] ||
                    std::abs(row.top_logprobs[i] - expected[order[i]]) < 1e-5);
      }
    }
  }

  static std::vector<SamplingRow> all_settings() {
    return {{0, 0},
            {0, 1},
            {0, 0.7F, 0.9F},
            {0, 1.5F, 1, 40},
            {0, 1, 0.5F, 20},
            {0, 1, 1, 1},
            {0, 1, 1e-6F},
            {0, 0.01F},
            {0, 30, 0.3F, 5000},
            {0, 1, 1, 1 << 30},
            {0, 2, 1, 0, 0.1F},
            {0, 1.5F, 0.9F, 50, 0.3F},
            {0, 1, 1, 0, 1},
            {0, 30, 0.9F, 0, 0.999F},
            {0, 1e-42F}};
  }
};

TEST_P(SampleTest, SmallEverySetting) { draw(random_floats(1003, 1, 6), all_settings(), 1); }

TEST_P(SampleTest, VocabularySizes) {
  for (const int size : {1, 2, 31, 257, 4099}) draw(random_floats(size, size, 8), all_settings(), 12);
  for (const int size : {49152, 151937})
    draw(random_floats(size, size, 12), all_settings(), on_gpu() ? 3 : 1);
}

TEST_P(SampleTest, LogitsThatAreAllNegativeOrCoarse) {
  std::vector<float> logits = random_floats(3000, 2, 5);
  for (float& logit : logits) logit -= 100;
  draw(logits, all_settings(), 8);
  for (float& logit : logits) logit = std::round(logit + 100);
  draw(logits, all_settings(), 8);
}

TEST_P(SampleTest, GreedyTakesTheLowestIndexOfTheLargest) {
  std::vector<float> logits = random_floats(5000, 3);
  logits[4999] = logits[1234] = logits[2258] = 2;
  logits[0] = logits[77] = NAN;
  EXPECT_EQ(draw(logits, {{}}, 1)[0], 1234);
}

TEST_P(SampleTest, NanAndMinusInfinityAreNeverDrawn) {
  const std::vector<float> logits{NAN, 0.5F, -INFINITY, -NAN, 0};
  for (const SamplingRow& row : {SamplingRow{0, 1}, {0, 1, 0.99F}, {0, 1, 1, 4}}) {
    EXPECT_EQ(drawn(logits, row), (std::set<float>{1, 4}));
  }
}

TEST_P(SampleTest, GivesNoTokenUnlessTheLargestLogitIsFinite) {
  const std::vector<float> none(all_settings().size(), SamplingRow::kNotFinite);
  EXPECT_EQ(draw({NAN, -INFINITY, NAN}, all_settings(), 1), none);
  EXPECT_EQ(draw({1, INFINITY, 3}, all_settings(), 1), none);
}

TEST_P(SampleTest, CutsKeepTies) {
  const std::vector<float> logits{1, 2, 1, 0.9F, 1, 0};
  EXPECT_EQ(drawn(logits, {0, 1, 1, 2}), (std::set<float>{0, 1, 2, 4}));
  EXPECT_EQ(drawn(logits, {0, 1, 0.45F}), (std::set<float>{0, 1, 2, 4}));
  // Among the top 2 with their ties, and only there, the largest has a share of more than 0.45.
  EXPECT_EQ(drawn(logits, {0, 1, 0.45F, 2}), (std::set<float>{1}));
}

TEST_P(SampleTest, MinPIsRelativeToTheLikeliestAtTheTemperature) {
  const std::vector<float> logits{0, -1, -2, -3};
  EXPECT_EQ(drawn(logits, {.temperature = 1, .min_p = 0.3F}), (std::set<float>{0, 1}));
  EXPECT_EQ(drawn(logits, {.temperature = 2, .min_p = 0.3F}), (std::set<float>{0, 1, 2}));
  EXPECT_EQ(drawn(logits, {.temperature = 2, .given = 3}), (std::set<float>{3}));
}

TEST_P(SampleTest, SmallAdjustmentsAndMasks) {
  constexpr std::int64_t kVocabulary = 8300;
  std::vector<float> expected = random_floats(3 * kVocabulary, 1);
  expected[5] = 3;
  expected[6] = expected[2 * kVocabulary + 8299] = -1;
  const DeviceTensor logits(place(), DType::float32, {3, kVocabulary}, expected);
  const Staged<Adjustment> adjustments(runtime(), {{0, 5, 1, 2, 0.5F}, {0, 6, 0, 2, 1}, {2, 8299, 3, 4, 0}});
  expected[5] = 1.5F;
  expected[6] = -3;
  expected[2 * kVocabulary + 8299] = 0.5F;

  const Staged<std::int32_t> rows(runtime(), {2, 1});
  std::vector<std::uint32_t> words(2 * mask_words(kVocabulary));
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = random_bits(3, i);
  const Staged<std::uint32_t> masks(runtime(), words);
  for (std::int64_t i = 0; i < 2 * kVocabulary; ++i) {
    const std::int64_t token = i % kVocabulary;
    if ((words[i / kVocabulary * mask_words(kVocabulary) + token / 32] >> token % 32 & 1) == 0)
      expected[rows.list[i / kVocabulary] * kVocabulary + token] = -INFINITY;
  }
  const AdjustCall call{logits.view(), adjustments.list, rows.list, masks.list.data(), place().stream};
  HALFBYTE_ON_BACKEND(adjust_logits(call));
  EXPECT_EQ(logits.download(), expected);
}

TEST_P(SampleTest, SmallLogprobs) { check_logprobs(1003); }

TEST_P(SampleTest, LogprobsOfAnyVocabulary) {
  for (const int size : {3, 20, 4099, 151937}) check_logprobs(size);
}

TEST_P(SampleTest, SmallFeedReplacesOnlyPlaceholders) {
  const DeviceTensor tokens(place(), {4},
                            std::vector{5, FeedCall::placeholder(2), 0, FeedCall::placeholder(0)});
  const Staged<std::int32_t> drawn(runtime(), {SamplingRow::kNotFinite, 8, 9});
  const FeedCall call{tokens.view(), drawn.list.data(), place().stream};
  HALFBYTE_ON_BACKEND(feed_tokens(call));
  EXPECT_EQ(tokens.download(), (std::vector<float>{5, 9, 0, 0}));
}

TEST_P(SampleTest, DrawsFromTheSoftmax) {
  constexpr int kDraws = 20000;
  const std::vector<float> shares{0.1F, 0.5F, 0.15F, 0.25F};
  std::vector<float> logits = shares;
  for (float& logit : logits) logit = 2 * std::log(logit);
  const std::vector<float> tokens = draw(logits, {{0, 2}}, kDraws);
  for (int token = 0; token < 4; ++token) {
    const double mean = kDraws * shares[token];
    EXPECT_NEAR(std::ranges::count(tokens, token), mean, 5 * std::sqrt(mean));
  }
}

HALFBYTE_INSTANTIATE(SampleTest, untyped_backends());

TEST(SampleErrors, WrongCalls) {
  const DeviceTensor logits({}, DType::float32, {1, 4});
  const DeviceTensor tokens({}, DType::int32, {2});
  const auto refusal = [&](const SamplingRow& row, std::int64_t count = 1) {
    return error_of([&] { ops::sample({logits.view(), &row, tokens.view().slice(0, 0, count)}); });
  };
  EXPECT_EQ(refusal({}, 2), "ArgumentError: tokens: expected shape [1], found [2]");
  EXPECT_EQ(refusal({0, -1}), "ArgumentError: temperature: expected a finite value of at least 0, found -1");
  EXPECT_EQ(refusal({0, 1, 1.5F}), "ArgumentError: top_p: expected 0 to 1, found 1.5");
  EXPECT_EQ(refusal({0, 1, 1, -2}), "ArgumentError: top_k: expected at least 0, found -2");
}

class GatherTest : public BackendTest {};

TEST_P(GatherTest, SmallTables) {
  const std::vector<std::int32_t> indices{49, 0, 7, 7, 20};
  for (const std::int64_t width : {1, 67, 576, 4104}) {
    for (const std::int64_t offset : {0, 1}) {
      const DeviceTensor table(place(), dtype(), {50, width}, random_floats(50 * width, 1), {0, offset});
      const DeviceTensor chosen(place(), {5}, indices);
      const DeviceTensor out(place(), dtype(), {5, width});
      runtime().capture(place().stream, [&] {
        ops::gather_rows({table.view(), chosen.view(), out.view(), place().stream});
      })();
      EXPECT_TRUE(std::ranges::equal(out.download(), reference::gather_rows({table.host(), chosen.host()})))
          << "width " << width << ", offset " << offset;
    }
  }
}

HALFBYTE_INSTANTIATE(GatherTest, (std::vector<Backend>{{Device::cuda(), std::nullopt, DType::float16},
                                                       {Device::cpu(), cpu::best_isa(), DType::float32},
                                                       {Device::cpu(), cpu::best_isa(), DType::bfloat16}}));

TEST(GatherErrors, WrongCalls) {
  const DeviceTensor table({}, DType::float32, {3, 4});
  const DeviceTensor indices({}, {2}, std::vector{0, 3});
  const DeviceTensor out({}, DType::float16, {1, 4});
  EXPECT_EQ(error_of([&] {
              ops::gather_rows({table.view(), indices.view(), out.view()});
            }),
            "ArgumentError: indices: expected 0 to 2, found 3");
  EXPECT_EQ(error_of([&] {
              ops::gather_rows({table.view(), indices.view().slice(0, 0, 1), out.view()});
            }),
            "ArgumentError: out: expected float32, found float16");
}

}  // namespace
}  // namespace halfbyte::test
