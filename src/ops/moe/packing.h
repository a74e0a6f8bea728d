// From experts on the host to grouped layers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "halfbyte/experts.h"
#include "ops/gemm/linear.h"

namespace halfbyte::ops {

/// The matrices of a grouped layer cannot each have an input order. So an expert's layer takes its inputs in
/// the order of its columns, and the order is kept beside it.
struct ExpertMatrix {
  LinearPtr layer;
  std::vector<std::int32_t> input_order;  ///< As in QuantizedMatrix.
};

/// The gate and the up projection, as one interleaved layer or as two, and then the down projection.
using PackedExpert = std::vector<ExpertMatrix>;

/// The same projection of several experts.
struct MatrixStack {
  LinearPtr layer;
  TensorView input_orders;  ///< int32 [matrices, columns] on the device, or no tensor.
  std::shared_ptr<void> order_memory;
};

/// The experts that agree in all their formats.
struct ExpertGroup {
  std::vector<int> experts;
  std::vector<MatrixStack> stacks;  ///< As in PackedExpert.
};

/// Longer calls run in pieces of so many tokens, which bounds the workspace.
constexpr std::int64_t piece_tokens(std::int64_t tokens, Device device) {
  return std::min<std::int64_t>(tokens, device.kind == DeviceKind::cuda ? 8192 : 1024);
}

/// Throws unless the numbers of experts are within the limits.
void check_config(const ExpertsConfig& config);

void check_gating(const Gating& gating);

LinearPtr pack_projection(const LinearWeights& weights, DType gpu_dtype, const LinearOptions& options);
PackedExpert pack_expert(ExpertWeights weights, DType gpu_dtype, const LinearOptions& options);

/// The layers of a PackedExpert, for calls that are not grouped.
std::vector<LinearPtr> pack_shared_expert(ExpertWeights weights, DType gpu_dtype,
                                          const LinearOptions& options);

/// Asks for each expert once, in order. If all have one format, it holds only one beside the result.
std::vector<ExpertGroup> stack_experts(int experts, const std::function<PackedExpert(int)>& expert);

/// What one expert's matrix of this format would take, and the kernel that would run it for `tokens` tokens.
LinearPlan plan_expert_matrix(WeightFormat format, const ExpertsConfig& config, std::int64_t tokens,
                              const LinearOptions& options);

}  // namespace halfbyte::ops
