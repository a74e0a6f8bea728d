#include "module.h"

NB_MODULE(_core, module) {  // NOLINT: the macro fixes the signature.
  using namespace halfbyte::bindings;
  module.doc() = "The compiled part of halfbyte. Private: use the halfbyte package.";
  module.attr("VERSION") = HALFBYTE_VERSION;

  // A type is bound before the functions that take it.
  bind_errors(module);
  bind_types(module);
  bind_model_config(module);
  bind_model(module);
  bind_layouts(module);
}
