// halfbyte::Linear.
#include "halfbyte/linear.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "call.h"
#include "weights/join.h"
#include "weights/slice.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;

Results run(const Linear& layer, nb::handle converter, nb::handle x) {
  Call call(converter, layer.device());
  const TensorView input = call.input("x", x, layer.in_features());
  const TensorView y = call.result_rows(input.dtype, layer.out_features());
  return call.run(layer.workspace_bytes(input.shape[0]),
                  [&](Stream stream, Workspace workspace) { layer.run(input, y, stream, workspace); });
}

/// The fast path, for a caller that has checked its tensors and cannot spare the microseconds of a Call.
void run_at(const Linear& layer, DType dtype, std::int64_t rows, std::uintptr_t x, std::int64_t x_stride,
            std::uintptr_t y, std::uintptr_t stream, std::uintptr_t workspace, std::size_t workspace_bytes) {
  TensorView input(reinterpret_cast<void*>(x), dtype, {rows, layer.in_features()}, layer.device());
  input.strides[0] = x_stride;
  const TensorView output(reinterpret_cast<void*>(y), dtype, {rows, layer.out_features()}, layer.device());
  const ReleasedGil released;
  layer.run(input, output, stream_of(stream), {reinterpret_cast<void*>(workspace), workspace_bytes});
}

void construct(Linear* self, const QuantizedMatrix& weight, nb::handle bias, const LinearOptions& options) {
  const Array values("bias", bias);
  const ReleasedGil released;
  new (self) Linear(weight, values.view(), options);
}

void dequantize(const Linear& layer, nb::handle weight) {
  const Array output("weight", weight, Access::write);
  const ReleasedGil released;
  layer.dequantize(output.view());
}

/// A reference that may be dropped with or without the GIL.
std::shared_ptr<PyObject> share(nb::object object) {
  return {object.release().ptr(), [](PyObject* held) { with_gil([held] { Py_DECREF(held); }); }};
}

/// Given a size, it returns the owner of so many bytes and their address.
using Allocator = nb::typed<nb::callable, std::pair<nb::object, std::uintptr_t>(std::size_t)>;

LinearOptions with_allocator(LinearOptions options, Allocator allocate) {
  options.allocate = [function = share(std::move(allocate))](std::size_t bytes) {
    return with_gil([&] {
      auto [owner, address] =
          nb::cast<std::pair<nb::object, std::uintptr_t>>(call_python(function.get(), bytes));
      return std::shared_ptr<void>(share(std::move(owner)), reinterpret_cast<void*>(address));
    });
  };
  return options;
}

}  // namespace

void bind_linear(nb::module_& module) {
  nb::class_<Linear>(module, "Linear")
      .def("__init__", construct, "weight"_a, "bias"_a.none(), "options"_a)
      .def("run", run, "call"_a, "x"_a.none())
      .def("run_at", run_at, "dtype"_a, "rows"_a, "x"_a, "x_stride"_a, "y"_a, "stream"_a, "workspace"_a,
           "workspace_bytes"_a, "As `run`, for addresses on the layer's device. y is contiguous.")
      .def("dequantize", dequantize, "weight"_a)
      .def("workspace_bytes", &Linear::workspace_bytes, "rows"_a)
      .def("kernel", &Linear::kernel, "rows"_a)
      .def_prop_ro("in_features", &Linear::in_features)
      .def_prop_ro("out_features", &Linear::out_features)
      .def_prop_ro("device", &Linear::device)
      .def_prop_ro("bytes", &Linear::bytes);

  module.def("slice_outputs", layouts::slice_outputs, "matrix"_a, "first"_a, "count"_a, WithoutGil());
  module.def("slice_inputs", layouts::slice_inputs, "matrix"_a, "first"_a, "count"_a, WithoutGil());
  module.def("can_join", layouts::can_join, "first"_a, "second"_a);
  module.def(
      "stack_rows",
      [](const std::vector<const QuantizedMatrix*>& parts) { return layouts::stack_rows(parts); }, "parts"_a,
      WithoutGil());
  module.def("with_allocator", with_allocator, "options"_a, "allocate"_a,
             "These options, but that packed weights lie in memory from `allocate`.");
}

}  // namespace halfbyte::bindings
