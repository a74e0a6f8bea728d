#include "halfbyte/kv_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <thread>

#include "cache/page_book.h"
#include "core/arithmetic.h"
#include "ops/attention/kv_page.h"
#include "support/backends.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

using Integers = std::vector<std::int32_t>;

constexpr int kHeads = 2;
constexpr int kHeadSize = 64;
constexpr std::int64_t kColumns = std::int64_t{kHeads} * kHeadSize;

std::vector<Backend> devices() {
  return {{Device::cpu(), cpu::best_isa(), DType::float32}, {Device::cuda(), std::nullopt, DType::float16}};
}

class KvCacheTest : public BackendTest {
 protected:
  static KvCacheOptions options(int sequences, int bits = 8) {
    KvCacheOptions made{GetParam().device, sequences, kHeads, kHeadSize, dtype(), bits, bits};
    for (int i = 0; i < kHeadSize / 2; ++i)
      made.rope_frequencies.push_back(std::pow(0.7F, static_cast<float>(i)));
    return made;
  }

  DeviceTensor random(std::int64_t tokens, std::uint64_t seed, Spacing spacing = {}) const {
    return {place(), dtype(), {tokens, kColumns}, random_floats(tokens * kColumns, seed), spacing};
  }

  DeviceTensor output(std::int64_t tokens) const { return {place(), dtype(), {tokens, kColumns}}; }

  void append(KvCache& cache, std::int64_t tokens, std::uint64_t seed, const Integers& counts = {}) const {
    cache.append(random(tokens, seed).view(), random(tokens, seed + 1000).view(), counts, place().stream);
  }

  /// The keys of the first `tokens` tokens, by default all, and then their values.
  std::vector<float> stored(const KvCache& cache, int sequence, std::int64_t tokens = -1) const {
    const std::int64_t length = cache.lengths().at(sequence);
    std::vector<float> keys(length * kColumns);
    std::vector<float> values(length * kColumns);
    cache.dequantize(sequence, TensorView(keys.data(), DType::float32, {length, kColumns}),
                     TensorView(values.data(), DType::float32, {length, kColumns}), place().stream);
    const std::int64_t kept = (tokens < 0 ? length : tokens) * kColumns;
    keys.resize(kept);
    keys.insert(keys.end(), values.begin(), values.begin() + kept);
    return keys;
  }
};

TEST_P(KvCacheTest, AZeroQueryAveragesTheValuesBeforeIt) {
  KvCache cache(options(3));
  const Integers counts{70, 0, 5};
  const DeviceTensor queries(place(), dtype(), {75, kColumns}, std::vector<float>(75 * kColumns));
  const DeviceTensor out = output(75);
  cache.append_and_attend(queries.view(), random(75, 1, {.row_gap = 6}).view(), random(75, 2).view(),
                          out.view(), counts, place().stream);
  ASSERT_EQ(cache.lengths(), counts);

  Expected expected{.relative_l2 = 8 * unit_roundoff(dtype()), .columns = kColumns};
  for (const int sequence : {0, 2}) {
    const std::vector<float> both = stored(cache, sequence);
    std::vector<double> sums(kColumns);
    for (std::int64_t token = 0; token < counts[sequence]; ++token) {
      for (std::int64_t c = 0; c < kColumns; ++c) {
        sums[c] += both[(counts[sequence] + token) * kColumns + c];
        expected.values.push_back(sums[c] / static_cast<double>(token + 1));
      }
    }
  }
  expected.tolerances.assign(expected.values.size(), 8 * unit_roundoff(dtype()));
  EXPECT_TRUE(matches(out.download(), expected));
}

TEST_P(KvCacheTest, EditsKeepWhatIsStored) {
  for (const int bits : {8, 4}) {
    KvCache cache(options(2, bits));
    append(cache, 80, 1);
    const std::vector<float> first = stored(cache, 0);
    const std::vector<float> start = stored(cache, 0, 20);
    cache.select(Integers{1, 0});
    cache.select(Integers{1});
    cache.select(Integers{0, 0});
    cache.crop(Integers{20, 100});
    EXPECT_EQ(cache.lengths(), (Integers{20, 40}));
    EXPECT_TRUE(same_bits(stored(cache, 0), start));

    append(cache, 50, 2, {50, 0});  // Over positions that the other sequence still has.
    EXPECT_TRUE(same_bits(stored(cache, 0, 20), start));
    EXPECT_TRUE(same_bits(stored(cache, 1), first));
  }
}

TEST_P(KvCacheTest, AFailedCallLeavesTheSequences) {
  KvCacheOptions limited = options(2);
  limited.max_bytes =
      std::size_t{3} * kHeads * (PageLayout{kHeadSize, 8, true}.bytes() + PageLayout{kHeadSize, 8}.bytes());
  KvCache cache(limited);
  append(cache, 60, 1);
  cache.select(Integers{1, 1});
  const std::vector<float> before = stored(cache, 0);

  EXPECT_TRUE(error_of([&] { append(cache, 80, 2); }).starts_with("OutOfMemoryError: the KV cache is full"));
  const DeviceTensor x = random(2, 3);  // That `out` overlaps it is found only after the pages are taken.
  EXPECT_TRUE(error_of([&] {
                cache.append_and_attend(x.view(), x.view(), x.view(), x.view(), {}, place().stream);
              }).starts_with("ArgumentError: out: "));
  EXPECT_EQ(cache.lengths(), (Integers{30, 30}));
  for (const int sequence : {0, 1}) EXPECT_TRUE(same_bits(stored(cache, sequence), before));
  append(cache, 90, 4, {80, 10});
}

