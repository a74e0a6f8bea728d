#include "ops/moe/packing.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "core/check_number.h"
#include "core/tensor_checks.h"
#include "ops/gemm/backends.h"
#include "ops/gemm/packing.h"
#include "weights/join.h"
#include "weights/matrix.h"

namespace halfbyte::ops {
namespace {

/// Only weight-only layers can be grouped.
LinearOptions weight_only(LinearOptions options) {
  if (options.device.kind == DeviceKind::cuda &&
      (options.activations == Activations::automatic || options.activations == Activations::fp8))
    options.activations = Activations::floating;
  return options;
}

WeightFormat checked_format(const char* name, const LinearWeights& weights) {
  WeightFormat format;
  if (const auto* matrix = std::get_if<QuantizedMatrix>(&weights.matrix)) {
    layouts::validate(*matrix);
    format = layouts::format_of(*matrix);
  } else {
    const TensorView& tensor = std::get<DenseWeight>(weights.matrix).tensor;
    check_host_floats(name, tensor, {kAnySize, kAnySize});
    format = dense_format(tensor, tensor.dtype);
  }
  if (!weights.bias.empty() && std::ssize(weights.bias) != format.out_features)
    fail(name, ": expected a bias of shape [", format.out_features, "], found [", weights.bias.size(), "]");
  return format;
}

void check_size(const char* name, const LinearWeights& weights, std::int64_t outputs, std::int64_t inputs) {
  const WeightFormat format = checked_format(name, weights);
  if (format.out_features != outputs || format.in_features != inputs) {
    fail(name, ": expected shape [", outputs, ", ", inputs, "] beside this gate, found [",
         format.out_features, ", ", format.in_features, "]");
  }
}

/// Nothing if their formats keep them apart.
std::optional<LinearWeights> interleave(const LinearWeights& gate, const LinearWeights& up,
                                        std::int64_t rows) {
  if (gate.matrix.index() != up.matrix.index()) return std::nullopt;
  LinearWeights joined;
  if (const auto* even = std::get_if<QuantizedMatrix>(&gate.matrix)) {
    const auto& odd = std::get<QuantizedMatrix>(up.matrix);
    if (!layouts::can_join(*even, odd)) return std::nullopt;
    joined.matrix = layouts::interleave_rows(*even, odd);
  } else {
    const TensorView& first = std::get<DenseWeight>(gate.matrix).tensor;
    const TensorView& second = std::get<DenseWeight>(up.matrix).tensor;
    if (first.dtype != second.dtype) return std::nullopt;
    joined.matrix = layouts::join_dense(std::array{first, second}, /*interleaved=*/true);
  }
  if (!gate.bias.empty() || !up.bias.empty()) joined.bias.resize(2 * rows);
  for (std::size_t i = 0; i < gate.bias.size(); ++i) joined.bias[2 * i] = gate.bias[i];
  for (std::size_t i = 0; i < up.bias.size(); ++i) joined.bias[2 * i + 1] = up.bias[i];
  return joined;
}

/// Checks an expert, and gives the matrices of its layers.
std::vector<LinearWeights> joined_projections(ExpertWeights weights) {
  const WeightFormat gate = checked_format("gate", weights.gate);
  check_size("up", weights.up, gate.out_features, gate.in_features);
  check_size("down", weights.down, gate.in_features, gate.out_features);
  for (LinearWeights* projection : {&weights.gate, &weights.up, &weights.down}) {
    if (auto* matrix = std::get_if<QuantizedMatrix>(&projection->matrix)) matrix->int8_inputs.reset();
  }
  std::vector<LinearWeights> projections;
  if (std::optional<LinearWeights> joined = interleave(weights.gate, weights.up, gate.out_features)) {
    projections.push_back(std::move(*joined));
  } else {
    projections.push_back(std::move(weights.gate));
    projections.push_back(std::move(weights.up));
  }
  projections.push_back(std::move(weights.down));
  return projections;
}

/// Collects the experts of one group. With room for `capacity` of them, it copies each into its stacks at
/// once. Without room it holds them until their number is known.
class GroupBuilder {
 public:
  GroupBuilder(const PackedExpert& first, int capacity) {
    for (const auto& [layer, order] : first) {
      parts_.push_back({.format = layer->format(),
                        .reordered = !order.empty(),
                        .stack = capacity > 0 ? layer->blank_stack(capacity) : nullptr});
    }
  }

  bool takes(const PackedExpert& expert) const {
    return std::ranges::equal(parts_, expert, [](const Part& part, const ExpertMatrix& matrix) {
      return part.format == matrix.layer->format() && part.reordered != matrix.input_order.empty();
    });
  }

  void add(int number, const PackedExpert& expert) {
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      Part& part = parts_[i];
      if (part.stack) {
        part.stack->copy_matrix(static_cast<int>(experts_.size()), *expert[i].layer, 0);
      } else {
        part.held.push_back(expert[i].layer);
      }
      part.orders.insert(part.orders.end(), expert[i].input_order.begin(), expert[i].input_order.end());
    }
    experts_.push_back(number);
  }

