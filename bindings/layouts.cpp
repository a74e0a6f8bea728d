// The unpackers of halfbyte/layouts.h and halfbyte/nunchaku.h.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "arrays.h"
#include "gil.h"
#include "module.h"
#include "parsed_layer.h"
#include "weights/matrix.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using Parsed = std::pair<ParsedArrays, std::vector<std::string>>;

/// Views of the arrays in a dict. A name that is not there gives no tensor.
class NamedArrays {
 public:
  explicit NamedArrays(nb::dict arrays, Access access = Access::read)
      : arrays_(std::move(arrays)), access_(access) {}

  TensorView operator[](const char* name) {
    return held_.emplace_back(name, arrays_.get(name, nb::none()), access_).view();
  }

 private:
  nb::dict arrays_;
  Access access_;
  std::deque<Array> held_;
};

template <class Layer>
Parsed parse_layer(NamedArrays& arrays, const Layer& layer) {
  ParsedArrays parsed{without_gil([&] { return layouts::parse(layer); }),
                      {new NamedArrays(std::move(arrays)),
                       [](const NamedArrays* dropped) { with_gil([&] { delete dropped; }); }}};
  std::vector<std::string> warnings = std::move(parsed.layer.warnings);
  return {std::move(parsed), std::move(warnings)};
}

QuantizedMatrix read_matrix(const ParsedArrays& self) {
  QuantizedMatrix matrix = self.layer.matrix;
  layouts::read_codes(matrix, layouts::code_reader(self.layer));
  return matrix;
}

nb::object inputs_key(const ParsedArrays& self) {
  const QuantizedMatrix& matrix = self.layer.matrix;
  const nb::bytes order(matrix.input_order.data(), matrix.input_order.size() * sizeof(std::int32_t));
  if (const auto& rounding = matrix.int8_inputs) {
    return nb::make_tuple(order, rounding->scale, rounding->zero, rounding->levels);
  }
  return nb::make_tuple(order);
}

Parsed parse_awq(NamedObjects tensors, std::int64_t group_size, AwqPacking packing) {
  const char* zeros =
      packing == AwqPacking::gemv_fast && tensors.contains("scaled_zeros") ? "scaled_zeros" : "qzeros";
  NamedArrays arrays(std::move(tensors));
  return parse_layer(arrays,
                     AwqTensors{arrays["qweight"], arrays[zeros], arrays["scales"], group_size, packing});
}

Parsed parse_gptq(NamedObjects tensors, int bits, std::int64_t group_size, GptqVersion version,
                  bool symmetric) {
  NamedArrays arrays(std::move(tensors));
  return parse_layer(arrays, GptqTensors{arrays["qweight"], arrays["qzeros"], arrays["scales"],
                                         arrays["g_idx"], bits, group_size, version, symmetric});
}

Parsed parse_compressed(NamedObjects tensors, int bits, std::int64_t group_size, bool whole_fields) {
  NamedArrays arrays(std::move(tensors));
  return parse_layer(arrays, CompressedTensors{arrays["weight_packed"], arrays["weight_scale"],
                                               arrays["weight_shape"], arrays["weight_zero_point"],
                                               arrays["weight_g_idx"], bits, group_size, whole_fields});
}

Parsed parse_compressed_int8(NamedObjects tensors, std::int64_t group_size,
                             CompressedInt8Tensors::Inputs inputs) {
  NamedArrays arrays(std::move(tensors));
  return parse_layer(
      arrays, CompressedInt8Tensors{arrays["weight"], arrays["weight_scale"], arrays["weight_zero_point"],
                                    arrays["weight_g_idx"], arrays["input_scale"], arrays["input_zero_point"],
                                    group_size, inputs});
}

Parsed parse_fp8(NamedObjects tensors, std::int64_t block_rows, std::int64_t block_columns, bool fp8_inputs) {
  const char* scale = tensors.contains("weight_scale_inv") ? "weight_scale_inv" : "weight_scale";
  NamedArrays arrays(std::move(tensors));
  return parse_layer(
      arrays, Fp8Tensors{arrays["weight"], arrays[scale], block_rows, block_columns, scale, fp8_inputs});
}

Parsed parse_nvfp4(NamedObjects tensors) {
  const char* weight = tensors.contains("weight_packed") ? "weight_packed" : "weight";
  NamedArrays arrays(std::move(tensors));
  return parse_layer(arrays, Nvfp4Tensors{arrays[weight], arrays["weight_scale"],
                                          arrays["weight_global_scale"], arrays["weight_scale_2"]});
}

Parsed parse_mxfp4(NamedObjects tensors) {
  const bool blocks = tensors.contains("blocks");
  NamedArrays arrays(std::move(tensors));
  if (blocks) return parse_layer(arrays, Mxfp4BlockTensors{arrays["blocks"], arrays["scales"]});
  return parse_layer(arrays, Mxfp4Tensors{arrays["weight_packed"], arrays["weight_scale"]});
}

