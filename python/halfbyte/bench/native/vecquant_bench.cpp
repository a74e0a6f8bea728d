#include "bench/native/vecquant_bench.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "bench/native/tensors.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "core/floats.h"
#include "device/cpu/threads.h"
#include "ops/vecquant/reference.h"

namespace halfbyte::bench {
namespace {

constexpr std::int64_t kSampledMatrices = 3;

struct Operands {
  TensorView x;
  CodedMatrices weights;
  TensorView out;
};

Operands random_operands(Tensors& tensors, const VecquantProblem& problem) {
  const auto [batch, rows, inputs, columns, per_row] = problem;
  const TensorView codes = tensors.empty(Device::cpu(), DType::uint8, {batch, inputs, columns});
  auto* bytes = static_cast<std::uint8_t*>(codes.data);
  cpu::parallel_for(codes.elements(), 4, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) bytes[i] = static_cast<std::uint8_t>(random_bits(1, i));
  });
  const std::int64_t tokens = per_row ? inputs : columns;
  return {tensors.random(Device::cpu(), DType::float16, {batch, rows, inputs}),
          {.codes = codes,
           .scales = tensors.random(Device::cpu(), DType::float16, {batch, tokens}, 0.02F, 0.004F),
           .zeros = tensors.random(Device::cpu(), DType::float16, {batch, tokens}, 128, 16),
           .scales_per = per_row ? ScalesPer::row : ScalesPer::column},
          tensors.empty(Device::cpu(), DType::float16, {batch, rows, columns})};
}

/// The operands with `change` applied to each tensor.
template <class Change>
Operands changed(Operands operands, Change change) {
  CodedMatrices& weights = operands.weights;
  for (TensorView* tensor : {&operands.x, &weights.codes, &weights.scales, &weights.zeros, &operands.out}) {
    *tensor = change(*tensor);
  }
  return operands;
}

double sampled_error(const Operands& host, const TensorView& out) {
  Tensors tensors;
  const TensorView found = tensors.copy_to(Device::cpu(), out);
  std::vector<float> sample;
  std::vector<double> expected;
  for (const std::int64_t matrix : sample_indices(out.shape[0], kSampledMatrices)) {
    const Operands one = changed(host, [&](const TensorView& tensor) { return tensor.slice(0, matrix, 1); });
    std::ranges::copy(reference::quantized_matmul(one.x, one.weights, one.out, false),
                      std::back_inserter(expected));
    std::ranges::copy(to_floats(found.slice(0, matrix, 1)), std::back_inserter(sample));
  }
  return relative_error(sample, expected, to_floats(found));
}

}  // namespace

Measurement measure_vecquant(Device device, const VecquantProblem& problem, std::size_t rotation_bytes) {
  if (std::min({problem.batch, problem.rows, problem.inputs, problem.columns}) < 1) {
    fail("problem: expected sizes of at least 1");
  }
  Runtime& runtime = Runtime::of(device);
  const auto owned_stream = runtime.create_stream();
  const Stream stream{owned_stream.get()};
  Tensors tensors;
  const Operands host = random_operands(tensors, problem);
  std::vector<Operands> copies(copies_to_pass(Tensors::bytes(host.weights.codes), rotation_bytes));
  for (Operands& copy : copies) {
    copy = changed(host, [&](const TensorView& tensor) { return tensors.copy_to(device, tensor); });
  }

  const auto call = [&](std::size_t copy) {
    const auto& [x, weights, out] = copies[copy];
    runtime.fill(out.data, 0, Tensors::bytes(out), stream);
    quantized_matmul(x, weights, out, {.accumulate = true, .stream = stream});
  };
  const TensorView& last = copies.back().out;
  return check_and_time(
      last, stream, copies.size(), call, [&] { return sampled_error(host, last); }, 1e-3);
}

}  // namespace halfbyte::bench
