#include "bench/native/linear_bench.h"

#include <algorithm>
#include <utility>

#include "bench/native/random_weights.h"
#include "bench/native/timing.h"
#include "core/check.h"
#include "core/floats.h"
#include "core/runtime.h"
#include "device/cpu/threads.h"

namespace halfbyte::bench {

LinearBench::LinearBench(const WeightFormat& format, const LinearOptions& options, std::size_t rotation_bytes)
    : LinearBench(reference::random_matrix(format, 0), options, rotation_bytes) {}

LinearBench::LinearBench(const QuantizedMatrix& matrix, const LinearOptions& options,
                         std::size_t rotation_bytes)
    : LinearBench(matrix, ops::pack_linear(matrix, {}, options), rotation_bytes) {}

LinearBench::LinearBench(const QuantizedMatrix& matrix, ops::LinearPtr layer, std::size_t rotation_bytes)
    : sample_(matrix) {
  const std::size_t copies = copies_to_pass(layer->bytes(), rotation_bytes);
  for (std::size_t seed = 1; seed < copies; ++seed) {
    copies_.push_back(reference::random_linear(layer->format(), seed, layer->options()));
  }
  stream_ = Runtime::of(layer->options().device).create_stream();
  copies_.push_back(std::move(layer));
}

LinearBench::Problem LinearBench::make_problem(std::int64_t rows, DType dtype) const {
  if (rows < 1) fail("rows: expected at least 1, found ", rows);
  if (!is_float(dtype)) fail("dtype: expected a float type, found ", to_string(dtype));
  const WeightFormat& format = layer().format();
  const Device device = layer().options().device;
  Runtime& runtime = Runtime::of(device);

  const std::int64_t elements = rows * format.in_features;
  const std::size_t x_bytes = elements * size_of(dtype);
  const auto host_x = Runtime::of(Device::cpu()).allocate(x_bytes);
  cpu::parallel_for(elements, 16, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) store_float(host_x.get(), dtype, i, random_bell(1, i));
  });

  const std::size_t workspace_bytes = layer().workspace_bytes(rows);
  const auto x = runtime.allocate(x_bytes);
  const auto y = runtime.allocate(rows * format.out_features * size_of(dtype));
  const auto workspace = runtime.allocate(std::max<std::size_t>(workspace_bytes, 1));
  runtime.copy_now(x.get(), host_x.get(), x_bytes);
  return {.memory = {x, y, workspace},
          .call = {.x = TensorView(x.get(), dtype, {rows, format.in_features}, device),
                   .y = TensorView(y.get(), dtype, {rows, format.out_features}, device),
                   .stream = {stream_.get()},
                   .workspace = {workspace.get(), workspace_bytes}},
          .check = {sample_, TensorView(host_x.get(), dtype, {rows, format.in_features})}};
}

Measurement LinearBench::measure(std::int64_t rows, DType dtype, const std::string& kernel) {
  if (!problem_ || problem_->call.x.shape[0] != rows || problem_->call.x.dtype != dtype) {
    problem_.reset();
    problem_ = make_problem(rows, dtype);
  }
  const GemmCall& call = problem_->call;
  const Device device = call.y.device;
  Runtime& runtime = Runtime::of(device);

  const auto checked_error = [&](const char* when) {
    runtime.synchronize(call.stream);
    return checked(problem_->check.error(call.y), tolerance(dtype, layer().options()), when);
  };

  runtime.fill(call.y.data, 0xFF, call.y.elements() * size_of(dtype), call.stream);  // NaN in every type
  layer().run(call, kernel);
  checked_error("from a single call");

  // A replay ends with the known weights, so the second check sees what overlapping calls do to each other.
  const double seconds = seconds_per_copy(device, call.stream, copies_.size(),
                                          [&](std::size_t copy) { copies_[copy]->run(call, kernel); });
  return {seconds, checked_error("after the replays")};
}

}  // namespace halfbyte::bench
