// halfbyte/svdq.h and halfbyte/activation_codes.h.
#include "halfbyte/svdq.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>

#include "call.h"
#include "core/floats.h"
#include "core/tensor_checks.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;

// The fields of each struct, in its order, with Python arrays for its tensors.
using CodeFields = std::tuple<CodeType, nb::object, nb::object, nb::object>;
using HeadFields = std::tuple<nb::object, nb::object, float, nb::object, nb::object>;
using AttentionFields = std::tuple<std::optional<std::int64_t>, float, nb::object>;
using NextLayer = const SvdqLinear*;
using NormFields = std::tuple<nb::object, nb::object, float>;
using ResidualFields = std::tuple<nb::object, nb::object>;
using StageFields = std::variant<std::monostate, NextLayer, HeadFields, AttentionFields, ResidualFields>;

ActivationCodes given_codes(Call& call, const CodeFields& fields) {
  const auto& [type, codes, scales, low_rank] = fields;
  return {type, call.rows("codes", codes), call.rows("scales", scales), call.rows("low_rank", low_rank)};
}

/// The call's results are the codes, the scales, and any low-rank projection.
ActivationCodes new_codes(Call& call, const ActivationQuantizer& quantizer, std::int64_t width) {
  return {
      quantizer.type, call.result_rows(DType::uint8, code_bytes_of(quantizer.type, width)),
      call.result_rows(DType::float32, groups_of(quantizer.type, width)),
      quantizer.down.shape[0] > 0 ? call.result_rows(DType::float32, quantizer.down.shape[0]) : TensorView()};
}

ActivationQuantizer quantizer_of(const SvdqLinear& layer) {
  const std::optional<ActivationQuantizer> quantizer = layer.quantizer();
  if (!quantizer) fail("layer: expected one that takes codes, found one whose compute type has none");
  return *quantizer;
}

/// [..., width] as one row for each batch item.
TensorView item_rows(Call& call, std::string_view name, nb::handle array) {
  return call.flatten(name, array, Access::read, kFloats, 1).matrix;
}

AdaptiveNorm norm_of(Call& call, const std::optional<NormFields>& fields) {
  if (!fields) return {};
  const auto& [scale, shift, epsilon] = *fields;
  return {item_rows(call, "scale", scale), item_rows(call, "shift", shift), epsilon};
}

Epilogue gated_residual(Call& call, const ResidualFields& fields, std::int64_t width) {
  const auto& [residual, gate] = fields;
  return {.residual = call.input("residual", residual, width),
          .residual_gate = item_rows(call, "gate", gate)};
}

Epilogue epilogue_of(Call& call, const SvdqLinear& layer, Nonlinearity nonlinearity,
                     const StageFields& stage) {
  Epilogue epilogue{nonlinearity};
  if (const auto* fields = std::get_if<NextLayer>(&stage)) {
    const SvdqLinear& next = **fields;
    if (next.in_features() != layer.out_features() || next.device() != layer.device()) {
      fail("layer: expected an SvdqLinear with ", layer.out_features(), " inputs on ",
           to_string(layer.device()), ", found one with ", next.in_features(), " on ",
           to_string(next.device()));
    }
    const ActivationQuantizer quantizer = quantizer_of(next);
    epilogue.stage = Requantization{quantizer, new_codes(call, quantizer, next.in_features())};
  } else if (const auto* heads = std::get_if<HeadFields>(&stage)) {
    const auto& [query, key, epsilon, rotary, pool] = *heads;
    epilogue.stage =
        RotatedHeads{call.tensor("query_norm_weight", query), call.tensor("key_norm_weight", key), epsilon,
                     call.tensor("rotary", rotary), call.tensor("pool", pool, Access::write)};
  } else if (const auto* attention = std::get_if<AttentionFields>(&stage)) {
    const auto& [tokens, epsilon, sums] = *attention;
    const Shape leading = call.leading_axes();
    epilogue.stage =
        LinearAttention{tokens.value_or(leading.empty() ? 1 : std::max<std::int64_t>(leading.back(), 1)),
                        epsilon, call.tensor("sums", sums, Access::write)};
  } else if (const auto* residual = std::get_if<ResidualFields>(&stage)) {
    epilogue = gated_residual(call, *residual, layer.out_features());
    epilogue.nonlinearity = nonlinearity;
  }
  return epilogue;
}

