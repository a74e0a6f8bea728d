#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "halfbyte/device.h"

namespace halfbyte {

enum class DType { float32, float16, bfloat16, int8, uint8, int16, int32, int64 };

/// The name that NumPy and PyTorch use, such as "bfloat16".
std::string to_string(DType dtype);

/// Bytes per element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::int8:
    case DType::uint8:
      return 1;
    case DType::float16:
    case DType::bfloat16:
    case DType::int16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::int64:
      return 8;
  }
  return 0;
}

/// Memory that somebody else owns, with a type and a shape. A default-constructed view means "no tensor".
/// Operators write only to the views that they document as outputs.
struct TensorView {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};  ///< In elements.

  TensorView() = default;

  /// A contiguous row-major view.
  TensorView(const void* data, DType dtype, std::span<const std::int64_t> shape, Device device = {});
  TensorView(const void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device = {})
      : TensorView(data, dtype, std::span(shape.begin(), shape.size()), device) {}

  explicit operator bool() const { return rank > 0; }

  std::int64_t elements() const;
  bool is_contiguous() const;

  /// `count` indices along `axis`, from `first`.
  TensorView slice(int axis, std::int64_t first, std::int64_t count) const;
};

}  // namespace halfbyte
