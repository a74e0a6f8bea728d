// halfbyte::Linear. A stream is passed as the integer value of its handle.
#include "halfbyte/linear.h"

#include <nanobind/stl/string.h>

#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <utility>

#include "arrays.h"
#include "core/check.h"
#include "core/runtime.h"
#include "gil.h"
#include "module.h"
#include "staging.h"
#include "weights/slice.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;

/// Runs a GPU layer on host matrices, by way of copies. Has finished when it returns.
void run_from_host(const Linear& layer, const TensorView& x, const TensorView& y, Stream stream) {
  check_contiguous("y", y);
  const Staged input("x", x, layer.device(), stream);
  const Staged output("y", y, layer.device(), stream);
  layer.run(input.upload(), output.view(), stream);
  output.download();
  Runtime::of(layer.device()).synchronize(stream);
}

void run_anywhere(const Linear& layer, const TensorView& x, const TensorView& y, Stream stream,
                  Workspace workspace) {
  check_shape("x", x, {kAnySize, layer.in_features()});
  check_shape("y", y, {x.shape[0], layer.out_features()});
  if (x.device.kind == DeviceKind::cpu && layer.device().kind == DeviceKind::cuda) {
    run_from_host(layer, x, y, stream);
  } else {
    layer.run(x, y, stream, workspace);
  }
}

void run(const Linear& layer, nb::handle x, nb::handle y, std::uintptr_t stream, nb::handle workspace) {
  const Array input("x", x);
  const Array output("y", y, Access::write);
  const Array scratch("workspace", workspace, Access::write);
  const TensorView& bytes = scratch.view();
  const ReleasedGil released;
  run_anywhere(layer, input.view(), output.view(), stream_of(stream),
               {bytes.data, static_cast<std::size_t>(bytes.elements())});
}

/// For a caller that has checked its tensors, and cannot spare the microseconds that importing them takes.
void run_at(const Linear& layer, DType dtype, std::int64_t rows, std::uintptr_t x, std::int64_t x_stride,
            std::uintptr_t y, std::uintptr_t stream, std::uintptr_t workspace, std::size_t workspace_bytes) {
  TensorView input(reinterpret_cast<void*>(x), dtype, {rows, layer.in_features()}, layer.device());
  input.strides[0] = x_stride;
  const TensorView output(reinterpret_cast<void*>(y), dtype, {rows, layer.out_features()}, layer.device());
  const ReleasedGil released;
  layer.run(input, output, stream_of(stream), {reinterpret_cast<void*>(workspace), workspace_bytes});
}

/// For arrays whose library offers no allocator and no stream.
nb::object apply(const Linear& layer, nb::handle x, std::uintptr_t stream) {
  const Array input("x", x);
  const TensorView& view = input.view();
  const TensorView rows = as_rows("x", view);
  check_shape("x", rows, {kAnySize, layer.in_features()});

  auto shape = view.shape;
  shape[view.rank - 1] = layer.out_features();
  TensorView y(nullptr, view.dtype, std::span(shape).first(view.rank), view.device);
  std::shared_ptr<void> memory;
  {
    const ReleasedGil released;
    memory = allocate_for(y);
    run_anywhere(layer, rows, as_rows("y", y), stream_of(stream), {});
    Runtime::of(view.device).synchronize(stream_of(stream));
  }
  return export_array(y, std::move(memory));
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

}  // namespace

void bind_linear(nb::module_& module) {
  nb::class_<Linear>(module, "Linear")
      .def("__init__", construct, "weight"_a, "bias"_a.none(), "options"_a)
      .def("run", run, "x"_a, "y"_a, "stream"_a, "workspace"_a.none(),
           "Multiplies x [M, K] into y [M, N]. A GPU layer copies host arrays there and back.")
      .def("run_at", run_at, "dtype"_a, "rows"_a, "x"_a, "x_stride"_a, "y"_a, "stream"_a, "workspace"_a,
           "workspace_bytes"_a, "As `run`, for addresses on the layer's device. y is contiguous.")
      .def("apply", apply, "x"_a, "stream"_a, "The product of x [..., K], finished, as a new DLPack array.")
      .def("dequantize", dequantize, "weight"_a)
      .def("workspace_bytes", &Linear::workspace_bytes, "rows"_a)
      .def("kernel", &Linear::kernel, "rows"_a)
      .def_prop_ro("in_features", &Linear::in_features)
      .def_prop_ro("out_features", &Linear::out_features)
      .def_prop_ro("device", &Linear::device)
      .def_prop_ro("bytes", &Linear::bytes);

  module.def("slice_outputs", layouts::slice_outputs, "matrix"_a, "first"_a, "count"_a, WithoutGil());
  module.def("slice_inputs", layouts::slice_inputs, "matrix"_a, "first"_a, "count"_a, WithoutGil());
}

}  // namespace halfbyte::bindings
