#include "arrays.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "core/check.h"
#include "core/runtime.h"

namespace halfbyte::bindings {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr std::array<std::pair<Code, DType>, 8> kDTypes{{{Code::Float, DType::float32},
                                                         {Code::Float, DType::float16},
                                                         {Code::Bfloat, DType::bfloat16},
                                                         {Code::Int, DType::int8},
                                                         {Code::UInt, DType::uint8},
                                                         {Code::Int, DType::int16},
                                                         {Code::Int, DType::int32},
                                                         {Code::Int, DType::int64}}};

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

/// Such as "list" or "an array of float64".
std::string describe(nb::handle object) {
  if (nb::hasattr(object, "dtype")) return "an array of " + text_of(object.attr("dtype"));
  return text_of(object.type().attr("__name__"));
}

/// NumPy exports this type neither as a buffer nor through DLPack.
bool is_numpy_bfloat16(nb::handle object) {
  if (!nb::hasattr(object, "__array_struct__")) return false;
  const nb::object dtype = object.attr("dtype");
  return text_of(dtype.attr("type").attr("__name__")) == "bfloat16" && nb::cast<bool>(dtype.attr("isnative"));
}

DType dtype_of(std::string_view name, nb::handle object, nb::dlpack::dtype found) {
  for (const auto& [code, dtype] : kDTypes) {
    if (static_cast<Code>(found.code) == code && found.bits == 8 * size_of(dtype) && found.lanes == 1) {
      return dtype;
    }
  }
  fail(name, ": expected float32, float16, bfloat16, uint8 or a signed integer type, found ",
       describe(object));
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

Array::Array(std::string_view name, nb::handle object, Access access) {
  if (object.is_none()) return;
  const bool bfloat16 = is_numpy_bfloat16(object);
  const nb::object source = bfloat16 ? object.attr("view")("int16") : nb::borrow(object);
  owner_ = access == Access::write ? import_array<>(source) : import_array<nb::ro>(source);
  if (!owner_.is_valid()) {
    fail(name, ": expected a ", access == Access::write ? "writable " : "", "NumPy or DLPack array, found ",
         describe(object));
  }
  if (owner_.ndim() < 1 || owner_.ndim() > TensorView::kMaxRank) {
    fail(name, ": expected 1 to ", TensorView::kMaxRank, " axes, found ", owner_.ndim());
  }
  const DType dtype = bfloat16 ? DType::bfloat16 : dtype_of(name, object, owner_.dtype());
  if (reinterpret_cast<std::uintptr_t>(owner_.data()) % size_of(dtype) != 0) {
    fail(name, ": expected an address that is a multiple of ", size_of(dtype), ", found ", owner_.data());
  }
  view_ =
      TensorView(owner_.data(), dtype, std::span(owner_.shape_ptr(), owner_.ndim()), device_of(name, owner_));

  // Frameworks put anything in the strides that address nothing, so those keep their row-major values.
  for (int axis = 0; axis < view_.rank; ++axis) {
    if (view_.shape[axis] > 1 && view_.elements() > 0) view_.strides[axis] = owner_.stride(axis);
  }
}

TensorView as_rows(std::string_view name, const TensorView& view) {
  if (!view || view.rank == 2) return view;
  check_contiguous(name, view);
  std::int64_t count = 1;
  for (int axis = 0; axis < view.rank - 1; ++axis) count *= view.shape[axis];
  return {view.data, view.dtype, {count, view.shape[view.rank - 1]}, view.device};
}

std::shared_ptr<void> allocate_for(TensorView& view) {
  std::shared_ptr<void> memory =
      Runtime::of(view.device).allocate(std::max<std::int64_t>(view.elements(), 1) * size_of(view.dtype));
  view.data = memory.get();
  return memory;
}

nb::object export_array(const TensorView& view, std::shared_ptr<void> memory) {
  using Memory = std::shared_ptr<void>;
  const nb::capsule owner(new Memory(std::move(memory)),
                          [](void* held) noexcept { delete static_cast<Memory*>(held); });
  const Code code = std::ranges::find(kDTypes, view.dtype, &std::pair<Code, DType>::second)->first;
  const nb::dlpack::dtype dtype{static_cast<std::uint8_t>(code),
                                static_cast<std::uint8_t>(8 * size_of(view.dtype)), 1};
  const int device_type =
      view.device.kind == DeviceKind::cuda ? nb::device::cuda::value : nb::device::cpu::value;
  std::array<std::size_t, TensorView::kMaxRank> shape{};
  std::ranges::copy(view.shape, shape.begin());
  return nb::cast(nb::ndarray<nb::array_api>(view.data, view.rank, shape.data(), owner, nullptr, dtype,
                                             device_type, view.device.index));
}

}  // namespace halfbyte::bindings
