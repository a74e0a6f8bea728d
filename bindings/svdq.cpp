// halfbyte/svdq.h and halfbyte/activation_codes.h. `stream` and `allocate` are those of CallArrays.
#include "halfbyte/svdq.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <new>
#include <optional>
#include <string>
#include <tuple>

#include "call_arrays.h"
#include "core/check.h"
#include "core/floats.h"
#include "gil.h"
#include "module.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;

// The fields of each struct, in its order, with Python arrays for its tensors.
using CodeFields = std::tuple<CodeType, nb::object, nb::object, nb::object>;
using HeadFields = std::tuple<nb::object, nb::object, float, nb::object, nb::object>;
using AttentionFields = std::tuple<std::int64_t, float, nb::object>;
using NextLayer = std::tuple<const SvdqLinear*, CodeFields>;

ActivationCodes codes_of(CallArrays& arrays, const CodeFields& fields, Access access) {
  const auto& [type, codes, scales, low_rank] = fields;
  return {type, arrays.rows("codes", codes, access), arrays.rows("scales", scales, access),
          arrays.rows("low_rank", low_rank, access)};
}

ActivationQuantizer quantizer_of(const SvdqLinear& layer) {
  const std::optional<ActivationQuantizer> quantizer = layer.quantizer();
  if (!quantizer) fail("layer: expected one that takes codes, found one whose route has none");
  return *quantizer;
}

void run(const SvdqLinear& layer, nb::handle x, const std::optional<CodeFields>& codes, nb::handle y,
         Nonlinearity nonlinearity, std::uintptr_t stream, nb::handle allocate,
         const std::optional<NextLayer>& next, const std::optional<HeadFields>& heads,
         const std::optional<AttentionFields>& attention) {
  CallArrays arrays(layer.device(), stream, allocate);
  const TensorView input = arrays.rows("x", x);
  const ActivationCodes coded = codes ? codes_of(arrays, *codes, Access::read) : ActivationCodes{};
  const TensorView output = arrays.rows("y", y, Access::write);

  Epilogue epilogue{nonlinearity};
  if (next) {
    epilogue.stage = Requantization{quantizer_of(*std::get<0>(*next)),
                                    codes_of(arrays, std::get<1>(*next), Access::write)};
  } else if (heads) {
    const auto& [query, key, epsilon, rotary, pool] = *heads;
    epilogue.stage =
        RotatedHeads{arrays.tensor("query_norm_weight", query), arrays.tensor("key_norm_weight", key),
                     epsilon, arrays.tensor("rotary", rotary), arrays.tensor("pool", pool, Access::write)};
  } else if (attention) {
    const auto& [tokens, epsilon, sums] = *attention;
    epilogue.stage = LinearAttention{tokens, epsilon, arrays.tensor("sums", sums, Access::write)};
  }

  const std::int64_t rows = codes ? coded.codes.shape[0] : input.shape[0];
  arrays.run(layer.workspace_bytes(rows, epilogue), [&](Stream queue, Workspace workspace) {
    if (codes) {
      layer.run(coded, output, epilogue, queue, workspace);
    } else {
      layer.run(input, output, epilogue, queue, workspace);
    }
  });
}

void run_mlp(const SvdqMlp& mlp, nb::handle x, nb::handle y, std::uintptr_t stream, nb::handle allocate) {
  CallArrays arrays(mlp.fc1().device(), stream, allocate);
  const TensorView input = arrays.rows("x", x);
  const TensorView output = arrays.rows("y", y, Access::write);
  arrays.run(mlp.workspace_bytes(input.shape[0]),
             [&](Stream queue, Workspace workspace) { mlp.run(input, output, queue, workspace); });
}

void quantize_into(CallArrays& arrays, const TensorView& x, const ActivationQuantizer& quantizer,
                   const CodeFields& fields) {
  const ActivationCodes out = codes_of(arrays, fields, Access::write);
  const std::int64_t width = quantizer.glu ? x.shape[1] / 2 : x.shape[1];
  arrays.run(
      quantize_workspace_bytes(quantizer, x.shape[0], width, x.device),
      [&](Stream queue, Workspace workspace) { quantize_activations(x, quantizer, out, queue, workspace); });
}

void quantize_for(const SvdqLinear& layer, nb::handle x, const CodeFields& out, std::uintptr_t stream,
                  nb::handle allocate) {
  CallArrays arrays(layer.device(), stream, allocate);
  const TensorView input = arrays.rows("x", x);
  check_device("x", input, layer.device());
  quantize_into(arrays, input, quantizer_of(layer), out);
}

