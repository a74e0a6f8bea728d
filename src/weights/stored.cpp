#include "weights/stored.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "core/arithmetic.h"
#include "core/blame.h"
#include "core/floats.h"
#include "weights/find.h"
#include "weights/matrix.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace halfbyte::layouts {
namespace {

constexpr std::int64_t kMaxAxis = std::int64_t{1} << 32;

/// The table [N, groups()] of `value(n, j)`.
template <class T, class Value>
std::vector<T> make_table(const QuantizedMatrix& matrix, Value value) {
  const std::int64_t groups = matrix.groups();
  std::vector<T> table(matrix.out_features * groups);

  // Most sources run along the outputs, so each step takes a cache line of them.
  constexpr std::int64_t kStep = 32;
#pragma omp parallel for if (std::ssize(table) >= kParallelElements)
  for (std::int64_t first = 0; first < matrix.out_features; first += kStep) {
    const std::int64_t end = std::min(first + kStep, matrix.out_features);
    for (std::int64_t j = 0; j < groups; ++j) {
      for (std::int64_t n = first; n < end; ++n) table[n * groups + j] = value(n, j);
    }
  }
  return table;
}

}  // namespace

void check_form(std::string_view name, const TensorView& tensor, DTypes dtypes, Shape shape) {
  if (!tensor) fail<CheckpointError>(name, ": this tensor is missing");
  blame<CheckpointError>("", [&] {
    check_dtype(name, tensor, dtypes);
    check_shape(name, tensor, shape);
  });
  // An empty tensor can claim any length, and the callers multiply it by the fields in a word.
  if (std::ranges::max(tensor.shape) > kMaxAxis) {
    fail<CheckpointError>(name, ": no layer has a tensor of shape ", shape_text(tensor));
  }
}

void check_readable(std::string_view name, const TensorView& tensor) {
  check_device(name, tensor, Device::cpu());
  check_contiguous(name, tensor);
}

void check_stored(std::string_view name, const TensorView& tensor, DTypes dtypes, Shape shape) {
  check_form(name, tensor, dtypes, shape);
  check_readable(name, tensor);
}

void check_bits(int bits) {
  if (bits != 8 && (bits < 2 || bits > 4)) {
    fail<UnsupportedError>(bits, "-bit weights are not supported, only 2, 3, 4 and 8 bits");
  }
}

QuantizedMatrix empty_matrix(std::int64_t out_features, std::int64_t in_features, int bits,
                             std::int64_t group_size) {
  check_bits(bits);
  if (std::min(out_features, in_features) < 1 || std::max(out_features, in_features) > kMaxSize) {
    fail<CheckpointError>("expected 1 to ", kMaxSize, " outputs and inputs, found ", out_features, " and ",
                          in_features);
  }
  if (group_size < 1 && group_size != -1) {
    fail<CheckpointError>("group_size: expected -1 or at least 1, found ", group_size);
  }
  return {out_features, in_features, bits,
          group_size == -1 ? in_features : std::min(group_size, in_features)};
}

void reserve_codes(QuantizedMatrix& matrix, std::int64_t rows) {
  matrix.codes.reserve(rows * matrix.columns());
#ifdef __linux__
  constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;
  void* first_page = matrix.codes.data();
  std::size_t bytes = matrix.codes.capacity();
  if (std::align(kHugePageBytes, kHugePageBytes, first_page, bytes) != nullptr) {
    madvise(first_page, bytes - bytes % kHugePageBytes, MADV_HUGEPAGE);
  }
#endif
}

std::vector<std::int64_t> read_integers(std::string_view name, const TensorView& tensor, std::int64_t count) {
  check_stored(name, tensor, {DType::int32, DType::int64}, {count});
  const auto* narrow = static_cast<const std::int32_t*>(tensor.data);
  const auto* wide = static_cast<const std::int64_t*>(tensor.data);
  using Integers = std::vector<std::int64_t>;
  return tensor.dtype == DType::int32 ? Integers(narrow, narrow + count) : Integers(wide, wide + count);
}

TensorView transposed(TensorView matrix) {
  std::swap(matrix.shape[0], matrix.shape[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix;
}

std::vector<float> read_table(std::string_view name, const TensorView& table, const QuantizedMatrix& matrix) {
  std::vector<float> values = make_table<float>(matrix, [table](std::int64_t n, std::int64_t j) {
    return load_float(table.data, table.dtype, n * table.strides[0] + j * table.strides[1]);
  });
  if (const std::int64_t index = find_not_finite(values); index >= 0) {
    fail<CheckpointError>(name, ": expected finite values, found ",
                          std::isnan(values[index]) ? "NaN" : "infinity", " for output ",
                          index / matrix.groups(), ", group ", index % matrix.groups());
  }
  return values;
}

std::vector<std::uint8_t> zeros_by_output(std::span<const std::uint8_t> by_group,
                                          const QuantizedMatrix& matrix) {
  return make_table<std::uint8_t>(matrix,
                                  [by_group, outputs = matrix.out_features](std::int64_t n, std::int64_t j) {
                                    return by_group[j * outputs + n];
                                  });
}

bool all_equal(std::span<const std::uint8_t> values, int value) {
  return std::ranges::all_of(values, [value](std::uint8_t other) { return other == value; });
}

void drop_symmetric_zeros(QuantizedMatrix& matrix) {
  if (all_equal(matrix.zeros, 1 << (matrix.bits - 1))) matrix.zeros = std::vector<std::uint8_t>();
}

void sort_by_group(std::string_view name, std::span<const std::int64_t> group_of_input,
                   QuantizedMatrix& matrix) {
  const std::int64_t groups = matrix.groups();
  std::vector<std::vector<std::int32_t>> members(groups);
  bool in_order = true;
  for (std::int32_t input = 0; input < matrix.in_features; ++input) {
    const std::int64_t group = group_of_input[input];
    if (group < 0 || group >= groups) {
      fail<CheckpointError>(name, ": expected groups 0 to ", groups - 1, ", found ", group, " for input ",
                            input);
    }
    members[group].push_back(input);
    in_order = in_order && group == input / matrix.group_size;
  }
  if (in_order) return;

  std::vector<std::int64_t> sources;  // The stored group behind each new one.
  std::vector<std::int32_t>& order = matrix.input_order;
  for (std::int64_t group = 0; group < groups; ++group) {
    if (members[group].empty()) continue;
    order.resize(sources.size() * matrix.group_size, -1);
    order.insert(order.end(), members[group].begin(), members[group].end());
    sources.resize(matrix.groups(), group);
  }

  const auto follow = [&]<class T>(std::vector<T>& table) {
    if (table.empty()) return;
    table =
        make_table<T>(matrix, [&](std::int64_t n, std::int64_t j) { return table[n * groups + sources[j]]; });
  };
  follow(matrix.scales);
  follow(matrix.zeros);
}

}  // namespace halfbyte::layouts
