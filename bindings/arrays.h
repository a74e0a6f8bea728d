// Python arrays as tensor views.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include "halfbyte/tensor.h"
#include "module.h"

namespace halfbyte::bindings {

/// Python passes a stream as the integer value of its handle.
inline Stream stream_of(std::uintptr_t handle) { return {reinterpret_cast<void*>(handle)}; }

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

/// [..., K] as [M, K], without a copy. Only a matrix may have gaps between its rows.
TensorView as_rows(std::string_view name, const TensorView& view);

/// Points a contiguous view at new memory on its device, and returns that memory.
std::shared_ptr<void> allocate_for(TensorView& view);

/// A DLPack array of a contiguous view, which keeps `memory` alive.
nb::object export_array(const TensorView& view, std::shared_ptr<void> memory);

}  // namespace halfbyte::bindings
