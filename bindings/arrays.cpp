#include "arrays.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/floats.h"

namespace halfbyte::bindings {
namespace {

using Code = nb::dlpack::dtype_code;

nb::dlpack::dtype dlpack_type(DType dtype) {
  Code code = is_float(dtype) ? Code::Float : Code::Int;
  if (dtype == DType::bfloat16) code = Code::Bfloat;
  if (dtype == DType::uint8) code = Code::UInt;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

/// Such as "list" or "an array of float64".
std::string describe(nb::handle object) {
  if (nb::hasattr(object, "dtype")) return "an array of " + text_of(object.attr("dtype"));
  return text_of(object.type().attr("__name__"));
}

/// NumPy exports this type neither as a buffer nor through DLPack.
bool is_numpy_bfloat16(nb::handle object) {
  if (PyCapsule_CheckExact(object.ptr())) return false;
  const nb::object dtype = nb::getattr(object, "dtype", nb::none());
  // NumPy's own types, which are the usual case, are told apart by one number.
  constexpr int kFirstUserType = 256;
  if (nb::cast<int>(nb::getattr(dtype, "num", nb::int_(0))) < kFirstUserType) return false;
  return text_of(dtype.attr("type").attr("__name__")) == "bfloat16" &&
         nb::hasattr(object, "__array_struct__") && nb::cast<bool>(dtype.attr("isnative"));
}

DType dtype_of(std::string_view name, nb::dlpack::dtype found, DTypes allowed) {
  if (const auto dtype = std::ranges::find(allowed, found, dlpack_type); dtype != allowed.end())
    return *dtype;
  std::string names;
  for (const DType dtype : allowed) names += concat(names.empty() ? "" : " or ", to_string(dtype));
  constexpr std::array kCodeNames{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  fail(name, ": expected ", names, ", found ",
       found.code < kCodeNames.size() ? kCodeNames[found.code] : "float", int{found.bits});
}

Device device_of(std::string_view name, const nb::ndarray<nb::ro>& array) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return Device::cpu();
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return Device::cuda(array.device_id());
    default:
      fail(name, ": expected an array on the CPU or a CUDA device, found DLPack device type ",
           array.device_type());
  }
}

template <class... Traits>
nb::ndarray<nb::ro> import_array(nb::handle object) {
  nb::ndarray<Traits...> array;
  return nb::try_cast(object, array, /*convert=*/false) ? nb::ndarray<nb::ro>(array) : nb::ndarray<nb::ro>();
}

}  // namespace

Array::Array(std::string_view name, nb::handle object, Access access, DTypes allowed) : name_(name) {
  if (object.is_none()) return;
  const bool bfloat16 = is_numpy_bfloat16(object);
  const nb::object source = bfloat16 ? object.attr("view")("int16") : nb::borrow(object);
  owner_ = access == Access::write ? import_array<>(source) : import_array<nb::ro>(source);
  if (!owner_.is_valid()) {
    fail(name, ": expected a ", access == Access::write ? "writable " : "", "NumPy or DLPack array, found ",
         describe(object));
  }
  dtype_ = dtype_of(name, bfloat16 ? dlpack_type(DType::bfloat16) : owner_.dtype(), allowed);
  device_ = device_of(name, owner_);
  if (reinterpret_cast<std::uintptr_t>(owner_.data()) % size_of(dtype_) != 0) {
    fail(name, ": expected an address that is a multiple of ", size_of(dtype_), ", found ", owner_.data());
  }
}

TensorView Array::view() const {
  if (!owner_.is_valid()) return {};
  if (owner_.ndim() < 1 || owner_.ndim() > TensorView::kMaxRank) {
    fail(name_, ": expected 1 to ", TensorView::kMaxRank, " axes, found ", owner_.ndim());
  }
  TensorView view(owner_.data(), dtype_, shape(), device_);
  // Frameworks put anything in the strides that address nothing, so those keep their row-major values.
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] > 1 && view.elements() > 0) view.strides[axis] = owner_.stride(axis);
  }
  return view;
}

TensorView Array::matrix(int row_axes) const {
  const Shape sizes = shape();
  const int axes = static_cast<int>(sizes.size());
  std::int64_t rows = 1;
  std::int64_t width = 1;
  for (int axis = 0; axis < axes; ++axis) (axis < axes - row_axes ? rows : width) *= sizes[axis];
  TensorView matrix(owner_.data(), dtype_, {rows, width}, device_);
  if (matrix.elements() == 0) return matrix;

  // Each stride follows from the one after it, except that from a row to the next, which may leave a gap.
  std::int64_t stride = 1;
  bool within_row = true;
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (sizes[axis] == 1) continue;
    if (within_row && axis < axes - row_axes) {
      within_row = false;
      stride = matrix.strides[0] = std::max(owner_.stride(axis), width);
    }
    if (owner_.stride(axis) != stride) return {};
    stride *= sizes[axis];
  }
  return matrix;
}

nb::object export_array(std::shared_ptr<void> memory, DType dtype, Shape shape, Device device) {
  using Memory = std::shared_ptr<void>;
  void* data = memory.get();
  const nb::capsule owner(new Memory(std::move(memory)),
                          [](void* held) noexcept { delete static_cast<Memory*>(held); });
  const int device_type = device.kind == DeviceKind::cuda ? nb::device::cuda::value : nb::device::cpu::value;
  const std::vector<std::size_t> sizes(shape.begin(), shape.end());
  return nb::cast(nb::ndarray<nb::array_api>(data, sizes.size(), sizes.data(), owner, nullptr,
                                             dlpack_type(dtype), device_type, device.index));
}

}  // namespace halfbyte::bindings
