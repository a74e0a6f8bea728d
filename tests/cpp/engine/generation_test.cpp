// The engine with a real decoder, on each device.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <numeric>

#include "models/tiny_decoder.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

using Continuations = std::vector<std::vector<std::int32_t>>;

class Generating : public ModelTest {
 protected:
  static Model invariant_model(int max_batch = 256, int prefill_chunk = 0, std::int64_t max_cache_tokens = 0,
                               int kv_cache_bits = 0) {
    ModelOptions changed = options();
    changed.weight_bits = 4;
    changed.batch_invariant = true;
    changed.max_batch = max_batch;
    changed.prefill_chunk = prefill_chunk;
    changed.max_cache_tokens = max_cache_tokens;
    changed.kv_cache_bits = kv_cache_bits;
    return TinyDecoder().load(changed);
  }

  static std::vector<Request> uneven_requests() {
    std::vector<Request> requests;
    for (const int length : {1, 63, 130, 5, 64, 20}) {
      const auto i = static_cast<std::int32_t>(requests.size());
      requests.push_back({random_tokens(length, i), 3 + 4 * i, 0.4F * i, 10 * i, 1 - 0.05F * i, 100U + i});
    }
    return requests;
  }

  static Continuations each_alone(const Model& model) {
    Continuations continuations;
    for (const Request& request : uneven_requests()) continuations.push_back(model.generate({request})[0]);
    return continuations;
  }
};

// The page table doubles its width at 1024 tokens, so this replays two graphs.
TEST_P(Generating, DecodesWhatPrefillPredicts) {
  const Model model = TinyDecoder().load(options());
  std::vector<std::int32_t> tokens = random_tokens(1015, 3);
  const std::vector<std::int32_t> made = model.generate({{tokens, 20}})[0];
  ASSERT_EQ(made.size(), 20);
  tokens.insert(tokens.end(), made.begin(), made.end());
  const std::vector<float> logits = logits_of(model, tokens);
  for (std::size_t i = 0; i < made.size(); ++i) {
    const auto row = std::span(logits).subspan((1014 + i) * model.vocabulary_size(), model.vocabulary_size());
    EXPECT_NEAR(row[made[i]], std::ranges::max(row), std::max(1e-4, 32 * unit_roundoff(dtype())))
        << "token " << i;
  }
}

TEST_P(Generating, GivesEachRequestWhatItGivesAlone) {
  const Continuations expected = each_alone(invariant_model());
  EXPECT_EQ(invariant_model().generate(uneven_requests()), expected);
  EXPECT_EQ(invariant_model(256, 17).generate(uneven_requests()), expected);
  EXPECT_EQ(invariant_model(2).generate(uneven_requests()), expected);
  EXPECT_EQ(invariant_model(256, 50, 256).generate(uneven_requests()), expected);
}

TEST_P(Generating, TakesTurnsOnAQuantizedCache) {
  for (const int bits : {8, 4}) {
    EXPECT_EQ(invariant_model(256, 50, 256, bits).generate(uneven_requests()),
              each_alone(invariant_model(256, 0, 0, bits)))
        << bits << " bits";
  }
}

TEST_P(Generating, KeepsRunningRequestsWhenTheCacheGrows) {
  const Request request{random_tokens(60, 1), 12};
  const std::vector<std::int32_t> expected = invariant_model().generate({request})[0];
  const Model model = invariant_model();
  Generation generation = model.start({request});
  std::vector<std::int32_t> found;
  while (!generation.done()) {
    for (const TokenEvent& event : generation.step()) found.push_back(event.token);
    if (found.size() < 12) model.generate({{random_tokens(300, 2), 2}});
  }
  EXPECT_EQ(found, expected);
}

TEST_P(Generating, FromSeveralThreads) {
  const Model model = invariant_model(4);
  const Continuations expected = each_alone(model);
  std::array<std::future<Continuations>, 3> results;
  for (auto& result : results) result = std::async(std::launch::async, [&] { return each_alone(model); });
  for (auto& result : results) EXPECT_EQ(result.get(), expected);
}

// Five requests are padded to a graph of eight, a stop token wastes a row, and the prompts share steps with
// decoding.
TEST_P(Generating, SmallMixedAndPaddedStepsFollowTheLogits) {
  ModelOptions changed = options();
  changed.prefill_chunk = 12;
  const Model model = TinyDecoder().load(changed);
  std::vector<Request> requests;
  for (const int length : {1, 2, 3, 4, 17}) requests.push_back({random_tokens(length, length), 6});
  requests[0].stop_tokens.resize(model.vocabulary_size() - 1);
  std::iota(requests[0].stop_tokens.begin(), requests[0].stop_tokens.end(), 0);
  requests.push_back({random_tokens(5, 9), 6});
  const Continuations made = model.generate(requests);
  for (std::size_t r = 1; r < requests.size(); ++r) {
    std::vector<std::int32_t> tokens = requests[r].prompt;
    ASSERT_EQ(made[r].size(), 6);
    tokens.insert(tokens.end(), made[r].begin(), made[r].end());
    const std::vector<float> logits = logits_of(model, tokens);
    for (std::size_t i = requests[r].prompt.size(); i < tokens.size(); ++i) {
      const auto row = std::span(logits).subspan((i - 1) * model.vocabulary_size(), model.vocabulary_size());
      EXPECT_NEAR(row[tokens[i]], std::ranges::max(row), std::max(1e-4, 32 * unit_roundoff(dtype())));
    }
  }
}

