// Building a model and generating from it. Whatever may take the engine's lock runs without the GIL.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <utility>

#include "arrays.h"
#include "engine/engine.h"
#include "module.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using engine::Engine;
using Reader = nb::typed<nb::callable, nb::object(std::string)>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// `read` returns None, an array, or a QuantizedMatrix that is then left empty.
std::shared_ptr<Engine> load_decoder(const DecoderConfig& config, const Reader& read,
                                     const ModelOptions& options) {
  const auto reader = [&read](const std::string& name) -> std::optional<Weight> {
    const nb::gil_scoped_acquire gil;
    const nb::object weight = read(name);
    if (weight.is_none()) return std::nullopt;
    if (nb::isinstance<QuantizedMatrix>(weight)) return std::move(nb::cast<QuantizedMatrix&>(weight));
    const auto array = std::make_shared<Array>(name, weight);
    return DenseWeight{array->view(), array};
  };
  const nb::gil_scoped_release released;
  return engine::load(config, reader, options);
}

void fill_logits(Engine& engine, const std::vector<std::int32_t>& tokens, nb::handle out) {
  const Array logits("logits", out, Access::write);
  const nb::gil_scoped_release released;
  Generation generation = engine.start_logits(tokens, logits.view());
  while (!generation.done()) {
    generation.step();
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

void bind_generation(nb::module_& module) {
  using Tokens = std::vector<std::int32_t>;
  nb::class_<Request>(module, "Request")
      .def(nb::init<Tokens, std::int64_t, float, std::int32_t, float, std::uint64_t, Tokens>(), "prompt"_a,
           "max_tokens"_a, "temperature"_a, "top_k"_a, "top_p"_a, "seed"_a, "stop_tokens"_a);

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

void bind_model(nb::module_& module) {
  bind_generation(module);

  nb::class_<engine::MemoryUse>(module, "MemoryUse")
      .def_ro("weight_bytes", &engine::MemoryUse::weight_bytes)
      .def_ro("cache_bytes", &engine::MemoryUse::cache_bytes)
      .def_ro("buffer_bytes", &engine::MemoryUse::buffer_bytes);

  nb::class_<Engine>(module, "Engine")
      .def("start", &Engine::start, "requests"_a, WithoutGil())
      .def("logits", fill_logits, "tokens"_a, "out"_a)
      .def("memory_use", &Engine::memory_use, WithoutGil());

  module.def("load_decoder", load_decoder, "config"_a, "read"_a, "options"_a);
}

}  // namespace halfbyte::bindings
