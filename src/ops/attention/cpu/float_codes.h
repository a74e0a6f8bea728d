// GEMMs with quantized pages in float32, from operands that unpack code - 2^(bits-1) in registers.
#pragma once

#include "ops/attention/cpu/small_gemm.h"

namespace halfbyte::cpu {
namespace {

/// The rows whose sums leave enough registers for unpacking.
inline constexpr int kCodeTileRows = 4;

/// Field `index` of each lane, less 2^(kBits-1).
template <int kBits>
HALFBYTE_INLINE Floats code_field(Words words, int index) {
  const Words twos_complement = words ^ (kBits == 8 ? 0x80808080U : 0x88888888U);
  return as_floats(Ints(twos_complement << (32 - kBits * (index + 1))) >> (32 - kBits));
}

/// [head_size, kPageTokens], from the words of `transpose_key_codes`.
template <int kBits>
struct KeyCodes {
  static constexpr int kStepRows = 32 / kBits;
  static constexpr int kStepLines = 1;

  HALFBYTE_INLINE Floats at(std::int64_t step, int row, std::int64_t chunk, int vector) const {
    return code_field<kBits>(load<Words>(words[step] + chunk + std::int64_t{vector} * kLanes), row);
  }

  Rows words;
};

/// [kPageTokens, head_size], read from the page itself. Lanes take 16 bits of codes each, which leaves the
/// channels in the order of `column`.
template <int kBits>
class ValueCodes {
 public:
  static constexpr int kStepRows = 1;
  static constexpr int kStepLines = 1;

  explicit ValueCodes(const PageCodes& page) : page_(page) {}

  HALFBYTE_INLINE Floats at(std::int64_t step, int /*row*/, std::int64_t chunk, int vector) const {
    const auto first = static_cast<std::uint64_t>(chunk) / kLanes;
    const std::uint8_t* codes =
        page_.codes + step * page_.row_bytes + (first / kFields + vector / kFields) * sizeof(Halves);
    Words words = widen(load<Halves>(codes));
    if constexpr (kFields > kChunkVectors) words >>= first % kFields * kBits;
    return code_field<kBits>(words, vector % kFields);
  }

  static constexpr int column(int channel) {
    const int within = channel % (kFields * kLanes);
    return channel - within + within % kFields * kLanes + within / kFields;
  }

 private:
  static constexpr int kFields = 16 / kBits;

  PageCodes page_;
};

/// Few rows multiply the codes as they are unpacked. For more it pays to write them out as floats, to
/// `memory`. Both ways give the same bits.
template <class Codes>
HALFBYTE_INLINE void add_code_gemm(Rows c, Rows a, const Codes& codes, const GemmSize& size, Rows memory,
                                   Upcoming& upcoming) {
  if (size.rows <= 2 * kCodeTileRows) return add_gemm<kCodeTileRows>(c, a, codes, size, upcoming);
  for (int step = 0; step * Codes::kStepRows < size.depth; ++step) {
    for (std::int64_t j = 0; j < size.width; j += kChunkFloats) {
      HALFBYTE_UNROLL
      for (int i = 0; i < Codes::kStepRows * kChunkVectors; ++i) {
        const int row = i / kChunkVectors;
        const int v = i % kChunkVectors;
        store(memory[step * Codes::kStepRows + row] + j + std::int64_t{v} * kLanes,
              codes.at(step, row, j, v));
      }
    }
  }
  add_gemm(c, a, memory, size, upcoming);
}

/// The GEMMs of one tile of queries with the codes alone. The caller applies the scales. `memory` holds a
/// page as floats, and a quarter more.
class FloatCodeGemms {
 public:
  /// Readies row `index` of the queries for keys of `bits`, in place.
  void prepare_query(int /*bits*/, int /*index*/, float* /*query*/, int /*width*/) {}

  template <int kBits>
  void add_scores(Rows scores, Rows queries, const PageCodes& keys, GemmSize size, float* memory,
                  Upcoming& upcoming) const {
    const Rows staged{memory, kPageTokens};
    const Rows words{staged[queries.stride], kPageTokens};
    transpose_key_codes(keys, size.width, upcoming, [words](std::int64_t word, int token, Words codes) {
      store(words[word] + token, codes);
    });
    add_code_gemm(scores, queries, KeyCodes<kBits>{words}, size, staged, upcoming);
  }

  /// It may use up the weights, which are 0 from `size.depth` on.
  template <int kBits>
  void add_values(Rows outputs, Rows weights, const PageCodes& values, GemmSize size, float* memory,
                  Upcoming& upcoming) const {
    add_code_gemm(outputs, weights, ValueCodes<kBits>(values), size, {memory, size.width}, upcoming);
  }

  /// Where `add_values` puts a channel.
  static constexpr int output_column(int bits, int channel) {
    return bits == 4 ? ValueCodes<4>::column(channel) : ValueCodes<8>::column(channel);
  }
};

}  // namespace
}  // namespace halfbyte::cpu
