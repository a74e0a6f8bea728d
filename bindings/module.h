// The parts of the extension halfbyte._core. Each is defined in the file of its name.
#pragma once

#include <nanobind/nanobind.h>

namespace halfbyte::bindings {

namespace nb = nanobind;

void bind_bench(nb::module_& module);
void bind_errors(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_files(nb::module_& module);
void bind_kv_cache(nb::module_& module);
void bind_layouts(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_generation(nb::module_& module);
void bind_model(nb::module_& module);
void bind_model_config(nb::module_& module);
void bind_vecquant(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_rwkv_model(nb::module_& module);
void bind_rwkv_ops(nb::module_& module);
void bind_svdq(nb::module_& module);
void bind_types(nb::module_& module);

}  // namespace halfbyte::bindings
