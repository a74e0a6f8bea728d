// Quantizing a model, writing its layers, and scoring the result.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <new>
#include <optional>

#include "arrays.h"
#include "gil.h"
#include "models/calibration.h"
#include "module.h"
#include "quantize/rounding.h"
#include "quantize/scores.h"
#include "weight_reader.h"
#include "weights/writers.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using models::Blockwise;
using models::Calibrator;
using quantize::GridRule;
using Tokens = std::vector<std::int32_t>;

/// NumPy takes no bfloat16 through DLPack, so the scales of that type go as int16.
template <class Write>
NamedObjects exported(const Write& write) {
  NamedObjects arrays;
  for (auto& [name, tensor] : without_gil(write)) {
    const TensorView& view = tensor.view;
    arrays[name.c_str()] =
        export_array({tensor.memory, view.data}, view.dtype == DType::bfloat16 ? DType::int16 : view.dtype,
                     Shape(view.shape).first(view.rank), view.device);
  }
  return arrays;
}

void bind_writers(nb::module_& module) {
  nb::enum_<layouts::WrittenPacking>(module, "WrittenPacking")
      .value("awq_gemm", layouts::WrittenPacking::awq_gemm)
      .value("gptq", layouts::WrittenPacking::gptq)
      .value("compressed_tensors", layouts::WrittenPacking::compressed_tensors);
  module.def("check_writable", layouts::check_writable, "format"_a, "packing"_a);
  module.def("has_zero_of_0", layouts::has_zero_of_0, "matrix"_a);

  const char* doc = "DLPack arrays by their on-disk names. An int16 array holds the bits of bfloat16.";
  module.def(
      "write_awq",
      [](const QuantizedMatrix& matrix) { return exported([&] { return layouts::write_awq(matrix); }); },
      "matrix"_a, doc);
  module.def(
      "write_gptq",
      [](const QuantizedMatrix& matrix, GptqVersion version) {
        return exported([&] { return layouts::write_gptq(matrix, version); });
      },
      "matrix"_a, "version"_a, doc);
  module.def(
      "write_compressed",
      [](const QuantizedMatrix& matrix, DType scale_dtype, bool zero_points, bool group_indices) {
        return exported([&] {
          return layouts::write_compressed(matrix, {scale_dtype, zero_points, group_indices});
        });
      },
      "matrix"_a, "scale_dtype"_a, "zero_points"_a, "group_indices"_a, doc);
  module.def(
      "write_compressed_fp8",
      [](const QuantizedMatrix& matrix, DType scale_dtype) {
        return exported([&] { return layouts::write_compressed_fp8(matrix, scale_dtype); });
      },
      "matrix"_a, "scale_dtype"_a, doc);
}

/// `read` returns an array or None. `progress` gets the number of the block's weights that are done.
models::QuantizedBlock quantize_next_block(
    Calibrator& quantizer, const Reader& read,
    const nb::typed<nb::callable, nb::object(std::int64_t)>& progress) {
  const auto report = [&progress](std::int64_t done) {
    check_signals();
    with_gil([&] { call_python(progress, done); });
  };
  return without_gil([&] { return quantizer.quantize_next_block(weight_reader(read), report); });
}

