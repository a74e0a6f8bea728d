#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"
#include "core/check.h"
#include "cpu/decoder_kernels.h"
#include "ops/decoder_ops.h"
#include "reference/reference.h"
#include "support/backends.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

struct Sequence {
  int cached;
  int fresh;
};

struct Spec {
  int query_heads;
  int kv_heads;
  int head_size;
  std::vector<Sequence> sequences;
  bool norm = false;
  bool workspace = false;
};

/// Queries, keys and values are uniform up to this, which spreads the scores over a few units.
constexpr float kAmplitude = 2;

/// Sequences on shuffled pages. Unused entries of the table name a page that belongs to nobody.
struct Paging {
  explicit Paging(const Spec& spec) {
    for (const auto& [cached, fresh] : spec.sequences) {
      starts.push_back(starts.back() + fresh);
      lengths.push_back(cached + fresh);
      most_fresh = std::max(most_fresh, fresh);
      pages += ceil_div(cached + fresh, kPageTokens);
    }
    std::vector<std::int32_t> order(pages);
    std::iota(order.begin(), order.end(), 0);
    for (int i = 1; i < pages; ++i) std::swap(order[i], order[random_bits(1, i) % (i + 1)]);
    width = ceil_div(std::ranges::max(lengths), kPageTokens) + 1;
    table.assign(lengths.size() * width, order.back());
    for (std::size_t s = 0, used = 0; s < lengths.size(); ++s) {
      for (int i = 0; i * kPageTokens < lengths[s]; ++i) table[s * width + i] = order[used++];
    }
  }

  std::vector<std::int32_t> starts{0};
  std::vector<std::int32_t> lengths;
  std::vector<std::int32_t> table;
  int width = 0;
  int pages = 1;
  int most_fresh = 1;
};

/// Random where tokens are cached, and NaN everywhere else.
DeviceTensor make_cache(const Spec& spec, const Paging& paging, Place place, DType dtype,
                        std::uint64_t seed) {
  std::vector<float> values(std::int64_t{paging.pages} * spec.kv_heads * kPageTokens * spec.head_size, NAN);
  for (std::size_t s = 0; s < spec.sequences.size(); ++s) {
    for (int t = 0; t < spec.sequences[s].cached; ++t) {
      const std::int64_t page = paging.table[s * paging.width + t / kPageTokens];
      for (int h = 0; h < spec.kv_heads; ++h) {
        const std::uint64_t own_seed = random_bits(random_bits(seed, s), t * spec.kv_heads + h);
        std::ranges::copy(
            random_floats(spec.head_size, own_seed, kAmplitude),
            &values[((page * spec.kv_heads + h) * kPageTokens + t % kPageTokens) * spec.head_size]);
      }
    }
  }
  return {place, dtype, {paging.pages, spec.kv_heads, kPageTokens, spec.head_size}, values};
}

std::vector<float> rope_frequencies(int head_size) {
  std::vector<float> values(head_size / 2);
  for (int i = 0; i < head_size / 2; ++i) values[i] = static_cast<float>(std::pow(1e4, -2.0 * i / head_size));
  return values;
}

struct Problem {
  Problem(const Spec& spec, Place place, DType dtype)
      : spec(spec),
        paging(spec),
        stream(place.stream),
        qkv(place, dtype, {paging.starts.back(), (spec.query_heads + 2 * spec.kv_heads) * spec.head_size}),
        out(place, dtype, {paging.starts.back(), spec.query_heads * spec.head_size}),
        keys(make_cache(spec, paging, place, dtype, 1)),
        values(make_cache(spec, paging, place, dtype, 2)),
        frequencies(place, DType::float32, {spec.head_size / 2}, rope_frequencies(spec.head_size)),
        query_norm(place, DType::float32, {spec.head_size}, random_floats(spec.head_size, 3, kAmplitude)),
        key_norm(place, DType::float32, {spec.head_size}, random_floats(spec.head_size, 4, kAmplitude)),
        table(place, {std::ssize(paging.lengths), paging.width}, paging.table),
        starts(place, {std::ssize(paging.starts)}, paging.starts),
        lengths(place, {std::ssize(paging.lengths)}, paging.lengths),
        workspace(
            place, DType::uint8,
            {static_cast<std::int64_t>(ops::attention_workspace_bytes(
                place.device, spec.query_heads, spec.head_size, static_cast<int>(paging.lengths.size())))}) {
    qkv.fill(random_floats(qkv.view().elements(), 5, kAmplitude));
  }