  ExpertGroup finish() {
    ExpertGroup group{experts_};
    for (Part& part : parts_) group.stacks.push_back(finish(std::exchange(part, {})));
    return group;
  }

 private:
  struct Part {
    LinearFormat format;
    bool reordered = false;
    std::shared_ptr<Linear> stack;
    std::vector<LinearPtr> held;
    std::vector<std::int32_t> orders;
  };

  MatrixStack finish(const Part& part) const {
    const auto count = static_cast<int>(experts_.size());
    std::shared_ptr<Linear> stack = part.stack;
    if (!stack || stack->format().matrices != count) {
      stack = (part.stack ? *part.stack : *part.held.front()).blank_stack(count);
      for (int i = 0; i < count; ++i)
        stack->copy_matrix(i, part.stack ? *part.stack : *part.held[i], part.stack ? i : 0);
    }
    if (!part.reordered) return {stack};
    const Device device = stack->options().device;
    const std::size_t bytes = part.orders.size() * sizeof(std::int32_t);
    const std::shared_ptr<void> memory = allocate_weights(bytes, stack->options());
    Runtime::of(device).copy_now(memory.get(), part.orders.data(), bytes);
    return {stack, {memory.get(), DType::int32, {count, part.format.in_features}, device}, memory};
  }

  std::vector<Part> parts_;
  std::vector<int> experts_;
};

}  // namespace

void check_config(const ExpertsConfig& config) {
  check_range("experts", config.experts, 1, ExpertsConfig::kMaxExperts);
  check_range("top_k", config.top_k, 1, std::min(config.experts, ExpertsConfig::kMaxTopK));
  check_gating(config.gating);
}

void check_gating(const Gating& gating) {
  if (!(gating.limit > 0) || !std::isfinite(gating.slope + gating.cubic + gating.shift))
    fail("gating: expected a positive limit and finite terms, found the limit ", gating.limit,
         " and the slope ", gating.slope);
}

LinearPtr pack_projection(const LinearWeights& weights, DType gpu_dtype, const LinearOptions& options) {
  return pack_weight(weights.matrix, weights.bias, gpu_dtype, options);
}

PackedExpert pack_expert(ExpertWeights weights, DType gpu_dtype, const LinearOptions& options) {
  PackedExpert packed;
  for (LinearWeights& projection : joined_projections(std::move(weights))) {
    std::vector<std::int32_t> order;
    if (auto* matrix = std::get_if<QuantizedMatrix>(&projection.matrix)) {
      matrix->in_features = matrix->columns();
      order = std::exchange(matrix->input_order, {});
    }
    packed.push_back({pack_projection(projection, gpu_dtype, weight_only(options)), std::move(order)});
  }
  return packed;
}

std::vector<LinearPtr> pack_shared_expert(ExpertWeights weights, DType gpu_dtype,
                                          const LinearOptions& options) {
  std::vector<LinearPtr> layers;
  for (const LinearWeights& projection : joined_projections(std::move(weights)))
    layers.push_back(pack_projection(projection, gpu_dtype, weight_only(options)));
  return layers;
}

std::vector<ExpertGroup> stack_experts(int experts, const std::function<PackedExpert(int)>& expert) {
  std::vector<GroupBuilder> builders;
  for (int number = 0; number < experts; ++number) {
    const PackedExpert packed = expert(number);
    const auto found = std::ranges::find_if(builders, [&](const auto& group) { return group.takes(packed); });
    GroupBuilder& builder =
        found != builders.end() ? *found : builders.emplace_back(packed, number == 0 ? experts : 0);
    builder.add(number, packed);
  }
  std::vector<ExpertGroup> groups;
  groups.reserve(builders.size());
  for (GroupBuilder& builder : builders) groups.push_back(builder.finish());
  return groups;
}

LinearPlan plan_expert_matrix(WeightFormat format, const ExpertsConfig& config, std::int64_t tokens,
                              const LinearOptions& options) {
  const std::size_t order_bytes = format.ordered_columns * sizeof(std::int32_t);
  format.in_features = format.columns();
  format.ordered_columns = 0;
  format.int8_inputs = false;
  const LinearOptions own = weight_only(options);
  LinearPlan plan = plan_linear(format, 1, own);
  plan.bytes += order_bytes;
  LinearFormat stack{format, config.experts};
  stack.stacked = true;
  const std::int64_t rows = piece_tokens(tokens, own.device) * config.top_k;
  plan.kernel = HALFBYTE_CPU_OR_CUDA(own.device, cpu::plan_weight_only(stack, rows, own),
                                     cuda::plan_weight_only(stack, rows, own))
                    .kernel;
  return plan;
}

}  // namespace halfbyte::ops
