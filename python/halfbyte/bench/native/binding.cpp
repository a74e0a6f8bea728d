// What halfbyte/bench measures with.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <utility>

#include "bench/native/attention_bench.h"
#include "bench/native/environment.h"
#include "bench/native/linear_bench.h"
#include "bench/native/model_bench.h"
#include "bench/native/scaled_bench.h"
#include "bench/native/timing.h"
#include "bench/native/vecquant_bench.h"
#include "core/runtime.h"
#include "module.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using bench::LinearBench;

void bind_timing(nb::module_& module) {
  module.attr("REPLAYS") = bench::kReplays;
  module.def("bench_environment", bench::environment);
  module.def("copies_to_pass", bench::copies_to_pass, "size"_a, "rotation_bytes"_a);
  module.def("streaming_read_seconds", bench::streaming_read_seconds, "device"_a, "size"_a,
             "rotation_bytes"_a);
  module.def(
      "median_seconds",
      [](Device device, std::uintptr_t stream, const std::function<void()>& replay) {
        return bench::median_seconds(device, {reinterpret_cast<void*>(stream)}, replay);
      },
      "device"_a, "stream"_a, "replay"_a);
  module.def(
      "synchronize", [](Device device) { Runtime::of(device).synchronize({}); }, "device"_a);
}

void bind_linear_bench(nb::module_& module) {
  nb::class_<LinearBench>(module, "LinearBench")
      .def(nb::init<const WeightFormat&, const LinearOptions&, std::size_t>(), "format"_a, "options"_a,
           "rotation_bytes"_a)
      .def_prop_ro("copies", &LinearBench::copies)
      .def_prop_ro("bytes", [](const LinearBench& self) { return self.layer().bytes(); })
      .def(
          "kernel", [](const LinearBench& self, std::int64_t rows) { return self.layer().kernel(rows); },
          "rows"_a)
      .def(
          "kernels", [](const LinearBench& self, std::int64_t rows) { return self.layer().kernels(rows); },
          "rows"_a)
      .def(
          "measure",
          [](LinearBench& self, std::int64_t rows, DType dtype, const std::string& kernel) {
            const auto [seconds, error] = self.measure(rows, dtype, kernel);
            return std::pair(seconds, error);
          },
          "rows"_a, "dtype"_a, "kernel"_a, "The seconds per call and the relative error.");
}

void bind_attention_bench(nb::module_& module) {
  using bench::AttentionMeasurement;
  nb::class_<AttentionMeasurement>(module, "AttentionMeasurement")
      .def_ro("seconds", &AttentionMeasurement::seconds)
      .def_ro("error", &AttentionMeasurement::error)
      .def_ro("cache_bytes", &AttentionMeasurement::cache_bytes)
      .def_ro("copies", &AttentionMeasurement::copies);
  module.def(
      "measure_attention",
      [](Device device, std::size_t rotation_bytes, int sequences, int context, int query_heads, int kv_heads,
         int head_size, int bits, DType dtype, float key_bias) {
        return bench::measure_attention(
            device, {sequences, context, query_heads, kv_heads, head_size, bits, dtype, key_bias},
            rotation_bytes);
      },
      "device"_a, "rotation_bytes"_a, "sequences"_a, "context"_a, "query_heads"_a, "kv_heads"_a,
      "head_size"_a, "bits"_a, "dtype"_a, "key_bias"_a);
}

void bind_vecquant_bench(nb::module_& module) {
  module.def(
      "measure_vecquant",
      [](Device device, std::size_t rotation_bytes, int batch, int rows, int inputs, int columns,
         bool scales_per_row) {
        const auto [seconds, error] =
            bench::measure_vecquant(device, {batch, rows, inputs, columns, scales_per_row}, rotation_bytes);
        return std::pair(seconds, error);
      },
      "device"_a, "rotation_bytes"_a, "batch"_a, "rows"_a, "inputs"_a, "columns"_a, "scales_per_row"_a,
      "The seconds per call and the relative error.");
}

void bind_scaled_bench(nb::module_& module) {
  using bench::ScaledEnding;
  using bench::ScaledMeasurement;
  nb::enum_<ScaledEnding>(module, "ScaledEnding")
      .value("none", ScaledEnding::none)
      .value("gelu", ScaledEnding::gelu)
      .value("silu", ScaledEnding::silu)
      .value("glu", ScaledEnding::glu)
      .value("requantization", ScaledEnding::requantization)
      .value("rotated_heads", ScaledEnding::rotated_heads)
      .value("linear_attention", ScaledEnding::linear_attention);
  nb::class_<ScaledMeasurement>(module, "ScaledMeasurement")
      .def_ro("seconds", &ScaledMeasurement::seconds)
      .def_ro("plain_seconds", &ScaledMeasurement::plain_seconds)
      .def_ro("unfused_seconds", &ScaledMeasurement::unfused_seconds)
      .def_ro("error", &ScaledMeasurement::error)
      .def_ro("kernel", &ScaledMeasurement::kernel)
      .def_ro("bytes", &ScaledMeasurement::bytes)
      .def_ro("workspace_bytes", &ScaledMeasurement::workspace_bytes)
      .def_ro("copies", &ScaledMeasurement::copies);
  module.def(
      "measure_scaled",
      [](Device device, std::size_t rotation_bytes, std::int64_t out_features, std::int64_t in_features,
         CodeType weights, std::int64_t rank, bool shifted, Activations activations, std::int64_t rows,
         std::int64_t batch, ScaledEnding ending) {
        const LinearFormat format =
            svdq_format(out_features, in_features, weights, rank, shifted, DType::bfloat16, activations);
        return bench::measure_scaled(device, {format, rows, batch, ending}, rotation_bytes);
      },
      "device"_a, "rotation_bytes"_a, "out_features"_a, "in_features"_a, "weights"_a, "rank"_a, "shifted"_a,
      "activations"_a, "rows"_a, "batch"_a, "ending"_a);
}

void bind_model_bench(nb::module_& module) {
  using bench::ModelMeasurement;
  nb::class_<ModelMeasurement>(module, "ModelMeasurement")
      .def_ro("seconds", &ModelMeasurement::seconds)
      .def_ro("taken_bytes", &ModelMeasurement::taken_bytes)
      .def_prop_ro("weight_bytes", [](const ModelMeasurement& self) { return self.memory.weight_bytes; })
      .def_prop_ro("buffer_bytes", [](const ModelMeasurement& self) { return self.memory.buffer_bytes; })
      .def_prop_ro("cache_bytes", [](const ModelMeasurement& self) { return self.memory.cache_bytes; });
  module.def(
      "measure_decoder",
      [](const DecoderConfig& config, const ModelOptions& options, const WeightFormat& block_format,
         int sequences, std::int64_t context, bool prefill) {
        return bench::measure_decoder(config, options, block_format, {sequences, context, prefill});
      },
      "config"_a, "options"_a, "block_format"_a, "sequences"_a, "context"_a, "prefill"_a);
}

}  // namespace

void bind_bench(nb::module_& module) {
  bind_timing(module);
  bind_linear_bench(module);
  bind_attention_bench(module);
  bind_vecquant_bench(module);
  bind_scaled_bench(module);
  bind_model_bench(module);
}

}  // namespace halfbyte::bindings
