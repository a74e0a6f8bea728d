// The engine's loop and its callers, seen through a model that counts: after token t it predicts t + 1.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <numeric>
#include <thread>

#include "engine/engine.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

using namespace std::chrono_literals;
using Continuations = std::vector<std::vector<std::int32_t>>;

constexpr int kVocabulary = 100;

class Counter final : public models::Network {
 public:
  const models::NetworkInfo& info() const override { return info_; }

  std::size_t scratch_bytes(const models::StepSize& size) const override {
    return size.tokens > most_tokens ? std::size_t{1} << 60 : 256 * size.tokens;
  }

  void forward(const models::Step& step) const override {
    const auto at = [](const TensorView& tensor, std::int64_t i) {
      return static_cast<std::int32_t*>(tensor.data)[i];
    };
    ++steps;
    while (blocked) std::this_thread::yield();
    if (breaks.exchange(false)) throw DeviceError("broken");
    auto* logits = static_cast<float*>(step.logits.data);
    std::fill_n(logits, step.logits.elements(), 0.0F);
    for (std::int64_t row = 0; row < step.logits.shape[0]; ++row) {
      logits[row * kVocabulary + (at(step.tokens, at(step.logit_rows, row)) + 1) % kVocabulary] = 1;
    }
  }

  mutable std::atomic<int> steps = 0;
  mutable std::atomic<bool> breaks = false;  ///< The next step throws.
  std::atomic<bool> blocked = false;         ///< A step does not end.
  std::int64_t most_tokens = 1024;           ///< A larger step runs out of memory.

 private:
  models::NetworkInfo info_{
      .vocabulary_size = kVocabulary, .max_context = 1000, .cache = {.bytes = {1}, .page_tokens = 4}};
};

class Loop : public ::testing::Test {
 protected:
  void configure(const ModelOptions& options) {
    engine_ = std::make_shared<engine::Engine>(counter_, options);
  }

  /// Its prompt is 0, 1, 2 and so on.
  static Request request(int length, std::int64_t max_tokens) {
    Request result{std::vector<std::int32_t>(length), max_tokens};
    std::iota(result.prompt.begin(), result.prompt.end(), 0);
    return result;
  }

  static Continuations finish(Generation generation, std::size_t requests = 1) {
    Continuations continuations(requests);
    while (!generation.done()) {
      for (const TokenEvent& event : generation.step())
        continuations.at(event.request).push_back(event.token);
    }
    return continuations;
  }

  Continuations run(const std::vector<Request>& requests) {
    return finish(engine_->start(requests), requests.size());
  }

  static std::vector<std::uint32_t> only(int token) {
    std::vector<std::uint32_t> mask(mask_words(kVocabulary));
    mask[token / 32] = 1U << token % 32;
    return mask;
  }

  /// Returns once the loop is in a step that it cannot leave.
  Generation block() {
    counter_->blocked = true;
    const int before = counter_->steps;
    Generation generation = engine_->start({request(1, 900)});
    while (counter_->steps == before) std::this_thread::yield();
    return generation;
  }

  std::shared_ptr<Counter> counter_ = std::make_shared<Counter>();
  std::shared_ptr<engine::Engine> engine_ = std::make_shared<engine::Engine>(counter_, ModelOptions{});
};

TEST_F(Loop, SaysWhyEachRequestEnded) {
  Request stopping = request(3, 9);
  stopping.stop_tokens = {50, 4};
  configure({.max_cache_tokens = 8});
  std::map<std::size_t, std::pair<std::int32_t, Finish>> ends;
  for (Generation generation = engine_->start({request(3, 2), request(3, 0), stopping, request(7, 900)});
       !generation.done();) {
    for (const TokenEvent& event : generation.step()) ends[event.request] = {event.token, event.finish};
  }
  EXPECT_EQ(ends,
            (decltype(ends){{0, {4, Finish::length}}, {2, {4, Finish::stop}}, {3, {8, Finish::length}}}));
}

TEST_F(Loop, NothingButStepWaitsForAStep) {
  Generation blocked = block();
  {
    Generation other = engine_->start({request(2, 5), request(3, 5)});
    other.cancel(0);
    EXPECT_THROW(other.cancel(2), ArgumentError);
    EXPECT_TRUE(other.step(1ms).empty());
    EXPECT_FALSE(other.done());
  }
  auto waiting = std::async(std::launch::async, [&] { return blocked.step(); });
  blocked.cancel_all();
  EXPECT_TRUE(waiting.get().empty());
  EXPECT_TRUE(blocked.done());
  engine_->stats();
  counter_->blocked = false;
  EXPECT_EQ(run({request(2, 2)}), (Continuations{{2, 3}}));
  EXPECT_EQ(counter_->steps, 3);
  EXPECT_EQ(engine_->stats().held_pages, 0);
}

TEST_F(Loop, CancelsOneRequestOfSeveral) {
  configure({.max_batch = 1});
  Generation generation = engine_->start({request(1, 900), request(2, 900), request(3, 2)});
  generation.step();
  generation.cancel(1);
  generation.cancel(0);
  generation.cancel(0);
  EXPECT_EQ(finish(generation, 3), (Continuations{{}, {}, {3, 4}}));
}

