#include "ops/gemm/linear.h"

#include "core/tensor_checks.h"
#include "device/cpu/threads.h"
#include "ops/gemm/checks.h"
#include "weights/code_values.h"

namespace halfbyte::ops {
namespace {

/// Writes row n of the dense matrix, and returns its bias.
float dequantize_row(const SvdqWeights& weights, const LinearFormat& format,
                     std::span<const float> rank_scales, std::int64_t n, float* row) {
  const QuantizedMatrix& matrix = weights.residual;
  const std::int64_t inputs = format.in_features;
  const double channel_scale = weights.channel_scales.empty() ? 1 : weights.channel_scales[n];
  const float* scales = &matrix.scales[n * matrix.groups()];
  double sum = 0;
  for (std::int64_t k = 0; k < inputs; ++k) {
    const double value = channel_scale * weight_value(format.weight_type(), matrix.codes[n * inputs + k]) *
                         scales[k / matrix.group_size] / (weights.smooth.empty() ? 1 : weights.smooth[k]);
    row[k] = static_cast<float>(value);
    sum += value;
  }
  for (std::int64_t r = 0; r < format.rank; ++r) {
    const float up = weights.low_rank.up[n * format.rank + r] *
                     (rank_scales.empty() ? 1 : rank_scales[r / LowRank::kRanksPerScale]);
    const float* down = &weights.low_rank.down[r * inputs];
    for (std::int64_t k = 0; k < inputs; ++k) row[k] += up * down[k];
  }
  return static_cast<float>((weights.bias.empty() ? 0 : weights.bias[n]) +
                            (format.shifted ? SvdqWeights::kShift * sum : 0));
}

}  // namespace

void Linear::check(const GemmCall& call) const {
  check_call(call, format_, options_.device);
  if (call.workspace.data == nullptr || call.rows() == 0) return;
  const std::size_t needed = workspace_bytes(call.rows(), call);
  if (call.workspace.bytes < needed)
    fail("workspace: expected at least ", needed, " bytes, found ", call.workspace.bytes);
}

void Linear::run(const GemmCall& call, const std::string& kernel) const {
  check(call);
  if (call.rows() > 0) run_checked(call, choose({call.rows(), has_svdq_stage(call.epilogue)}, kernel));
}

void Linear::run_after_gap(std::span<const LayerCall> calls) {
  for (const auto& [layer, call] : calls) layer->check(call);
  if (calls.empty() || calls.front().layer->run_as_one(calls)) return;
  for (const auto& [layer, call] : calls) {
    if (call.rows() > 0)
      layer->run_checked(call, layer->choose({call.rows(), has_svdq_stage(call.epilogue)}));
  }
}

int Linear::choose(const CallShape& shape, const std::string& name) const {
  const std::scoped_lock lock(last_choice_.mutex);
  if (last_choice_.shape != shape || last_choice_.name != name) {
    last_choice_.kernel = choose_kernel(candidates(shape), name.empty() ? options_.kernel : name).id;
    last_choice_.shape = shape;
    last_choice_.name = name;
  }
  return last_choice_.kernel;
}

std::string Linear::kernel(std::int64_t rows) const {
  return std::string(choose_kernel(candidates({checked_rows(rows)}), options_.kernel).name);
}

std::vector<std::string> Linear::kernels(std::int64_t rows, const Epilogue& epilogue) const {
  std::vector<std::string> names;
  for (const Candidate& kernel : candidates({checked_rows(rows), has_svdq_stage(epilogue)})) {
    if (kernel.cost != Candidate::kNeverChosen) names.emplace_back(kernel.name);
  }
  return names;
}

void Linear::gather_rows(const GatherCall& call) const {
  if (format_.matrices > 1) fail<UnsupportedError>("rows are gathered only from a layer of one matrix");
  if (!format_.dense() && options_.device.kind == DeviceKind::cuda) {
    fail<UnsupportedError>("a GPU gathers rows only from dense weights, not from ", format_.bits(), " bits");
  }
  check_indices(call.indices, format_.out_features, options_.device);
  check_tensor("out", call.out, {call.indices.shape[0], format_.in_features}, call.out.dtype,
               options_.device);
  check_float("out", call.out);
  if (call.indices.shape[0] > 0) gather_rows_checked(call);
}

void Linear::gather_rows_checked(const GatherCall& /*call*/) const {
  fail<UnsupportedError>("rows are gathered only from a weight-only layer");
}

std::shared_ptr<Linear> Linear::blank_stack(int /*matrices*/) const {
  fail<UnsupportedError>("only weight-only layers are stacked");
}

void Linear::copy_matrix(int /*index*/, const Linear& /*layer*/, int /*source*/) {
  fail<UnsupportedError>("only weight-only layers are stacked");
}

LinearFormat Linear::stacked_format(int matrices) const {
  LinearFormat format = format_;
  format.matrices = matrices;
  format.stacked = true;
  return format;
}

void Linear::dequantize(const TensorView& weight) const {
  check_tensor("weight", weight, {format_.matrices * format_.out_features, format_.in_features},
               DType::float32, Device::cpu());
  dequantize_checked(static_cast<float*>(weight.data));
}

void SvdqLayer::dequantize_with(std::span<const float> rank_scales, float* weight, float* bias) const {
  const SvdqWeights plain = weights();
  const std::int64_t inputs = format().in_features;
  cpu::for_each_row(format().out_features, inputs * (8 + format().rank / 4), [&](std::int64_t n) {
    const float sum = dequantize_row(plain, format(), rank_scales, n, weight + n * inputs);
    if (bias != nullptr) bias[n] = sum;
  });
}

}  // namespace halfbyte::ops
