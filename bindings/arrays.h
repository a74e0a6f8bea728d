// Python arrays as tensor views.
#pragma once

#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "halfbyte/tensor.h"
#include "module.h"

namespace halfbyte::bindings {

/// Python passes a stream as the integer value of its handle.
inline Stream stream_of(std::uintptr_t handle) { return {reinterpret_cast<void*>(handle)}; }

enum class Access { read, write };

using Shape = std::span<const std::int64_t>;
using DTypes = std::span<const DType>;
using NamedObjects = nb::typed<nb::dict, nb::str, nb::object>;

inline constexpr std::array kAllDTypes{DType::float32, DType::float16, DType::bfloat16, DType::int8,
                                       DType::uint8,   DType::int16,   DType::int32,    DType::int64};
inline constexpr DTypes kFloats = DTypes(kAllDTypes).first(3);

/// A Python array, which it keeps alive. Nothing is copied.
///
/// Bind the parameter as `nb::handle` (with `"name"_a.none()` if it is optional), and make the Array before
/// releasing the GIL.
class Array {
 public:
  /// Takes a NumPy array (bfloat16 from ml_dtypes and read-only maps too), an object with `__dlpack__` or a
  /// DLPack capsule. None gives no tensor. Anything else is an ArgumentError that starts with `name`.
  Array(std::string_view name, nb::handle object, Access access = Access::read, DTypes allowed = kAllDTypes);

  Shape shape() const { return {owner_.shape_ptr(), owner_.ndim()}; }
  Device device() const { return device_; }

  /// Refuses an array of more axes than a view has, or of none.
  TensorView view() const;

  /// The array as a matrix whose rows are its last `row_axes` axes. It is no tensor unless those rows are
  /// contiguous, evenly spaced and apart.
  TensorView matrix(int row_axes) const;

 private:
  std::string name_;
  nb::ndarray<nb::ro> owner_;
  DType dtype_{};
  Device device_;
};

/// A DLPack array of contiguous `memory`, which it keeps alive.
nb::object export_array(std::shared_ptr<void> memory, DType dtype, Shape shape, Device device);

}  // namespace halfbyte::bindings
