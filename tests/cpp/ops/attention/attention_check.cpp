// What an attention call must have left in the pages and in its output, and how closely.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/floats.h"
#include "ops/attention/attention_fixture.h"
#include "ops/attention/reference.h"
#include "ops/reference.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

/// The share of codes that may fall on the other side of a tie.
constexpr double kTieShare = 0.02;

/// The error of a float32 norm, rotation and Hadamard product, relative to a row's largest element.
constexpr double kRowError = 0x1p-18;

double largest_of(std::span<const double> values) {
  double largest = 0;
  for (const double value : values) largest = std::fmax(largest, std::abs(value));
  return largest;
}

double root_mean_square(std::span<const double> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum / static_cast<double>(values.size()));
}

/// Where one position of one head lies in a cache's bytes.
struct Slot {
  Slot(const AttentionProblem& problem, const Cache& cache, std::int64_t sequence, int kv_head, int position)
      : layout(cache.layout), dtype(problem.out.view().dtype), row(position % kPageTokens) {
    const std::int64_t page =
        problem.paging.table[sequence * problem.paging.width + position / kPageTokens] * cache.page_stride +
        kv_head * cache.head_stride;
    codes_byte = page + row * layout.row_bytes();
    scale_byte = page + layout.scales_byte() + row * 4;
    offsets_byte = page + layout.offsets_byte();
  }

  /// 0 in an unquantized page.
  float scale(const Bytes& bytes) const {
    return layout.quantized() ? load_float(&bytes[scale_byte], DType::float32, 0) : 0;
  }

  /// Without the offsets, and with the Hadamard matrix still applied.
  std::vector<double> numbers(const Bytes& bytes) const {
    const auto* codes = reinterpret_cast<const std::uint8_t*>(&bytes[codes_byte]);
    const double step = scale(bytes);
    std::vector<double> head(layout.head_size);
    for (int i = 0; i < layout.head_size; ++i) {
      head[i] = layout.bits == 8   ? (codes[i] - 128) * step
                : layout.bits == 4 ? ((i % 2 == 0 ? codes[i / 2] % 16 : codes[i / 2] / 16) - 8) * step
                                   : load_float(codes, dtype, i);
    }
    return head;
  }

  PageLayout layout;
  DType dtype;
  std::int64_t row;
  std::int64_t codes_byte = 0;
  std::int64_t scale_byte = 0;
  std::int64_t offsets_byte = 0;
};

void check_offsets(const std::byte* found_bytes, const std::byte* expected_bytes) {
  for (int i = 0; i < kKeyOffsets; ++i) {
    const KeyOffset& found = reinterpret_cast<const KeyOffset*>(found_bytes)[i];
    const KeyOffset& expected = reinterpret_cast<const KeyOffset*>(expected_bytes)[i];
    ASSERT_EQ(found.pair, expected.pair) << "offset " << i;
    ASSERT_EQ(found.frequency, expected.frequency) << "offset " << i;
    ASSERT_NEAR(found.low, expected.low, kRowError * std::abs(expected.low)) << "offset " << i;
    ASSERT_NEAR(found.high, expected.high, kRowError * std::abs(expected.high)) << "offset " << i;
  }
}

/// Adds the number of codes that are one step off to `ties`.
void check_row(const Slot& slot, bool computed, const Bytes& found, const Bytes& expected,
               std::int64_t& ties) {
  const std::vector<double> numbers = slot.numbers(found);
  const std::vector<double> wanted = slot.numbers(expected);
  const double step = std::abs(slot.scale(expected));
  if (std::isnan(step)) {
    ASSERT_TRUE(std::isnan(slot.scale(found))) << "the scale is " << slot.scale(found);
    return;
  }
  // Values without a norm need no arithmetic. What is left of a key without its offsets keeps the whole key's
  // error.
  ASSERT_NEAR(std::abs(slot.scale(found)), step, computed ? 1e-3 * step : 0) << "the scale";
  const double slack = computed ? kRowError * largest_of(wanted) : 0;
  const double relative = computed && !slot.layout.quantized() ? 2 * unit_roundoff(slot.dtype) : 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const double error = std::abs(numbers[i] - wanted[i]);
    if (error <= 1.2 * step + slack + relative * std::abs(wanted[i])) {
      ties += step > 0 && error > step / 2 ? 1 : 0;
    } else if (std::isfinite(wanted[i]) || std::isfinite(numbers[i])) {
      FAIL() << "channel " << i << " is " << numbers[i] << ", not " << wanted[i] << "; a step is " << step;
    }
  }
}

