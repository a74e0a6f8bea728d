#include "ops/attention/attention_fixture.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"
#include "ops/attention/reference.h"
#include "ops/reference.h"

namespace halfbyte::test {
namespace {

/// Queries, keys and values are uniform up to this, which spreads the scores over a few units.
constexpr float kAmplitude = 2;

/// A row for each fresh token. It depends only on the seed, the sequence and the position.
DeviceTensor make_rows(const AttentionSpec& spec, Place place, DType dtype, std::int64_t heads,
                       const std::vector<Sequence>& sequences, std::uint64_t seed, const Edit& edit = {}) {
  std::vector<float> values;
  for (std::size_t s = 0; s < sequences.size(); ++s) {
    for (int t = sequences[s].cached; t < sequences[s].cached + sequences[s].fresh; ++t) {
      std::vector<float> row =
          random_floats(heads * spec.head_size, random_bits(random_bits(seed, s), t), kAmplitude);
      for (std::int64_t h = 0; edit && h < heads; ++h)
        edit(std::span(row).subspan(h * spec.head_size, spec.head_size), t);
      values.insert(values.end(), row.begin(), row.end());
    }
  }
  const std::int64_t columns = heads * spec.head_size;
  const Spacing spacing = spec.strided ? Spacing{static_cast<std::int64_t>(2 * seed), 2} : Spacing{};
  return {place, dtype, {std::ssize(values) / columns, columns}, values, spacing};
}

int stored_bits(int width, DType dtype) { return width != 0 ? width : 8 * size_of(dtype); }

DeviceTensor rope_frequencies(const AttentionSpec& spec, Place place) {
  const int pairs = spec.turned_pairs != 0 ? spec.turned_pairs : spec.head_size / 2;
  std::vector<float> values(spec.two_tables ? 2 * pairs : pairs);
  for (int i = 0; i < std::ssize(values); ++i)
    values[i] = static_cast<float>(std::pow(1e4, -1.0 * (i % pairs) / pairs) / (i < pairs ? 1 : 3));
  if (spec.two_tables) return {place, DType::float32, {2, pairs}, values};
  return {place, DType::float32, {pairs}, values};
}

/// 1 for the first sequence, and then 0 and 1 in turn.
DeviceTensor alternating(const AttentionSpec& spec, Place place) {
  std::vector<std::int32_t> values(spec.sequences.size());
  for (std::size_t s = 0; s < values.size(); s += 2) values[s] = 1;
  return {place, {std::ssize(values)}, values};
}

AttentionCall make_call(const AttentionProblem& problem, TensorView (DeviceTensor::*view)() const) {
  const AttentionSpec& spec = problem.spec;
  const auto given = [&](bool wanted, const DeviceTensor& tensor) {
    return wanted ? (tensor.*view)() : TensorView();
  };
  return {.query_heads = spec.query_heads,
          .kv_heads = spec.kv_heads,
          .head_size = spec.head_size,
          .queries = given(spec.work != Work::append, problem.queries),
          .keys = given(spec.work != Work::attend, problem.keys),
          .values = given(spec.work != Work::attend, problem.values),
          .out = given(spec.work != Work::append, problem.out),
          .rope_frequencies = given(spec.rotary && !spec.plain_queries, problem.frequencies),
          .query_norm_weight = given(spec.norm, problem.query_norm),
          .key_norm_weight = given(spec.norm, problem.key_norm),
          .norm_epsilon = 0.01F,
          .page_table = given(true, problem.table),
          .token_starts = given(true, problem.starts),
          .lengths = given(true, problem.lengths),
          .max_new_tokens = problem.paging.most_fresh,
          .batch_invariant = spec.invariant,
          .scale = spec.scale,
          .window = spec.window,
          .soft_cap = spec.soft_cap,
          .sinks = given(spec.sinks, problem.sinks),
          .rope_tables = given(spec.two_tables, problem.rope_tables),
          .turned_factor = spec.turned_pairs != 0 ? 1.25F : 1,
          .normalize_values = spec.normalize_values,
          .gated = spec.gated};
}

void fill_cache(const AttentionProblem& problem) {
  const AttentionSpec& spec = problem.spec;
  std::vector<Sequence> prefixes;
  std::vector<std::int32_t> starts{0};
  std::vector<std::int32_t> lengths;
  for (const auto& [cached, fresh] : spec.sequences) {
    lengths.push_back(spec.work == Work::attend ? cached + fresh : cached);
    starts.push_back(starts.back() + lengths.back());
    prefixes.push_back({0, lengths.back()});
  }
  const DType dtype = problem.out.view().dtype;
  const DeviceTensor keys = make_rows(spec, {}, dtype, spec.kv_heads, prefixes, 2, spec.edit_key);
  const DeviceTensor values = make_rows(spec, {}, dtype, spec.kv_heads, prefixes, 3, spec.edit_value);
  AttentionCall call =
      problem.host_call(problem.key_cache.bytes.host().data, problem.value_cache.bytes.host().data);
  call.queries = {};
  call.keys = keys.host();
  call.values = values.host();
  if (spec.rotary) call.rope_frequencies = problem.frequencies.host();
  call.token_starts.data = starts.data();
  call.lengths.data = lengths.data();
  reference::attention(call);
  problem.reset();
}

}  // namespace

Edit large_channels(int count, bool fast) {
  return [=](std::span<float> key, int) {
    const auto half = static_cast<int>(key.size() / 2);
    for (int i = 0; i < count; ++i) {
      const int pair = fast ? i * 5 % 12 : half - 1 - i * 5 % 12;
      key[pair + i % 2 * half] += static_cast<float>((i % 3 == 0 ? -1 : 1) * (300 - 12 * i));
    }
  };
}

std::ostream& operator<<(std::ostream& out, const AttentionSpec& spec) {
  out << spec.query_heads << " over " << spec.kv_heads << " heads of " << spec.head_size << ", bits "
      << spec.widths.keys << '/' << spec.widths.values << ", " << spec.sequences.size()
      << " sequences, the first of " << spec.sequences[0].cached << " + " << spec.sequences[0].fresh
      << " tokens";
  for (const auto& [set, name] : {std::pair{spec.work == Work::append, "append only"},
                                  {spec.work == Work::attend, "attend only"},
                                  {spec.norm, "norm"},
                                  {!spec.rotary, "no rotary"},
                                  {spec.invariant, "invariant"},
                                  {spec.strided, "strided"},
                                  {spec.garbage, "garbage"},
                                  {spec.window != 0, "window"},
                                  {spec.soft_cap != 0, "soft cap"},
                                  {spec.sinks, "sinks"},
                                  {spec.turned_pairs != 0, "partial rope"},
                                  {spec.gated, "gated"}}) {
    if (set) out << ", " << name;
  }
  return out;
}

Paging::Paging(const AttentionSpec& spec) {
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

Cache::Cache(const AttentionSpec& spec, int pages, Place place, DType dtype, bool keys)
    : layout{spec.head_size, stored_bits(keys ? spec.widths.keys : spec.widths.values, dtype), keys},
      kv_heads(spec.kv_heads),
      head_stride(layout.bytes() + (spec.strided ? 16 : 0)),
      page_stride(kv_heads * head_stride + (spec.strided ? 48 : 0)),
      bytes(place, DType::uint8, {pages, page_stride}, Spacing{0, spec.strided ? 16 : 0}) {
  auto* image = static_cast<std::uint8_t*>(bytes.host().data);
  for (std::int64_t i = 0; spec.garbage && i < pages * page_stride; ++i) image[i] = random_bits(7, i);
}

CachePages Cache::pages(const void* data, Device device) const {
  TensorView memory(data, DType::uint8, {bytes.view().shape[0], kv_heads, layout.bytes()}, device);
  memory.strides = {page_stride, head_stride, 1};
  return {memory, layout.bits};
}

AttentionProblem::AttentionProblem(const AttentionSpec& spec, Place place, DType dtype)
    : spec(spec),
      paging(spec),
      place(place),
      queries(make_rows(spec, place, dtype, spec.gated ? 2 * spec.query_heads : spec.query_heads,
                        spec.sequences, 1)),
      keys(make_rows(spec, place, dtype, spec.kv_heads, spec.sequences, 2, spec.edit_key)),
      values(make_rows(spec, place, dtype, spec.kv_heads, spec.sequences, 3, spec.edit_value)),
      out(place, dtype, {paging.starts.back(), std::int64_t{spec.query_heads} * spec.head_size}),
      frequencies(rope_frequencies(spec, place)),
      query_norm(place, DType::float32, {spec.head_size}, random_floats(spec.head_size, 3, kAmplitude)),
      key_norm(place, DType::float32, {spec.head_size}, random_floats(spec.head_size, 4, kAmplitude)),
      table(place, {std::ssize(paging.lengths), paging.width}, paging.table),
      starts(place, {std::ssize(paging.starts)}, paging.starts),
      lengths(place, {std::ssize(paging.lengths)}, paging.lengths),
      workspace(
          place, DType::uint8,
          {static_cast<std::int64_t>(
              spec.workspace ? ops::attention_workspace_bytes(place.device, spec.query_heads, spec.head_size,
                                                              static_cast<int>(paging.lengths.size()))
                             : 0)}),
      sinks(place, DType::float32, {spec.query_heads}, random_floats(spec.query_heads, 5, 6)),
      rope_tables(alternating(spec, place)),
      key_cache(spec, paging.pages, place, dtype, true),
      value_cache(spec, paging.pages, place, dtype, false) {
  fill_cache(*this);
  // Pages that no query sees must not be read.
  for (std::int64_t s = 0; s < std::ssize(spec.sequences); ++s) {
    std::fill_n(static_cast<std::int32_t*>(table.host().data) + s * paging.width,
                first_seen_page(spec.sequences[s].cached, spec.window), -1000000);
  }
  table.reset();
}

AttentionCall AttentionProblem::call() const {
  AttentionCall call = make_call(*this, &DeviceTensor::view);
  call.key_pages = key_cache.pages(key_cache.bytes.view().data, place.device);
  call.value_pages = value_cache.pages(value_cache.bytes.view().data, place.device);
  call.stream = place.stream;
  if (spec.workspace)
    call.workspace = {workspace.view().data, static_cast<std::size_t>(workspace.view().shape[0])};
  return call;
}

AttentionCall AttentionProblem::host_call(const void* key_bytes, const void* value_bytes) const {
  AttentionCall call = make_call(*this, &DeviceTensor::host);
  call.key_pages = key_cache.pages(key_bytes);
  call.value_pages = value_cache.pages(value_bytes);
  return call;
}

void AttentionProblem::reset() const {
  for (const DeviceTensor* tensor : {&out, &key_cache.bytes, &value_cache.bytes}) tensor->reset();
}

void AttentionTest::run(const AttentionCall& call) {
  std::optional<cpu::Isa> isa = GetParam().isa;
  if (on_gpu() || isa == cpu::best_isa()) {
    ops::attention(call);
  } else {
    HALFBYTE_ON_ISA(isa.value_or(cpu::Isa::portable), attention(call));
  }
}

void AttentionTest::check(const AttentionSpec& spec) const {
  SCOPED_TRACE(spec);
  const AttentionProblem problem(spec, place(), dtype());
  run(problem.call());
  problem.check();
}

void AttentionTest::check_decode_and_prefill(AttentionSpec spec, int cached) const {
  spec.sequences = {{cached, 1}, {kPageTokens, 1}, {0, 1}};
  check(spec);
  spec.sequences = {{cached / kPageTokens * kPageTokens - 10, 20}, {0, 7}, {3, 1}};
  check(spec);
}

HALFBYTE_INSTANTIATE(AttentionTest, float_backends());

}  // namespace halfbyte::test
