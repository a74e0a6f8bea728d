// A block is eleven operator calls. The residual stream x is float32 on both devices:
//
//     mixed       = token_shift(ln1(x))                     six mixes in one call
//     r, k, v     = receptance(mixed), key(mixed), value(mixed)
//     low         = down(mixed)                             the branches w, a, g and v in one call
//     w, a, g, v  = up(low)                                 those four again, with the value residual
//     x           = x + output(update_state(r, w, k, v, a, g))
//     hidden      = key(token_shift(ln2(x)))
//     x           = x + value(relu(hidden)^2)               which skips the zeros
#include "models/rwkv.h"

#include <algorithm>
#include <array>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/floats.h"
#include "core/runtime.h"
#include "models/options.h"
#include "ops/gemm/cuda/weight_only/choice.h"
#include "ops/token_starts.h"

namespace halfbyte::models {
namespace {

using rwkv::kHeadSize;

constexpr int kRowAlignment = 8;  ///< Elements, for 16-byte loads.
constexpr int kFirstBranchMix = 2;

/// What one slot holds, in the shapes of RwkvState.
struct Slot {
  TensorView att_shift;
  TensorView ffn_shift;
  TensorView wkv;
};

Slot lay_out_slot(const RwkvConfig& config, DType state_dtype, Arena& arena) {
  return {arena.take(DType::float32, {config.layers, config.hidden_size}),
          arena.take(DType::float32, {config.layers, config.hidden_size}),
          arena.take(state_dtype, {config.layers, config.hidden_size / kHeadSize, kHeadSize, kHeadSize})};
}

/// One layer of a tensor in the first slot, with the slots in place of the layers as its first axis.
TensorView in_all_slots(const TensorView& tensor, int layer, std::int64_t slots, std::size_t slot_bytes) {
  TensorView view = tensor.slice(0, layer, 1);
  view.shape[0] = slots;
  view.strides[0] = static_cast<std::int64_t>(slot_bytes / size_of(view.dtype));
  return view;
}

rwkv::Norm norm_of(const TensorView& x, const NormWeights& weights) {
  return {.x = x, .weight = weights.weight, .bias = weights.bias};
}

/// The part of a call that these sequences and their rows are.
rwkv::StateUpdateCall part_of(rwkv::StateUpdateCall call, int first, int sequences, std::int64_t rows,
                              const TensorView& token_starts) {
  for (TensorView* matrix :
       {&call.receptance, &call.decay, &call.key, &call.value, &call.rate, &call.gate, &call.out}) {
    *matrix = matrix->slice(0, first, rows);
  }
  call.batch = {sequences, token_starts, call.batch.slots.slice(0, first, sequences),
                call.batch.lengths.slice(0, first, sequences)};
  return call;
}

void run_after_gap(std::initializer_list<ops::LayerCall> calls) { ops::Linear::run_after_gap(calls); }

}  // namespace

/// What the calls of one step share.
struct Rwkv::Pass {
  TensorView x;

  /// In the order of the mixes. A branch's result takes the place of its input, but for the value's.
  std::array<TensorView, rwkv::kMaxMixes> mixed;
  std::array<TensorView, kBranches> low;
  TensorView receptance;
  TensorView key;
  TensorView value;
  TensorView first_value;
  TensorView heads;
  TensorView hidden;
  TensorView kept_hidden;  ///< A copy for a caller that wants one, as a GPU overwrites `hidden`.
  TensorView picked;       ///< The normalized rows of x that go through the head.

  rwkv::Batch batch;
  int decoding = 0;          ///< The sequences of one token, if longer ones follow them.
  TensorView prompt_starts;  ///< Of those longer ones, from 0.
  Slot first_slot;
  std::int64_t slots = 0;
  Stream stream;
  Workspace workspace;

  const TensorView& branch(int index) const { return mixed[kFirstBranchMix + index]; }

