// The scheduler by itself. A made-up device keeps in each page the tokens that were written to it, so that a
// step can check that every sequence sees exactly its own history.
#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <deque>
#include <numeric>
#include <random>

#include "core/arithmetic.h"
#include "core/check.h"

namespace halfbyte::engine {
namespace {

using Tokens = std::vector<std::int32_t>;
using Steps = std::vector<std::string>;

constexpr std::int64_t kPage = 8;
constexpr cache::CacheFormat kKeys{{1, 0, 0}, kPage};
constexpr cache::CacheFormat kStates{{0, 0, 1}};
constexpr cache::CacheFormat kWindows{{0, 1, 0}, kPage, 11};
constexpr cache::CacheFormat kHybrid{{1, 0, 1}, kPage};
constexpr cache::CacheFormat kAllKinds{{1, 1, 1}, kPage, 17, 33};

Tokens counting(std::int64_t count, std::int32_t first = 0) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

Tokens operator+(Tokens a, const Tokens& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

/// Few values, so that continuations of one prompt often agree.
std::int32_t next_token(const Tokens& history) {
  return static_cast<std::int32_t>(random_bits(history.size(), history.back()) % 3);
}

class Machine {
 public:
  /// With `overlaps`, a step's tokens are committed only after the next has been scheduled, as on a GPU.
  Machine(const cache::CacheFormat& format, const SchedulerOptions& options,
          const cache::CacheLimits& limits = {}, bool overlaps = false)
      : cache(Device::cpu(), format, {limits, limits, limits}),
        scheduler(cache, options),
        overlaps_(overlaps) {}

  Sequence& add(Tokens prompt, std::int64_t max_tokens, bool scored = false) {
    const std::int64_t length = std::ssize(prompt);
    Sequence& sequence = sequences_.emplace_back(Sequence{std::move(prompt), length, length + max_tokens,
                                                          scored ? 0 : length - 1, /*shares_prefixes=*/true});
    scheduler.add(sequence);
    live.insert(&sequence);
    return sequence;
  }

  void end(Sequence& sequence) {
    if (live.erase(&sequence) > 0) scheduler.remove(sequence);
  }

  /// Returns whether anything happened.
  bool step(bool fits = true) {
    last = scheduler.next();
    const bool busy =
        !last.chunks.empty() || !last.preempted.empty() || last.starved != nullptr || !drawing_.empty();
    for (const cache::PageKind kind : cache::kPageKinds) {
      for (const auto& [to, from] : last.copies[kind]) memory_[kind][to] = memory_[kind].at(from);
    }
    if (!fits && last.tokens() > 1) scheduler.retract(std::exchange(last, {}));
    for (const cache::PageKind kind : cache::kPageKinds) {
      if (!cache.format().has(kind)) continue;
      for (const std::int32_t page : cache.pool(kind).free().last(last.padding)) memory_[kind][page] = {-1};
    }
    if (last.starved != nullptr) end(*last.starved);
    commit();
    std::string sizes;
    for (const Chunk& chunk : last.chunks) {
      sizes += concat(sizes.empty() ? "" : "+", chunk.count);
      run(chunk);
    }
    if (!sizes.empty()) steps.push_back(concat(sizes, '>', last.logit_rows()));
    if (!overlaps_) commit();
    return busy;
  }

  /// The steps until nothing more can run.
  Steps finish() {
    steps.clear();
    while (step()) continue;
    return steps;
  }

  cache::ModelCache cache;
  Scheduler scheduler;
  std::set<Sequence*> live;
  std::map<const Sequence*, std::int64_t> logit_rows;
  Batch last;
  Steps steps;  ///< Each as "<tokens of each sequence>><rows of logits>".

 private:
  /// Writes the chunk's tokens, and reads back those that it sees. Long sequences store other numbers for
  /// them.
  void use_pages(const Chunk& chunk, cache::PageKind kind) {
    const Sequence& sequence = *chunk.sequence;
    const std::int64_t size = kind == cache::kState ? chunk.end() : cache.format().page_tokens;
    const std::int64_t first =
        kind == cache::kWindowed ? std::max<std::int64_t>(chunk.first - cache.format().window + 1, 0) : 0;
    for (std::int64_t position = first; position < chunk.end(); ++position) {
      const std::int32_t number = sequence.held.pages[kind].at(position / size);
      ASSERT_NE(number, cache::kNoPage);
      Tokens& page = memory_[kind][number];
      const std::int32_t stored = sequence.tokens.at(position) + (sequence.held.is_long ? 1000000 : 0);
      if (position == chunk.first && kind == cache::kState && position > 0) {
        ASSERT_EQ(std::ssize(page), position) << "a state cannot be cut back";
      }
      if (position >= chunk.first) {
        page.resize(position % size);
        page.push_back(stored);
      }
      ASSERT_EQ(page.at(position % size), stored);
    }
  }

  void run(const Chunk& chunk) {
    Sequence& sequence = *chunk.sequence;
    if (!live.contains(&sequence)) return;
    for (const cache::PageKind kind : cache::kPageKinds) {
      if (cache.format().has(kind)) use_pages(chunk, kind);
    }
    if (chunk.logit_rows > 0 && chunk.end() >= sequence.prompt_tokens) {
      ASSERT_EQ(sequence.held.is_long, cache.format().is_long(chunk.end()));
    }
    const Tokens history(sequence.tokens.begin(), sequence.tokens.begin() + chunk.end());
    logit_rows[&sequence] += chunk.logit_rows;
    if (chunk.logit_rows == 0 || chunk.end() < sequence.prompt_tokens) return;
    sequence.drawing = 0;
    drawing_.emplace_back(&sequence, next_token(history));
  }

  void commit() {
    for (const auto& [sequence, token] : std::exchange(drawing_, {})) {
      if (!live.contains(sequence)) continue;
      scheduler.commit(*sequence, token);
      if (std::ssize(sequence->tokens) == sequence->max_length) end(*sequence);
    }
  }

  bool overlaps_;
  std::deque<Sequence> sequences_;
  cache::ByKind<std::map<std::int32_t, Tokens>> memory_;
  std::vector<std::pair<Sequence*, std::int32_t>> drawing_;
};

TEST(Scheduler, PromptsFillWhatDecodingLeavesOfAStep) {
  Machine machine(kKeys, {.step_tokens = 8});
  machine.add(counting(2), 4);
  machine.step();
  machine.add(counting(15, 100), 2);
  EXPECT_EQ(machine.finish(), (Steps{"1+7>1", "1+7>1", "1+1>2", "1>1"}));
}

TEST(Scheduler, AShortPromptDoesNotWaitForALongOne) {
  Machine machine(kKeys, {.step_tokens = 8});
  machine.add(counting(21), 1);
  machine.add(counting(3, 100), 1);
  EXPECT_EQ(machine.finish(), (Steps{"5+3>1", "8>0", "8>1"}));
}

TEST(Scheduler, ChunksShrinkWithDepthOnlyWhileOthersDecode) {
  Machine machine({{1}, 64}, {.step_tokens = 2048});
  Sequence& deep = machine.add(counting(40000), 1);
  while (deep.computed < 32768) machine.step();
  EXPECT_EQ(machine.steps, Steps(16, "2048>0"));
  machine.add({7}, 9);
  machine.step();
  machine.step();
  EXPECT_NEAR(machine.last.chunks.back().count, 2048 / 3.1, 20);
}

TEST(Scheduler, AdmitsASequenceAsSoonAsAnotherEnds) {
  Machine machine(kKeys, {.max_batch = 2});
  for (const auto& [length, tokens] : {std::pair{3, 4}, {4, 2}, {5, 2}})
    machine.add(counting(length), tokens);
  EXPECT_EQ(machine.finish(), (Steps{"3+4>2", "1+1>2", "1+5>2", "1+1>2"}));
}

TEST(Scheduler, TakesPagesAsTokensAreMade) {
  Machine machine(kKeys, {});
  const Sequence& sequence = machine.add(counting(7), 1000000);
  for (const int pages : {1, 1, 2}) {
    machine.step();
    EXPECT_EQ(sequence.held.pages[cache::kWhole].size(), pages);
  }
  EXPECT_EQ(machine.cache.counts().pages, 2);
}

TEST(Scheduler, TheLatestSequenceIsPreemptedAndResumesFromWhatIsLeft) {
  Machine machine(kKeys, {}, {.max_pages = 6});
  const Sequence& first = machine.add(counting(24), 4);
  const Sequence& second = machine.add(counting(22, 100), 3);
  machine.step();
  machine.step();
  EXPECT_EQ(machine.last.preempted, std::vector{const_cast<Sequence*>(&second)});
  EXPECT_EQ(machine.finish(), (Steps{"1>1", "1>1", "7>1", "1>1"}));  // Two of its three pages were kept.
  EXPECT_EQ(first.tokens.size(), 28);
  EXPECT_EQ(second.tokens.size(), 25);
  EXPECT_EQ(machine.scheduler.stats().preemptions, 1);
  EXPECT_EQ(machine.scheduler.stats().cached_tokens, 0);
}

TEST(Scheduler, ASequenceThatCannotFitAloneIsStarved) {
  Machine machine(kKeys, {}, {.max_pages = 1});
  const Sequence& growing = machine.add(counting(8), 5);
  const Sequence& large = machine.add(counting(9), 1);
  machine.add(counting(3), 1);
  machine.step();
  for (const Sequence* starved : {&growing, &large}) {
    machine.step();
    EXPECT_EQ(machine.last.starved, starved);
  }
  EXPECT_EQ(machine.finish(), Steps{"3>1"});
}

TEST(Scheduler, ARestingSequenceGivesUpItsPlaceOnlyWhenThatIsWanted) {
  Machine machine(kKeys, {.max_batch = 1});
  Sequence& unread = machine.add(counting(20), 3);
  machine.step();
  machine.scheduler.set_resting(unread, true);
  EXPECT_EQ(machine.finish(), Steps{});
  EXPECT_FALSE(unread.held.empty());
  machine.add({9}, 1);
  EXPECT_EQ(machine.finish(), Steps{"1>1"});
  machine.scheduler.set_resting(unread, false);
  EXPECT_EQ(machine.finish(), (Steps{"1>1", "1>1"}));
}

TEST(Scheduler, StepsAreShorterForAWhileAfterOneDidNotFit) {
  Machine machine(kKeys, {.step_tokens = 8});
  machine.add(counting(4 * Scheduler::kShortSteps + 20), 1);
  machine.step(/*fits=*/false);
  const Steps steps = machine.finish();
  EXPECT_EQ(steps[Scheduler::kShortSteps - 2], "4>0");
  EXPECT_EQ(steps[Scheduler::kShortSteps], "8>0");
}

class Reuse : public ::testing::TestWithParam<cache::CacheFormat> {};

TEST_P(Reuse, TheNextTurnReadsOnlyWhatIsNew) {
  Machine machine(GetParam(), {});
  const Sequence& first = machine.add(counting(30), 6);
  machine.finish();
  const Sequence& second = machine.add(first.tokens + counting(9, 50), 1);
  machine.finish();
  EXPECT_EQ(second.cached_tokens, 35);

  // A template that rewrites the reply still repeats the prompt.
  const Sequence& rewritten = machine.add(counting(29) + counting(9, 70), 1);
  machine.finish();
  EXPECT_EQ(rewritten.cached_tokens, GetParam().is_hybrid() ? 22 : 29);
  EXPECT_EQ(machine.cache.counts().held, 0);
}

TEST_P(Reuse, SamplesOfOnePromptReadItOnce) {
  Machine machine(GetParam(), {.step_tokens = 32});
  for (int i = 0; i < 4; ++i) machine.add(counting(50), 2);
  machine.finish();
  EXPECT_EQ(machine.scheduler.stats().cached_tokens, 3 * (GetParam().is_hybrid() ? 42 : 49));
}

TEST_P(Reuse, PromptsShareASystemMessage) {
  Machine machine(GetParam(), {});
  std::vector<std::int64_t> cached;
  for (int i = 1; i <= 3; ++i) {
    const Sequence& sequence = machine.add(counting(21) + counting(20, 100 * i), 1);
    machine.finish();
    cached.push_back(sequence.cached_tokens);
  }
  // A state is kept at the fork only once that has been seen.
  EXPECT_EQ(cached, (std::vector<std::int64_t>{0, GetParam().has(cache::kState) ? 0 : 21, 21}));
}

TEST_P(Reuse, AScoredPromptIsReadInFull) {
  Machine machine(GetParam(), {});
  machine.add(counting(600), 1);
  machine.finish();
  const Sequence& scored = machine.add(counting(600), 1, /*scored=*/true);
  machine.finish();
  EXPECT_EQ(machine.logit_rows[&scored], 600);
  EXPECT_EQ(machine.steps[0], "256>256");
}

TEST_P(Reuse, IdlePagesStayWithinTheirLimitAndTheOldestGo) {
  const std::int64_t each = GetParam().page_tokens == 0 ? 2 : 3;
  Machine machine(GetParam(), {}, {.max_idle_pages = 3 * each});
  for (int i = 0; i < 50; ++i) {
    machine.add(counting(20, 100 * i), 1);
    machine.finish();
  }
  EXPECT_LE(machine.cache.counts().pages, 5 * each * (machine.cache.has_rival_pools() ? 2 : 1));
  EXPECT_EQ(machine.cache.find(counting(20, 4800)).tokens, 20);
  EXPECT_EQ(machine.cache.find(counting(20, 100)).tokens, 0);
}

class Histories : public Reuse {};

// The machine checks each chunk's history. What is left to check is that all end, and all pages come back.
TEST_P(Histories, Random) {
  ModelStats total;
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
    const SchedulerOptions options{1 + below(12), 1 + below(60), /*pads=*/below(2) == 0};
    const std::int64_t pages = GetParam().page_tokens == 0 ? 1 + below(12) : 12 + below(30);
    Machine machine(GetParam(), options, {pages, below(20)}, /*overlaps=*/below(2) == 0);
    std::vector<Sequence*> all;
    std::map<Sequence*, std::int64_t> wanted_rows;
    for (int turn = 0; turn < 300; ++turn) {
      if (below(4) == 0) {
        Tokens prompt =
            all.empty() || below(4) == 0 ? counting(20, turn) : all[below(std::ssize(all))]->tokens;
        if (below(2) == 0 || prompt.size() > 50)
          prompt.resize(1 + below(std::min<std::int64_t>(std::ssize(prompt), 50)));
        prompt = prompt + counting(below(3) * below(8), turn);
        const bool scored = below(8) == 0;
        const std::int64_t tokens = 1 + below(30);
        all.push_back(&machine.add(prompt, tokens, scored));
        wanted_rows[all.back()] = tokens + (scored ? std::ssize(prompt) - 1 : 0);
      }
      if (Sequence* any = all.empty() ? nullptr : all[below(std::ssize(all))]; machine.live.contains(any)) {
        if (below(20) == 0) {
          machine.end(*any);
          wanted_rows.erase(any);
        } else if (below(3) == 0) {
          machine.scheduler.set_resting(*any, !any->resting);
        }
      }
      if (below(200) == 0) machine.cache.forget_all();
      machine.step(/*fits=*/below(100) > 0);
      ASSERT_EQ(machine.last.starved, nullptr);
      ASSERT_LE(machine.scheduler.stats().running, options.max_batch);
      ASSERT_LE(machine.last.tokens() - machine.last.padding, options.max_batch + options.step_tokens);
    }
    for (Sequence* sequence : machine.live) machine.scheduler.set_resting(*sequence, false);
    machine.finish();
    ASSERT_TRUE(machine.live.empty());
    ASSERT_EQ(machine.cache.counts().held, 0);
    for (const auto& [sequence, rows] : wanted_rows) ASSERT_EQ(machine.logit_rows[sequence], rows);
    machine.cache.forget_all();
    ASSERT_EQ(machine.cache.counts().held + machine.cache.counts().idle, 0);
    total.preemptions += machine.scheduler.stats().preemptions;
    total.cached_tokens += machine.scheduler.stats().cached_tokens;
  }
  EXPECT_GT(total.preemptions, 500);
  EXPECT_GT(total.cached_tokens, 5000);
}

std::string format_name(const ::testing::TestParamInfo<cache::CacheFormat>& test) {
  return std::array{"pages", "states", "windows", "hybrid", "all"}.at(test.index);
}
INSTANTIATE_TEST_SUITE_P(, Reuse, ::testing::Values(kKeys, kStates, kWindows, kHybrid), format_name);
INSTANTIATE_TEST_SUITE_P(, Histories, ::testing::Values(kKeys, kStates, kWindows, kHybrid, kAllKinds),
                         format_name);

TEST(Scheduler, AWindowHoldsOnlyItsOwnPagesAndThoseOfAStep) {
  Machine machine(kWindows, {.step_tokens = 16}, {.max_idle_pages = 0});
  machine.add(counting(1000), 1000);
  machine.finish();
  EXPECT_LE(machine.cache.counts().pages, ceil_div(kWindows.window + 16, kPage) + 2);
}

TEST(Scheduler, ASequenceIsReadAgainOnceItIsLong) {
  Machine machine({{1}, kPage, 0, 20}, {});
  machine.add(counting(19), 4);
  EXPECT_EQ(machine.finish(), (Steps{"19>1", "1>1", "21>1", "1>1"}));
}

TEST(Scheduler, PadsDecodeStepsToBucketsWhileThereIsRoom) {
  for (const auto& [pages, padding] : {std::pair{8, 3}, {7, 0}}) {
    Machine machine(kKeys, {.pads = true}, {.max_pages = pages});
    for (int i = 0; i < 5; ++i) machine.add({i, i}, 3);
    machine.step();
    EXPECT_FALSE(machine.last.replayable);
    machine.step();
    EXPECT_EQ(machine.last.padding, padding);
    EXPECT_EQ(machine.last.replayable, padding > 0);
  }
}

}  // namespace
}  // namespace halfbyte::engine