/// `codes` take the place of `x`. With an array `out`, and before a next layer, y is not among the results.
Results run(const SvdqLinear& layer, nb::handle converter, nb::handle x,
            const std::optional<CodeFields>& codes, const std::optional<NormFields>& norm_fields,
            Nonlinearity nonlinearity, const StageFields& stage, nb::handle out, std::optional<DType> dtype) {
  Call call(converter, layer.device());
  const ActivationCodes coded = codes ? given_codes(call, *codes) : ActivationCodes{};
  const TensorView input = codes ? coded.codes : call.input("x", x, layer.in_features());
  if (codes && norm_fields) fail("norm: expected None for codes, found an adaptive norm");
  const AdaptiveNorm norm = norm_of(call, norm_fields);
  const Epilogue epilogue = epilogue_of(call, layer, nonlinearity, stage);
  const bool given = !out.is_none() || std::holds_alternative<NextLayer>(stage);
  const TensorView y = given ? call.rows("y", out, Access::write)
                             : call.result_rows(dtype.value_or(codes ? layer.dtype() : input.dtype),
                                                layer.output_width(epilogue));
  return call.run(layer.workspace_bytes(input.shape[0], epilogue, norm),
                  [&](Stream stream, Workspace workspace) {
                    if (codes) return layer.run(coded, y, epilogue, stream, workspace);
                    layer.run(input, y, epilogue, stream, workspace, norm);
                  });
}

Results run_mlp(const SvdqMlp& mlp, nb::handle converter, nb::handle x,
                const std::optional<NormFields>& norm_fields, const std::optional<ResidualFields>& residual) {
  Call call(converter, mlp.fc1().device());
  const TensorView input = call.input("x", x, mlp.fc1().in_features());
  const std::int64_t width = mlp.fc2().out_features();
  const AdaptiveNorm norm = norm_of(call, norm_fields);
  const Epilogue last = residual ? gated_residual(call, *residual, width) : Epilogue{};
  const TensorView y = call.result_rows(input.dtype, width);
  return call.run(mlp.workspace_bytes(input.shape[0], norm), [&](Stream stream, Workspace workspace) {
    mlp.run(input, y, stream, workspace, norm, last.residual, last.residual_gate);
  });
}

Results quantize_input(Call& call, const TensorView& x, const ActivationQuantizer& quantizer) {
  const std::int64_t width = quantizer.glu ? x.shape[1] / 2 : x.shape[1];
  if (width == 0) fail("x: expected rows with something to quantize, found shape ", shape_text(x));
  const ActivationCodes out = new_codes(call, quantizer, width);
  return call.run(quantize_workspace_bytes(quantizer, x.shape[0], width, x.device),
                  [&](Stream stream, Workspace workspace) {
                    quantize_activations(x, quantizer, out, stream, workspace);
                  });
}

Results quantize_for(const SvdqLinear& layer, nb::handle converter, nb::handle x) {
  Call call(converter, layer.device());
  const TensorView input = call.input("x", x, layer.in_features());
  check_device("x", input, layer.device());
  return quantize_input(call, input, quantizer_of(layer));
}

Results quantize(nb::handle converter, nb::handle x, CodeType type, std::optional<DType> dtype, float shift,
                 nb::handle smooth, nb::handle down, bool by_reciprocal, bool glu,
                 std::optional<Device> device) {
  Call call(converter, device);
  const TensorView input = call.input("x", x);
  check_device("x", input, device.value_or(input.device));
  return quantize_input(call, input,
                        {.type = type,
                         .dtype = dtype.value_or(input.dtype),
                         .shift = shift,
                         .smooth = call.tensor("smooth", smooth),
                         .down = call.tensor("down", down),
                         .by_reciprocal = by_reciprocal,
                         .glu = glu});
}

std::vector<float> host_floats(const char* name, const TensorView& matrix, std::int64_t rows,
                               std::int64_t columns) {
  ops::check_host_floats(name, matrix, {rows, columns});
  return to_floats(matrix);
}

SvdqLinear with_lora(const SvdqLinear& layer, const std::string& name, nb::handle down, nb::handle up,
                     float strength) {
  const Array down_array("down", down);
  const Array up_array("up", up);
  const ReleasedGil released;
  const std::int64_t rank = down_array.view().shape[0];
  return layer.with_lora(name,
                         {rank, host_floats("down", down_array.view(), kAnySize, layer.in_features()),
                          host_floats("up", up_array.view(), layer.out_features(), rank)},
                         strength);
}

std::vector<std::tuple<std::string, float>> lora_strengths(const SvdqLinear& layer) {
  std::vector<std::tuple<std::string, float>> strengths;
  for (const LoraRanks& lora : layer.loras()) {
    strengths.emplace_back(lora.name, layer.rank_scales()[lora.first / LowRank::kRanksPerScale]);
  }
  return strengths;
}

SvdqWeights weights_with_rank_scales(const SvdqLinear& layer) {
  SvdqWeights weights = layer.weights();
  LowRank& branch = weights.low_rank;
  for (std::int64_t i = 0; i < std::ssize(branch.up); ++i) {
    branch.up[i] *= layer.rank_scales()[i % branch.rank / LowRank::kRanksPerScale];
  }
  return weights;
}

