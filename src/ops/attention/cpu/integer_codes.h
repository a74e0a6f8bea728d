// GEMMs with quantized pages as byte dot products, for processors that have wide ones.
//
// A row of queries or weights becomes 24-bit integers with one step, which is about what float32 keeps of
// its largest element. Each integer is three signed bytes, its digits. Three dot products with the codes then
// do the work of four float multiplications, and no code is converted. Their sums are exact.
#pragma once

#include "ops/attention/cpu/small_gemm.h"

namespace halfbyte::cpu {
namespace {

inline constexpr int kDigits = 3;

/// Transposes each 4 x 4 bytes, so that word i of a quad of words has byte i of all four.
template <int... kByte>
HALFBYTE_INLINE Words transpose_quads(Words words, std::integer_sequence<int, kByte...> /*bytes*/) {
  using Bytes = std::uint8_t __attribute__((vector_size(sizeof words)));
#ifdef __clang__
  return Words(
      __builtin_shufflevector(Bytes(words), Bytes{}, kByte / 16 * 16 + kByte % 4 * 4 + kByte % 16 / 4 ...));
#else
  return Words(__builtin_shuffle(Bytes(words), Bytes{kByte / 16 * 16 + kByte % 4 * 4 + kByte % 16 / 4 ...}));
#endif
}

HALFBYTE_INLINE Words transpose_quads(Words words) {
  return transpose_quads(words, std::make_integer_sequence<int, sizeof words>());
}

/// What a row of digits needs to give floats again.
struct RoundedRow {
  HALFBYTE_INLINE void choose_step(const float* row, int count) {
    constexpr float kLargest = 0x7F7F00;  // Just below the most that three digits hold.
    // As integers, a NaN is larger than any number, so it reaches the step.
    auto highs = Ints(broadcast(0x1p-100F));
    for (int i = 0; i < count; i += kLanes) highs = larger_ints(highs, load<Ints>(row + i) & 0x7FFFFFFF);
    const float high = Floats(largest_int(highs))[0];
    step = high * (1 / kLargest);
    inverse_step = kLargest / high;
  }

  /// Rounds the row in place. Word d of each quad then has digit d of the quad's four elements.
  HALFBYTE_INLINE void round(float* row, int count, int bits) {
    const float factor = inverse_step;
    Ints sums{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats scaled = load<Floats>(row + i) * factor;
      const Floats half = Floats((Words(scaled) & 0x80000000U) | Words(broadcast(0.5F)));
      const auto rounded = Words(__builtin_convertvector(scaled + half, Ints));
      const Words digits = transpose_quads((rounded + 0x8080) ^ 0x8080);
      store(row + i, digits);
      sums = dot_bytes(sums, Words{} + (0x01010101U << (bits - 1)), digits);
    }
    const Ints corrections = -sum_of_quads(sums);
    std::memcpy(starts, &corrections, sizeof starts);
  }

  std::int32_t starts[4];  ///< Of each digit's sums. They take the codes' zero point out.
  float step;
  float inverse_step;

 private:
  HALFBYTE_INLINE static Ints larger_ints(Ints a, Ints b) { return b > a ? b : a; }

  template <int kDistance = kLanes / 2>
  HALFBYTE_INLINE static Ints largest_int(Ints values) {
    values = larger_ints(values, Ints(shuffle<swapped_lane<kDistance>>(Floats(values), Floats(values))));
    if constexpr (kDistance > 1) return largest_int<kDistance / 2>(values);
    return values;
  }

  template <int kDistance = kLanes / 2>
  HALFBYTE_INLINE static Ints sum_of_quads(Ints values) {
    if constexpr (kDistance >= 4) {
      return sum_of_quads<kDistance / 2>(
          values + Ints(shuffle<swapped_lane<kDistance>>(Floats(values), Floats(values))));
    }
    return values;
  }
};

/// Two vectors of columns. A word has the codes of one column in four rows.
struct Quads {
  Words vectors[2];
};
inline constexpr int kQuadColumns = 2 * kLanes;

/// The lines of the next page to ask for with each Quads: enough for all of it, as more would stall.
template <int kBits>
inline constexpr int kQuadLines = kBits / 4;

/// An operand that has been written out, in rows of quads.
template <int kBits>
struct StagedQuads {
  static constexpr int kStepLines = kQuadLines<kBits>;

  HALFBYTE_INLINE Quads at(std::int64_t quad, std::int64_t column) const {
    return {{load<Words>(rows[quad] + column), load<Words>(rows[quad] + column + kLanes)}};
  }

  Rows rows;
};

constexpr int zipped_lane(int lane) { return lane / 2 + lane % 2 * kLanes; }

template <int kHalf>
constexpr int zipped_pair_lane(int lane) {
  return kHalf * kLanes / 2 + lane / 4 * 2 + lane % 2 + lane % 4 / 2 * kLanes;
}

/// Values, read from the page itself. With 4 bits, the first vector has the even channels.
template <int kBits>
struct ValueQuads {
  static constexpr int kStepLines = kQuadLines<kBits>;

  HALFBYTE_INLINE Quads at(std::int64_t quad, std::int64_t column) const {
    const std::int64_t pitch = page.row_bytes;
    const std::uint8_t* row = page.codes + 4 * quad * pitch + column * kBits / 8;
    const Floats upper = shuffle<zipped_lane>(load<Floats>(row), load<Floats>(row + pitch));
    const Floats lower = shuffle<zipped_lane>(load<Floats>(row + 2 * pitch), load<Floats>(row + 3 * pitch));
    const Words first = transpose_quads(Words(shuffle<zipped_pair_lane<0>>(upper, lower)));
    if constexpr (kBits == 4) return {{first & 0x0F0F0F0F, first >> 4 & 0x0F0F0F0F}};
    return {{first, transpose_quads(Words(shuffle<zipped_pair_lane<1>>(upper, lower)))}};
  }

