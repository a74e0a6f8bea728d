// The RWKV-7 model's configuration, state and tokenizer.
#include <nanobind/stl/vector.h>

#include <string>
#include <utility>
#include <vector>

#include "halfbyte/world_tokenizer.h"
#include "module.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;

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
            const nb::gil_scoped_release released;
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

void bind_rwkv_model(nb::module_& module) { bind_tokenizer(module); }

}  // namespace halfbyte::bindings
