// Attention over keys and values that are hard to quantize, and the promises about what is stored.
#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "ops/attention/attention_fixture.h"
#include "ops/attention/reference.h"
#include "ops/reference.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

constexpr std::array<Widths, 2> kQuantized{{{8, 8}, {4, 4}}};

/// Multiplies each position's head by 2 to the power `exponent(position)`.
Edit scaled(const std::function<int(int)>& exponent) {
  return [=](std::span<float> head, int position) {
    for (float& value : head) value = std::ldexp(value, exponent(position));
  };
}

TEST_P(AttentionTest, RowsOfZeros) {
  for (const Widths widths : kEqualWidths) {
    AttentionSpec spec{4, 2, 64, {}, widths};
    spec.edit_key = scaled([](int position) { return position % 4 == 0 ? -1000 : 0; });
    spec.edit_value = scaled([](int position) { return position % 3 == 0 || position < 70 ? -1000 : 0; });
    check_decode_and_prefill(spec);
  }
}

TEST_P(AttentionTest, ValuesOfVeryDifferentSizes) {
  const int reach = dtype() == DType::float16 ? 9 : 40;
  for (const Widths widths : kQuantized) {
    AttentionSpec spec{4, 2, 64, {}, widths};
    spec.edit_value = scaled([=](int position) { return position * 7 % (2 * reach + 1) - reach; });
    check_decode_and_prefill(spec);
    // Each page is far larger than the one before it, or far smaller.
    for (const int sign : {1, -1}) {
      spec.edit_value = scaled([=](int position) { return sign * (position / kPageTokens - 1) * reach; });
      check_decode_and_prefill(spec);
    }
  }
}

TEST_P(AttentionTest, TinyValues) {
  for (const Widths widths : kQuantized) {
    AttentionSpec spec{4, 2, 128, {}, widths};
    spec.edit_value = scaled([](int) { return dtype() == DType::float16 ? -11 : -80; });
    check_decode_and_prefill(spec);
  }
}

TEST_P(AttentionTest, RowsThatAreNotFiniteHaveNoScale) {
  for (const Widths widths : kQuantized) {
    AttentionSpec spec{2, 2, 64, {}, widths, Work::append};
    spec.edit_key = spec.edit_value = [](std::span<float> head, int position) {
      if (position % 2 == 1) head[position % 64] = position % 4 == 1 ? NAN : -INFINITY;
    };
    check_decode_and_prefill(spec, 151);
  }
}

TEST_P(AttentionTest, ARowThatIsNotFiniteSpoilsTheQueriesAfterIt) {
  if (on_gpu()) GTEST_SKIP() << "only the CPU rounds weights to integers, which have no NaN";
  for (const Widths widths : kQuantized) {
    for (const bool of_keys : {false, true}) {
      AttentionSpec spec{4, 2, 64, {{70, 1}, {70, 20}}, widths};
      (of_keys ? spec.edit_key : spec.edit_value) = [](std::span<float> head, int position) {
        if (position == 37) head[5] = NAN;
      };
      const AttentionProblem problem(spec, place(), dtype());
      run(problem.call());
      EXPECT_TRUE(std::ranges::all_of(problem.out.download(), [](float x) { return std::isnan(x); })) << spec;
    }
  }
}

TEST_P(AttentionTest, KeysWithLargeChannels) {
  for (const int count : {1, 2, 5, 8, 9, 12}) {
    for (const bool fast : {false, true}) {
      SCOPED_TRACE(concat(count, fast ? " fast" : " slow", " channels"));
      AttentionSpec spec{4, 2, fast ? 64 : 128, {}, kQuantized[count % 2]};
      spec.edit_key = large_channels(count, fast);
      spec.garbage = true;
      spec.norm = count == 5;
      check_decode_and_prefill(spec, 100);
      // Queries that need no rounding leave no slack for a wrong offset.
      spec.norm = false;
      spec.rotary = false;
      if (!fast) check_decode_and_prefill(spec, 100);
      spec.rotary = spec.plain_queries = true;
      spec.work = Work::attend;
      check_decode_and_prefill(spec, 100);
    }
  }
}

TEST_P(AttentionTest, LargeChannelsAtLongPositions) {
  for (const bool fast : {false, true}) {
    AttentionSpec spec{2, 1, 64, {}, kQuantized[fast ? 0 : 1]};
    spec.edit_key = large_channels(4, fast);
    spec.plain_queries = fast;
    spec.work = fast ? Work::attend : Work::both;
    check_decode_and_prefill(spec, on_gpu() ? 32768 : 4096);
  }
}

