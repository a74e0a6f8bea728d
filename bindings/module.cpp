#include "module.h"

#include "gil.h"

namespace halfbyte::bindings {
namespace {

void bind_all(nb::module_& module) {
  module.doc() = "The compiled part of halfbyte. Private: use the halfbyte package.";
  module.attr("VERSION") = HALFBYTE_VERSION;

  // Daemon threads and PyTorch's dispatcher hold objects past the interpreter's end, which nanobind reports
  // as leaks. `python -X dev` keeps that report.
  nb::set_leak_warnings(nb::cast<bool>(nb::module_::import_("sys").attr("flags").attr("dev_mode")));

  guard_exit_and_fork();

  // A type is bound before the functions that take it.
  bind_errors(module);
  bind_types(module);
  bind_model_config(module);
  bind_rwkv_model(module);
  bind_generation(module);
  bind_model(module);
  bind_kv_cache(module);
  bind_layouts(module);
  bind_files(module);
  bind_linear(module);
  bind_experts(module);
  bind_svdq(module);
  bind_vecquant(module);
  bind_rwkv_ops(module);
  bind_quantize(module);
  bind_bench(module);
}

}  // namespace
}  // namespace halfbyte::bindings

NB_MODULE(_core, module) { halfbyte::bindings::bind_all(module); }  // NOLINT: the macro fixes the signature.
