#include "call_arrays.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <string>
#include <tuple>
#include <utility>

#include "core/check.h"
#include "core/runtime.h"

namespace halfbyte::bindings {
namespace {

using Sizes = std::vector<std::int64_t>;

std::tuple<Sizes, std::string, Device> describe_array(const std::string& name, nb::handle object) {
  const Array array(name, object);
  const TensorView& view = array.view();
  return {Sizes(view.shape.begin(), view.shape.begin() + view.rank), to_string(view.dtype), view.device};
}

nb::object new_array(const Sizes& shape, const std::string& dtype, Device device) {
  for (const DType type : {DType::float32, DType::float16, DType::bfloat16, DType::uint8}) {
    if (to_string(type) != dtype) continue;
    TensorView view(nullptr, type, shape, device);
    std::shared_ptr<void> memory = allocate_for(view);
    return export_array(view, std::move(memory));
  }
  fail("dtype: expected a float type or uint8, found ", dtype);
}

}  // namespace

CallArrays::CallArrays(Device device, std::uintptr_t stream, nb::handle allocate)
    : device_(device), stream_(stream_of(stream)), allocate_(allocate) {}

TensorView CallArrays::tensor(std::string_view name, nb::handle array, Access access) {
  return place(name, arrays_.emplace_back(name, array, access).view(), access);
}

TensorView CallArrays::rows(std::string_view name, nb::handle array, Access access) {
  return place(name, as_rows(name, arrays_.emplace_back(name, array, access).view()), access);
}

TensorView CallArrays::place(std::string_view name, TensorView view, Access access) {
  if (!view) return view;
  if (!staging_) staging_ = device_.kind == DeviceKind::cuda && view.device.kind == DeviceKind::cpu;
  if (!*staging_) return view;

  TensorView matrix = view;
  if (view.rank != 2 || access == Access::write) {
    check_contiguous(name, view);
    matrix = {view.data, view.dtype, {1, view.elements()}, view.device};
  }
  const Staged& staged =
      (access == Access::write ? outputs_ : inputs_).emplace_back(name, matrix, device_, stream_);
  view.data = access == Access::write ? staged.view().data : staged.upload().data;
  view.device = device_;
  return view;
}

Workspace CallArrays::workspace(std::size_t bytes) {
  if (allocate_.is_none() || bytes == 0) return {};
  return {arrays_.emplace_back("workspace", call_python(allocate_, bytes), Access::write).view().data, bytes};
}

void CallArrays::finish() const {
  for (const Staged& output : outputs_) output.download();
  if (allocate_.is_none()) Runtime::of(device_).synchronize(stream_);
}

void bind_call_arrays(nb::module_& module) {
  using namespace nb::literals;
  module.def("describe_array", describe_array, "name"_a, "array"_a, "Its shape, type and device.");
  module.def("new_array", new_array, "shape"_a, "dtype"_a, "device"_a, "A DLPack array, not yet filled.");
}

}  // namespace halfbyte::bindings
