// Building and throwing errors.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <sstream>
#include <string>
#include <string_view>

#include "halfbyte/error.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class E = ArgumentError, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw E(concat(parts...));
}

/// Such as "[4, 128]".
std::string shape_text(const TensorView& tensor);

/// Stands for any size in `check_shape`.
inline constexpr std::int64_t kAnySize = -1;

// Each throws an ArgumentError of the form "<name>: expected ..., found ...".
void check_shape(std::string_view name, const TensorView& tensor, std::initializer_list<std::int64_t> shape);
void check_dtype(std::string_view name, const TensorView& tensor, std::initializer_list<DType> allowed);
void check_device(std::string_view name, const TensorView& tensor, Device device);
void check_contiguous(std::string_view name, const TensorView& tensor);

}  // namespace halfbyte
