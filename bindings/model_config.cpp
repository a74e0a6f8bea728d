// A decoder's configuration and options, and what follows from them without any weights.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "engine/requests.h"
#include "gil.h"
#include "models/decoder.h"
#include "models/plan.h"
#include "module.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;

void bind_config(nb::module_& module) {
  nb::enum_<RopeScaling>(module, "RopeScaling")
      .value("none", RopeScaling::none)
      .value("linear", RopeScaling::linear)
      .value("llama3", RopeScaling::llama3)
      .value("yarn", RopeScaling::yarn)
      .value("longrope", RopeScaling::longrope)
      .value("proportional", RopeScaling::proportional);

  nb::class_<RopeConfig>(module, "RopeConfig")
      .def(nb::init<>())
      .def_rw("theta", &RopeConfig::theta)
      .def_rw("scaling", &RopeConfig::scaling)
      .def_rw("factor", &RopeConfig::factor)
      .def_rw("low_frequency_factor", &RopeConfig::low_frequency_factor)
      .def_rw("high_frequency_factor", &RopeConfig::high_frequency_factor)
      .def_rw("original_context", &RopeConfig::original_context)
      .def_rw("fraction", &RopeConfig::fraction)
      .def_rw("attention_factor", &RopeConfig::attention_factor)
      .def_rw("beta_fast", &RopeConfig::beta_fast)
      .def_rw("beta_slow", &RopeConfig::beta_slow)
      .def_rw("truncate", &RopeConfig::truncate)
      .def_rw("short_factors", &RopeConfig::short_factors)
      .def_rw("long_factors", &RopeConfig::long_factors);

  nb::class_<Gating>(module, "Gating")
      .def(nb::init<>())
      .def_static("gelu", &Gating::gelu)
      .def_static("clamped", &Gating::clamped, "limit"_a);

  nb::class_<LinearSpec>(module, "LinearSpec")
      .def_rw("name", &LinearSpec::name)
      .def_rw("bias", &LinearSpec::bias);

  nb::class_<AttentionSpec>(module, "AttentionSpec")
      .def_rw("query_heads", &AttentionSpec::query_heads)
      .def_rw("kv_heads", &AttentionSpec::kv_heads)
      .def_rw("head_size", &AttentionSpec::head_size)
      .def_rw("rope", &AttentionSpec::rope)
      .def_rw("query", &AttentionSpec::query)
      .def_rw("key", &AttentionSpec::key)
      .def_rw("value", &AttentionSpec::value)
      .def_rw("output", &AttentionSpec::output)
      .def_rw("query_norm", &AttentionSpec::query_norm)
      .def_rw("key_norm", &AttentionSpec::key_norm)
      .def_rw("score_scale", &AttentionSpec::score_scale)
      .def_rw("window", &AttentionSpec::window)
      .def_rw("soft_cap", &AttentionSpec::soft_cap)
      .def_rw("sinks", &AttentionSpec::sinks)
      .def_rw("normalize_values", &AttentionSpec::normalize_values)
      .def_rw("gated", &AttentionSpec::gated);

  nb::class_<DeltaNetSpec>(module, "DeltaNetSpec")
      .def(nb::init<>())
      .def_rw("key_heads", &DeltaNetSpec::key_heads)
      .def_rw("value_heads", &DeltaNetSpec::value_heads)
      .def_rw("key_size", &DeltaNetSpec::key_size)
      .def_rw("value_size", &DeltaNetSpec::value_size)
      .def_rw("qkv", &DeltaNetSpec::qkv)
      .def_rw("gate", &DeltaNetSpec::gate)
      .def_rw("decay", &DeltaNetSpec::decay)
      .def_rw("rate", &DeltaNetSpec::rate)
      .def_rw("output", &DeltaNetSpec::output)
      .def_rw("convolution", &DeltaNetSpec::convolution)
      .def_rw("decay_logs", &DeltaNetSpec::decay_logs)
      .def_rw("decay_biases", &DeltaNetSpec::decay_biases)
      .def_rw("norm", &DeltaNetSpec::norm);

  nb::class_<SharedExpertSpec>(module, "SharedExpertSpec")
      .def_rw("intermediate_size", &SharedExpertSpec::intermediate_size)
      .def_rw("gate", &SharedExpertSpec::gate)
      .def_rw("up", &SharedExpertSpec::up)
      .def_rw("down", &SharedExpertSpec::down)
      .def_rw("router", &SharedExpertSpec::router);

  nb::class_<MlpSpec>(module, "MlpSpec")
      .def_rw("intermediate_size", &MlpSpec::intermediate_size)
      .def_rw("gate", &MlpSpec::gate)
      .def_rw("up", &MlpSpec::up)
      .def_rw("down", &MlpSpec::down)
      .def_rw("experts", &MlpSpec::experts)
      .def_rw("top_k", &MlpSpec::top_k)
      .def_rw("normalize", &MlpSpec::normalize)
      .def_rw("router", &MlpSpec::router)
      .def_rw("gating", &MlpSpec::gating)
      .def_rw("shared", &MlpSpec::shared)
      .def_rw("router_scale", &MlpSpec::router_scale)
      .def_rw("expert_scales", &MlpSpec::expert_scales);

  nb::class_<SideMlpSpec>(module, "SideMlpSpec")
      .def(nb::init<>())
      .def_rw("norm", &SideMlpSpec::norm)
      .def_rw("mlp", &SideMlpSpec::mlp)
      .def_rw("output_norm", &SideMlpSpec::output_norm)
      .def_rw("own_output_norm", &SideMlpSpec::own_output_norm);

  nb::class_<LayerSpec>(module, "LayerSpec")
      .def_rw("attention_norm", &LayerSpec::attention_norm)
      .def_rw("attention", &LayerSpec::attention)
      .def_rw("mlp_norm", &LayerSpec::mlp_norm)
      .def_rw("mlp", &LayerSpec::mlp)
      .def_rw("delta_net", &LayerSpec::delta_net)
      .def_rw("attention_output_norm", &LayerSpec::attention_output_norm)
      .def_rw("mlp_output_norm", &LayerSpec::mlp_output_norm)
      .def_rw("side_mlp", &LayerSpec::side_mlp)
      .def_rw("output_scale", &LayerSpec::output_scale);

  nb::class_<DecoderConfig>(module, "DecoderConfig")
      .def(nb::init<>())
      .def_rw("vocabulary_size", &DecoderConfig::vocabulary_size)
      .def_rw("hidden_size", &DecoderConfig::hidden_size)
      .def_rw("intermediate_size", &DecoderConfig::intermediate_size)
      .def_rw("layers", &DecoderConfig::layers)
      .def_rw("query_heads", &DecoderConfig::query_heads)
      .def_rw("kv_heads", &DecoderConfig::kv_heads)
      .def_rw("head_size", &DecoderConfig::head_size)
      .def_rw("max_context", &DecoderConfig::max_context)
      .def_rw("norm_epsilon", &DecoderConfig::norm_epsilon)
      .def_rw("rope", &DecoderConfig::rope)
      .def_rw("tied_head", &DecoderConfig::tied_head)
      .def_rw("layer_specs", &DecoderConfig::layer_specs)
      .def_rw("embedding", &DecoderConfig::embedding)
      .def_rw("final_norm", &DecoderConfig::final_norm)
      .def_rw("head", &DecoderConfig::head)
      .def_rw("qk_norm", &DecoderConfig::qk_norm)
      .def_rw("experts", &DecoderConfig::experts)
      .def_rw("top_k", &DecoderConfig::top_k)
      .def_rw("embedding_scale", &DecoderConfig::embedding_scale)
      .def_rw("residual_scale", &DecoderConfig::residual_scale)
      .def_rw("logit_scale", &DecoderConfig::logit_scale)
      .def_rw("norm_offset", &DecoderConfig::norm_offset)
      .def_rw("logit_cap", &DecoderConfig::logit_cap)
      .def("layer_spec", &DecoderConfig::layer_spec, "layer"_a)
      .def("validate", nb::overload_cast<const DecoderConfig&>(&models::validate));

  nb::class_<ModelOptions>(module, "ModelOptions")
      .def(nb::init<>())
      .def_rw("device", &ModelOptions::device)
      .def_rw("dtype", &ModelOptions::dtype)
      .def_rw("weight_bits", &ModelOptions::weight_bits)
      .def_rw("activations", &ModelOptions::activations)
      .def_rw("batch_invariant", &ModelOptions::batch_invariant)
      .def_rw("max_batch", &ModelOptions::max_batch)
      .def_rw("prefill_chunk", &ModelOptions::prefill_chunk)
      .def_rw("max_cache_tokens", &ModelOptions::max_cache_tokens)
      .def_rw("kv_cache_bits", &ModelOptions::kv_cache_bits)
      .def_rw("state_dtype", &ModelOptions::state_dtype)
      .def_rw("head_bits", &ModelOptions::head_bits)
      .def_rw("reuse_prefixes", &ModelOptions::reuse_prefixes);
}

