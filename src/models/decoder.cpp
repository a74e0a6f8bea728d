// Runs the steps of decoder_steps.h on a device.
#include "models/decoder.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <tuple>
#include <utility>

#include "core/arena.h"
#include "core/runtime.h"
#include "models/decoder_layers.h"
#include "ops/attention/plan.h"
#include "ops/scale/scale.h"
#include "ops/token_starts.h"

namespace halfbyte::models {
namespace {

/// What the calls of one forward pass share.
struct Pass {
  const Step& step;
  std::array<TensorView, kBuffers> buffers;  ///< Each as wide as the widest step that writes it.
  TensorView picked;                         ///< The rows of `kHidden` that go through the head.
  Workspace workspace;
  std::vector<std::pair<AttentionPlan, const AttentionTask*>> plans;
  int stepped = 0;  ///< As in DeltaNetCall.

  TensorView rows(Buffer buffer, std::int64_t columns) const {
    return {buffers[buffer].data,
            buffers[buffer].dtype,
            {buffers[buffer].shape[0], columns},
            buffers[buffer].device};
  }
};

/// Appends the bytes of plain structs of 32-bit integers.
template <class T>
void append_integers(std::vector<std::int32_t>& integers, const std::vector<T>& values) {
  const std::size_t size = integers.size();
  integers.resize(size + values.size() * sizeof(T) / sizeof(std::int32_t));
  std::memcpy(integers.data() + size, values.data(), values.size() * sizeof(T));
}

class Decoder final : public Network {
 public:
  Decoder(const DecoderConfig& config, const ModelOptions& options, LayerSource& source,
          const DecoderPart& part)
      : layers_(load_layers(config, options, source, part)),
        dtype_(activation_dtype(options)),
        batch_invariant_(options.batch_invariant),
        epsilon_(config.norm_epsilon),
        hidden_epsilon_(hidden_epsilon(config)),
        embedding_factor_(embedding_factor(config)),
        logit_cap_(config.logit_cap),
        info_{options.device, config.vocabulary_size, config.max_context, cache_format(config, options),
              layers_.bytes} {
    info_.cache.bytes = layers_.page_bytes;
    // Steps run on a stream that does not wait for the default one.
    Runtime::of(info_.device).synchronize({});
  }

  const NetworkInfo& info() const override { return info_; }

  std::size_t scratch_bytes(const StepSize& size) const override {
    std::size_t workspace = std::max(
        Arena::kAlignmentBytes,
        layers_.head ? layers_.head->workspace_bytes(size.logit_rows, {.norm_weight = layers_.final_norm})
                     : 0);
    for (const auto& step : layers_.steps) {
      workspace = std::max(workspace,
                           std::visit([&](const auto& kind) { return workspace_bytes(kind, size); }, step));
    }
    Arena arena;
    lay_out(arena, size.tokens, size.logit_rows, {});
    arena.take(workspace);
    return arena.used_bytes();
  }

  StepPlan plan(std::span<const std::int32_t> token_starts, std::span<const std::int32_t> lengths,
                int graph_pages) const override {
    if (info_.device.kind == DeviceKind::cpu) return {};
    std::vector<AttentionPlan> plans;
    std::vector<AttentionTask> tasks;
    plans.reserve(layers_.shapes.size());
    for (const ops::AttentionShape& shape : layers_.shapes) {
      plans.push_back(ops::plan_attention(shape, token_starts, lengths, graph_pages,
                                          gpu_info(info_.device).multiprocessors, tasks));
    }
    StepPlan plan;
    append_integers(plan.counts, plans);
    append_integers(plan.lists, tasks);
    plan.counts.push_back(batch_invariant_ ? static_cast<int>(lengths.size())
                                           : ops::decoding_sequences(token_starts));
    return plan;
  }

