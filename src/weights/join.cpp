#include "weights/join.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "core/check.h"
#include "weights/slice.h"
#include "weights/stored.h"

namespace halfbyte::layouts {
namespace {

/// A matrix without rows, with room for those of `parts`.
QuantizedMatrix start_joining(std::span<const QuantizedMatrix* const> parts) {
  if (parts.empty()) fail("parts: expected at least one matrix, found none");
  const QuantizedMatrix& first = *parts.front();
  std::int64_t rows = 0;
  for (const QuantizedMatrix* part : parts) {
    if (!can_join(first, *part)) {
      fail("parts: expected the same inputs, bits, groups, input order and use of offsets in each matrix");
    }
    rows += part->out_features;
  }
  QuantizedMatrix joined = matrix_like(first);
  joined.out_features = 0;
  joined.input_order = first.input_order;
  if (!first.codes.empty()) reserve_codes(joined, rows);
  joined.scales.reserve(rows * joined.groups());
  return joined;
}

void append_row(QuantizedMatrix& joined, const QuantizedMatrix& part, std::int64_t row) {
  const auto append = [row]<class T>(std::vector<T>& to, const std::vector<T>& from, std::int64_t width) {
    if (!from.empty()) to.insert(to.end(), from.begin() + row * width, from.begin() + (row + 1) * width);
  };
  const std::int64_t groups = joined.groups();
  append(joined.codes, part.codes, joined.columns());
  append(joined.scales, part.scales, groups);
  append(joined.offsets, part.offsets, groups);

  if (joined.float_codes) joined.channel_scales.push_back(part.channel_scale(row));

  // Once any row has zeros, the symmetric rows before and after it spell theirs out.
  const auto middle = static_cast<std::uint8_t>(1 << (joined.bits - 1));
  if (!part.zeros.empty()) joined.zeros.resize(joined.out_features * groups, middle);
  append(joined.zeros, part.zeros, groups);
  ++joined.out_features;
  if (!joined.zeros.empty()) joined.zeros.resize(joined.out_features * groups, middle);
}

}  // namespace

bool can_join(const QuantizedMatrix& first, const QuantizedMatrix& second) {
  return first.in_features == second.in_features && first.bits == second.bits &&
         first.float_codes == second.float_codes && first.group_size == second.group_size &&
         first.input_order == second.input_order && first.offsets.empty() == second.offsets.empty() &&
         first.int8_inputs == second.int8_inputs && first.fp8_inputs == second.fp8_inputs;
}

QuantizedMatrix stack_rows(std::span<const QuantizedMatrix* const> parts) {
  QuantizedMatrix joined = start_joining(parts);
  for (const QuantizedMatrix* part : parts) {
    for (std::int64_t row = 0; row < part->out_features; ++row) append_row(joined, *part, row);
  }
  return joined;
}

QuantizedMatrix interleave_rows(const QuantizedMatrix& even, const QuantizedMatrix& odd) {
  if (even.out_features != odd.out_features) {
    fail("odd: expected ", even.out_features, " rows, found ", odd.out_features);
  }
  QuantizedMatrix joined = start_joining(std::array{&even, &odd});
  for (std::int64_t row = 0; row < even.out_features; ++row) {
    append_row(joined, even, row);
    append_row(joined, odd, row);
  }
  return joined;
}

DenseWeight join_dense(std::span<const TensorView> parts, bool interleaved) {
  const TensorView& first = parts.front();
  std::int64_t rows = 0;
  for (const TensorView& part : parts) rows += part.shape[0];
  const std::size_t row_bytes = first.shape[1] * size_of(first.dtype);
  const auto memory = std::make_shared<std::vector<std::byte>>(rows * row_bytes);
  const std::size_t stride = interleaved ? parts.size() : 1;
  for (std::size_t start = 0; const TensorView& part : parts) {
    for (std::int64_t row = 0; row < part.shape[0]; ++row)
      std::memcpy(memory->data() + (start + row * stride) * row_bytes, part.slice(0, row, 1).data, row_bytes);
    start += interleaved ? 1 : part.shape[0];
  }
  return {{memory->data(), first.dtype, {rows, first.shape[1]}}, memory};
}

}  // namespace halfbyte::layouts