void bind_plan(nb::module_& module) {
  nb::class_<models::Projection>(module, "Projection")
      .def_ro("name", &models::Projection::name)
      .def_ro("out_features", &models::Projection::out_features)
      .def_ro("in_features", &models::Projection::in_features)
      .def_ro("has_bias", &models::Projection::has_bias);
  nb::class_<models::ProjectionGroup>(module, "ProjectionGroup")
      .def_ro("parts", &models::ProjectionGroup::parts)
      .def_prop_ro("is_router", [](const models::ProjectionGroup& self) {
        return self.role == models::ProjectionGroup::Role::router;
      });
  nb::class_<models::Modules>(module, "Modules")
      .def_ro("groups", &models::Modules::groups)
      .def_ro("vectors", &models::Modules::vectors);
  module.def("decoder_modules", models::decoder_modules, "config"_a);

  nb::class_<models::StoredFormat>(module, "StoredFormat")
      .def(nb::init<WeightFormat, std::int64_t>(), "format"_a, "inputs_id"_a);

  using models::PlannedLayer;
  nb::class_<PlannedLayer>(module, "PlannedLayer")
      .def_ro("parts", &PlannedLayer::parts)
      .def_ro("format", &PlannedLayer::format)
      .def_prop_ro("bytes", [](const PlannedLayer& self) { return self.decode.bytes; })
      .def_prop_ro("stored_bits", [](const PlannedLayer& self) { return self.decode.stored_bits; })
      .def_prop_ro("decode_kernel", [](const PlannedLayer& self) { return self.decode.kernel; })
      .def_ro("prefill_kernel", &PlannedLayer::prefill_kernel);
  module.def(
      "plan_decoder",
      [](const DecoderConfig& config, const ModelOptions& options,
         const nb::typed<nb::callable, models::StoredFormat(std::string)>& formats,
         std::int64_t prefill_rows) {
        const auto format_of = [&](const std::string& name) {
          return nb::cast<models::StoredFormat>(call_python(formats, name));
        };
        return models::plan_decoder(config, options, format_of, prefill_rows);
      },
      "config"_a, "options"_a, "formats"_a, "prefill_rows"_a);

  module.def("prefill_chunk", engine::prefill_chunk, "options"_a);
  module.def(
      "cache_bytes",
      [](const DecoderConfig& config, const ModelOptions& options, std::int64_t length) {
        return models::cache_format(config, options).bytes_for(length);
      },
      "config"_a, "options"_a, "length"_a);
}

}  // namespace

void bind_model_config(nb::module_& module) {
  bind_config(module);
  bind_plan(module);
}

}  // namespace halfbyte::bindings