TEST_F(Loop, AnUnreadGenerationRestsAndGivesWay) {
  configure({.max_batch = 1});
  const Generation unread = engine_->start({request(1, 300)});
  EXPECT_EQ(run({request(5, 2)}), (Continuations{{5, 6}}));
  EXPECT_EQ(engine_->stats().generated_tokens, engine::Job::kMaxUnreadSteps + 2);
  const std::vector<std::int32_t> tokens = finish(unread)[0];
  ASSERT_EQ(tokens.size(), 300);
  for (int i = 0; i < 300; ++i) ASSERT_EQ(tokens[i], (i + 1) % kVocabulary);
}

TEST_F(Loop, NotifiesOnceWhenThereIsSomethingToTake) {
  Generation generation = block();
  std::promise<void> notified;  // A second call would throw.
  generation.when_ready([&] { notified.set_value(); });
  const std::future<void> seen = notified.get_future();
  EXPECT_EQ(seen.wait_for(1ms), std::future_status::timeout);
  counter_->blocked = false;
  seen.wait();
  EXPECT_FALSE(generation.step(0ms).empty());
}

TEST_F(Loop, AMaskedRequestWaitsWhileOthersGoOn) {
  for (const int max_batch : {1, 2}) {  // With 1, it is preempted while it waits.
    configure({.max_batch = max_batch});
    Request masked = request(20, 3);
    masked.masked = true;
    Generation generation = engine_->start({masked});
    for (const int token : {40, 7, 99}) {
      EXPECT_EQ(run({request(2, 3)}), (Continuations{{2, 3, 4}}));
      EXPECT_THROW(generation.step(), ArgumentError);
      generation.allow(0, only(token));
      EXPECT_EQ(generation.step().at(0).token, token);
    }
    EXPECT_TRUE(generation.done());
    EXPECT_EQ(engine_->stats().preemptions > 0, max_batch == 1);
  }
}

TEST_F(Loop, AMaskThatIsOnlyALittleLateCostsNoPlace) {
  configure({.max_batch = 1});
  Request masked = request(20, 5);
  masked.masked = true;
  Generation generation = engine_->start({masked});
  const Generation waiting = engine_->start({request(2, 1)});
  while (!generation.done()) {
    std::this_thread::sleep_for(1ms);
    generation.allow(0, only(7));
    generation.step();
  }
  EXPECT_EQ(finish(waiting), (Continuations{{2}}));
  EXPECT_EQ(engine_->stats().preemptions, 0);
}

TEST_F(Loop, RefusesWrongMasks) {
  Request masked = request(2, 3);
  masked.masked = true;
  masked.logit_bias[50] = -INFINITY;
  Generation generation = engine_->start({masked, request(1, 900)});
  const auto refusal = [&](std::size_t index, const std::vector<std::uint32_t>& mask) {
    return error_of([&] { generation.allow(index, mask); });
  };
  EXPECT_EQ(refusal(0, {1}), "ArgumentError: mask: expected 4 words, found 1");
  EXPECT_EQ(refusal(0, {0, 0, 0, ~0U << 4}),
            "ArgumentError: mask: expected a token that is allowed and not banned, found none");
  EXPECT_EQ(refusal(0, only(50)), refusal(0, {0, 0, 0, 0}));
  EXPECT_EQ(refusal(1, only(3)), "ArgumentError: request: expected one that is waiting for a mask, found 1");
}

TEST_F(Loop, AWrongRequestStartsNoneOfItsBatch) {
  EXPECT_EQ(error_of([&] {
              run({request(1, 9), {{5, 100}}});
            }),
            "ArgumentError: prompt: expected token ids from 0 to 99, found 100");
  run({request(2, 1)});
  EXPECT_EQ(counter_->steps, 1);
}

TEST_F(Loop, APromptThatCanNeverFitIsRefusedAtOnce) {
  configure({.max_cache_tokens = 8});
  const Generation running = block();
  EXPECT_THROW(engine_->start({request(9, 1)}), OutOfMemoryError);
  counter_->blocked = false;
}

TEST_F(Loop, StepsShrinkUntilTheirBuffersFit) {
  counter_->most_tokens = 4;
  EXPECT_EQ(run({request(30, 2), request(2, 2)}), (Continuations{{30, 31}, {2, 3}}));
  counter_->most_tokens = 0;
  configure({});
  EXPECT_THROW(run({request(30, 2)}), OutOfMemoryError);
}

TEST_F(Loop, AStepThatFailsEndsOnlyItsOwnRequests) {
  configure({.max_batch = 1});
  Generation unlucky = block();
  const Generation waiting = engine_->start({request(2, 2)});
  counter_->breaks = true;
  counter_->blocked = false;
  EXPECT_EQ(error_of([&] { unlucky.step(); }), "DeviceError: broken");
  EXPECT_TRUE(unlucky.done());
  EXPECT_EQ(finish(waiting), (Continuations{{2, 3}}));
  EXPECT_EQ(engine_->stats().held_pages, 0);
}

TEST_F(Loop, StartsAgainAfterItsThreadHasEnded) {
  run({request(2, 1)});
  std::this_thread::sleep_for(200ms);
  EXPECT_EQ(run({request(2, 1)}), (Continuations{{2}}));
}

}  // namespace
}  // namespace halfbyte::test