  void forward(const Step& step) const override {
    const std::int64_t tokens = step.tokens.shape[0];
    const std::int64_t logit_rows = step.logits.shape[0];
    Arena arena(step.scratch.data, info_.device);
    Pass pass = lay_out(arena, tokens, logit_rows, step);
    pass.workspace = {arena.take(0), step.scratch.bytes - arena.used_bytes()};
    const auto* tasks = reinterpret_cast<const AttentionTask*>(step.plan_lists);
    for (auto counts = step.plan_counts; counts.size() > 1; counts = counts.subspan(4)) {
      const AttentionPlan plan{counts[0], counts[1], counts[2], counts[3]};
      pass.plans.emplace_back(plan, std::exchange(tasks, tasks + plan.size()));
    }
    if (!step.plan_counts.empty()) pass.stepped = step.plan_counts.back();

    TensorView hidden = pass.buffers[kHidden];
    if (layers_.embedding)
      layers_.embedding->gather_rows({.indices = step.tokens, .out = hidden, .stream = step.stream});
    if (layers_.embedding && embedding_factor_ != 1)
      ops::scale({.x = hidden, .y = hidden, .factor = embedding_factor_, .stream = step.stream});
    for (const auto& loaded : layers_.steps) std::visit([&](const auto& kind) { run(kind, pass); }, loaded);
    if (logit_rows == 0) return;
    if (logit_rows < tokens) {
      ops::gather_rows({hidden, step.logit_rows, pass.picked, step.stream});
      hidden = pass.picked;
    }
    layers_.head->run(gemm_call(hidden, layers_.final_norm, step.logits, pass));
    if (logit_cap_ != 0)
      ops::scale({.x = step.logits, .y = step.logits, .soft_cap = logit_cap_, .stream = step.stream});
  }

 private:
  static std::size_t workspace_bytes(const LoadedDeltaNet& /*layer*/, const StepSize& /*size*/) { return 0; }
  static std::size_t workspace_bytes(const LoadedNorm& /*norm*/, const StepSize& /*size*/) { return 0; }

  static std::size_t workspace_bytes(const LoadedExperts& experts, const StepSize& size) {
    return experts.layer->workspace_bytes(size.tokens);
  }

  static std::size_t workspace_bytes(const LoadedGemm& gemm, const StepSize& size) {
    std::size_t bytes = 0;
    for (const ops::LinearPtr& layer : gemm.layers)
      bytes = std::max(bytes, layer->workspace_bytes(size.tokens, {.norm_weight = gemm.norm}));
    return bytes;
  }

  std::size_t workspace_bytes(const LoadedAttention& attention, const StepSize& size) const {
    const AttentionSpec& spec = attention.step.spec;
    return ops::attention_workspace_bytes(info_.device, spec.query_heads, spec.head_size,
                                          static_cast<int>(size.sequences));
  }

  Pass lay_out(Arena& arena, std::int64_t tokens, std::int64_t logit_rows, const Step& step) const {
    Pass pass{step};
    for (int i = 0; i < kBuffers; ++i) pass.buffers[i] = arena.take(dtype_, {tokens, layers_.columns[i]});
    for (std::size_t i = 0; i < step.buffers.size(); ++i) {
      if (step.buffers[i]) pass.buffers[i] = step.buffers[i];
    }
    pass.picked = arena.take(dtype_, {logit_rows, layers_.columns[kHidden]});
    return pass;
  }

  GemmCall gemm_call(const TensorView& x, const TensorView& norm, const TensorView& y,
                     const Pass& pass) const {
    return {.x = x,
            .y = y,
            .norm_weight = norm,
            .norm_epsilon = hidden_epsilon_,
            .stream = pass.step.stream,
            .workspace = pass.workspace};
  }

  void run(const LoadedGemm& gemm, const Pass& pass) const {
    const auto& [step, norm, layers] = gemm;
    const TensorView y = pass.rows(step.y, step.y_columns());
    GemmCall call = gemm_call(pass.rows(step.x, step.group.parts[0].in_features), norm, y, pass);
    call.epilogue.gating = step.gating;
    if (step.group.interleaved && layers.size() == 1) {
      call.epilogue.nonlinearity = Nonlinearity::swiglu;
      return layers[0]->run(call);
    }
    if (step.group.interleaved) {
      layers[0]->run(call);
      call.epilogue.gate = y;
      return layers[1]->run(call);
    }
    std::int64_t column = 0;
    for (const ops::LinearPtr& layer : layers) {
      call.y = y.slice(1, column, layer->format().out_features);
      if (step.residual) call.epilogue.residual = call.y;
      layer->run(call);
      column += call.y.shape[1];
    }
  }

