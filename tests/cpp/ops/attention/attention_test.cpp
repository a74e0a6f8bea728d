// Attention over shapes, lengths and ways of calling it.
#include "core/check.h"
#include "ops/attention/attention_fixture.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

TEST_P(AttentionTest, SmallEveryHeadSizeAndWidth) {
  std::size_t turn = 0;
  for (const int size : {64, 96, 128, 256}) {
    for (int i = 0; i < 3; ++i) {
      AttentionSpec spec{4, 2, size, {{300, 1}, {0, 1}}, kAllWidths[turn++ % kAllWidths.size()]};
      spec.norm = size == 96;
      spec.workspace = i != 1;
      if (size == 128) spec.edit_key = large_channels(3, true);
      check(spec);
      spec.sequences = {{30, 40}, {3, 1}};
      check(spec);
    }
  }
}

TEST_P(AttentionTest, EveryHeadSizeAndPairOfWidths) {
  for (const int size : {64, 96, 128, 256, 512}) {
    for (const Widths widths : kAllWidths) check_decode_and_prefill({2, 1, size, {}, widths}, 90);
    for (const Widths widths : kEqualWidths) check({9, 1, size, {{90, 1}}, widths});
  }
}

TEST_P(AttentionTest, HeadSizesOfTheCpu) {
  if (on_gpu()) {
    EXPECT_EQ(error_of([&] { ops::check_head_size(place().device, 80); }),
              "UnsupportedError: head_size: expected one of 64, 96, 128, 256, 512 on a GPU, found 80");
    return;
  }
  for (const int size : {2, 16, 38, 80, 512}) {
    for (const Widths widths : kEqualWidths) {
      AttentionSpec spec{4, 2, size, {{70, 1}, {0, 20}}, widths};
      spec.norm = size != 38;
      if (size == 38) spec.edit_key = large_channels(2, false);
      check(spec);
    }
  }
}

TEST_P(AttentionTest, QueriesPerKvHead) {
  for (const auto& [ratio, kv_heads] : {std::pair{1, 4}, {3, 3}, {4, 2}, {7, 2}, {8, 1}, {12, 1}, {32, 1}}) {
    for (const Widths widths : kEqualWidths) {
      AttentionSpec spec{ratio * kv_heads, kv_heads, ratio % 2 == 0 ? 128 : 64, {{150, 1}, {7, 1}}, widths};
      if (widths.keys == 8) spec.edit_key = large_channels(2, false);
      check(spec);
      spec.sequences = {{50, 19}};
      check(spec);
    }
  }
}

TEST_P(AttentionTest, DecodeAroundPageEnds) {
  for (const Widths widths : kEqualWidths) {
    AttentionSpec spec{8, 2, 128, {}, widths};
    for (const int cached : {0, 1, 15, 16, 62, 63, 64, 65, 127, 128, 500}) {
      spec.sequences.push_back({cached, 1});
      check({8, 2, 128, {{cached, 1}}, widths});
    }
    spec.norm = spec.workspace = true;
    check(spec);
  }
}

TEST_P(AttentionTest, ManySequences) {
  for (const Widths widths : {Widths{0, 0}, {8, 4}}) {
    AttentionSpec spec{4, 2, 64, {}, widths};
    for (int s = 0; s < (on_gpu() ? 300 : 50); ++s) spec.sequences.push_back({s * 37 % 90, 1});
    check(spec);
  }
}

TEST_P(AttentionTest, Prefill) {
  for (const Widths widths : kEqualWidths) {
    for (const int tokens : {2, 17, 64, 65, 200}) {
      check({.query_heads = 4,
             .kv_heads = 2,
             .head_size = 64,
             .sequences = {{0, tokens}},
             .widths = widths,
             .norm = tokens == 65});
    }
    check({2, 1, 256, {{100, 90}}, widths});
    check({3, 3, 96, {{64, 64}}, widths});
  }
}

TEST_P(AttentionTest, MixedPrefillAndDecode) {
  for (const Widths widths : kEqualWidths) {
    AttentionSpec spec{6, 2, 128, {{200, 1}, {0, 70}, {63, 2}, {0, 1}, {130, 33}}, widths};
    spec.norm = spec.workspace = true;
    check(spec);
    spec.invariant = true;
    if (on_gpu()) check(spec);
  }
}

TEST_P(AttentionTest, LongContexts) {
  const int length = on_gpu() ? 20000 : 2000;
  for (const Widths widths : kEqualWidths) {
    check({4, 1, 128, {{length, 1}}, widths});
    check({4, 1, 64, {{length, 1}, {5, 1}, {length / 3, 1}}, widths});
    check({4, 1, 64, {{length, 5}}, widths});
  }
}

TEST_P(AttentionTest, WideHeadsOnALongInt8Cache) {
  check({8, 4, 256, {{2047, 1}}, {8, 8}});
  if (on_gpu()) check({8, 4, 256, {{2018, 30}}, {8, 8}});
}

TEST_P(AttentionTest, OnlyAppendsOrOnlyAttends) {
  for (const Work work : {Work::append, Work::attend}) {
    for (const Widths widths : {Widths{0, 0}, {8, 4}, {4, 8}}) {
      AttentionSpec spec{4, 2, 64, {}, widths, work};
      spec.norm = widths.keys == 4;
      if (widths.keys == 8) spec.edit_key = large_channels(3, true);
      check_decode_and_prefill(spec);
    }
  }
}

TEST_P(AttentionTest, WithoutRotation) {
  for (const Widths widths : kEqualWidths) {
    AttentionSpec spec{4, 2, 128, {}, widths};
    spec.rotary = false;
    spec.norm = widths.keys == 8;
    check_decode_and_prefill(spec);
  }
}

