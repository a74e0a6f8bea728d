// The unpackers of halfbyte/layouts.h.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "arrays.h"
#include "layouts/parsed.h"
#include "module.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using Unpacked = std::pair<QuantizedMatrix, std::vector<std::string>>;

/// Views of the arrays in a dict. A name that is not there gives no tensor.
class NamedArrays {
 public:
  explicit NamedArrays(nb::dict arrays) : arrays_(std::move(arrays)) {}

  TensorView operator[](const char* name) {
    return held_.emplace_back(name, arrays_.get(name, nb::none())).view();
  }

 private:
  nb::dict arrays_;
  std::deque<Array> held_;
};

template <class Layer>
Unpacked unpack_layer(const Layer& layer, bool codes) {
  const nb::gil_scoped_release release;
  layouts::ParsedLayer parsed = layouts::parse(layer);
  if (codes) layouts::read_codes(parsed);
  return {std::move(parsed.matrix), std::move(parsed.warnings)};
}

using Arrays = nb::typed<nb::dict, nb::str, nb::object>;

Unpacked unpack_awq(Arrays tensors, bool codes, std::int64_t group_size, AwqPacking packing) {
  const char* zeros =
      packing == AwqPacking::gemv_fast && tensors.contains("scaled_zeros") ? "scaled_zeros" : "qzeros";
  NamedArrays arrays(std::move(tensors));
  return unpack_layer(AwqTensors{arrays["qweight"], arrays[zeros], arrays["scales"], group_size, packing},
                      codes);
}

Unpacked unpack_gptq(Arrays tensors, bool codes, int bits, std::int64_t group_size, GptqVersion version,
                     bool symmetric) {
  NamedArrays arrays(std::move(tensors));
  return unpack_layer(GptqTensors{arrays["qweight"], arrays["qzeros"], arrays["scales"], arrays["g_idx"],
                                  bits, group_size, version, symmetric},
                      codes);
}

Unpacked unpack_compressed(Arrays tensors, bool codes, int bits, std::int64_t group_size, bool whole_fields) {
  NamedArrays arrays(std::move(tensors));
  return unpack_layer(
      CompressedTensors{arrays["weight_packed"], arrays["weight_scale"], arrays["weight_shape"],
                        arrays["weight_zero_point"], arrays["weight_g_idx"], bits, group_size, whole_fields},
      codes);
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

  const char* doc =
      "The matrix and its warnings. Without `codes` the packed tensor is not read, and the matrix is good "
      "only "
      "for its format.";
  module.def("unpack_awq", unpack_awq, "tensors"_a, "codes"_a, "group_size"_a, "packing"_a, doc);
  module.def("unpack_gptq", unpack_gptq, "tensors"_a, "codes"_a, "bits"_a, "group_size"_a, "version"_a,
             "symmetric"_a, doc);
  module.def("unpack_compressed", unpack_compressed, "tensors"_a, "codes"_a, "bits"_a, "group_size"_a,
             "whole_fields"_a, doc);
}

}  // namespace halfbyte::bindings
