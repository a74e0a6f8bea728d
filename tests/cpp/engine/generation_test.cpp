// The engine with a real decoder, on each device.
#include <algorithm>
#include <future>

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
    if (found.size() == 3) model.generate({{random_tokens(300, 2), 2}});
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

HALFBYTE_INSTANTIATE(Generating, model_backends());

}  // namespace
}  // namespace halfbyte::test
