// halfbyte::Experts.
#include "halfbyte/experts.h"

#include <nanobind/stl/string.h>

#include <array>
#include <new>

#include "call.h"
#include "models/weight_checks.h"
#include "weight_reader.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;

std::optional<LinearWeights> read_projection(const WeightReader& read, const std::string& name) {
  std::optional<Weight> matrix = read(name + ".weight");
  if (!matrix) return std::nullopt;
  const WeightFormat format = models::checked_format(name, *matrix);
  if (format.dense()) models::check_finite(name, std::get<DenseWeight>(*matrix).tensor);
  const std::optional<Weight> bias = read(name + ".bias");
  return LinearWeights{std::move(*matrix), bias ? models::checked_vector(name, *bias, format.out_features)
                                                : std::vector<float>()};
}

ExpertWeights read_expert(const WeightReader& read, const std::string& name) {
  const auto required = [&](const char* part) {
    std::optional<LinearWeights> projection = read_projection(read, name + part);
    if (!projection) fail<CheckpointError>(name, part, ": this weight is missing");
    return std::move(*projection);
  };
  return {required(".gate_proj"), required(".up_proj"), required(".down_proj")};
}

/// `read` is asked for the ".weight" and then the ".bias" of each module, as Qwen2-MoE names them.
void construct(Experts* self, const ExpertsConfig& config, const Reader& read, bool has_shared,
               const LinearOptions& options) {
  const WeightReader reader = weight_reader(read);
  const ReleasedGil released;
  ExpertsWeights weights{
      .expert = [&](int number) { return read_expert(reader, concat("experts.", number)); },
      .router = read_projection(reader, "gate"),
      .shared_gate = read_projection(reader, "shared_expert_gate")};
  if (has_shared) weights.shared = read_expert(reader, "shared_expert");
  new (self) Experts(config, std::move(weights), options);
}

Results run(const Experts& layer, nb::handle converter, nb::handle x, nb::handle experts,
            nb::handle weights) {
  Call call(converter, layer.device());
  const TensorView input = call.input("x", x, layer.hidden_size());
  Routing routing{.weights = call.input("weights", weights, layer.config().top_k)};
  if (!experts.is_none()) {
    static constexpr std::array kIntegers{DType::int32, DType::int64};
    const Call::Rows numbers = call.flatten("experts", experts, Access::read, kIntegers, 1);
    std::vector<std::int64_t> shape(call.leading_axes().begin(), call.leading_axes().end());
    shape.push_back(layer.config().top_k);
    check_axes("experts", numbers.shape, shape);
    routing.experts = numbers.matrix;
  }
  const TensorView y = call.result_rows(input.dtype, layer.hidden_size());
  return call.run(layer.workspace_bytes(input.shape[0]), [&](Stream stream, Workspace workspace) {
    layer.run(input, routing, y, stream, workspace);
  });
}

}  // namespace

void bind_experts(nb::module_& module) {
  module.attr("MAX_EXPERTS") = ExpertsConfig::kMaxExperts;
  module.attr("MAX_TOP_K") = ExpertsConfig::kMaxTopK;
  nb::class_<ExpertsConfig>(module, "ExpertsConfig")
      .def(nb::init<int, int, bool, DType, Gating>(), "experts"_a, "top_k"_a, "normalize"_a, "dtype"_a,
           "gating"_a = Gating())
      .def_ro("experts", &ExpertsConfig::experts)
      .def_ro("top_k", &ExpertsConfig::top_k);
  nb::class_<Experts>(module, "Experts")
      .def("__init__", construct, "config"_a, "read"_a, "has_shared"_a, "options"_a)
      .def("run", run, "call"_a, "x"_a.none(), "experts"_a.none(), "weights"_a.none())
      .def_prop_ro("config", &Experts::config)
      .def_prop_ro("hidden_size", &Experts::hidden_size)
      .def_prop_ro("device", &Experts::device)
      .def_prop_ro("bytes", &Experts::bytes);
}

}  // namespace halfbyte::bindings