void quantize(nb::handle x, const CodeFields& out, DType dtype, float shift, nb::handle smooth,
              nb::handle down, bool by_reciprocal, bool glu, Device device, std::uintptr_t stream,
              nb::handle allocate) {
  CallArrays arrays(device, stream, allocate);
  const TensorView input = arrays.rows("x", x);
  check_device("x", input, device);
  quantize_into(arrays, input,
                {.type = std::get<0>(out),
                 .dtype = dtype,
                 .shift = shift,
                 .smooth = arrays.tensor("smooth", smooth),
                 .down = arrays.tensor("down", down),
                 .by_reciprocal = by_reciprocal,
                 .glu = glu},
                out);
}

/// The bytes and the groups of a row of codes.
std::tuple<std::int64_t, std::int64_t> code_sizes(CodeType type, std::int64_t width) {
  return {code_bytes_of(type, width), groups_of(type, width)};
}

std::optional<CodeType> input_type(const SvdqLinear& layer) {
  const std::optional<ActivationQuantizer> quantizer = layer.quantizer();
  return quantizer ? std::optional(quantizer->type) : std::nullopt;
}

std::vector<float> host_floats(const char* name, const TensorView& matrix, std::int64_t rows,
                               std::int64_t columns) {
  check_dtype(name, matrix, {DType::float32, DType::float16, DType::bfloat16});
  check_shape(name, matrix, {rows, columns});
  check_device(name, matrix, Device::cpu());
  check_contiguous(name, matrix);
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

SvdqWeights scaled_weights(const SvdqLinear& layer) {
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
      .def("run", run, "x"_a.none(), "codes"_a.none(), "y"_a.none(), "nonlinearity"_a, "stream"_a,
           "allocate"_a.none(), "next"_a = nb::none(), "heads"_a = nb::none(), "attention"_a = nb::none())
      .def("quantize", quantize_for, "x"_a, "out"_a, "stream"_a, "allocate"_a.none())
      .def("with_lora", with_lora, "name"_a, "down"_a, "up"_a, "strength"_a)
      .def("without_lora", &SvdqLinear::without_lora, "name"_a, WithoutGil())
      .def("with_lora_strength", &SvdqLinear::with_lora_strength, "name"_a, "strength"_a)
      .def("with_rank_scales", &SvdqLinear::with_rank_scales, "scales"_a)
      .def("weights", scaled_weights, WithoutGil(), "With the rank scales multiplied into the up matrix.")
      .def("dequantize", dequantize, "weight"_a, "bias"_a)
      .def("kernel", &SvdqLinear::kernel, "rows"_a)
      .def_prop_ro("rank_scales", &SvdqLinear::rank_scales)
      .def_prop_ro("loras", lora_strengths)
      .def_prop_ro("in_features", &SvdqLinear::in_features)
      .def_prop_ro("out_features", &SvdqLinear::out_features)
      .def_prop_ro("rank", &SvdqLinear::rank)
      .def_prop_ro("weight_type", &SvdqLinear::weight_type)
      .def_prop_ro("input_type", input_type)
      .def_prop_ro("shifted", &SvdqLinear::shifted)
      .def_prop_ro("dtype", &SvdqLinear::dtype)
      .def_prop_ro("activations", &SvdqLinear::activations)
      .def_prop_ro("device", &SvdqLinear::device)
      .def_prop_ro("bytes", &SvdqLinear::bytes);

  nb::class_<SvdqMlp>(module, "SvdqMlp")
      .def(nb::init<SvdqLinear, SvdqLinear>(), "fc1"_a, "fc2"_a)
      .def("run", run_mlp, "x"_a, "y"_a, "stream"_a, "allocate"_a.none());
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
  module.def("code_sizes", code_sizes, "type"_a, "width"_a);
  module.def("quantize_activations", quantize, "x"_a, "out"_a, "dtype"_a, "shift"_a, "smooth"_a.none(),
             "down"_a.none(), "by_reciprocal"_a, "glu"_a, "device"_a, "stream"_a, "allocate"_a.none());
  module.def("quantize_weights", round_weights, "weight"_a, "type"_a, "dtype"_a);

  module.attr("MAX_RANK") = LowRank::kMaxRank;
  nb::class_<SvdqOptions>(module, "SvdqOptions")
      .def(nb::init<CodeType, std::int64_t, bool, DType, std::optional<float>>(), "type"_a, "rank"_a,
           "shifted"_a, "dtype"_a, "smoothing"_a.none());
  module.def("quantize_svdq", svdquant, "weight"_a, "bias"_a.none(), "samples"_a.none(), "options"_a);
}

}  // namespace halfbyte::bindings
