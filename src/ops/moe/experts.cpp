#include "ops/moe/experts.h"

#include <algorithm>

#include "core/check_number.h"
#include "core/workspace.h"
#include "ops/gemm/backends.h"
#include "ops/moe/kernels.h"
#include "ops/operands.h"

namespace halfbyte::ops {
namespace {

/// Rows of this many elements start on multiples of 16 bytes.
constexpr int kRowAlignment = 8;

TensorView take_rows(Arena& arena, DType dtype, std::int64_t rows, std::int64_t columns) {
  TensorView matrix = arena.take(dtype, {rows, round_up(columns, kRowAlignment)});
  matrix.shape[1] = columns;
  return matrix;
}

/// A GEMM of the call's normalized tokens.
GemmCall token_gemm(const ExpertsCall& call, const TensorView& y, Workspace workspace) {
  return {.x = call.x,
          .y = y,
          .norm_weight = call.norm_weight,
          .norm_epsilon = call.norm_epsilon,
          .stream = call.stream,
          .workspace = workspace};
}

/// Calls `multiply(index, call)` for each of an expert's two or three layers. `first` has the input.
template <class Multiply>
void run_mlp(std::size_t layers, const GemmCall& first, const TensorView& inner, const TensorView& out,
             const Multiply& multiply) {
  GemmCall call = first;
  call.y = inner;
  if (layers == 2) call.epilogue.nonlinearity = Nonlinearity::swiglu;
  multiply(0, call);
  call.settled_row_starts = true;
  if (layers == 3) {
    call.epilogue.gate = inner;
    multiply(1, call);
  }
  multiply(layers - 1, GemmCall{.x = inner,
                                .y = out,
                                .row_starts = first.row_starts,
                                .settled_row_starts = true,
                                .stream = first.stream,
                                .workspace = first.workspace});
}

/// The intermediate size.
std::int64_t inner_size(const ExpertGroup& group) {
  return group.stacks.front().layer->format().out_features / (group.stacks.size() == 2 ? 2 : 1);
}

/// Replaces the group's rows of `call.x` by its experts' outputs.
void run_group(const ExpertGroup& group, const GemmCall& call, const TensorView& inner,
               const TensorView& reordered) {
  run_mlp(group.stacks.size(), call, inner.slice(1, 0, inner_size(group)), call.x,
          [&](std::size_t index, GemmCall gemm) {
            const MatrixStack& stack = group.stacks[index];
            if (stack.input_orders) {
              const ReorderCall reorder{gemm.x, stack.input_orders, gemm.row_starts,
                                        reordered.slice(1, 0, stack.input_orders.shape[1]), gemm.stream};
              HALFBYTE_ON_DEVICE(gemm.x.device, reorder_inputs(reorder));
              gemm.x = reorder.out;
            }
            stack.layer->run(gemm);
          });
}

/// The inputs before any order pads them.
std::int64_t input_count(const ExpertMatrix& matrix) {
  return matrix.layer->format().in_features - std::ranges::count(matrix.input_order, -1);
}

void check_expert_numbers(const TensorView& numbers, int experts) {
  for (std::int64_t row = 0; row < numbers.shape[0]; ++row) {
    for (std::int64_t slot = 0; slot < numbers.shape[1]; ++slot) {
      const std::int64_t number = expert_number(numbers.data, numbers.dtype, row * numbers.strides[0] + slot);
      if (number >= experts) fail("experts: expected numbers below ", experts, ", found ", number);
    }
  }
}

}  // namespace

struct Experts::Buffers {
  TensorView logits, pair_rows, pair_weights, row_starts, counts;
  TensorView sorted, inner, reordered;
  TensorView shared, shared_logits;
  Workspace workspace;  ///< For the GEMMs.
};

Experts::Experts(const ExpertsConfig& config, const ExpertsLayers& layers)
    : config_(config), router_(layers.router), shared_gate_(layers.shared_gate), shared_(layers.shared) {
  check_config(config);
  groups_ = stack_experts(config.experts, [&](int number) {
    PackedExpert expert = layers.expert(number);
    if (number == 0) hidden_size_ = input_count(expert.front());
    if (input_count(expert.front()) != hidden_size_) {
      fail("expert ", number, ": expected ", hidden_size_, " inputs as in expert 0, found ",
           input_count(expert.front()));
    }
    return expert;
  });
  device_ = groups_.front().stacks.front().layer->options().device;
  check_layer("router", router_, config.experts);
  check_layer("shared_gate", shared_gate_, 1);
  if (!shared_.empty()) {
    check_layer("shared", shared_.front(), shared_.front()->format().out_features);
    inner_columns_ = shared_.back()->format().in_features;
  } else if (shared_gate_) {
    fail("shared_gate: expected a shared expert beside it, found none");
  }
  for (const ExpertGroup& group : groups_) {
    inner_columns_ = std::max(inner_columns_, inner_size(group));
    for (const MatrixStack& stack : group.stacks)
      reordered_columns_ = std::max(reordered_columns_, stack.input_orders.shape[1]);
  }
  if (groups_.size() > 1) place_experts();
}

void Experts::check_layer(const char* name, const LinearPtr& layer, std::int64_t outputs) const {
  if (layer && (layer->format().out_features != outputs || layer->format().in_features != hidden_size_)) {
    fail(name, ": expected shape [", outputs, ", ", hidden_size_, "], found [", layer->format().out_features,
         ", ", layer->format().in_features, "]");
  }
}

void Experts::place_experts() {
  std::vector<std::int32_t> places(config_.experts);
  std::int32_t place = 0;
  for (const ExpertGroup& group : groups_) {
    for (const int expert : group.experts) places[expert] = place++;
  }
  const std::size_t bytes = places.size() * sizeof(std::int32_t);
  place_memory_ = allocate_weights(bytes, groups_.front().stacks.front().layer->options());
  Runtime::of(device_).copy_now(place_memory_.get(), places.data(), bytes);
  places_ = {place_memory_.get(), DType::int32, {config_.experts}, device_};
}

std::size_t Experts::bytes() const {
  std::size_t bytes = places_ ? places_.elements() * sizeof(std::int32_t) : 0;
  for (const ExpertGroup& group : groups_) {
    for (const auto& [layer, orders, memory] : group.stacks)
      bytes += layer->bytes() + (orders ? orders.elements() * sizeof(std::int32_t) : 0);
  }
  for (const LinearPtr& layer : shared_) bytes += layer->bytes();
  for (const LinearPtr& layer : {router_, shared_gate_}) bytes += layer ? layer->bytes() : 0;
  return bytes;
}

Experts::Buffers Experts::lay_out(Arena& arena, std::int64_t tokens, DType dtype) const {
  if (device_.kind == DeviceKind::cpu) dtype = DType::float32;
  const std::int64_t pairs = tokens * config_.top_k;
  const std::int64_t shared_rows = shared_.empty() ? 0 : tokens;
  return {.logits = arena.take(DType::float32, {tokens, config_.experts}),
          .pair_rows = arena.take(DType::int32, {tokens, config_.top_k}),
          .pair_weights = arena.take(DType::float32, {tokens, config_.top_k}),
          .row_starts = arena.take(DType::int32, {config_.experts + 1}),
          .counts = arena.take(DType::int32, {ceil_div(tokens, DispatchCall::kChunkTokens), config_.experts}),
          .sorted = take_rows(arena, dtype, pairs, hidden_size_),
          .inner = take_rows(arena, dtype, pairs, inner_columns_),
          .reordered = take_rows(arena, dtype, pairs, reordered_columns_),
          .shared = take_rows(arena, dtype, shared_rows, hidden_size_),
          .shared_logits = arena.take(DType::float32, {shared_rows, 1})};
}

std::size_t Experts::workspace_bytes(std::int64_t rows) const {
  const std::int64_t tokens = piece_tokens(checked_rows(rows), device_);
  const GemmCall normed{.norm_weight = {nullptr, DType::float32, {hidden_size_}, device_}};
  std::size_t gemms = Arena::kAlignmentBytes;
  const auto include = [&](const LinearPtr& layer, std::int64_t count, const GemmCall& like) {
    if (layer) gemms = std::max(gemms, layer->workspace_bytes(count, like));
  };
  include(router_, tokens, normed);
  include(shared_gate_, tokens, normed);
  for (const LinearPtr& layer : shared_) include(layer, tokens, normed);
  for (const ExpertGroup& group : groups_) {
    for (const MatrixStack& stack : group.stacks) include(stack.layer, tokens * config_.top_k, {});
  }
  Arena arena;
  lay_out(arena, tokens, DType::float16);
  arena.take(gemms);
  return arena.used_bytes();
}

void Experts::check(const ExpertsCall& call) const {
  Operands operands(device_);
  check_shape("x", call.x, {kAnySize, hidden_size_});
  const std::int64_t rows = call.x.shape[0];
  operands.input_or_same("x", call.x, {rows, hidden_size_}, call.y);
  check_activation_dtype("x", call.x, device_);
  operands.output("y", call.y, {rows, hidden_size_});
  check_dtype("y", call.y, {call.x.dtype});
  if (call.norm_weight) {
    check_tensor("norm_weight", call.norm_weight, {hidden_size_}, DType::float32, device_);
    check_not_negative("norm_epsilon", call.norm_epsilon);
  }
  if (call.router_norm_weight)
    check_tensor("router_norm_weight", call.router_norm_weight, {hidden_size_}, DType::float32, device_);
  if (call.expert_scales)
    check_tensor("expert_scales", call.expert_scales, {config_.experts}, DType::float32, device_);
  const auto& [numbers, weights] = call.routing;
  if (numbers || weights) {
    check_shape("experts", numbers, {rows, config_.top_k});
    check_dtype("experts", numbers, {DType::int32, DType::int64});
    check_matrix("experts", numbers, {rows, config_.top_k}, numbers.dtype, device_);
    check_disjoint("y", call.y, "experts", numbers);
    check_shape("weights", weights, {rows, config_.top_k});
    operands.input("weights", weights, {rows, config_.top_k});
    if (!operands.on_gpu()) check_expert_numbers(numbers, config_.experts);
  } else if (!router_) {
    fail("routing: expected experts and weights for a layer without a router, found none");
  }
  operands.check_apart();
  check_workspace(call.workspace);
}

void Experts::run(const ExpertsCall& call) const {
  check(call);
  const std::int64_t rows = call.x.shape[0];
  if (rows == 0) return;
  const std::size_t bytes = workspace_bytes(rows);
  const std::shared_ptr<void> memory = borrow_workspace(call.workspace, bytes, device_, call.stream);
  const std::int64_t most = piece_tokens(rows, device_);
  for (std::int64_t first = 0; first < rows; first += most) {
    ExpertsCall piece = call;
    for (TensorView* tensor : {&piece.x, &piece.y, &piece.routing.experts, &piece.routing.weights}) {
      if (*tensor) *tensor = tensor->slice(0, first, std::min(most, rows - first));
    }
    run_piece(piece, memory.get(), bytes);
  }
}

void Experts::run_piece(const ExpertsCall& call, void* memory, std::size_t bytes) const {
  Arena arena(memory, device_);
  Buffers buffers = lay_out(arena, call.x.shape[0], call.x.dtype);
  buffers.workspace = {arena.take(0), bytes - arena.used_bytes()};

  if (!shared_.empty()) run_shared(call, buffers);
  if (!call.routing.experts) {
    GemmCall logits = token_gemm(call, buffers.logits, buffers.workspace);
    if (call.router_norm_weight) logits.norm_weight = call.router_norm_weight;
    router_->run(logits);
  }
  const DispatchCall dispatch{.config = config_,
                              .x = call.x,
                              .norm_weight = call.norm_weight,
                              .norm_epsilon = call.norm_epsilon,
                              .logits = call.routing.experts ? TensorView{} : buffers.logits,
                              .routing = call.routing,
                              .places = places_,
                              .expert_scales = call.expert_scales,
                              .pair_rows = buffers.pair_rows,
                              .pair_weights = buffers.pair_weights,
                              .row_starts = buffers.row_starts,
                              .sorted = buffers.sorted,
                              .counts = buffers.counts,
                              .stream = call.stream};
  const CombineCall combine{.sorted = buffers.sorted,
                            .pair_rows = buffers.pair_rows,
                            .pair_weights = buffers.pair_weights,
                            .shared = shared_.empty() ? TensorView{} : buffers.shared,
                            .shared_logits = shared_gate_ ? buffers.shared_logits : TensorView{},
                            .residual = call.residual ? call.x : TensorView{},
                            .y = call.y,
                            .stream = call.stream};
  if (!run_unsorted(dispatch, combine, buffers)) run_sorted(dispatch, combine, buffers);
}

bool Experts::run_unsorted([[maybe_unused]] const DispatchCall& dispatch,
                           [[maybe_unused]] const CombineCall& combine,
                           [[maybe_unused]] const Buffers& buffers) const {
#ifdef HALFBYTE_HOPPER
  const std::vector<MatrixStack>& stacks = groups_.front().stacks;
  const LinearOptions& options = stacks.front().layer->options();
  if (uses_gpu(device_) && gpu_info(device_).hopper_kernels && !options.batch_invariant &&
      options.kernel.empty() && groups_.size() == 1 && stacks.size() == 2 && reordered_columns_ == 0) {
    const GemmCall gate_up{.x = dispatch.x,
                           .y = buffers.inner.slice(1, 0, inner_size(groups_.front())),
                           .norm_weight = dispatch.norm_weight,
                           .norm_epsilon = dispatch.norm_epsilon,
                           .epilogue = {.gating = config_.gating}};
    return cuda::run_few_tokens(dispatch, {stacks[0].layer.get(), gate_up},
                                {stacks[1].layer.get(), {.x = gate_up.y, .y = buffers.sorted}}, combine);
  }
#endif
  return false;
}

void Experts::run_sorted(const DispatchCall& dispatch, const CombineCall& combine,
                         const Buffers& buffers) const {
  HALFBYTE_ON_DEVICE(device_, dispatch_tokens(dispatch));
  std::int64_t place = 0;
  for (const ExpertGroup& group : groups_) {
    const GemmCall gemm{.x = buffers.sorted,
                        .row_starts = buffers.row_starts.slice(0, place, std::ssize(group.experts) + 1),
                        .epilogue = {.gating = config_.gating},
                        .stream = dispatch.stream,
                        .workspace = buffers.workspace};
    run_group(group, gemm, buffers.inner, buffers.reordered);
    place += std::ssize(group.experts);
  }
  HALFBYTE_ON_DEVICE(device_, combine_experts(combine));
}

void Experts::run_shared(const ExpertsCall& call, const Buffers& buffers) const {
  if (shared_gate_) shared_gate_->run(token_gemm(call, buffers.shared_logits, buffers.workspace));
  const TensorView inner =
      buffers.inner.slice(0, 0, call.x.shape[0]).slice(1, 0, shared_.back()->format().in_features);
  GemmCall first = token_gemm(call, {}, buffers.workspace);
  first.epilogue.gating = config_.gating;
  run_mlp(shared_.size(), first, inner, buffers.shared,
          [&](std::size_t index, const GemmCall& gemm) { shared_[index]->run(gemm); });
}

}  // namespace halfbyte::ops