  PageCodes page;
};

/// Their sums take 24 registers.
inline constexpr int kDigitTileRows = 4;

/// c[rows, width] += a[rows, depth] * b[depth, width], where `b.at` gives Quads.
template <int kRows = kDigitTileRows, class Operand>
[[gnu::noinline]] void add_digit_gemm(Rows c, Rows a, const RoundedRow* rounded, Operand b, GemmSize size,
                                      Upcoming& shared) {
  constexpr int kVectors = 2;
  Upcoming upcoming = shared;  // A copy can live in registers.
  for (; size.rows >= kRows; size.rows -= kRows, a.data = a[kRows], c.data = c[kRows], rounded += kRows) {
    for (std::int64_t j = 0; j < size.width; j += kQuadColumns) {
      Ints sums[kRows * kDigits][kVectors];
      HALFBYTE_UNROLL
      for (int i = 0; i < kRows * kDigits; ++i)
        sums[i][0] = sums[i][1] = Ints{} + rounded[i / kDigits].starts[i % kDigits];
      for (std::int64_t quad = 0; 4 * quad < size.depth; ++quad) {
        upcoming.fetch(Operand::kStepLines);
        const Quads codes = b.at(quad, j);
        HALFBYTE_UNROLL
        for (int i = 0; i < kRows * kDigits; ++i) {
          const Words digits = Words{} + load<std::uint32_t>(a[i / kDigits] + 4 * quad + i % kDigits);
          sums[i][0] = dot_bytes(sums[i][0], codes.vectors[0], digits);
          sums[i][1] = dot_bytes(sums[i][1], codes.vectors[1], digits);
        }
      }
      HALFBYTE_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int r = i / kVectors;
        const std::int64_t v = i % kVectors;
        Floats sum = as_floats(sums[r * kDigits + 2][v]);
        sum = multiply_add(sum, broadcast(256), as_floats(sums[r * kDigits + 1][v]));
        sum = multiply_add(sum, broadcast(256), as_floats(sums[r * kDigits][v]));
        float* to = c[r] + j + v * kLanes;
        store(to, multiply_add(sum, broadcast(rounded[r].step), load<Floats>(to)));
      }
    }
  }
  shared = upcoming;
  if constexpr (kRows > 1) {
    if (size.rows > 0) add_digit_gemm<kRows - 1>(c, a, rounded, b, size, shared);
  }
}

/// The GEMMs of one tile of queries. float_codes.h says what each member does.
class IntegerCodeGemms {
 public:
  void prepare_query(int bits, int index, float* query, int width) {
    // Four bytes of 4-bit codes become their even channels, and then their odd ones.
    for (int i = 0; bits == 4 && i < width; i += 8) {
      const float* x = query + i;
      const float sorted[] = {x[0], x[2], x[4], x[6], x[1], x[3], x[5], x[7]};
      std::memcpy(query + i, sorted, sizeof sorted);
    }
    queries_[index].choose_step(query, width);
    queries_[index].round(query, width, bits);
  }

  template <int kBits>
  void add_scores(Rows scores, Rows queries, const PageCodes& keys, GemmSize size, float* memory,
                  Upcoming& upcoming) const {
    const Rows codes{memory, kPageTokens};
    transpose_key_codes(keys, size.width, upcoming, [codes](std::int64_t word, int token, Words words) {
      if constexpr (kBits == 8) return store(codes[word] + token, words);
      store(codes[2 * word] + token, words & 0x0F0F0F0F);
      store(codes[2 * word + 1] + token, words >> 4 & 0x0F0F0F0F);
    });
    size.depth = round_up(size.depth, 32 / kBits);
    add_digit_gemm(scores, queries, queries_, StagedQuads<kBits>{codes}, size, upcoming);
  }

  template <int kBits>
  void add_values(Rows outputs, Rows weights, const PageCodes& values, GemmSize size, float* memory,
                  Upcoming& upcoming) const {
    RoundedRow rounded[kMaxTileQueries];
    for (int q = 0; q < size.rows; ++q) rounded[q].choose_step(weights[q], kPageTokens);
    for (int q = 0; q < size.rows; ++q) rounded[q].round(weights[q], kPageTokens, kBits);

    const ValueQuads<kBits> quads{values};
    if (size.rows <= 2 * kDigitTileRows)
      return add_digit_gemm(outputs, weights, rounded, quads, size, upcoming);
    const Rows staged{memory, size.width};
    for (std::int64_t quad = 0; 4 * quad < size.depth; ++quad) {
      for (std::int64_t j = 0; j < size.width; j += kQuadColumns) {
        const Quads codes = quads.at(quad, j);
        store(staged[quad] + j, codes.vectors[0]);
        store(staged[quad] + j + kLanes, codes.vectors[1]);
      }
    }
    add_digit_gemm(outputs, weights, rounded, StagedQuads<kBits>{staged}, size, upcoming);
  }

  static constexpr int output_column(int bits, int channel) {
    const int within = channel % (2 * kLanes);
    return bits == 8 ? channel : channel - within + within % 2 * kLanes + within / 2;
  }

 private:
  RoundedRow queries_[kMaxTileQueries];
};

}  // namespace
}  // namespace halfbyte::cpu