  void run(const LoadedExperts& experts, const Pass& pass) const {
    ExpertsCall call = experts.constants;
    call.x = pass.rows(experts.x, experts.layer->hidden_size());
    call.y = pass.rows(experts.y, experts.layer->hidden_size());
    call.stream = pass.step.stream;
    call.workspace = pass.workspace;
    experts.layer->run(call);
  }

  void run(const LoadedNorm& loaded, const Pass& pass) const {
    const NormStep& step = loaded.step;
    ops::scale({.x = pass.rows(step.x, step.columns),
                .y = pass.rows(step.y, step.columns),
                .norm_weight = loaded.norm,
                .norm_epsilon = epsilon_,
                .adds = step.x != step.y,
                .factor = loaded.factor,
                .stream = pass.step.stream});
  }

  void run(const LoadedDeltaNet& layer, const Pass& pass) const {
    const StepPool& pool = pass.step.pools[cache::kState];
    DeltaNetCall call = layer.constants;
    call.x = pass.rows(layer.step.x, call.sizes.convolved_columns() + call.sizes.value_columns());
    call.rates = pass.rows(layer.step.rates, std::int64_t{2} * call.sizes.value_heads);
    call.out = pass.rows(layer.step.y, layer.step.y_columns());
    call.batch = pass.step.state_batch();
    call.state = {static_cast<std::byte*>(pool.data) + layer.page_offset,
                  DType::float32,
                  {pool.pages, call.sizes.state_floats()},
                  info_.device};
    call.state.strides[0] = static_cast<std::int64_t>(info_.cache.bytes[cache::kState] / sizeof(float));
    call.stepped = pass.stepped;
    call.stream = pass.step.stream;
    call.settled_state = true;
    ops::delta_net(call);
  }

  CachePages cache_pages(const LoadedAttention& attention, const Step& step, bool keys) const {
    const StepPool& pool = step.pools[attention.kind];
    return attention.pages.view(keys, static_cast<std::byte*>(pool.data) + attention.page_offset, pool.pages,
                                info_.cache.bytes[attention.kind], info_.device);
  }

  void run(const LoadedAttention& attention, const Pass& pass) const {
    const AttentionStep& step = attention.step;
    AttentionCall call = step.call(pass.rows(step.x, step.x_columns()), pass.rows(step.y, step.y_columns()));
    call.rope_frequencies = attention.rope_frequencies;
    if (call.rope_frequencies.rank == 2) call.rope_tables = pass.step.long_sequences;
    call.sinks = attention.sinks;
    call.query_norm_weight = attention.query_norm;
    call.key_norm_weight = attention.key_norm;
    call.norm_epsilon = epsilon_;
    call.key_pages = cache_pages(attention, pass.step, true);
    call.value_pages = cache_pages(attention, pass.step, false);
    call.page_table = pass.step.pools[attention.kind].table;
    call.token_starts = pass.step.token_starts;
    call.lengths = pass.step.lengths;
    call.max_new_tokens = pass.step.max_new_tokens;
    call.batch_invariant = batch_invariant_;
    call.settled_cache = true;
    if (!pass.plans.empty()) std::tie(call.plan, call.tasks) = pass.plans[attention.plan];
    call.stream = pass.step.stream;
    call.workspace = pass.workspace;
    ops::attention(call);
  }

  DecoderLayers layers_;
  DType dtype_;
  bool batch_invariant_;
  float epsilon_;  ///< For the norms of anything but the hidden rows.
  float hidden_epsilon_;
  float embedding_factor_;
  float logit_cap_;
  NetworkInfo info_;
};

}  // namespace

std::shared_ptr<const Network> make_decoder(const DecoderConfig& config, const ModelOptions& options,
                                            LayerSource& source, const DecoderPart* part) {
  validate(config, options);
  if (part != nullptr) return std::make_shared<Decoder>(config, options, source, *part);
  DecoderPart whole{.embedding = true, .head = true};
  for (int layer = 0; layer < config.layers; ++layer)
    std::ranges::move(block_steps(config, layer), std::back_inserter(whole.steps));
  return std::make_shared<Decoder>(config, options, source, whole);
}

}  // namespace halfbyte::models
