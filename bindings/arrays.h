// Python arrays as tensor views.
#pragma once

#include <nanobind/ndarray.h>

#include <memory>
#include <string_view>

#include "halfbyte/tensor.h"
#include "module.h"

namespace halfbyte::bindings {

enum class Access { read, write };

/// A view of a Python array, which it keeps alive. Nothing is copied.
///
/// Bind the parameter as `nb::handle` (with `"name"_a.none()` if it is optional), and make the Array before
/// releasing the GIL.
class Array {
 public:
  /// Takes a NumPy array (bfloat16 from ml_dtypes and read-only maps too), an object with `__dlpack__` or a
  /// DLPack capsule. None gives no tensor. Anything else is an ArgumentError that starts with `name`.
  Array(std::string_view name, nb::handle object, Access access = Access::read);

  const TensorView& view() const { return view_; }

 private:
  nb::ndarray<nb::ro> owner_;
  TensorView view_;
};

/// A DLPack array of a contiguous view, which keeps `memory` alive.
nb::object export_array(const TensorView& view, std::shared_ptr<void> memory);

}  // namespace halfbyte::bindings
