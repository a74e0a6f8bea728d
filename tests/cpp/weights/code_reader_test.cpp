// Codes that are read a few rows at a time, from any row on.
#include "weights/code_reader.h"

#include <gtest/gtest.h>

#include <array>

#include "bench/native/random_weights.h"
#include "weights/join.h"
#include "weights/parsed.h"
#include "weights/slice.h"
#include "weights/writers.h"

namespace halfbyte::layouts {
namespace {

void expect_codes(const CodeReader& reader, const QuantizedMatrix& matrix) {
  QuantizedMatrix tables = matrix;
  tables.codes.clear();
  for (const std::int64_t first : {0, 1, 7, 131}) {
    for (const std::int64_t count :
         {std::int64_t{1}, std::int64_t{2}, std::int64_t{9}, matrix.out_features - first}) {
      EXPECT_EQ(read_outputs(tables, reader, {first, count}).codes, slice_outputs(matrix, first, count).codes)
          << count << " rows from " << first;
    }
  }
}

QuantizedMatrix random_matrix(std::int64_t rows, std::uint64_t seed) {
  return reference::random_matrix({rows, 64, Element::int4, 32, ZeroKind::integer}, seed);
}

CodeReader reader_of(QuantizedMatrix matrix) { return take_codes(matrix); }

TEST(CodeReader, StartsWithinAWordOfAwq) {
  const QuantizedMatrix matrix = random_matrix(272, 1);
  WrittenLayer layer = write_awq(matrix);
  const AwqTensors tensors{layer["qweight"].view, layer["qzeros"].view, layer["scales"].view, 32};
  expect_codes(code_reader(parse(tensors)), matrix);
}

TEST(CodeReader, JoinsAndSlicesAsMatricesDo) {
  const QuantizedMatrix first = random_matrix(135, 1);
  const QuantizedMatrix second = random_matrix(135, 2);
  const QuantizedMatrix stacked = stack_rows(std::array{&first, &second});
  expect_codes(stacked_codes(reader_of(first), 135, reader_of(second)), stacked);
  expect_codes(interleaved_codes(reader_of(first), reader_of(second)), interleave_rows(first, second));
  expect_codes(sliced_codes(reader_of(stacked), 3), slice_outputs(stacked, 3, 200));
}

}  // namespace
}  // namespace halfbyte::layouts
