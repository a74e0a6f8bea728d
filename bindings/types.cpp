// The plain types that the other parts take and return, and device discovery.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <new>
#include <string>
#include <utility>

#include "core/runtime.h"
#include "gil.h"
#include "halfbyte/linear.h"
#include "module.h"
#include "weights/matrix.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;

void bind_devices(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def(
          "__init__", [](Device* self, std::string_view name) { new (self) Device(parse_device(name)); },
          "name"_a)
      .def_prop_ro("is_cuda", [](Device self) { return self.kind == DeviceKind::cuda; })
      .def_ro("index", &Device::index)
      .def("__str__", [](Device self) { return to_string(self); });

  module.def("cuda_device_count", cuda_device_count);
  module.def("cuda_architectures", cuda_architectures);
  module.def(
      "device_name", [](Device device) { return Runtime::of(device).name(); }, "device"_a,
      "The processor's or the card's name. Raises DeviceError if the device cannot be used.");
  module.def(
      "free_bytes", [](Device device) { return Runtime::of(device).free_bytes(); }, "device"_a, WithoutGil());
}

void bind_weights(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  dtypes.value("float32", DType::float32).value("float16", DType::float16).value("bfloat16", DType::bfloat16);

  nb::enum_<Element>(module, "Element")
      .value("int2", Element::int2)
      .value("int3", Element::int3)
      .value("int4", Element::int4)
      .value("int8", Element::int8)
      .value("e2m1", Element::e2m1)
      .value("e4m3", Element::e4m3)
      .value("float16", Element::float16)
      .value("bfloat16", Element::bfloat16)
      .value("float32", Element::float32);

  nb::enum_<ZeroKind>(module, "ZeroKind")
      .value("symmetric", ZeroKind::symmetric)
      .value("integer", ZeroKind::integer)
      .value("offset", ZeroKind::offset);

  nb::class_<WeightFormat>(module, "WeightFormat")
      .def(nb::init<std::int64_t, std::int64_t, Element, std::int64_t, ZeroKind, std::int64_t, bool, bool>(),
           "out_features"_a, "in_features"_a, "element"_a, "group_size"_a = 0,
           "zero_kind"_a = ZeroKind::symmetric, "ordered_columns"_a = 0, "int8_inputs"_a = false,
           "fp8_inputs"_a = false)
      .def_ro("element", &WeightFormat::element)
      .def_ro("out_features", &WeightFormat::out_features)
      .def_ro("in_features", &WeightFormat::in_features)
      .def_prop_ro("bits", &WeightFormat::bits)
      .def_ro("group_size", &WeightFormat::group_size)
      .def_ro("zero_kind", &WeightFormat::zero_kind)
      .def_ro("ordered_columns", &WeightFormat::ordered_columns)
      .def_ro("fp8_inputs", &WeightFormat::fp8_inputs)
      .def_prop_ro("float_codes", &WeightFormat::float_codes)
      .def_prop_ro("dense_dtype", &WeightFormat::dense_dtype)
      .def_prop_ro("dense", &WeightFormat::dense);

  nb::class_<QuantizedMatrix>(module, "QuantizedMatrix").def_prop_ro("format", layouts::format_of);
}

void bind_options(nb::module_& module) {
  nb::enum_<Activations>(module, "Activations")
      .value("automatic", Activations::automatic)
      .value("floating", Activations::floating)
      .value("int8", Activations::int8)
      .value("fp8", Activations::fp8)
      .value("int4", Activations::int4);

  nb::class_<LinearOptions>(module, "LinearOptions")
      .def(nb::init<Device, Activations, bool, std::string>(), "device"_a,
           "activations"_a = Activations::automatic, "batch_invariant"_a = false, "kernel"_a = "");
}

}  // namespace

void bind_types(nb::module_& module) {
  bind_devices(module);
  bind_weights(module);
  bind_options(module);
}

}  // namespace halfbyte::bindings