  GemmCall linear(const TensorView& input, const TensorView& output) const {
    return {.x = input, .y = output, .stream = stream, .workspace = workspace};
  }
};

std::size_t slot_bytes(const RwkvConfig& config, const ModelOptions& options) {
  Arena arena;
  lay_out_slot(config, state_dtype(options), arena);
  return arena.used_bytes();
}

Rwkv::Rwkv(const RwkvConfig& config, const ModelOptions& options, const WeightReader& weights,
           const RwkvPart* part)
    : config_(config),
      weights_(load_rwkv_weights(config, options, weights, part)),
      dtype_(activation_dtype(options)),
      state_dtype_(state_dtype(options)),
      batch_invariant_(options.batch_invariant),
      info_{options.device,
            config.vocabulary_size,
            config.max_context,
            {.bytes = {0, 0, slot_bytes(config, options)}},
            weights_.bytes} {
  check_fp8_use(options, std::ranges::any_of(weights_.channel_mixes, [](const ChannelMixWeights& mix) {
                  return ops::has_fp8_kernel(mix.key->format());
                }));
  // Steps run on a stream that does not wait for the default one.
  Runtime::of(info_.device).synchronize({});
}

Rwkv::Pass Rwkv::lay_out(Arena& arena, std::int64_t tokens, std::int64_t logit_rows) const {
  const auto rows = [&] { return arena.take(dtype_, {tokens, config_.hidden_size}); };
  Pass pass{.x = arena.take(DType::float32, {tokens, config_.hidden_size}),
            .receptance = rows(),
            .key = rows(),
            .value = rows(),
            .first_value = rows(),
            .hidden = arena.take(dtype_, {tokens, config_.intermediate_size}),
            .picked = arena.take(dtype_, {logit_rows, config_.hidden_size})};
  std::ranges::generate(pass.mixed, rows);
  pass.heads = pass.mixed[0];
  const std::array ranks = branch_ranks(config_);
  for (int i = 0; i < kBranches; ++i) {
    pass.low[i] = arena.take(dtype_, {tokens, round_up(ranks[i], kRowAlignment)});
    pass.low[i].shape[1] = ranks[i];
  }
  return pass;
}

std::size_t Rwkv::scratch_bytes(const StepSize& size) const {
  std::size_t workspace = rwkv::state_update_workspace_bytes(info_.device, size.tokens, config_.hidden_size);
  const auto fit = [&](const ops::LinearPtr& layer, std::int64_t rows) {
    if (rows > 0) workspace = std::max(workspace, layer->workspace_bytes(rows));
  };
  for (const TimeMixWeights& mix : weights_.time_mixes) {
    for (const ops::LinearPtr& layer : {mix.receptance, mix.key, mix.value, mix.output})
      fit(layer, size.tokens);
  }
  for (const ChannelMixWeights& mix : weights_.channel_mixes) {
    fit(mix.key, size.tokens);
    workspace = std::max(workspace, mix.value.workspace_bytes(size.tokens));
  }
  fit(weights_.head, size.logit_rows);
  Arena arena;
  lay_out(arena, size.tokens, size.logit_rows);
  arena.take(std::max(workspace, Arena::kAlignmentBytes));
  return arena.used_bytes();
}

// Decoding and prompts each have a recurrence kernel that is far better for them, so a step with both makes
// two calls.
StepPlan Rwkv::plan(std::span<const std::int32_t> token_starts, std::span<const std::int32_t> lengths,
                    int /*graph_pages*/) const {
  const int decoding = ops::decoding_sequences(token_starts);
  if (decoding == 0 || decoding == std::ssize(lengths)) return {};
  StepPlan plan{.counts = {decoding}};
  for (const std::int32_t start : token_starts.subspan(decoding)) plan.lists.push_back(start - decoding);
  return plan;
}

void Rwkv::forward(const Step& step, const Observer& observe) const {
  const std::int64_t sequences = step.lengths.shape[0];
  Arena scratch(step.scratch.data, info_.device);
  Pass pass = lay_out(scratch, step.tokens.shape[0], step.logits.shape[0]);
  pass.workspace = {scratch.take(0), step.scratch.bytes - scratch.used_bytes()};
  pass.stream = step.stream;
  pass.batch = step.state_batch();
  if (!step.plan_counts.empty()) {
    pass.decoding = step.plan_counts[0];
    pass.prompt_starts = {step.plan_lists, DType::int32, {sequences - pass.decoding + 1}, info_.device};
  }
  Arena slots(step.pools[cache::kState].data, info_.device);
  pass.first_slot = lay_out_slot(config_, state_dtype_, slots);
  pass.slots = step.pools[cache::kState].pages;

  const std::array<TensorView*, kBuffers> buffers{&pass.x,
                                                  &pass.first_value,
                                                  pass.mixed.data(),
                                                  &pass.mixed[1],
                                                  &pass.mixed[kFirstBranchMix + kValue],
                                                  &pass.heads,
                                                  &pass.kept_hidden};
  for (std::size_t i = 0; i < step.buffers.size(); ++i) {
    if (step.buffers[i]) *buffers[i] = step.buffers[i];
  }

  if (weights_.embedding)
    rwkv::layer_norm({norm_of(weights_.embedding, weights_.first_norm), step.tokens, pass.x, step.stream});
  for (int layer = 0; layer < config_.layers; ++layer) {
    if (layer < std::ssize(weights_.time_mixes)) mix_time(layer, pass);
    if (layer < std::ssize(weights_.channel_mixes)) mix_channels(layer, pass, observe);
  }
  if (step.logits.shape[0] == 0) return;
  rwkv::layer_norm({norm_of(pass.x, weights_.last_norm), step.logit_rows, pass.picked, step.stream});
  run_after_gap({{weights_.head.get(), pass.linear(pass.picked, step.logits)}});
}

void Rwkv::mix_time(int layer, const Pass& pass) const {
  const TimeMixWeights& weights = weights_.time_mixes[layer];
  rwkv::token_shift(
      {.norm = norm_of(pass.x, weights.norm),
       .batch = pass.batch,
       .shift = in_all_slots(pass.first_slot.att_shift, layer, pass.slots, info_.cache.bytes[cache::kState]),
       .count = rwkv::kMaxMixes,
       .mixes = weights.mixes,
       .outs = pass.mixed,
       .stream = pass.stream});
  const TensorView& value = weights.branches == kValue ? pass.first_value : pass.value;
  const auto [down, up] = branches(weights, pass);
  rwkv::products(down);
  run_after_gap({{weights.receptance.get(), pass.linear(pass.mixed[0], pass.receptance)},
                 {weights.key.get(), pass.linear(pass.mixed[1], pass.key)},
                 {weights.value.get(), pass.linear(pass.branch(kValue), value)}});
  rwkv::products(up);

  const TensorView& heads = pass.heads;
  const rwkv::StateUpdateCall update{
      .receptance = pass.receptance,
      .decay = pass.branch(kDecay),
      .key = pass.key,
      .value = value,
      .rate = pass.branch(kRate),
      .gate = pass.branch(kGate),
      .w0 = weights.w0,
      .a0 = weights.a0,
      .k_k = weights.k_k,
      .k_a = weights.k_a,
      .r_k = weights.r_k,
      .norm_weight = weights.head_norm.weight,
      .norm_bias = weights.head_norm.bias,
      .batch = pass.batch,
      .state = in_all_slots(pass.first_slot.wkv, layer, pass.slots, info_.cache.bytes[cache::kState]),
      .initial_state = weights.initial_state,
      .out = heads,
      .stream = pass.stream,
      .workspace = pass.workspace,
      .chunked = !batch_invariant_};
  if (const int decoding = pass.decoding; decoding > 0) {
    rwkv::update_state(part_of(update, 0, decoding, decoding, {}));
    rwkv::update_state(part_of(update, decoding, pass.batch.sequences - decoding, pass.x.shape[0] - decoding,
                               pass.prompt_starts));
  } else {
    rwkv::update_state(update);
  }
  GemmCall output = pass.linear(heads, pass.x);
  output.epilogue.residual = pass.x;
  run_after_gap({{weights.output.get(), output}});
}

std::array<rwkv::ProductsCall, 2> Rwkv::branches(const TimeMixWeights& weights, const Pass& pass) const {
  rwkv::ProductsCall down{.count = weights.branches,
                          .constant_weights = true,
                          .batch_invariant = batch_invariant_,
                          .stream = pass.stream};
  rwkv::ProductsCall up = down;
  up.order = weights.up_order;
  for (int i = 0; i < weights.branches; ++i) {
    down.products[i] = {.x = pass.branch(i), .weight = weights.down[i], .y = pass.low[i]};
    up.products[i] = {.x = pass.low[i], .weight = weights.up[i], .y = pass.branch(i)};
  }
  down.products[kDecay].after = Nonlinearity::tanh;
  down.products[kGate].after = Nonlinearity::sigmoid;
  if (weights.branches > kValue) {
    rwkv::Product& residual = up.products[kValue];
    residual.y = residual.value = pass.value;
    residual.first_value = pass.first_value;
    residual.gate_bias = weights.v0;
  }
  return {down, up};
}

void Rwkv::mix_channels(int layer, const Pass& pass, const Observer& observe) const {
  const ChannelMixWeights& weights = weights_.channel_mixes[layer];
  rwkv::token_shift(
      {.norm = norm_of(pass.x, weights.norm),
       .batch = pass.batch,
       .shift = in_all_slots(pass.first_slot.ffn_shift, layer, pass.slots, info_.cache.bytes[cache::kState]),
       .mixes = {weights.mix},
       .outs = {pass.mixed[0]},
       .stream = pass.stream});
  run_after_gap({{weights.key.get(), pass.linear(pass.mixed[0], pass.hidden)}});
  if (observe) observe(pass.hidden);
  if (const TensorView& kept = pass.kept_hidden)
    Runtime::of(info_.device)
        .copy(kept.data, pass.hidden.data, kept.elements() * size_of(kept.dtype), pass.stream);
  weights.value({pass.hidden, pass.x, pass.x, pass.stream, pass.workspace});
}

void Rwkv::check_state(const RwkvState& state) const {
  check_shape("state", state.wkv(), {config_.layers, config_.hidden_size / kHeadSize, kHeadSize, kHeadSize});
}

void Rwkv::write_state(const RwkvState& state, void* slot, Stream stream) const {
  Runtime& runtime = Runtime::of(info_.device);
  const auto write = [&](const TensorView& to, const TensorView& from) {
    std::vector<std::uint16_t> halves(to.dtype == DType::float16 ? from.elements() : 0);
    std::transform(static_cast<const float*>(from.data), static_cast<const float*>(from.data) + halves.size(),
                   halves.begin(), to_float16);
    runtime.copy(to.data, halves.empty() ? from.data : halves.data(), to.elements() * size_of(to.dtype),
                 stream);
    runtime.synchronize(stream);
  };
  Arena arena(slot, info_.device);
  const Slot to = lay_out_slot(config_, state_dtype_, arena);
  write(to.att_shift, state.att_shift());
  write(to.ffn_shift, state.ffn_shift());
  write(to.wkv, state.wkv());
}

RwkvState Rwkv::read_state(const void* slot, Stream stream) const {
  std::vector<std::byte> copy(info_.cache.bytes[cache::kState]);
  Runtime& runtime = Runtime::of(info_.device);
  runtime.copy(copy.data(), slot, copy.size(), stream);
  runtime.synchronize(stream);
  Arena arena(copy.data(), Device::cpu());
  const Slot found = lay_out_slot(config_, state_dtype_, arena);
  return {found.wkv, found.att_shift, found.ffn_shift};
}

}  // namespace halfbyte::models