/// Each token with the bits of its log-probability.
using Trace = std::vector<std::pair<std::int32_t, float>>;

std::vector<Trace> traces(const Model& model, std::vector<Request> requests) {
  std::vector<Trace> found(requests.size());
  for (Request& request : requests) request.logprobs = 0;
  for (Generation generation = model.start(requests); !generation.done();) {
    for (const TokenEvent& event : generation.step())
      found[event.request].emplace_back(event.token, event.logprobs.value_or(Logprobs{NAN}).logprob);
  }
  return found;
}

TEST_P(Generating, ReuseAndPreemptionChangeNoBit) {
  std::vector<Request> requests;
  for (const int shared : {150, 150, 100, 128, 20, 149}) {
    const auto i = static_cast<std::int32_t>(requests.size());
    requests.push_back({.prompt = random_tokens(150, 1), .max_tokens = 70, .temperature = 1, .seed = 1U + i});
    std::fill(requests.back().prompt.begin() + shared, requests.back().prompt.end(), i);
  }
  for (const int bits : {0, 8, 4}) {
    std::vector<Trace> alone;
    alone.reserve(requests.size());
    for (const Request& request : requests)
      alone.push_back(traces(invariant_model(1, 0, 0, bits), {request})[0]);
    const Model tight = invariant_model(256, 100, 8 * 64, bits);
    EXPECT_EQ(traces(tight, requests), alone) << bits << " bits";
    EXPECT_GT(tight.stats().preemptions, 0);
    EXPECT_GT(tight.stats().cached_tokens, 300);
    EXPECT_EQ(tight.stats().held_pages, 0);
  }
}

TEST_P(Generating, SmallLogprobsAreThoseOfTheLogitsWhateverIsAdjusted) {
  const Model model = invariant_model(256, 4);
  const std::int64_t vocabulary = model.vocabulary_size();
  std::vector<std::int32_t> tokens = random_tokens(6, 5);
  Generation generation = model.start({{.prompt = tokens,
                                        .max_tokens = 3,
                                        .repetition_penalty = 2,
                                        .logit_bias = {{7, 50}, {40, 100}},
                                        .masked = true,
                                        .logprobs = 3,
                                        .prompt_logprobs = 3}});
  std::vector<std::uint32_t> mask((vocabulary + 31) / 32, ~0U);
  std::vector<Logprobs> found;
  for (const std::int32_t expected : {40, 7, 40}) {
    mask[1] = expected == 7 ? 0 : ~0U;
    generation.allow(0, mask);
    const TokenEvent event = generation.step().at(0);
    EXPECT_EQ(event.token, expected);
    if (found.empty()) found = generation.prompt_logprobs(0);
    found.push_back(event.logprobs.value_or(Logprobs{}));
    tokens.push_back(event.token);
  }
  const std::vector<float> logits = logits_of(model, tokens);
  ASSERT_EQ(found.size(), tokens.size() - 1);
  for (std::size_t i = 0; i < found.size(); ++i) {
    const auto row = std::span(logits).subspan(i * vocabulary, vocabulary);
    double total = 0;
    for (const float logit : row) total += std::exp(double{logit});
    EXPECT_NEAR(found[i].logprob, row[tokens[i + 1]] - std::log(total), 1e-5);
    ASSERT_EQ(found[i].top.size(), 3);
    EXPECT_EQ(found[i].top[0].token, std::ranges::max_element(row) - row.begin());
    EXPECT_NEAR(found[i].top[2].logprob, row[found[i].top[2].token] - std::log(total), 1e-5);
  }
}

// Each model records its graphs while the other thread waits for the device.
TEST_P(Generating, WhileOtherThreadsFreeMemory) {
  const Continuations expected = each_alone(invariant_model());
  std::atomic<bool> done = false;
  auto freeing = std::async(std::launch::async, [&] {
    while (!done) runtime().allocate(1 << 16);
  });
  for (int i = 0; i < 5; ++i) EXPECT_EQ(invariant_model().generate(uneven_requests()), expected);
  done = true;
  freeing.get();
}

HALFBYTE_INSTANTIATE(Generating, model_backends());

}  // namespace
}  // namespace halfbyte::test
