#include "weights/fields.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "core/arithmetic.h"

namespace halfbyte::layouts {
namespace {

template <int kBits>
void read_fields_of(const std::uint8_t* __restrict stream, std::int64_t count,
                    std::uint8_t* __restrict fields) {
  // A run is the fewest whole bytes that hold whole fields.
  constexpr int kRunBytes = std::lcm(kBits, 8) / 8;
  constexpr int kRunFields = kRunBytes * 8 / kBits;
  const auto read_run = [&](std::int64_t run, int run_bytes, int run_fields) {
    std::uint32_t value = 0;
    for (int i = 0; i < run_bytes; ++i) value |= std::uint32_t{stream[run * kRunBytes + i]} << (8 * i);
    for (int i = 0; i < run_fields; ++i) {
      fields[run * kRunFields + i] = (value >> (kBits * i)) & ((1U << kBits) - 1);
    }
  };
  const std::int64_t runs = count / kRunFields;
#pragma omp simd
  for (std::int64_t run = 0; run < runs; ++run) read_run(run, kRunBytes, kRunFields);
  const int rest = static_cast<int>(count % kRunFields);
  read_run(runs, ceil_div(rest * kBits, 8), rest);
}

/// Transposes whole words, a tile that fits the L1 cache at a time, and only then takes them apart.
template <class Word>
void read_columns_of(const TensorView& words, Range columns, int bits, std::int64_t count, ByteRows fields) {
  constexpr std::int64_t kTileColumns = 64;
  constexpr std::int64_t kTileBytes = 192;  // Whole words, and whole fields at every width.
  constexpr std::int64_t kTileWords = kTileBytes / sizeof(Word);
  const std::int64_t tile_fields = kTileBytes * 8 / bits;
  std::array<std::array<Word, kTileWords>, kTileColumns> tile;

  for (std::int64_t field = 0; field < count; field += tile_fields) {
    const std::int64_t field_count = std::min(tile_fields, count - field);
    const std::int64_t word_count = ceil_div(field_count * bits, std::int64_t{8 * sizeof(Word)});
    const Word* source = static_cast<const Word*>(words.data) +
                         field / tile_fields * kTileWords * words.shape[1] + columns.first;
    for (std::int64_t column = 0; column < columns.count; column += kTileColumns) {
      const std::int64_t width = std::min(kTileColumns, columns.count - column);
      for (std::int64_t i = 0; i < word_count; ++i) {
        for (std::int64_t j = 0; j < width; ++j) tile[j][i] = source[i * words.shape[1] + column + j];
      }
      for (std::int64_t j = 0; j < width; ++j) {
        read_fields(tile[j].data(), bits, field_count, fields[column + j] + field);
      }
    }
  }
}

}  // namespace

void read_fields(const void* stream, int bits, std::int64_t count, std::uint8_t* fields) {
  const auto* bytes = static_cast<const std::uint8_t*>(stream);
  if (bits == 2) read_fields_of<2>(bytes, count, fields);
  if (bits == 3) read_fields_of<3>(bytes, count, fields);
  if (bits == 4) read_fields_of<4>(bytes, count, fields);
  if (bits == 8) std::memcpy(fields, bytes, count);
}

void read_rows(const TensorView& words, Range rows, int bits, std::int64_t count, ByteRows fields) {
  const std::int64_t row_bytes = words.shape[1] * size_of(words.dtype);
  for (std::int64_t i = 0; i < rows.count; ++i) {
    read_fields(static_cast<const std::uint8_t*>(words.data) + (rows.first + i) * row_bytes, bits, count,
                fields[i]);
  }
}

void read_columns(const TensorView& words, Range columns, int bits, std::int64_t count, ByteRows fields) {
  const int word_bytes = size_of(words.dtype);
  if (word_bytes == 1) read_columns_of<std::uint8_t>(words, columns, bits, count, fields);
  if (word_bytes == 2) read_columns_of<std::uint16_t>(words, columns, bits, count, fields);
  if (word_bytes == 4) read_columns_of<std::uint32_t>(words, columns, bits, count, fields);
  if (word_bytes == 8) read_columns_of<std::uint64_t>(words, columns, bits, count, fields);
}

void write_fields(const std::uint8_t* fields, int bits, std::int64_t count, std::uint32_t* words,
                  std::int64_t stride) {
  std::uint64_t pending = 0;
  int pending_bits = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    pending |= std::uint64_t{fields[i]} << pending_bits;
    pending_bits += bits;
    if (pending_bits < 32) continue;
    *words = static_cast<std::uint32_t>(pending);
    words += stride;
    pending >>= 32;
    pending_bits -= 32;
  }
  if (pending_bits > 0) *words = static_cast<std::uint32_t>(pending);
}

}  // namespace halfbyte::layouts