TEST_P(AttentionTest, StridedRowsAndPages) {
  for (const Widths widths : kEqualWidths) {
    AttentionSpec spec{6, 3, widths.keys == 8 ? 96 : 64, {}, widths};
    spec.strided = true;
    check_decode_and_prefill(spec);
  }
}

TEST_P(AttentionTest, GarbageInUnusedSlots) {
  for (const Widths widths : kEqualWidths) {
    AttentionSpec spec{4, 2, 64, {}, widths};
    spec.garbage = true;
    check_decode_and_prefill(spec);
  }
}

TEST_P(AttentionTest, ReplaysACapturedStepAtNewLengthsWithTheSameBits) {
  for (const Widths widths : kEqualWidths) {
    AttentionSpec spec{8, 2, 128, {{900, 1}, {64, 1}}, widths};
    spec.workspace = widths.keys != 8;
    const AttentionProblem problem(spec, place(), dtype());
    const auto set_lengths = [&](const std::vector<std::int32_t>& lengths) {
      problem.reset();
      runtime().copy_now(problem.lengths.view().data, lengths.data(), 2 * sizeof(std::int32_t));
    };
    set_lengths({3, 1});
    const auto replay = runtime().capture(place().stream, [&] { run(problem.call()); });
    replay();

    set_lengths(problem.paging.lengths);
    run(problem.call());
    const std::vector<float> eager = problem.out.download();
    for (int i = 0; i < 5; ++i) {
      set_lengths(problem.paging.lengths);
      replay();
      EXPECT_TRUE(same_bits(problem.out.download(), eager)) << spec;
    }
    problem.check();
  }
}

TEST_P(AttentionTest, RefusesWrongCalls) {
  AttentionSpec spec{4, 2, 64, {{70, 1}, {3, 1}}, {8, 4}};
  spec.norm = spec.workspace = true;
  const AttentionProblem problem(spec, place(), dtype());
  using Cases = std::vector<std::pair<void (*)(AttentionCall&), std::string>>;
  Cases cases{
      {[](AttentionCall& c) { c.kv_heads = 3; },
       "heads: expected query heads that are a multiple of the KV heads, found 4 and 3"},
      {[](AttentionCall& c) { c.queries = c.keys = {}; },
       "queries: expected queries, or keys and values, found neither"},
      {[](AttentionCall& c) { c.queries = {}; }, "queries: expected shape [2, 256], found []"},
      {[](AttentionCall& c) { c.values = {}; }, "values: expected shape [2, 128], found []"},
      {[](AttentionCall& c) { c.keys.strides[1] = 2; },
       "keys: expected contiguous rows, found a column stride of 2"},
      {[](AttentionCall& c) { c.values.data = c.out.data; },
       "out: expected memory of its own, found an overlap with values"},
      {[](AttentionCall& c) { c.rope_frequencies.shape[0] = 64; },
       "rope_frequencies: expected at most 32 values, found 64"},
      {[](AttentionCall& c) { c.key_norm_weight = {}; }, "key_norm_weight: expected shape [64], found []"},
      {[](AttentionCall& c) { c.out.shape[0] = 1; }, "out: expected shape [2, 256], found [1, 256]"},
      {[](AttentionCall& c) { c.key_pages.bits = 2; },
       concat("key_pages: expected 4, 8 or ", 8 * size_of(dtype()), " bits, found 2")},
      {[](AttentionCall& c) { c.value_pages.bits = 8; },
       "value_pages: expected shape [4, 2, 4352], found [4, 2, 2304]"},
      {[](AttentionCall& c) { c.value_pages.memory.shape[0] = 1; },
       "value_pages: expected shape [4, 2, 2304], found [1, 2, 2304]"},
      {[](AttentionCall& c) { c.key_pages.memory.strides[0] += 8; },
       "key_pages: expected an address and strides that are multiples of 16 bytes, found a remainder of 8"},
      {[](AttentionCall& c) { c.value_pages.memory.strides[1] = 16; },
       "value_pages: expected a stride of at least 2304, found 16"},
      {[](AttentionCall& c) { c.value_pages.memory.strides[0] = 2304; },
       "value_pages: expected a stride of at least 4608, found 2304"},
      {[](AttentionCall& c) { c.lengths.dtype = DType::int64; }, "lengths: expected int32, found int64"},
      {[](AttentionCall& c) { c.max_new_tokens = 0; },
       "queries: expected 1 to 0 rows for each of 2 sequences, found 2"},
  };
  const std::size_t bytes = problem.call().workspace.bytes;
  if (bytes > 1) {
    cases.emplace_back([](AttentionCall& c) { c.workspace.bytes = 1; },
                       concat("workspace: expected at least ", bytes, " bytes, found 1"));
  }
  if (on_gpu()) {
    cases.emplace_back(
        [](AttentionCall& c) { c.keys.strides[0] += 1; },
        "keys: expected an address and strides that are multiples of 4 bytes, found a remainder of 2");
  } else {
    cases.emplace_back(
        [](AttentionCall& c) {
          c.page_table = {c.page_table.data, DType::int32, {2, 1}};
        },
        "lengths: expected 1 to 64, found 71");
    cases.emplace_back([](AttentionCall& c) { c.token_starts.data = c.lengths.data; },
                       "token_starts: expected 0 to 2, found 71 to -1");
    cases.emplace_back([](AttentionCall& c) { c.page_table.data = c.lengths.data; },
                       "page_table: expected 0 to 3, found 71");
  }
  for (const auto& [spoil, message] : cases) {
    AttentionCall call = problem.call();
    spoil(call);
    EXPECT_EQ(error_of([&] { ops::attention(call); }), "ArgumentError: " + message);
  }
  run(problem.call());
  problem.check();
}

}  // namespace
}  // namespace halfbyte::test
