#include "weights/slice.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "core/check.h"

namespace halfbyte::layouts {
namespace {

using Columns = std::vector<std::int64_t>;

void check_slice(const char* name, std::int64_t first, std::int64_t count, std::int64_t size) {
  if (first < 0 || count < 1 || first > size - count) {
    fail(name, ": expected a range within 0 to ", size, ", found ", count, " from ", first);
  }
}

std::int64_t input_of(const QuantizedMatrix& matrix, std::int64_t column) {
  return matrix.input_order.empty() ? column : matrix.input_order[column];
}

/// The group size that stores these remains of groups in the least memory.
std::int64_t piece_size(const std::vector<Columns>& remains, std::int64_t group_size) {
  const auto whole = [&](const Columns& columns) { return std::ssize(columns) == group_size; };
  if (remains.size() == 1) return std::ssize(remains.front());
  if (std::all_of(remains.begin(), remains.end() - 1, whole)) return group_size;

  constexpr std::int64_t kCodesPerScale = 8;  // What a scale and a zero take, in 4-bit codes.
  constexpr std::array<std::int64_t, 3> kSizes{128, 64, 32};
  return std::ranges::min(kSizes, {}, [&](std::int64_t size) {
    std::int64_t pieces = 0;
    for (const Columns& columns : remains) pieces += ceil_div(std::ssize(columns), size);
    return pieces * (size + kCodesPerScale);
  });
}

/// Of each row of a table, the entries `picked`. An index of -1 gives 0.
template <class T>
std::vector<T> pick(const std::vector<T>& table, std::int64_t width, std::span<const std::int64_t> picked) {
  std::vector<T> result(table.size() / width * picked.size());
  auto next = result.begin();
  for (auto row = table.begin(); row != table.end(); row += width) {
    for (const std::int64_t index : picked) *next++ = index < 0 ? T{} : row[index];
  }
  return result;
}

}  // namespace

QuantizedMatrix matrix_like(const QuantizedMatrix& matrix) {
  return {.out_features = matrix.out_features,
          .in_features = matrix.in_features,
          .bits = matrix.bits,
          .group_size = matrix.group_size,
          .int8_inputs = matrix.int8_inputs,
          .float_codes = matrix.float_codes,
          .fp8_inputs = matrix.fp8_inputs};
}

QuantizedMatrix slice_outputs(const QuantizedMatrix& matrix, std::int64_t first, std::int64_t count) {
  check_slice("outputs", first, count, matrix.out_features);
  const auto rows = [&]<class T>(const std::vector<T>& table) {
    const std::int64_t width = std::ssize(table) / matrix.out_features;
    return std::vector<T>(table.begin() + first * width, table.begin() + (first + count) * width);
  };
  QuantizedMatrix part = matrix_like(matrix);
  part.out_features = count;
  part.codes = rows(matrix.codes);
  part.scales = rows(matrix.scales);
  part.zeros = rows(matrix.zeros);
  part.offsets = rows(matrix.offsets);
  part.channel_scales = rows(matrix.channel_scales);
  part.input_order = matrix.input_order;
  return part;
}

QuantizedMatrix slice_inputs(const QuantizedMatrix& matrix, std::int64_t first, std::int64_t count) {
  check_slice("inputs", first, count, matrix.in_features);
  std::vector<Columns> remains(matrix.groups());
  for (std::int64_t column = 0; column < matrix.columns(); ++column) {
    const std::int64_t input = input_of(matrix, column);
    if (input >= first && input < first + count) remains[column / matrix.group_size].push_back(column);
  }
  std::erase_if(remains, [](const Columns& columns) { return columns.empty(); });

  QuantizedMatrix part = matrix_like(matrix);
  part.in_features = count;
  part.channel_scales = matrix.channel_scales;
  part.group_size = piece_size(remains, matrix.group_size);
  Columns columns;
  std::vector<std::int64_t> groups;
  for (const Columns& remain : remains) {
    columns.resize(groups.size() * part.group_size, -1);
    columns.insert(columns.end(), remain.begin(), remain.end());
    groups.resize(ceil_div(std::ssize(columns), part.group_size), remain.front() / matrix.group_size);
  }

  for (const std::int64_t column : columns) {
    part.input_order.push_back(column < 0 ? -1 : static_cast<std::int32_t>(input_of(matrix, column) - first));
  }
  if (std::ssize(columns) == count && std::ranges::is_sorted(part.input_order)) part.input_order.clear();
  part.codes = pick(matrix.codes, matrix.columns(), columns);
  part.scales = pick(matrix.scales, matrix.groups(), groups);
  part.zeros = pick(matrix.zeros, matrix.groups(), groups);
  part.offsets = pick(matrix.offsets, matrix.groups(), groups);
  return part;
}

}  // namespace halfbyte::layouts
