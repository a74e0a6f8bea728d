// The options of attention, alone and together.
#include "ops/attention/attention_fixture.h"

namespace halfbyte::test {
namespace {

AttentionSpec with_all_options(AttentionSpec spec) {
  spec.window = 70;
  spec.soft_cap = 3;
  spec.scale = 0.07;
  spec.turned_pairs = spec.head_size / 8;
  spec.norm = spec.sinks = spec.two_tables = spec.normalize_values = spec.gated = true;
  return spec;
}

TEST_P(AttentionTest, SmallAllOptionsTogether) {
  for (const auto& [size, widths] : {std::pair{64, Widths{0, 0}}, {128, {8, 4}}, {512, {4, 0}}}) {
    AttentionSpec spec = with_all_options({2, 1, size, {{200, 1}, {3, 1}}, widths});
    if (size == 128) spec.edit_key = large_channels(6, true);
    check(spec);
    spec.sequences = {{150, size == 512 ? 9 : 70}, {0, 2}};
    check(spec);
  }
}

TEST_P(AttentionTest, AllOptionsWithEveryHeadSizeAndWidth) {
  for (const int size : {64, 96, 128, 256, 512}) {
    for (const Widths widths : kEqualWidths)
      check_decode_and_prefill(with_all_options({4, 2, size, {}, widths}), 210);
  }
}

TEST_P(AttentionTest, WindowsAroundPageEnds) {
  for (const int window : {1, 2, 63, 64, 65, 128, 129, 1000}) {
    for (const Widths widths : {Widths{0, 0}, {8, 8}}) {
      AttentionSpec spec{2, 1, 64, {{255, 1}, {256, 1}, {window - 1, 1}, {window, 1}}, widths};
      spec.window = window;
      check(spec);
      spec.sequences = {{127, 140}, {0, 66}};
      check(spec);
    }
  }
}

TEST_P(AttentionTest, ASplitSequenceCountsItsSinkAndItsGateOnce) {
  AttentionSpec spec{4, 1, 64, {{on_gpu() ? 5000 : 600, 1}}};
  spec.sinks = spec.gated = true;
  for (const int window : {0, 500}) {
    spec.window = window;
    check(spec);
  }
}

TEST_P(AttentionTest, LargeKeyChannelsWithEachOption) {
  const std::vector<std::function<void(AttentionSpec&)>> options{
      [](AttentionSpec& spec) { spec.window = 100; },
      [](AttentionSpec& spec) { spec.soft_cap = 50; },
      [](AttentionSpec& spec) {
        spec.sinks = true;
        spec.scale = 0.004;
      },
      [](AttentionSpec& spec) { spec.scale = 0.02; },
      [](AttentionSpec& spec) { spec.turned_pairs = 16; },
      [](AttentionSpec& spec) { spec.rotary = false; },
      [](AttentionSpec& spec) { spec.head_size = 512; }};
  for (const auto& set : options) {
    AttentionSpec spec{.query_heads = 2,
                       .kv_heads = 1,
                       .head_size = 128,
                       .widths = {4, 4},
                       .edit_key = large_channels(6, true)};
    set(spec);
    check_decode_and_prefill(spec, 200);
  }
}

// A row's largest score passes the one that its weights refer to by a little in some steps, and by much in
// others.
TEST_P(AttentionTest, SmallPromptWhoseScoresKeepRising) {
  for (const float slope : {0.005F, 0.03F}) {
    AttentionSpec spec{2, 1, 64, {{600, 20}}};
    spec.sinks = true;
    spec.edit_key = [&](std::span<float> key, int position) {
      for (float& value : key) value *= 0.5F + slope * static_cast<float>(position);
    };
    check(spec);
  }
}

// More tiles than a GPU has blocks, so that each takes several.
TEST_P(AttentionTest, ManyTilesOfUnevenPrompts) {
  if (!on_gpu()) return check({8, 1, 64, {{5, 90}, {0, 3}}});
  for (const Widths widths : kEqualWidths) check({32, 8, 64, {{0, 400}, {70, 3}, {130, 250}}, widths});
}

}  // namespace
}  // namespace halfbyte::test