void bind_methods(nb::module_& module) {
  nb::class_<GridRule>(module, "GridRule")
      .def(nb::init<int, std::int64_t, bool, bool, bool>(), "bits"_a, "group_size"_a, "symmetric"_a,
           "nonzero_zeros"_a = false, "bfloat16_scales"_a = false);
  module.def(
      "round_to_nearest",
      [](nb::handle weight, const GridRule& rule) {
        const Array array("weight", weight);
        return without_gil([&] { return quantize::round_to_nearest(array.view(), rule); });
      },
      "weight"_a, "rule"_a);
  module.def(
      "round_to_fp8",
      [](nb::handle weight, bool bfloat16_scales) {
        const Array array("weight", weight);
        return without_gil([&] { return quantize::round_to_fp8(array.view(), bfloat16_scales); });
      },
      "weight"_a, "bfloat16_scales"_a);
  module.def(
      "round_to_mxfp4",
      [](nb::handle weight, nb::handle blocks, nb::handle scales) {
        const Array array("weight", weight);
        const Array codes("blocks", blocks, Access::write);
        const Array exponents("scales", scales, Access::write);
        without_gil([&] { quantize::round_to_mxfp4(array.view(), codes.view(), exponents.view()); });
      },
      "weight"_a, "blocks"_a, "scales"_a);
  module.def("rounded_format", quantize::rounded_format, "out_features"_a, "in_features"_a, "bits"_a);

  nb::enum_<models::CalibratedMethod>(module, "CalibratedMethod")
      .value("fitted", models::CalibratedMethod::fitted)
      .value("gptq", models::CalibratedMethod::gptq)
      .value("awq", models::CalibratedMethod::awq);
  nb::class_<models::QuantizedBlock>(module, "QuantizedBlock")
      .def_ro("matrices", &models::QuantizedBlock::matrices)
      .def_ro("vectors", &models::QuantizedBlock::vectors);
  nb::class_<Calibrator>(module, "Calibrator")
      .def(
          "__init__",
          [](Calibrator* self, const models::AnyConfig& config, Device device,
             models::CalibratedMethod method, bool act_order, const std::map<std::string, GridRule>& rules,
             const Tokens& tokens, std::int64_t length, const Reader& read) {
            const ReleasedGil released;
            new (self)
                Calibrator(config, device, {method, act_order, rules}, tokens, length, weight_reader(read));
          },
          "config"_a, "device"_a, "method"_a, "act_order"_a, "rules"_a, "tokens"_a, "length"_a, "read"_a)
      .def("quantize_next_block", quantize_next_block, "read"_a, "progress"_a);
}

void bind_blockwise(nb::module_& module) {
  nb::class_<Blockwise>(module, "Blockwise")
      .def(
          "__init__",
          [](Blockwise* self, const models::AnyConfig& config, Device device, const Tokens& tokens,
             std::int64_t length, const Reader& read) {
            const ReleasedGil released;
            new (self) Blockwise(config, device, tokens, length, weight_reader(read));
          },
          "config"_a, "device"_a, "tokens"_a, "length"_a, "read"_a)
      .def(
          "run_next_block",
          [](Blockwise& self, const Reader& read) {
            without_gil([&] { self.run_next_block(weight_reader(read), check_signals); });
          },
          "read"_a)
      .def(
          "compare_next_block",
          [](Blockwise& self, const Reader& read, const std::vector<Reader>& others) {
            std::vector<WeightReader> readers(others.size());
            std::ranges::transform(others, readers.begin(), weight_reader);
            return without_gil(
                [&] { return self.compare_next_block(weight_reader(read), readers, check_signals); });
          },
          "read"_a, "others"_a)
      .def(
          "run_head",
          [](const Blockwise& self, const Reader& read, nb::handle out) {
            const Array logits("logits", out, Access::write);
            without_gil([&] { self.run_head(weight_reader(read), logits.view()); });
          },
          "read"_a, "logits"_a);
}

void bind_scores(nb::module_& module) {
  nb::class_<quantize::Scores>(module, "Scores")
      .def_ro("loss", &quantize::Scores::loss)
      .def_ro("reference_loss", &quantize::Scores::reference_loss)
      .def_ro("divergence", &quantize::Scores::divergence)
      .def_ro("agreements", &quantize::Scores::agreements);
  module.def(
      "score_logits",
      [](nb::handle logits, nb::handle reference, const std::vector<std::int32_t>& targets) {
        const Array found("logits", logits);
        const Array wanted("reference", reference);
        return without_gil([&] { return quantize::score_logits(found.view(), wanted.view(), targets); });
      },
      "logits"_a, "reference"_a.none(), "targets"_a);
}

}  // namespace

void bind_quantize(nb::module_& module) {
  bind_writers(module);
  bind_methods(module);
  bind_blockwise(module);
  bind_scores(module);
}

}  // namespace halfbyte::bindings