  AttentionCall call(TensorView (DeviceTensor::*view)() const = &DeviceTensor::view) const {
    const auto pages = [](const TensorView& v) {
      const int bytes = size_of(v.dtype);
      return CachePages{
          {v.data, DType::uint8, {v.shape[0], v.shape[1], v.shape[2] * v.shape[3] * bytes}, v.device},
          8 * bytes};
    };
    const Workspace memory{workspace.view().data, static_cast<std::size_t>(workspace.view().shape[0])};
    return {.query_heads = spec.query_heads,
            .kv_heads = spec.kv_heads,
            .head_size = spec.head_size,
            .queries = (qkv.*view)().slice(1, 0, spec.query_heads * spec.head_size),
            .keys = (qkv.*view)().slice(1, spec.query_heads * spec.head_size, spec.kv_heads * spec.head_size),
            .values = (qkv.*view)().slice(1, (spec.query_heads + spec.kv_heads) * spec.head_size,
                                          spec.kv_heads * spec.head_size),
            .out = (out.*view)(),
            .rope_frequencies = (frequencies.*view)(),
            .query_norm_weight = spec.norm ? (query_norm.*view)() : TensorView(),
            .key_norm_weight = spec.norm ? (key_norm.*view)() : TensorView(),
            .norm_epsilon = 0.01F,
            .key_pages = pages((keys.*view)()),
            .value_pages = pages((values.*view)()),
            .page_table = (table.*view)(),
            .token_starts = (starts.*view)(),
            .lengths = (lengths.*view)(),
            .max_new_tokens = paging.most_fresh,
            .stream = stream,
            .workspace = spec.workspace ? memory : Workspace()};
  }

  /// Holds the device's output and cache against the reference, which appends to the host's images.
  ///
  /// Queries, keys, weights and outputs are each rounded to the activations' type about once, and scores are
  /// near 1. Together that is about one roundoff of an output's size, and outputs are averages of values.
  void check() const {
    const double roundoff = std::max(unit_roundoff(out.view().dtype), 16 * unit_roundoff(DType::float32));
    const auto near = [&](std::vector<double> wanted, double roundoffs, std::int64_t columns) {
      std::vector<double> tolerances(wanted.size(), roundoffs * roundoff * kAmplitude);
      return Expected{std::move(wanted), std::move(tolerances), 3 * roundoff, columns};
    };
    const auto image = [](const DeviceTensor& cache) {
      return reference::read(cache.host(), 0, cache.host().elements());
    };
    EXPECT_TRUE(matches(out.download(),
                        near(reference::attention(call(&DeviceTensor::host)), 8, out.view().shape[1])));
    EXPECT_TRUE(matches(keys.download(), near(image(keys), 8, spec.head_size))) << "keys";
    EXPECT_TRUE(matches(values.download(), near(image(values), 0, spec.head_size))) << "values";
    qkv.check_guards();
    workspace.check_guards();
  }

  Spec spec;
  Paging paging;
  Stream stream;
  DeviceTensor qkv, out, keys, values, frequencies, query_norm, key_norm, table, starts, lengths, workspace;
};

class AttentionTest : public BackendTest {
 protected:
  static void run(const AttentionCall& call) {
    const cpu::Kernels* kernels = GetParam().cpu_kernels;
    if (on_gpu() || kernels == &cpu::best_kernels()) {
      ops::attention(call);
    } else {
      cpu::attention(call, *kernels);
    }
  }

  void check(const Spec& spec, bool batch_invariant = false) const {
    SCOPED_TRACE(concat(spec.query_heads, " over ", spec.kv_heads, " heads of ", spec.head_size, ", ",
                        spec.sequences.size(), " sequences, the first of ", spec.sequences[0].cached, " + ",
                        spec.sequences[0].fresh, " tokens, norm=", spec.norm,
                        " invariant=", batch_invariant));
    const Problem problem(spec, place(), dtype());
    AttentionCall call = problem.call();
    call.batch_invariant = batch_invariant;
    run(call);
    problem.check();
  }
};

TEST_P(AttentionTest, SmallEveryHeadSize) {
  for (const int size : {64, 96, 128, 256}) {
    check({4, 2, size, {{300, 1}, {0, 1}}, size == 96, true});
    check({4, 2, size, {{30, 40}, {3, 1}}, size == 128});
  }
}

TEST_P(AttentionTest, HeadSizesOfTheCpu) {
  if (on_gpu()) {
    EXPECT_EQ(error_of([&] { ops::check_head_size(place().device, 80); }),
              "UnsupportedError: head_size: expected one of 64, 96, 128, 256 on a GPU, found 80");
    return;
  }
  for (const int size : {2, 16, 38, 80, 512}) check({4, 2, size, {{70, 1}, {0, 20}}, true});
}

TEST_P(AttentionTest, QueriesPerKvHead) {
  for (const auto& [ratio, kv_heads] : {std::pair{1, 4}, {3, 3}, {4, 2}, {7, 2}, {32, 1}}) {
    for (const int size : {64, 128}) {
      check({ratio * kv_heads, kv_heads, size, {{150, 1}, {7, 1}}});
      check({ratio * kv_heads, kv_heads, size, {{50, 19}}, false, true});
    }
  }
}

TEST_P(AttentionTest, DecodeAroundPageEnds) {
  for (const bool norm : {false, true}) {
    Spec spec{8, 2, 128, {}, norm, norm};
    for (const int cached : {0, 1, 15, 16, 62, 63, 64, 65, 127, 128, 500})
      spec.sequences.push_back({cached, 1});
    check(spec);
    for (const Sequence& sequence : spec.sequences) check({8, 2, 128, {sequence}, norm});
  }
}