TEST_P(AttentionTest, EqualLargePairsGoByTheirNumber) {
  AttentionSpec spec{2, 1, 128, {}, {8, 8}, Work::append};
  spec.edit_key = [](std::span<float> key, int) {
    for (int pair = 3; pair < 64; pair += 6) {
      key[pair] = pair % 4 == 1 ? 96 : 0;
      key[pair + 64] = key[pair] - 96;
    }
  };
  check_decode_and_prefill(spec);
}

TEST_P(AttentionTest, LargeChannelsAtMostDoubleTheErrorOfKeys) {
  const auto error = [&](AttentionSpec spec) {
    const AttentionProblem problem(spec, place(), dtype());
    run(problem.call());
    const Bytes keys = problem.key_cache.bytes.download_bytes();
    const Bytes values = problem.value_cache.bytes.download_bytes();

    spec.widths = {};
    AttentionProblem exact(spec, {}, DType::float32);
    exact.keys.fill(problem.keys.initial());
    reference::attention(exact.call());
    double squares = 0;
    for (int h = 0; h < spec.kv_heads; ++h) {
      const auto found =
          reference::stored_head(problem.host_call(keys.data(), values.data()), dtype(), 0, h).keys;
      const auto wanted = reference::stored_head(exact.call(), DType::float32, 0, h).keys;
      for (std::size_t i = 0; i < found.size(); ++i)
        squares += (found[i] - wanted[i]) * (found[i] - wanted[i]);
    }
    return std::sqrt(squares);
  };
  for (const Widths widths : kQuantized) {
    AttentionSpec spec{2, 2, 128, {{0, 256}}, widths, Work::append};
    const double unbiased = error(spec);
    for (const bool fast : {false, true}) {
      spec.edit_key = large_channels(4, fast);
      EXPECT_LT(error(spec), 2 * unbiased) << spec << (fast ? ", fast" : ", slow");
    }
  }
}

/// The part of a call for `count` of one sequence's new tokens, after `done` of them.
void run_piece(const AttentionProblem& problem, void (*run)(const AttentionCall&), int sequence, int done,
               int count, Work work) {
  const DeviceTensor starts(problem.place, {2}, std::vector{0, count});
  const DeviceTensor lengths(problem.place, {1},
                             std::vector{problem.spec.sequences[sequence].cached + done + count});
  AttentionCall call = problem.call();
  for (TensorView* rows : {&call.queries, &call.keys, &call.values, &call.out}) {
    *rows = rows->slice(0, problem.paging.starts[sequence] + done, count);
  }
  if (work == Work::append) call.queries = call.out = {};
  if (work == Work::attend) call.keys = call.values = {};
  call.page_table = call.page_table.slice(0, sequence, 1);
  call.token_starts = starts.view();
  call.lengths = lengths.view();
  call.max_new_tokens = count;
  run(call);
  Runtime::of(problem.place.device).synchronize(call.stream);
}

TEST_P(AttentionTest, BitsDoNotDependOnHowAppendsWereSplit) {
  for (const int size : {64, 96, 128, 256}) {
    for (const Widths widths : kEqualWidths) {
      AttentionSpec spec{3, 1, size, {{size == 64 ? 700 : 60, 40}, {90, 1}, {0, 70}}, widths};
      spec.norm = size % 128 != 0;
      spec.invariant = on_gpu() && size != 128;
      spec.edit_key = large_channels(3, true);
      const AttentionProblem problem(spec, place(), dtype());
      run(problem.call());
      const std::vector<float> out = problem.out.download();
      const Bytes keys = problem.key_cache.bytes.download_bytes();
      const Bytes values = problem.value_cache.bytes.download_bytes();

      for (const bool single_tokens : {true, false}) {
        SCOPED_TRACE(concat(spec, single_tokens ? ", token by token" : ", in chunks"));
        problem.reset();
        for (int s = 0; s < 3; ++s) {
          for (int done = 0, turn = 0; done < spec.sequences[s].fresh; ++turn) {
            const int count = single_tokens ? 1 : std::min(turn % 2 * 20 + 1, spec.sequences[s].fresh - done);
            if (turn % 3 == 2) run_piece(problem, run, s, done, count, Work::append);
            run_piece(problem, run, s, done, count, turn % 3 == 2 ? Work::attend : Work::both);
            done += count;
          }
        }
        EXPECT_TRUE(problem.key_cache.bytes.download_bytes() == keys);
        EXPECT_TRUE(problem.value_cache.bytes.download_bytes() == values);
        // The CPU needs no asking.
        if (spec.invariant || !on_gpu()) {
          EXPECT_TRUE(same_bits(problem.out.download(), out));
        }
      }
    }
  }
}

}  // namespace
}  // namespace halfbyte::test