void check_pages(const AttentionProblem& problem, const Cache& cache, const Bytes& found, Bytes expected) {
  const AttentionSpec& spec = problem.spec;
  const auto accept = [&](std::int64_t first, std::size_t count) {
    std::memcpy(&expected[first], &found[first], count);
  };
  std::int64_t ties = 0;
  for (std::int64_t s = 0; spec.work != Work::attend && s < std::ssize(spec.sequences); ++s) {
    for (int t = spec.sequences[s].cached; t < problem.paging.lengths[s]; ++t) {
      for (int h = 0; h < spec.kv_heads; ++h) {
        const Slot slot(problem, cache, s, h, t);
        const auto where = [&] { return concat("sequence ", s, ", position ", t, ", head ", h); };
        if (cache.layout.quantized() && cache.layout.keys && slot.row == 0) {
          ASSERT_NO_FATAL_FAILURE(check_offsets(&found[slot.offsets_byte], &expected[slot.offsets_byte]))
              << where();
          accept(slot.offsets_byte, kKeyOffsets * sizeof(KeyOffset));
        }
        ASSERT_NO_FATAL_FAILURE(
            check_row(slot, cache.layout.keys || spec.normalize_values, found, expected, ties))
            << where();
        accept(slot.codes_byte, cache.layout.row_bytes());
        if (cache.layout.quantized()) accept(slot.scale_byte, 4);
      }
    }
  }
  // Values of 16 bits often lie exactly on a tie, which their norm then breaks either way.
  if (cache.layout.keys || !spec.normalize_values) {
    EXPECT_LE(ties, 2 + kTieShare * problem.keys.view().elements()) << "codes that are one step off";
  }
  if (std::memcmp(found.data(), expected.data(), found.size()) == 0) return;
  const std::int64_t wrong = std::ranges::mismatch(found, expected).in1 - found.begin();
  FAIL() << "a write to another slot: byte " << wrong % cache.page_stride << " of page "
         << wrong / cache.page_stride;
}

/// The relative error of an output, which is that of its weights and of its own rounding.
///
/// Scores are near 1 for keys of size 2, and their error grows with the keys. A GPU rounds queries to 16 bits
/// after the norm and the rotation, which meets the whole keys, and again after the Hadamard matrix, which
/// meets only the codes.
double output_roundoff(const AttentionProblem& problem, const AttentionCall& call, const Bytes& keys) {
  double coded_size = 2;
  double offset_size = 0;
  for (std::int64_t s = 0; s < std::ssize(problem.paging.lengths); ++s) {
    for (int t = 0; t < problem.paging.lengths[s]; t += t % kPageTokens == 0 ? 1 : kPageTokens - 1) {
      const Slot slot(problem, problem.key_cache, s, 0, t);
      coded_size = std::fmax(coded_size, root_mean_square(slot.numbers(keys)));
      double squares = 0;
      for (int i = 0; slot.layout.quantized() && i < kKeyOffsets; ++i) {
        const KeyOffset& offset = reinterpret_cast<const KeyOffset*>(&keys[slot.offsets_byte])[i];
        squares += offset.low * offset.low + offset.high * offset.high;
      }
      offset_size = std::fmax(offset_size, std::sqrt(squares / call.head_size));
    }
  }
  const double whole_size = std::max(coded_size, offset_size);
  const double roundoff = unit_roundoff(call.dtype());
  const double of_sums = 16 * unit_roundoff(DType::float32) * whole_size / 2;
  if (problem.place.device.kind == DeviceKind::cpu) return std::max(roundoff, of_sums);
  const bool exact_queries = !call.rope_frequencies && !call.query_norm_weight;
  return std::max(roundoff * (exact_queries ? coded_size : whole_size) / 2, of_sums);
}

void check_output(const AttentionProblem& problem, const Bytes& keys, const Bytes& values) {
  AttentionCall call = problem.host_call(keys.data(), values.data());
  call.keys = call.values = {};
  const double roundoff = output_roundoff(problem, call, keys);
  Expected expected{reference::attention(call), {}, 3 * roundoff, call.out.shape[1]};
  // Each head is held to its own size, however small beside the others. A few channels say little of it.
  const std::size_t span = call.head_size >= 16 ? call.head_size : call.out.shape[1];
  const double subnormal = call.dtype() == DType::float16 ? 0x1p-24 : 0;
  for (std::size_t i = 0; i < expected.values.size(); i += span) {
    expected.tolerances.resize(i + span, 8 * roundoff * largest_of({&expected.values[i], span}) + subnormal);
  }
  EXPECT_TRUE(matches(problem.out.download(), expected)) << "out";
}

Bytes initial_bytes(const Cache& cache) {
  const auto* first = static_cast<const std::byte*>(cache.bytes.host().data);
  return {first, first + cache.bytes.host().elements()};
}

}  // namespace

void AttentionProblem::check() const {
  const Bytes found_keys = key_cache.bytes.download_bytes();
  const Bytes found_values = value_cache.bytes.download_bytes();
  Bytes expected_keys = initial_bytes(key_cache);
  Bytes expected_values = initial_bytes(value_cache);
  AttentionCall append = host_call(expected_keys.data(), expected_values.data());
  append.queries = {};
  reference::attention(append);
  {
    SCOPED_TRACE("keys");
    check_pages(*this, key_cache, found_keys, std::move(expected_keys));
  }
  {
    SCOPED_TRACE("values");
    check_pages(*this, value_cache, found_values, std::move(expected_values));
  }
  if (spec.work != Work::append) check_output(*this, found_keys, found_values);
  for (const DeviceTensor* input : {&queries, &keys, &values}) {
    EXPECT_TRUE(same_bits(input->download(), input->initial())) << "an input was changed";
  }
  workspace.check_guards();
}

}  // namespace halfbyte::test
