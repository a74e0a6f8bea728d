// The index maps and the splitting of the GPU's attention kernels, which need no GPU.
#include <gtest/gtest.h>

#include <set>

#include "ops/attention/cuda/shared_page.h"
#include "ops/attention/cuda/splits.h"

namespace halfbyte::cuda {
namespace {

TEST(SharedPageTest, KeysArriveWhereTheirQueriesAreStored) {
  for (const int bits : {4, 8, 16}) {
    const int per_unit = 16 / bits;
    for (int channel = 0; channel < 256; ++channel) {
      // A lane gets word `lane` of each 16 bytes. Its register `index` holds that code of both halves of the
      // word.
      const int chunk = channel * bits / 128;
      const int lane = channel * bits % 128 / 32;
      const int half = channel * bits % 32 / 16;
      const int index = channel * bits % 16 / bits;
      ASSERT_EQ(key_order(bits, channel), (chunk * per_unit + index) * 8 + 2 * lane + half);
    }
  }
}

TEST(SharedPageTest, AccumulatorsCoverEveryValueChannelOnce) {
  for (const int bits : {4, 8, 16}) {
    std::set<int> channels;
    for (int i = 0; i < 96; ++i) channels.insert(value_channel(bits, i / 8, i % 8));
    EXPECT_EQ(channels.size(), 96);
    EXPECT_EQ(*channels.rbegin(), 95);
  }
}

TEST(SharedPageTest, CodesFillTheirPlaceAndEightRowsLieInDifferentBanks) {
  for (const int head_size : {64, 96, 128, 256, 512}) {
    for (const int bits : {4, 8, 16}) {
      const PageLayout page{head_size, bits, true};
      std::set<unsigned> places;
      for (int first = 0; first < kPageTokens; first += 8) {
        for (int byte = 0; byte < page.row_bytes(); byte += 16) {
          std::set<unsigned> banks;
          for (int slot = first; slot < first + 8; ++slot) {
            places.insert(swizzled_byte(page, slot, byte));
            banks.insert(swizzled_byte(page, slot, byte) % 128);
          }
          EXPECT_GE(banks.size(), head_size == 96 ? 4 : 8) << head_size << " " << bits;
        }
      }
      EXPECT_EQ(16 * places.size(), page.scales_byte());
      EXPECT_EQ(*places.rbegin() + 16, page.scales_byte());
    }
  }
}

TEST(SplitsTest, CoverThePagesInOrderAndOnlyTheLastEndsThem) {
  for (int pages = 1; pages < 150; ++pages) {
    for (int splits = 1; splits <= kMaxSplits; ++splits) {
      ASSERT_EQ(split_start(pages, splits, 0), 0);
      ASSERT_LT(split_start(pages, splits, splits - 1), pages);
      ASSERT_EQ(split_start(pages, splits, splits), pages);
      for (int split = 0; split < splits; ++split)
        ASSERT_LE(split_start(pages, splits, split), split_start(pages, splits, split + 1));
    }
  }
}

TEST(SplitsTest, FitTheWorkspace) {
  for (const int multiprocessors : {16, 108, 132}) {
    for (int sequences = 1; sequences < 600; ++sequences) {
      for (const int head_blocks : {1, 3, 8}) {
        const int splits = choose_splits(sequences * head_blocks, 4096, multiprocessors);
        ASSERT_TRUE(splits == 1 ||
                    std::int64_t{splits} * sequences <= most_split_results(sequences, multiprocessors));
      }
    }
  }
}

}  // namespace
}  // namespace halfbyte::cuda