TEST_P(KvCacheTest, ReservedRoomIsEnoughForAnyBeams) {
  KvCache cache(options(3));
  cache.reserve(130, place().stream);
  const std::size_t bytes = cache.bytes();
  for (int step = 0; step < 13; ++step) {
    cache.select(Integers{step % 3, step % 2, 0});
    append(cache, 30, step);
  }
  EXPECT_EQ(cache.bytes(), bytes);
}

TEST_P(KvCacheTest, AdvanceCopiesSharedPagesAndClearsNewOnes) {
  KvCache cache(options(1));
  append(cache, 60, 1);
  const std::vector<float> before = stored(cache, 0);
  cache.select(Integers{0, 0});
  cache.advance(10, place().stream);
  EXPECT_EQ(cache.lengths(), (Integers{70, 70}));
  for (const int sequence : {0, 1}) {
    EXPECT_TRUE(same_bits(stored(cache, sequence, 60), before));
    EXPECT_EQ(stored(cache, sequence).back(), 0);
  }
}

TEST_P(KvCacheTest, ReplaysDecodeLikeCalls) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has no graphs";
  const Stream stream = place().stream;
  for (const int tokens : {1, 3}) {
    const std::int64_t rows = std::int64_t{2} * tokens;
    DeviceTensor x = random(rows, 0);
    const DeviceTensor found = output(rows);
    const DeviceTensor expected = output(rows);
    const auto step = [&](KvCache& cache, const DeviceTensor& out) {
      cache.append_and_attend(x.view(), x.view(), x.view(), out.view(), {}, stream);
    };
    KvCache eager(options(2));
    KvCache replayed(options(2));
    EXPECT_EQ(error_of([&] { runtime().capture(stream, [&] { step(replayed, found); }); }),
              "ArgumentError: a call can be captured only after reserve");
    for (KvCache* cache : {&eager, &replayed}) {
      cache->reserve(128, stream);
      append(*cache, 70, 1, {61, 9});
    }
    const auto replay = runtime().capture(stream, [&] { step(replayed, found); });
    for (int i = 0; i < 6; ++i) {
      x.fill(random_floats(rows * kColumns, i + 2));
      replayed.advance(tokens, stream);
      replay();
      step(eager, expected);
      EXPECT_TRUE(same_bits(found.download(), expected.download())) << "step " << i;
    }
    EXPECT_TRUE(error_of([&] { replayed.advance(100, stream); }).starts_with("OutOfMemoryError"));
    EXPECT_TRUE(error_of([&] { replayed.select(Integers{0}); }).starts_with("ArgumentError"));
    for (const int sequence : {0, 1})
      EXPECT_TRUE(same_bits(stored(replayed, sequence), stored(eager, sequence)));
  }
}

TEST_P(KvCacheTest, ThreadsTakeTurns) {
  KvCache shared(options(2));
  KvCache alone(options(2));
  const DeviceTensor x = random(2, 1);
  const auto fill = [&](KvCache& cache, int steps) {
    for (int i = 0; i < steps; ++i) cache.append(x.view(), x.view(), {}, place().stream);
  };
  std::thread other([&] { fill(shared, 100); });
  fill(shared, 100);
  other.join();
  fill(alone, 200);
  EXPECT_TRUE(same_bits(stored(shared, 1), stored(alone, 1)));
}

HALFBYTE_INSTANTIATE(KvCacheTest, devices());

TEST(PageBook, ForetellsExactlyThePagesInUse) {
  cache::PagePool pool(Device::cpu(), 1);
  ops::PageBook book(pool, 4);
  std::uint64_t counter = 0;
  const auto draw = [&](const Integers& choices) {
    Integers drawn(4);
    for (std::int32_t& value : drawn) value = choices[random_bits(0, counter++) % choices.size()];
    return drawn;
  };
  for (int step = 0; step < 500; ++step) {
    const Integers counts = draw({0, 0, 1, 32, 100});
    const std::int64_t foretold = book.pages_after(counts);
    pool.grow(std::max(foretold, pool.pages()), {});
    book.extend(counts);
    std::multiset<std::int32_t> held;
    for (int s = 0; s < 4; ++s) held.insert(book.pages_of(s).begin(), book.pages_of(s).end());
    ASSERT_EQ(std::ssize(std::set(held.begin(), held.end())), foretold);
    for (int s = 0; s < 4; ++s) {
      ASSERT_TRUE(counts[s] == 0 || held.count(book.pages_of(s).back()) == 1) << "wrote to a shared page";
    }
    book.select(draw({0, 1, 2, 3}));
    book.crop(draw({0, 64, 70, 1000, 1000}));
  }
}

}  // namespace
}  // namespace halfbyte::test