void dequantize(const SvdqLinear& layer, nb::handle weight, nb::handle bias) {
  const Array weight_array("weight", weight, Access::write);
  const Array bias_array("bias", bias, Access::write);
  const ReleasedGil released;
  layer.dequantize(weight_array.view(), bias_array.view());
}

SvdqWeights round_weights(nb::handle weight, CodeType type, DType dtype) {
  const Array array("weight", weight);
  const ReleasedGil released;
  return quantize_weights(array.view(), type, dtype);
}

SvdqWeights svdquant(nb::handle weight, nb::handle bias, nb::handle samples, const SvdqOptions& options) {
  const Array weight_array("weight", weight);
  const Array bias_array("bias", bias);
  const Array sample_array("samples", samples);
  const ReleasedGil released;
  return quantize_svdq(weight_array.view(), bias_array.view(), sample_array.view(), options);
}

void bind_layer(nb::module_& module) {
  nb::class_<SvdqLinear>(module, "SvdqLinear")
      .def(nb::init<const SvdqWeights&, const LinearOptions&>(), "weights"_a, "options"_a, WithoutGil())
      .def("run", run, "call"_a, "x"_a.none(), "codes"_a.none(), "norm"_a.none(), "nonlinearity"_a,
           "stage"_a.none(), "out"_a.none(), "dtype"_a.none())
      .def("quantize", quantize_for, "call"_a, "x"_a.none())
      .def("with_lora", with_lora, "name"_a, "down"_a, "up"_a, "strength"_a)
      .def("without_lora", &SvdqLinear::without_lora, "name"_a, WithoutGil())
      .def("with_lora_strength", &SvdqLinear::with_lora_strength, "name"_a, "strength"_a)
      .def("with_rank_scales", &SvdqLinear::with_rank_scales, "scales"_a)
      .def("weights", weights_with_rank_scales, WithoutGil(),
           "With the rank scales multiplied into the up matrix.")
      .def("dequantize", dequantize, "weight"_a, "bias"_a)
      .def("kernel", &SvdqLinear::kernel, "rows"_a)
      .def_prop_ro("rank_scales", &SvdqLinear::rank_scales)
      .def_prop_ro("loras", lora_strengths)
      .def_prop_ro("in_features", &SvdqLinear::in_features)
      .def_prop_ro("out_features", &SvdqLinear::out_features)
      .def_prop_ro("rank", &SvdqLinear::rank)
      .def_prop_ro("weight_type", &SvdqLinear::weight_type)
      .def_prop_ro("input_type", [](const SvdqLinear& self) { return quantizer_of(self).type; })
      .def_prop_ro("shifted", &SvdqLinear::shifted)
      .def_prop_ro("dtype", &SvdqLinear::dtype)
      .def_prop_ro("activations", &SvdqLinear::activations)
      .def_prop_ro("device", &SvdqLinear::device)
      .def_prop_ro("bytes", &SvdqLinear::bytes);

  nb::class_<SvdqMlp>(module, "SvdqMlp")
      .def(nb::init<SvdqLinear, SvdqLinear>(), "fc1"_a, "fc2"_a)
      .def("run", run_mlp, "call"_a, "x"_a.none(), "norm"_a.none(), "residual"_a.none());
}

}  // namespace

void bind_svdq(nb::module_& module) {
  nb::enum_<CodeType>(module, "CodeType")
      .value("int4", CodeType::int4)
      .value("uint4", CodeType::uint4)
      .value("e2m1", CodeType::e2m1)
      .value("int8", CodeType::int8)
      .value("e4m3", CodeType::e4m3);
  nb::enum_<Nonlinearity>(module, "Nonlinearity")
      .value("none", Nonlinearity::none)
      .value("gelu", Nonlinearity::gelu)
      .value("silu", Nonlinearity::silu)
      .value("glu", Nonlinearity::glu)
      .value("tanh", Nonlinearity::tanh)
      .value("sigmoid", Nonlinearity::sigmoid);

  bind_layer(module);
  module.def("quantize_activations", quantize, "call"_a, "x"_a.none(), "type"_a, "dtype"_a.none(), "shift"_a,
             "smooth"_a.none(), "down"_a.none(), "by_reciprocal"_a, "glu"_a, "device"_a.none());
  module.def("quantize_weights", round_weights, "weight"_a, "type"_a, "dtype"_a);

  module.attr("MAX_RANK") = LowRank::kMaxRank;
  nb::class_<SvdqOptions>(module, "SvdqOptions")
      .def(nb::init<CodeType, std::int64_t, bool, DType, std::optional<float>>(), "type"_a, "rank"_a,
           "shifted"_a, "dtype"_a, "smoothing"_a.none());
  module.def("quantize_svdq", svdquant, "weight"_a, "bias"_a.none(), "samples"_a.none(), "options"_a);
}

}  // namespace halfbyte::bindings
