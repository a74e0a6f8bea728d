// Small unsigned fields in packed words.
//
// A bit stream joins words, first word lowest. On a little-endian machine that is just their bytes in order,
// whatever the width of a word.
#pragma once

#include <bit>
#include <cstdint>

#include "halfbyte/tensor.h"

namespace halfbyte::layouts {

static_assert(std::endian::native == std::endian::little);

/// Bytes that are written one row after another, `pitch` apart.
struct ByteRows {
  std::uint8_t* data = nullptr;
  std::int64_t pitch = 0;

  std::uint8_t* operator[](std::int64_t row) const { return data + row * pitch; }
};

/// `count` of a matrix's rows or columns, from `first`.
struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// The first `count` fields of a bit stream, at 2, 3, 4 or 8 bits.
void read_fields(const void* stream, int bits, std::int64_t count, std::uint8_t* fields);

/// The first `count` fields of the bit streams that run along some rows of a contiguous matrix of words.
void read_rows(const TensorView& words, Range rows, int bits, std::int64_t count, ByteRows fields);

/// The same for the streams that run down some columns: each column becomes a row of `fields`.
void read_columns(const TensorView& words, Range columns, int bits, std::int64_t count, ByteRows fields);

/// Writes `count` fields as a bit stream, to int32 words that are `stride` apart. Spare bits are 0.
void write_fields(const std::uint8_t* fields, int bits, std::int64_t count, std::uint32_t* words,
                  std::int64_t stride = 1);

}  // namespace halfbyte::layouts
