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
#include "weights/parsed.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using Unpacked = std::pair<QuantizedMatrix, std::vector<std::string>>;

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
Unpacked unpack_layer(const Layer& layer, bool codes) {
  const ReleasedGil released;
  layouts::ParsedLayer parsed = layouts::parse(layer);
  if (codes) layouts::read_codes(parsed);
  return {std::move(parsed.matrix), std::move(parsed.warnings)};
}

Unpacked unpack_awq(NamedObjects tensors, bool codes, std::int64_t group_size, AwqPacking packing) {
  const char* zeros =
      packing == AwqPacking::gemv_fast && tensors.contains("scaled_zeros") ? "scaled_zeros" : "qzeros";
  NamedArrays arrays(std::move(tensors));
  return unpack_layer(AwqTensors{arrays["qweight"], arrays[zeros], arrays["scales"], group_size, packing},
                      codes);
}

Unpacked unpack_gptq(NamedObjects tensors, bool codes, int bits, std::int64_t group_size, GptqVersion version,
                     bool symmetric) {
  NamedArrays arrays(std::move(tensors));
  return unpack_layer(GptqTensors{arrays["qweight"], arrays["qzeros"], arrays["scales"], arrays["g_idx"],
                                  bits, group_size, version, symmetric},
                      codes);
}

Unpacked unpack_compressed(NamedObjects tensors, bool codes, int bits, std::int64_t group_size,
                           bool whole_fields) {
  NamedArrays arrays(std::move(tensors));
  return unpack_layer(
      CompressedTensors{arrays["weight_packed"], arrays["weight_scale"], arrays["weight_shape"],
                        arrays["weight_zero_point"], arrays["weight_g_idx"], bits, group_size, whole_fields},
      codes);
}

Unpacked unpack_compressed_int8(NamedObjects tensors, bool codes, std::int64_t group_size,
                                CompressedInt8Tensors::Inputs inputs) {
  NamedArrays arrays(std::move(tensors));
  return unpack_layer(
      CompressedInt8Tensors{arrays["weight"], arrays["weight_scale"], arrays["weight_zero_point"],
                            arrays["weight_g_idx"], arrays["input_scale"], arrays["input_zero_point"],
                            group_size, inputs},
      codes);
}

Unpacked unpack_fp8(NamedObjects tensors, bool codes, std::int64_t block_rows, std::int64_t block_columns,
                    bool fp8_inputs) {
  const char* scale = tensors.contains("weight_scale_inv") ? "weight_scale_inv" : "weight_scale";
  NamedArrays arrays(std::move(tensors));
  return unpack_layer(
      Fp8Tensors{arrays["weight"], arrays[scale], block_rows, block_columns, scale, fp8_inputs}, codes);
}

Unpacked unpack_nvfp4(NamedObjects tensors, bool codes) {
  const char* weight = tensors.contains("weight_packed") ? "weight_packed" : "weight";
  NamedArrays arrays(std::move(tensors));
  return unpack_layer(Nvfp4Tensors{arrays[weight], arrays["weight_scale"], arrays["weight_global_scale"],
                                   arrays["weight_scale_2"]},
                      codes);
}

Unpacked unpack_mxfp4(NamedObjects tensors, bool codes) {
  const bool blocks = tensors.contains("blocks");
  NamedArrays arrays(std::move(tensors));
  if (blocks) return unpack_layer(Mxfp4BlockTensors{arrays["blocks"], arrays["scales"]}, codes);
  return unpack_layer(Mxfp4Tensors{arrays["weight_packed"], arrays["weight_scale"]}, codes);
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

Unpacked unpack_nunchaku_w4a16(NamedObjects tensors, bool codes) {
  NamedArrays arrays(std::move(tensors));
  return unpack_layer(w4a16_tensors(arrays), codes);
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
  module.def("unpack_nunchaku_w4a16", unpack_nunchaku_w4a16, "tensors"_a, "codes"_a);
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

  const char* doc =
      "The matrix and its warnings. Without `codes` the packed tensor is not read, and the matrix is good "
      "only for its format.";
  module.def("unpack_awq", unpack_awq, "tensors"_a, "codes"_a, "group_size"_a, "packing"_a, doc);
  module.def("unpack_gptq", unpack_gptq, "tensors"_a, "codes"_a, "bits"_a, "group_size"_a, "version"_a,
             "symmetric"_a, doc);
  module.def("unpack_compressed", unpack_compressed, "tensors"_a, "codes"_a, "bits"_a, "group_size"_a,
             "whole_fields"_a, doc);
  module.def("unpack_compressed_int8", unpack_compressed_int8, "tensors"_a, "codes"_a, "group_size"_a,
             "inputs"_a, doc);
  module.def("unpack_fp8", unpack_fp8, "tensors"_a, "codes"_a, "block_rows"_a, "block_columns"_a,
             "fp8_inputs"_a, doc);
  module.def("unpack_nvfp4", unpack_nvfp4, "tensors"_a, "codes"_a, doc);
  module.def("unpack_mxfp4", unpack_mxfp4, "tensors"_a, "codes"_a, doc);
  bind_nunchaku(module);
}

}  // namespace halfbyte::bindings
