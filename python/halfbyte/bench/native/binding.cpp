// What halfbyte/bench measures with.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "bench/native/attention_bench.h"
#include "bench/native/environment.h"
#include "bench/native/experts_bench.h"
#include "bench/native/linear_bench.h"
#include "bench/native/model_bench.h"
#include "bench/native/recurrence_bench.h"
#include "bench/native/rwkv_bench.h"
#include "bench/native/svdq_bench.h"
#include "bench/native/timing.h"
#include "bench/native/vecquant_bench.h"
#include "core/runtime.h"
#include "module.h"
#include "weight_reader.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using bench::LinearBench;
using bench::Measurement;

void bind_timing(nb::module_& module) {
  nb::class_<Measurement>(module, "Measurement")
      .def_ro("seconds", &Measurement::seconds)
      .def_ro("error", &Measurement::error);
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
      .def("measure", &LinearBench::measure, "rows"_a, "dtype"_a, "kernel"_a);
}

void bind_attention_bench(nb::module_& module) {
  using bench::AttentionMeasurement;
  nb::class_<AttentionMeasurement, Measurement>(module, "AttentionMeasurement")
      .def_ro("cache_bytes", &AttentionMeasurement::cache_bytes)
      .def_ro("copies", &AttentionMeasurement::copies);
  nb::class_<bench::AttentionProblem>(module, "AttentionProblem")
      .def(nb::init<int, int, int, int, int, int, DType, float, bool>(), "sequences"_a, "context"_a,
           "query_heads"_a, "kv_heads"_a, "head_size"_a, "bits"_a, "dtype"_a, "key_bias"_a,
           "prompt"_a = false);
  module.def("measure_attention", bench::measure_attention, "device"_a, "problem"_a, "rotation_bytes"_a);
}

void bind_recurrence_bench(nb::module_& module) {
  module.def("measure_state_update", bench::measure_state_update, "device"_a, "tokens"_a, "heads"_a);
  module.def("measure_delta_net", bench::measure_delta_net, "device"_a, "tokens"_a, "key_heads"_a,
             "value_heads"_a);
}

void bind_vecquant_bench(nb::module_& module) {
  using Size = std::int64_t;
  nb::class_<bench::VecquantProblem>(module, "VecquantProblem")
      .def(nb::init<Size, Size, Size, Size, bool>(), "batch"_a, "rows"_a, "inputs"_a, "columns"_a,
           "scales_per_row"_a);
  module.def("measure_vecquant", bench::measure_vecquant, "device"_a, "problem"_a, "rotation_bytes"_a);
}

void bind_experts_bench(nb::module_& module) {
  nb::class_<bench::ExpertsMeasurement, Measurement>(module, "ExpertsMeasurement")
      .def_ro("read_bytes", &bench::ExpertsMeasurement::read_bytes)
      .def_ro("copies", &bench::ExpertsMeasurement::copies);
  module.def("measure_experts", bench::measure_experts, "config"_a, "gate_format"_a, "options"_a, "tokens"_a,
             "rotation_bytes"_a);
}

void bind_svdq_bench(nb::module_& module) {
  using bench::SvdqEpilogue;
  using bench::SvdqMeasurement;
  nb::enum_<SvdqEpilogue>(module, "SvdqEpilogue")
      .value("none", SvdqEpilogue::none)
      .value("gelu", SvdqEpilogue::gelu)
      .value("silu", SvdqEpilogue::silu)
      .value("glu", SvdqEpilogue::glu)
      .value("requantization", SvdqEpilogue::requantization)
      .value("rotated_heads", SvdqEpilogue::rotated_heads)
      .value("linear_attention", SvdqEpilogue::linear_attention);
  nb::class_<SvdqMeasurement>(module, "SvdqMeasurement")
      .def_ro("seconds", &SvdqMeasurement::seconds)
      .def_ro("plain_seconds", &SvdqMeasurement::plain_seconds)
      .def_ro("unfused_seconds", &SvdqMeasurement::unfused_seconds)
      .def_ro("error", &SvdqMeasurement::error)
      .def_ro("kernel", &SvdqMeasurement::kernel)
      .def_ro("bytes", &SvdqMeasurement::bytes)
      .def_ro("workspace_bytes", &SvdqMeasurement::workspace_bytes)
      .def_ro("copies", &SvdqMeasurement::copies);
  module.def(
      "measure_svdq",
      [](Device device, std::size_t rotation_bytes, std::int64_t out_features, std::int64_t in_features,
         CodeType weights, std::int64_t rank, bool shifted, Activations activations, std::int64_t rows,
         std::int64_t batch, SvdqEpilogue epilogue) {
        const LinearFormat format =
            svdq_format(out_features, in_features, weights, rank, shifted, DType::bfloat16, activations);
        return bench::measure_svdq(device, {format, rows, batch, epilogue}, rotation_bytes);
      },
      "device"_a, "rotation_bytes"_a, "out_features"_a, "in_features"_a, "weights"_a, "rank"_a, "shifted"_a,
      "activations"_a, "rows"_a, "batch"_a, "epilogue"_a);
}

void bind_model_bench(nb::module_& module) {
  using bench::ModelMeasurement;
  nb::class_<ModelMeasurement>(module, "ModelMeasurement")
      .def_ro("seconds", &ModelMeasurement::seconds)
      .def_ro("taken_bytes", &ModelMeasurement::taken_bytes)
      .def_prop_ro("weight_bytes", [](const ModelMeasurement& self) { return self.memory.weight_bytes; })
      .def_prop_ro("buffer_bytes", [](const ModelMeasurement& self) { return self.memory.buffer_bytes; })
      .def_prop_ro("cache_bytes", [](const ModelMeasurement& self) { return self.memory.cache_bytes; });
  nb::class_<bench::ModelProblem>(module, "ModelProblem")
      .def(nb::init<int, std::int64_t, bool, float>(), "sequences"_a, "context"_a, "prefill"_a,
           "top_p"_a = 1);
  nb::class_<bench::BlockFormats>(module, "BlockFormats")
      .def(nb::init<WeightFormat, WeightFormat>(), "experts"_a, "others"_a);
  module.def("measure_decoder", bench::measure_decoder, "config"_a, "options"_a, "formats"_a, "problem"_a);

  using bench::RwkvBench;
  nb::class_<RwkvBench>(module, "RwkvBench")
      .def(
          "__init__",
          [](RwkvBench* self, const RwkvConfig& config, const Reader& read, const ModelOptions& options) {
            new (self) RwkvBench(config, weight_reader(read), options);
          },
          "config"_a, "read"_a, "options"_a)
      .def("measure", &RwkvBench::measure, "problem"_a)
      .def("nonzero_share", &RwkvBench::nonzero_share);
}

}  // namespace

void bind_bench(nb::module_& module) {
  bind_timing(module);
  bind_linear_bench(module);
  bind_attention_bench(module);
  bind_recurrence_bench(module);
  bind_vecquant_bench(module);
  bind_experts_bench(module);
  bind_svdq_bench(module);
  bind_model_bench(module);
}

}  // namespace halfbyte::bindings