NunchakuTensors nunchaku_tensors(NamedArrays& arrays) {
  return {arrays["qweight"],   arrays["wscales"], arrays["bias"],    arrays["smooth"],
          arrays["lora_down"], arrays["lora_up"], arrays["wtscale"], arrays["wcscales"]};
}

NunchakuW4A16Tensors w4a16_tensors(NamedArrays& arrays) {
  return {arrays["qweight"], arrays["wscales"], arrays["wzeros"]};
}

SvdqWeights unpack_nunchaku(NamedObjects tensors, std::int64_t out_features, std::int64_t in_features,
                            bool shifted) {
  NamedArrays arrays(std::move(tensors));
  NunchakuTensors layer = nunchaku_tensors(arrays);
  layer.out_features = out_features;
  layer.in_features = in_features;
  layer.shifted = shifted;
  const ReleasedGil released;
  return unpack(layer);
}

Parsed parse_nunchaku_w4a16(NamedObjects tensors) {
  NamedArrays arrays(std::move(tensors));
  return parse_layer(arrays, w4a16_tensors(arrays));
}

template <class Weights, auto kTensorsOf>
void pack_layer(const Weights& weights, NamedObjects tensors) {
  NamedArrays arrays(std::move(tensors), Access::write);
  const auto layer = kTensorsOf(arrays);
  const ReleasedGil released;
  pack(weights, layer);
}

void bind_nunchaku(nb::module_& module) {
  nb::class_<SvdqWeights>(module, "SvdqWeights")
      .def_prop_ro("out_features", [](const SvdqWeights& self) { return self.residual.out_features; })
      .def_prop_ro("in_features", [](const SvdqWeights& self) { return self.residual.in_features; })
      .def_prop_ro("rank", [](const SvdqWeights& self) { return self.low_rank.rank; })
      .def_rw("dtype", &SvdqWeights::dtype);

  module.def("unpack_nunchaku", unpack_nunchaku, "tensors"_a, "out_features"_a, "in_features"_a, "shifted"_a);
  module.def("parse_nunchaku_w4a16", parse_nunchaku_w4a16, "tensors"_a);
  module.def("pack_nunchaku", pack_layer<SvdqWeights, nunchaku_tensors>, "weights"_a, "tensors"_a);
  module.def("pack_nunchaku_w4a16", pack_layer<QuantizedMatrix, w4a16_tensors>, "matrix"_a, "tensors"_a);
}

}  // namespace

void bind_layouts(nb::module_& module) {
  nb::enum_<AwqPacking>(module, "AwqPacking")
      .value("gemm", AwqPacking::gemm)
      .value("gemv", AwqPacking::gemv)
      .value("gemv_fast", AwqPacking::gemv_fast);
  nb::enum_<GptqVersion>(module, "GptqVersion")
      .value("v1", GptqVersion::v1)
      .value("v1_legacy_3bit", GptqVersion::v1_legacy_3bit)
      .value("v2", GptqVersion::v2);
  nb::enum_<CompressedInt8Tensors::Inputs>(module, "CompressedInputs")
      .value("unquantized", CompressedInt8Tensors::Inputs::unquantized)
      .value("dynamic", CompressedInt8Tensors::Inputs::dynamic)
      .value("fixed", CompressedInt8Tensors::Inputs::fixed);

  nb::class_<ParsedArrays>(module, "ParsedLayer", "A checked layer whose codes have not been looked at.")
      .def_prop_ro("format", [](const ParsedArrays& self) { return layouts::format_of(self.layer.matrix); })
      .def_prop_ro("inputs_key", inputs_key, "Equal for layers that order and round their inputs alike.")
      .def("matrix", read_matrix, WithoutGil())
      .def(
          "open_codes",
          [](ParsedArrays& self) { self.codes = layouts::code_reader(self.layer, self.arrays); },
          WithoutGil(), "Checks the codes, so that `load_decoder` can take this in place of its matrix.");

  const char* doc = "The layer and its warnings. The packed tensor is not read.";
  module.def("parse_awq", parse_awq, "tensors"_a, "group_size"_a, "packing"_a, doc);
  module.def("parse_gptq", parse_gptq, "tensors"_a, "bits"_a, "group_size"_a, "version"_a, "symmetric"_a,
             doc);
  module.def("parse_compressed", parse_compressed, "tensors"_a, "bits"_a, "group_size"_a, "whole_fields"_a,
             doc);
  module.def("parse_compressed_int8", parse_compressed_int8, "tensors"_a, "group_size"_a, "inputs"_a, doc);
  module.def("parse_fp8", parse_fp8, "tensors"_a, "block_rows"_a, "block_columns"_a, "fp8_inputs"_a, doc);
  module.def("parse_nvfp4", parse_nvfp4, "tensors"_a, doc);
  module.def("parse_mxfp4", parse_mxfp4, "tensors"_a, doc);
  bind_nunchaku(module);
}

}  // namespace halfbyte::bindings
