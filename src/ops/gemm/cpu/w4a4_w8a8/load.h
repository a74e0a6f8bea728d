// Codes and floats into the chunks of a slab.
#pragma once

#include "ops/act_quant/cpu/quantize.h"

namespace halfbyte::cpu {
namespace {

using SignedBytes = std::int8_t __attribute__((vector_size(sizeof(Words))));

/// E2M1 numbers are multiplied as the integers that are twice as large.
constexpr float step_of(CodeType type) { return type == CodeType::e2m1 ? 0.5F : 1; }

/// What is added to those integers, in weights, to make them unsigned.
constexpr int weight_bias(CodeType type) { return type == CodeType::e2m1 ? 12 : 1 << (bits_of(type) - 1); }

/// The integers of E2M1 codes.
HALFBYTE_INLINE SignedBytes doubled_e2m1(SignedBytes codes) {
  const SignedBytes index = codes & 7;
  const SignedBytes magnitude = index + ((index > 4) & (index - 4)) + ((index == 7) & 2);
  return codes > 7 ? -magnitude : magnitude;
}

inline void set_corrections(RowChunk& chunk, int columns, int block_columns, CodeType weights) {
  for (int first = 0, block = 0; first < columns; first += block_columns, ++block) {
    int sum = 0;
    for (int k = first; k < first + block_columns; k += 16) {
      for (int i = 0; i < 16; ++i) sum += chunk.bytes[k + i];
    }
    chunk.corrections[block] = -weight_bias(weights) * sum;
  }
}

/// `columns` is even.
inline void unpack_nibbles(CodeType type, const std::uint8_t* codes, int columns, std::int8_t* to) {
  for (int i = 0; i < columns / 2; ++i) {
    to[2 * i] = static_cast<std::int8_t>(codes[i] & 15);
    to[2 * i + 1] = static_cast<std::int8_t>(codes[i] >> 4);
  }
  for (int k = 0; type != CodeType::uint4 && k < columns; k += sizeof(SignedBytes)) {
    const auto nibbles = load<SignedBytes>(to + k);
    store(to + k, type == CodeType::e2m1 ? doubled_e2m1(nibbles) : (nibbles ^ 8) - 8);
  }
}

inline void load_low_rank(const LinearFormat& format, const GemmCall& call, const TensorView& low_rank,
                          const Slab& slab, int first) {
  if (!low_rank) return;
  RowChunk* chunks = slab.chunks + ChunkLayout(format).residual_chunks * slab.rows + first;
  for (std::int64_t m = 0; m < low_rank.shape[0]; ++m) {
    const float* values = static_cast<const float*>(low_rank.data) + m * format.rank;
    for (std::int64_t r = 0; r < round_up(format.rank, LowRank::kRanksPerScale); ++r) {
      const float scale = call.rank_scales.empty() ? 1 : call.rank_scales[r / LowRank::kRanksPerScale];
      chunks[r / RowChunk::kFloats * slab.rows + m].floats[r % RowChunk::kFloats] =
          r < format.rank ? values[r] * scale : 0;
    }
  }
}

inline void load_codes(const LinearFormat& format, const GemmCall& call, const ActivationCodes& codes,
                       const Slab& slab, int first) {
  const ChunkLayout layout(format);
  const CodeType type = codes.type;
  const std::int64_t row_bytes = codes.codes.shape[1];
  const std::int64_t stored = row_bytes * 8 / bits_of(type);
  for (int m = 0; m < codes.codes.shape[0]; ++m) {
    const std::uint8_t* bytes = static_cast<const std::uint8_t*>(codes.codes.data) + m * row_bytes;
    const float* scales = static_cast<const float*>(codes.scales.data) + m * codes.scales.shape[1];
    slab.row_scales[first + m] = bits_of(type) == 8 ? *scales : 1;
    RowChunk* chunk = slab.chunks + first + m;
    for (std::int64_t k = 0; k < stored; k += layout.columns, chunk += slab.rows) {
      const auto columns = static_cast<int>(std::min<std::int64_t>(layout.columns, stored - k));
      if (columns < layout.columns) std::memset(chunk, 0, sizeof *chunk);
      if (type == CodeType::e4m3) {
        for (int i = 0; i < columns; ++i) chunk->floats[i] = from_e4m3(bytes[k + i]);
        continue;
      }
      if (type == CodeType::int8) {
        std::memcpy(chunk->bytes, bytes + k, columns);
      } else {
        unpack_nibbles(type, bytes + k / 2, columns, chunk->bytes);
        for (int block = 0; block < columns / layout.block_columns; ++block)
          chunk->scales[block] = *scales++ * step_of(type);
      }
      set_corrections(*chunk, layout.columns, layout.block_columns, format.weight_type());
    }
  }
  load_low_rank(format, call, codes.low_rank, slab, first);
}

inline void load_rows(const LinearFormat& format, const GemmCall& call, const RowBatch& batch,
                      const Slab& slab, int first, float* scratch) {
  const ChunkLayout layout(format);
  const BatchRows rows = read_batch(batch, scratch);
  for (int m = 0; m < rows.count; ++m) {
    slab.row_scales[first + m] = 1;
    RowChunk* chunk = slab.chunks + first + m;
    for (std::int64_t k = 0; k < rows.padded; k += layout.columns, chunk += slab.rows) {
      const auto columns = static_cast<int>(std::min<std::int64_t>(layout.columns, rows.padded - k));
      if (layout.floats) {
        std::memcpy(chunk->floats, rows[m] + k, columns * sizeof(float));
        continue;
      }
      for (int i = 0, block = 0; i < columns; i += layout.block_columns, ++block) {
        chunk->scales[block] = quantize_group<CodeType::int8>(rows[m] + k + i, layout.block_columns,
                                                              batch.quantizer, chunk->bytes + i);
      }
      set_corrections(*chunk, columns, layout.block_columns, format.weight_type());
    }
  }
  load_low_rank(format, call, batch.out.low_rank, slab, first);
}

}  // namespace
}  // namespace halfbyte::cpu
