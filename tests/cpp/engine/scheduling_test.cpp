// What the engine asks of a model, seen through one that counts: after token t it predicts t + 1.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "engine/engine.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

using Steps = std::vector<std::string>;
using Continuations = std::vector<std::vector<std::int32_t>>;

class Counter final : public models::Network {
 public:
  const models::NetworkInfo& info() const override { return info_; }

  std::size_t scratch_bytes(const models::StepSize& size) const override {
    return size.tokens > most_tokens ? std::size_t{1} << 60 : 256;
  }

  void forward(const models::Step& step) const override {
    const auto at = [](const TensorView& tensor, std::int64_t i) {
      return static_cast<std::int32_t*>(tensor.data)[i];
    };
    std::string sizes;
    for (std::int64_t s = 0; s < step.lengths.shape[0]; ++s) {
      sizes += concat(s > 0 ? "+" : "", at(step.token_starts, s + 1) - at(step.token_starts, s));
    }
    steps.push_back(concat(sizes, '>', step.logits.shape[0]));

    auto* logits = static_cast<float*>(step.logits.data);
    std::fill_n(logits, step.logits.elements(), 0.0F);
    for (std::int64_t row = 0; row < step.logits.shape[0]; ++row) {
      logits[row * info_.vocabulary_size + at(step.tokens, at(step.logit_rows, row)) + 1] = 1;
    }
  }

  mutable Steps steps;              ///< Each as "<tokens of each sequence>><rows of logits>".
  std::int64_t most_tokens = 1024;  ///< A larger step runs out of memory.

 private:
  models::NetworkInfo info_{
      .vocabulary_size = 100, .max_context = 40, .page = {.tokens = 4, .planes = 1, .plane_bytes = 1}};
};

class Scheduling : public ::testing::Test {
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

  static Continuations finish(Generation generation, std::size_t requests) {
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

  std::shared_ptr<Counter> counter_ = std::make_shared<Counter>();
  std::shared_ptr<engine::Engine> engine_ = std::make_shared<engine::Engine>(counter_, ModelOptions{});
};

TEST_F(Scheduling, PacksPromptsIntoChunksAndSamplesOnlyTheirEnds) {
  configure({.prefill_chunk = 8});
  EXPECT_EQ(run({request(19, 2), request(2, 1), request(6, 3)}), (Continuations{{19, 20}, {2}, {6, 7, 8}}));
  EXPECT_EQ(counter_->steps, (Steps{"8>0", "8>0", "3+2+3>2", "3>1", "1+1>2", "1>1"}));
}

TEST_F(Scheduling, AdmitsARequestAsSoonAsAnotherEnds) {
  configure({.max_batch = 2});
  run({request(3, 4), request(4, 2), request(5, 2)});
  EXPECT_EQ(counter_->steps, (Steps{"3+4>2", "1+1>2", "5>1", "1+1>2", "1>1"}));
}

TEST_F(Scheduling, WaitsForPagesAndReusesThem) {
  configure({.max_cache_tokens = 12});
  EXPECT_EQ(run({request(7, 2), request(5, 1), request(3, 1)}), (Continuations{{7, 8}, {5}, {3}}));
  EXPECT_EQ(counter_->steps, (Steps{"7>1", "1>1", "5+3>2"}));
  EXPECT_EQ(engine_->memory_use().cache_bytes, 3);
}

TEST_F(Scheduling, SaysWhyEachRequestEnded) {
  Request stopping = request(3, 9);
  stopping.stop_tokens = {50, 3};
  const std::vector<TokenEvent> events =
      engine_->start({request(3, 9), request(3, 0), stopping, request(3, 1), request(40, 9)}).step();
  std::vector<std::pair<std::size_t, Finish>> found;
  found.reserve(events.size());
  for (const TokenEvent& event : events) found.emplace_back(event.request, event.finish);
  EXPECT_EQ(found, (decltype(found){
                       {0, Finish::none}, {2, Finish::stop}, {3, Finish::length}, {4, Finish::length}}));
}

TEST_F(Scheduling, CancelsRunningAndWaitingRequests) {
  configure({.max_batch = 1});
  Generation generation = engine_->start({request(1, 30), request(2, 30), request(3, 2)});
  generation.step();
  generation.cancel(1);
  generation.cancel(0);
  generation.cancel(0);
  EXPECT_THROW(generation.cancel(3), ArgumentError);
  EXPECT_EQ(finish(generation, 3), (Continuations{{}, {}, {3, 4}}));
}

TEST_F(Scheduling, DroppingAGenerationCancelsIt) {
  engine_->start({request(1, 30)}).step();
  run({request(2, 2)});
  EXPECT_EQ(counter_->steps, (Steps{"1>1", "2>1", "1>1"}));
}

TEST_F(Scheduling, AWrongRequestStartsNoneOfItsBatch) {
  EXPECT_EQ(error_of([&] {
              run({request(1, 9), {{5, 100}}});
            }),
            "ArgumentError: prompt: expected token ids from 0 to 99, found 100");
  run({request(2, 1)});
  EXPECT_EQ(counter_->steps, Steps{"2>1"});
}

TEST_F(Scheduling, ARequestThatCanNeverFitFailsAlone) {
  configure({.max_cache_tokens = 8});
  Generation before = engine_->start({request(2, 2)});
  Generation large = engine_->start({request(9, 1)});
  EXPECT_EQ(run({request(3, 2)}), (Continuations{{3, 4}}));
  EXPECT_THROW(large.step(), OutOfMemoryError);
  EXPECT_TRUE(large.done());
  EXPECT_EQ(finish(before, 1), (Continuations{{2, 3}}));
}

TEST_F(Scheduling, AStepThatRunsOutOfMemoryFailsOnlyItsOwnRequests) {
  counter_->most_tokens = 8;
  Generation running = engine_->start({request(2, 3)});
  running.step();
  EXPECT_THROW(run({request(20, 1)}), OutOfMemoryError);
  EXPECT_EQ(finish(running, 1), (Continuations{{3, 4}}));
}

}  // namespace
}  // namespace halfbyte::test
