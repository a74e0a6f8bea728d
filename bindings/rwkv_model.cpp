// The RWKV-7 model's configuration, state and tokenizer.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "arrays.h"
#include "gil.h"
#include "halfbyte/world_tokenizer.h"
#include "models/plan.h"
#include "models/rwkv.h"
#include "module.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;

void bind_config(nb::module_& module) {
  nb::class_<RwkvConfig>(module, "RwkvConfig")
      .def(nb::init<>())
      .def_rw("vocabulary_size", &RwkvConfig::vocabulary_size)
      .def_rw("hidden_size", &RwkvConfig::hidden_size)
      .def_rw("intermediate_size", &RwkvConfig::intermediate_size)
      .def_rw("layers", &RwkvConfig::layers)
      .def_rw("decay_rank", &RwkvConfig::decay_rank)
      .def_rw("rate_rank", &RwkvConfig::rate_rank)
      .def_rw("value_rank", &RwkvConfig::value_rank)
      .def_rw("gate_rank", &RwkvConfig::gate_rank)
      .def_rw("max_context", &RwkvConfig::max_context)
      .def("validate", nb::overload_cast<const RwkvConfig&>(&models::validate));
  module.def("validate_rwkv", nb::overload_cast<const RwkvConfig&, const ModelOptions&>(&models::validate),
             "config"_a, "options"_a);
  module.def("rwkv_state_dtype", models::state_dtype, "options"_a);
  module.def("rwkv_state_bytes", models::slot_bytes, "config"_a, "options"_a);
  module.def("plan_rwkv_matrix", models::plan_rwkv_matrix, "module"_a, "format"_a, "options"_a,
             "prefill_rows"_a);
}

template <TensorView (RwkvState::*kPart)() const>
nb::ndarray<nb::numpy, const float> state_part(const RwkvState& state) {
  const TensorView view = (state.*kPart)();
  std::array<std::size_t, TensorView::kMaxRank> shape{};
  std::ranges::copy(view.shape, shape.begin());
  return {static_cast<const float*>(view.data), static_cast<std::size_t>(view.rank), shape.data()};
}

void bind_state(nb::module_& module) {
  nb::class_<RwkvState>(module, "RwkvState")
      .def(
          "__init__",
          [](RwkvState* self, nb::handle wkv, nb::handle att_shift, nb::handle ffn_shift) {
            new (self) RwkvState(Array("wkv", wkv).view(), Array("att_shift", att_shift).view(),
                                 Array("ffn_shift", ffn_shift).view());
          },
          "wkv"_a, "att_shift"_a.none(), "ffn_shift"_a.none())
      .def("wkv", state_part<&RwkvState::wkv>, nb::rv_policy::reference_internal)
      .def("att_shift", state_part<&RwkvState::att_shift>, nb::rv_policy::reference_internal)
      .def("ffn_shift", state_part<&RwkvState::ffn_shift>, nb::rv_policy::reference_internal);
}

void bind_tokenizer(nb::module_& module) {
  nb::class_<WorldTokenizer>(module, "WorldTokenizer")
      .def(
          "__init__",
          [](WorldTokenizer* self, const std::vector<nb::bytes>& tokens) {
            std::vector<std::string> copies;
            copies.reserve(tokens.size());
            for (const nb::bytes& token : tokens) copies.emplace_back(token.c_str(), token.size());
            new (self) WorldTokenizer(std::move(copies));
          },
          "tokens"_a)
      .def(
          "encode",
          [](const WorldTokenizer& self, const nb::bytes& text) {
            const std::string_view bytes(text.c_str(), text.size());
            const ReleasedGil released;
            return self.encode(bytes);
          },
          "text"_a)
      .def(
          "decode",
          [](const WorldTokenizer& self, const std::vector<std::int32_t>& ids) {
            const std::string bytes = self.decode(ids);
            return nb::bytes(bytes.data(), bytes.size());
          },
          "ids"_a)
      .def("size", &WorldTokenizer::size);
}

}  // namespace

void bind_rwkv_model(nb::module_& module) {
  bind_config(module);
  bind_state(module);
  bind_tokenizer(module);
}

}  // namespace halfbyte::bindings
