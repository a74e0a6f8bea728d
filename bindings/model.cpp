// Building a model and starting its requests. Whatever may wait runs without the GIL.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <utility>

#include "arrays.h"
#include "engine/engine.h"
#include "engine/requests.h"
#include "gil.h"
#include "models/decoder_weights.h"
#include "module.h"
#include "parsed_layer.h"
#include "weight_reader.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using engine::Engine;
using Tokens = std::vector<std::int32_t>;
using State = std::optional<RwkvState>;

/// With the GIL.
Weight weight_of(const std::string& name, nb::handle weight) {
  if (nb::isinstance<QuantizedMatrix>(weight)) return std::move(nb::cast<QuantizedMatrix&>(weight));
  const std::shared_ptr<const Array> array(new Array(name, weight),
                                           [](const Array* dropped) { with_gil([&] { delete dropped; }); });
  return DenseWeight{array->view(), array};
}

/// Whichever object is the last to hold the engine, it then waits for a step and for the device.
std::shared_ptr<Engine> shared(std::unique_ptr<Engine> loaded) {
  return {loaded.release(), [](const Engine* engine) {
            std::optional<ReleasedGil> dropping;
            if (!ReleasedGil::active()) dropping.emplace();
            delete engine;
          }};
}

/// `read` may also return a ParsedLayer whose codes are open, which is then left empty.
std::shared_ptr<Engine> load_decoder(const DecoderConfig& config, const Reader& read,
                                     const ModelOptions& options) {
  const auto reader = [&read](const std::string& name) {
    return with_gil([&]() -> std::optional<models::StoredWeight> {
      const nb::object weight = call_python(read, name);
      if (weight.is_none()) return std::nullopt;
      if (!nb::isinstance<ParsedArrays>(weight)) return models::StoredWeight{weight_of(name, weight)};
      ParsedArrays parsed = std::exchange(nb::cast<ParsedArrays&>(weight), {});
      return models::StoredWeight{std::move(parsed.layer.matrix), std::move(parsed.codes)};
    });
  };
  const ReleasedGil released;
  engine::validate(options);  // Before the weights are read.
  return shared(std::make_unique<Engine>(models::load_stored_decoder(config, options, reader), options));
}

std::shared_ptr<Engine> load_rwkv(const RwkvConfig& config, const Reader& read, const ModelOptions& options) {
  const ReleasedGil released;
  return shared(engine::load(config, weight_reader(read), options));
}

void finish(Generation generation) {
  while (!generation.done()) {
    generation.step(kPatience);
    check_signals();
  }
}

void fill_logits(Engine& engine, const Tokens& tokens, nb::handle out, const State& state) {
  const Array logits("logits", out, Access::write);
  const ReleasedGil released;
  finish(engine.start_logits(tokens, logits.view(), state));
}

RwkvState prefill(Engine& engine, const Tokens& tokens, const State& state) {
  State result;
  finish(engine.start_prefill(tokens, state, result));
  return result.value();  // NOLINT(bugprone-unchecked-optional-access): the last step sets it, or throws.
}

}  // namespace

WeightReader weight_reader(const Reader& read) {
  return [&read](const std::string& name) {
    return with_gil([&]() -> std::optional<Weight> {
      const nb::object weight = call_python(read, name);
      if (weight.is_none()) return std::nullopt;
      return weight_of(name, weight);
    });
  };
}

void bind_model(nb::module_& module) {
  nb::class_<ModelStats>(module, "ModelStats")
      .def_ro("running", &ModelStats::running)
      .def_ro("waiting", &ModelStats::waiting)
      .def_ro("pages", &ModelStats::pages)
      .def_ro("held_pages", &ModelStats::held_pages)
      .def_ro("idle_pages", &ModelStats::idle_pages)
      .def_ro("steps", &ModelStats::steps)
      .def_ro("prompt_tokens", &ModelStats::prompt_tokens)
      .def_ro("cached_tokens", &ModelStats::cached_tokens)
      .def_ro("generated_tokens", &ModelStats::generated_tokens)
      .def_ro("preemptions", &ModelStats::preemptions);

  nb::class_<engine::MemoryUse>(module, "MemoryUse")
      .def_ro("weight_bytes", &engine::MemoryUse::weight_bytes)
      .def_ro("cache_bytes", &engine::MemoryUse::cache_bytes)
      .def_ro("buffer_bytes", &engine::MemoryUse::buffer_bytes);

  nb::class_<Engine>(module, "Engine")
      .def("start", &Engine::start, "requests"_a, WithoutGil())
      .def("logits", fill_logits, "tokens"_a, "out"_a, "state"_a.none() = nb::none())
      .def("prefill", prefill, "tokens"_a, "state"_a.none(), WithoutGil())
      .def("memory_use", &Engine::memory_use)
      .def("stats", &Engine::stats);

  module.def("load_decoder", load_decoder, "config"_a, "read"_a, "options"_a);
  module.def("load_rwkv", load_rwkv, "config"_a, "read"_a, "options"_a);
}

}  // namespace halfbyte::bindings