TEST_P(AttentionTest, ManySequences) {
  Spec spec{8, 4, 64, {}};
  for (int s = 0; s < 150; ++s) spec.sequences.push_back({s * 37 % 90, 1});
  check(spec);
}

TEST_P(AttentionTest, Prefill) {
  for (const int tokens : {2, 17, 64, 65, 200}) check({4, 2, 64, {{0, tokens}}, tokens == 65});
  check({2, 1, 256, {{100, 90}}, true});
  check({3, 3, 96, {{64, 64}}});
}

TEST_P(AttentionTest, MixedPrefillAndDecode) {
  const Spec spec{6, 2, 128, {{200, 1}, {0, 70}, {63, 2}, {0, 1}, {130, 33}}, true, true};
  check(spec);
  check(spec, true);
}

TEST_P(AttentionTest, LongContexts) {
  const int length = on_gpu() ? 20000 : 3000;
  check({8, 2, 128, {{length, 1}}, false, true});
  check({4, 1, 64, {{length, 1}, {5, 1}, {length / 3, 1}}});
  check({4, 1, 64, {{length, 5}}});
}

TEST_P(AttentionTest, BatchInvariantTokensKeepTheirBits) {
  // The last of 700 cached and 40 new tokens, with other sequences and then alone, in pieces.
  const Problem whole({6, 2, 64, {{700, 40}, {90, 1}, {0, 70}}, true}, place(), dtype());
  AttentionCall call = whole.call();
  call.batch_invariant = on_gpu();  // The CPU needs no asking.
  run(call);
  const std::vector<float> expected = whole.out.download();

  for (const DeviceTensor* tensor : {&whole.qkv, &whole.out, &whole.keys, &whole.values}) tensor->reset();
  std::int32_t done = 0;
  for (const std::int32_t count : {1, 21, 1, 16, 1}) {
    const DeviceTensor starts(place(), {2}, std::vector{0, count});
    const DeviceTensor lengths(place(), {1}, std::vector{700 + done + count});
    AttentionCall piece = call;
    for (TensorView* rows : {&piece.queries, &piece.keys, &piece.values}) *rows = rows->slice(0, done, count);
    piece.out = call.out.slice(0, done, count);
    piece.page_table = call.page_table.slice(0, 0, 1);
    piece.token_starts = starts.view();
    piece.lengths = lengths.view();
    piece.max_new_tokens = count;
    run(piece);
    runtime().synchronize(piece.stream);
    done += count;
  }
  const std::vector<float> found = whole.out.download();
  EXPECT_TRUE(same_bits(std::span(found).first(40 * 6 * 64), std::span(expected).first(40 * 6 * 64)));
}

TEST_P(AttentionTest, ReplaysACapturedStepAtNewLengthsWithTheSameBits) {
  for (const bool workspace : {false, true}) {
    const Problem problem({8, 2, 128, {{900, 1}, {64, 1}}, false, workspace}, place(), dtype());
    const auto set_lengths = [&](const std::vector<std::int32_t>& lengths) {
      for (const DeviceTensor* tensor : {&problem.qkv, &problem.out, &problem.keys, &problem.values})
        tensor->reset();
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
      EXPECT_TRUE(same_bits(problem.out.download(), eager));
    }
    problem.check();
  }
}

TEST_P(AttentionTest, RefusesWrongCalls) {
  const Problem problem({4, 2, 64, {{70, 1}, {3, 1}}, true, true}, place(), dtype());
  using Cases = std::vector<std::pair<void (*)(AttentionCall&), std::string>>;
  Cases cases{
      {[](AttentionCall& c) { c.kv_heads = 3; },
       "heads: expected query heads that are a multiple of the KV heads, found 4 and 3"},
      {[](AttentionCall& c) { c.rope_frequencies.shape[0] = 64; },
       "rope_frequencies: expected shape [32], found [64]"},
      {[](AttentionCall& c) { c.key_norm_weight = {}; }, "key_norm_weight: expected shape [64], found []"},
      {[](AttentionCall& c) { c.out.shape[0] = 1; }, "out: expected shape [2, 256], found [1, 256]"},
      {[](AttentionCall& c) { c.lengths.dtype = DType::int64; }, "lengths: expected int32, found int64"},
      {[](AttentionCall& c) { c.max_new_tokens = 0; },
       "queries: expected 1 to 0 rows for each of 2 sequences, found 2"},
  };
  const std::size_t bytes = problem.call().workspace.bytes;
  if (bytes > 1) {
    cases.emplace_back([](AttentionCall& c) { c.workspace.bytes = 1; },
                       concat("workspace: expected at least ", bytes, " bytes, found 1"));
  }
  if (!on_gpu()) {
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

HALFBYTE_INSTANTIATE(AttentionTest, float_backends());

}  // namespace
}  // namespace halfbyte::test
