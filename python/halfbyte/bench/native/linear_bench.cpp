#include "bench/native/linear_bench.h"

#include <utility>

#include "bench/native/random_weights.h"
#include "core/check.h"
#include "core/floats.h"
#include "core/runtime.h"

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
  Tensors tensors;
  const GemmCall call{.x = tensors.random(device, dtype, {rows, format.in_features}),
                      .y = tensors.empty(device, dtype, {rows, format.out_features}),
                      .stream = {stream_.get()},
                      .workspace = tensors.workspace(device, layer().workspace_bytes(rows))};
  return {std::move(tensors), call, {sample_, call.x}, {sample_, call.x, format.bits()}};
}

Measurement LinearBench::measure(std::int64_t rows, DType dtype, const std::string& kernel) {
  if (!problem_ || problem_->call.x.shape[0] != rows || problem_->call.x.dtype != dtype) {
    problem_.reset();
    problem_ = make_problem(rows, dtype);
  }
  const GemmCall& call = problem_->call;
  const bool rounds = (kernel.empty() ? layer().kernel(rows) : kernel).starts_with("wgmma-fp8");
  const GemmCheck& check = rounds ? problem_->fp8_check : problem_->check;
  // A replay ends with the known weights, so the second check sees what overlapping calls do to each other.
  return check_and_time(
      call.y, call.stream, copies_.size(), [&](std::size_t copy) { copies_[copy]->run(call, kernel); },
      [&] { return check.error(call.y); }, tolerance(dtype, layer().options()));
}

}  // namespace halfbyte::bench
