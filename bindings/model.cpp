// Building a model and generating from it. Whatever may take the engine's lock runs without the GIL.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <utility>

#include "arrays.h"
#include "engine/engine.h"
#include "gil.h"
#include "module.h"
#include "weight_reader.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using engine::Engine;
using Tokens = std::vector<std::int32_t>;
using State = std::optional<RwkvState>;

template <class Config>
std::shared_ptr<Engine> load(const Config& config, const Reader& read, const ModelOptions& options) {
  const ReleasedGil released;
  return engine::load(config, weight_reader(read), options);
}

/// Python sees Ctrl-C between two steps.
void finish(Generation generation) {
  while (!generation.done()) {
    generation.step();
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

void bind_generation(nb::module_& module) {
  nb::class_<Request>(module, "Request")
      .def(nb::init<Tokens, std::int64_t, float, std::int32_t, float, std::uint64_t, Tokens, float, float,
                    float, State>(),
           "prompt"_a, "max_tokens"_a, "temperature"_a, "top_k"_a, "top_p"_a, "seed"_a, "stop_tokens"_a,
           "presence_penalty"_a, "frequency_penalty"_a, "penalty_decay"_a, "state"_a.none());

  nb::enum_<Finish>(module, "Finish")
      .value("none", Finish::none)
      .value("stop", Finish::stop)
      .value("length", Finish::length);

  nb::class_<TokenEvent>(module, "TokenEvent")
      .def_ro("request", &TokenEvent::request)
      .def_ro("token", &TokenEvent::token)
      .def_ro("finish", &TokenEvent::finish);

  nb::class_<Generation>(module, "Generation")
      .def("step", &Generation::step, WithoutGil())
      .def("cancel", &Generation::cancel, "request"_a, WithoutGil())
      .def("cancel_all", &Generation::cancel_all, WithoutGil())
      .def("done", &Generation::done, WithoutGil());
}

}  // namespace

WeightReader weight_reader(const Reader& read) {
  return [&read](const std::string& name) {
    return with_gil([&]() -> std::optional<Weight> {
      const nb::object weight = call_python(read, name);
      if (weight.is_none()) return std::nullopt;
      if (nb::isinstance<QuantizedMatrix>(weight)) return std::move(nb::cast<QuantizedMatrix&>(weight));
      const std::shared_ptr<const Array> array(
          new Array(name, weight), [](const Array* dropped) { with_gil([&] { delete dropped; }); });
      return DenseWeight{array->view(), array};
    });
  };
}

void bind_model(nb::module_& module) {
  bind_generation(module);

  nb::class_<engine::MemoryUse>(module, "MemoryUse")
      .def_ro("weight_bytes", &engine::MemoryUse::weight_bytes)
      .def_ro("cache_bytes", &engine::MemoryUse::cache_bytes)
      .def_ro("buffer_bytes", &engine::MemoryUse::buffer_bytes);

  nb::class_<Engine>(module, "Engine")
      .def("start", &Engine::start, "requests"_a, WithoutGil())
      .def("logits", fill_logits, "tokens"_a, "out"_a, "state"_a.none() = nb::none())
      .def("prefill", prefill, "tokens"_a, "state"_a.none(), WithoutGil())
      .def("memory_use", &Engine::memory_use, WithoutGil());

  module.def("load_decoder", load<DecoderConfig>, "config"_a, "read"_a, "options"_a);
  module.def("load_rwkv", load<RwkvConfig>, "config"_a, "read"_a, "options"_a);
}

}  // namespace halfbyte::bindings
