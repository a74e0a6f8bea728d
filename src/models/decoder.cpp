// Runs the steps of decoder_steps.h on a device.
#include "models/decoder.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <tuple>
#include <utility>

#include "core/arena.h"
#include "core/runtime.h"
#include "ops/attention/plan.h"
#include "ops/gemm/checks.h"
#include "ops/moe/experts.h"
#include "ops/scale/scale.h"

namespace halfbyte::models {
namespace {

using Linears = std::vector<ops::LinearPtr>;

struct LoadedGemm {
  GemmStep step;
  TensorView norm;
  Linears layers;  ///< One for the whole group, or else one for each part.
};

struct LoadedAttention {
  AttentionStep step;
  cache::PageKind kind;
  std::size_t page_offset;  ///< Where its part of each such page begins.
  std::size_t plan;         ///< Layers of one shape share theirs.
  TensorView rope_frequencies;
  TensorView query_norm;
  TensorView key_norm;
  TensorView sinks;
};

struct LoadedDeltaNet {
  DeltaNetStep step;
  std::size_t page_offset;
  DeltaNetCall constants;
};

struct LoadedExperts {
  Buffer x;
  Buffer y;
  ExpertsCall constants;
  std::shared_ptr<const ops::Experts> layer;
};

struct LoadedNorm {
  NormStep step;
  TensorView norm;
  float factor;
};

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

int cache_bits(const ModelOptions& options) {
  return options.kv_cache_bits != 0 ? options.kv_cache_bits : 8 * size_of(activation_dtype(options));
}

LayerPages layer_pages(const AttentionSpec& spec, int bits) {
  return {spec.kv_heads, spec.head_size, bits, bits};
}

/// A window that no sequence outgrows is none.
cache::PageKind page_kind(const AttentionSpec& spec, std::int64_t max_context) {
  return spec.window > 0 && spec.window < max_context ? cache::kWindowed : cache::kWhole;
}

std::size_t state_bytes(const DeltaNetSpec& spec) { return sizes_of(spec).state_floats() * sizeof(float); }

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
      : dtype_(activation_dtype(options)),
        cache_bits_(cache_bits(options)),
        batch_invariant_(options.batch_invariant),
        epsilon_(config.norm_epsilon),
        hidden_epsilon_(hidden_epsilon(config)),
        embedding_factor_(embedding_factor(config)),
        norm_offset_(config.norm_offset),
        logit_cap_(config.logit_cap),
        info_{options.device, config.vocabulary_size, config.max_context, cache_format(config, options)} {
    Linears embedding;
    if (part.embedding || (part.head && config.tied_head))
      embedding = load_linears(source, embedding_projection(config));
    if (part.embedding) embedding_ = embedding.front();
    for (const BlockStep& step : part.steps) {
      std::visit(
          [&](const auto& kind) {
            columns_[kind.y] = std::max(columns_[kind.y], kind.y_columns());
            steps_.emplace_back(load(source, kind));
          },
          step);
    }
    info_.cache.bytes = page_bytes_;
    if (part.head) {
      final_norm_ = load_vector(source, weight_of(config.final_norm), config.hidden_size, norm_offset_,
                                config.logit_scale);
      head_ = config.tied_head ? embedding.back() : load_linears(source, head_projection(config)).front();
    }
    check_fp8_use(options, has_fp8_kernel_);
    // Steps run on a stream that does not wait for the default one.
    Runtime::of(info_.device).synchronize({});
  }

  const NetworkInfo& info() const override { return info_; }

  std::size_t scratch_bytes(const StepSize& size) const override {
    std::size_t workspace =
        std::max(Arena::kAlignmentBytes,
                 head_ ? head_->workspace_bytes(size.logit_rows, {.norm_weight = final_norm_}) : 0);
    for (const auto& step : steps_) {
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
    plans.reserve(shapes_.size());
    for (const ops::AttentionShape& shape : shapes_) {
      plans.push_back(ops::plan_attention(shape, token_starts, lengths, graph_pages,
                                          gpu_info(info_.device).multiprocessors, tasks));
    }
    StepPlan plan;
    append_integers(plan.counts, plans);
    append_integers(plan.lists, tasks);
    std::int32_t& stepped = plan.counts.emplace_back();
    while (stepped < std::ssize(lengths) && (batch_invariant_ || token_starts[stepped + 1] == stepped + 1))
      ++stepped;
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
    if (embedding_) embedding_->gather_rows({.indices = step.tokens, .out = hidden, .stream = step.stream});
    if (embedding_ && embedding_factor_ != 1)
      ops::scale({.x = hidden, .y = hidden, .factor = embedding_factor_, .stream = step.stream});
    for (const auto& loaded : steps_) std::visit([&](const auto& kind) { run(kind, pass); }, loaded);
    if (logit_rows == 0) return;
    if (logit_rows < tokens) {
      ops::gather_rows({hidden, step.logit_rows, pass.picked, step.stream});
      hidden = pass.picked;
    }
    head_->run(gemm_call(hidden, final_norm_, step.logits, pass));
    if (logit_cap_ != 0)
      ops::scale({.x = step.logits, .y = step.logits, .soft_cap = logit_cap_, .stream = step.stream});
  }

 private:
  TensorView upload(const std::vector<float>& values) {
    Runtime& runtime = Runtime::of(info_.device);
    const std::size_t bytes = values.size() * sizeof(float);
    void* data = vectors_.emplace_back(runtime.allocate(bytes)).get();
    runtime.copy_now(data, values.data(), bytes);
    info_.weight_bytes += bytes;
    return {data, DType::float32, {std::ssize(values)}, info_.device};
  }

  Linears load_linears(LayerSource& source, const ProjectionGroup& group) {
    Linears layers = source.linears(group);
    for (const ops::LinearPtr& layer : layers) info_.weight_bytes += layer->bytes();
    return layers;
  }

  /// Each element becomes (itself + offset) * factor. Without a name it is no tensor.
  TensorView load_vector(LayerSource& source, const std::string& name, std::int64_t size, float offset = 0,
                         float factor = 1) {
    if (name.empty()) return {};
    std::vector<float> values = source.vector(name, {size});
    for (float& value : values) value = (value + offset) * factor;
    return upload(values);
  }

  /// Neighbouring steps may share a norm.
  TensorView load_norm(LayerSource& source, const std::string& name, std::int64_t size) {
    if (name != last_norm_.first)
      last_norm_ = {name, load_vector(source, weight_of(name), size, norm_offset_)};
    return last_norm_.second;
  }

  LoadedGemm load(LayerSource& source, const GemmStep& step) {
    LoadedGemm gemm{step, load_norm(source, step.norm, step.group.parts[0].in_features),
                    load_linears(source, step.group)};
    for (const ops::LinearPtr& layer : gemm.layers) has_fp8_kernel_ |= ops::has_fp8_kernel(layer->format());
    return gemm;
  }

  LoadedAttention load(LayerSource& source, const AttentionStep& step) {
    const AttentionSpec& spec = step.spec;
    const auto [table, is_new] = frequencies_.try_emplace(rope_frequencies(spec.rope, spec.head_size));
    if (is_new && !table->first.empty()) table->second = upload(table->first);
    TensorView frequencies = table->second;
    if (frequencies && spec.rope.scaling == RopeScaling::longrope)
      frequencies = {frequencies.data, DType::float32, {2, frequencies.shape[0] / 2}, info_.device};
    const ops::AttentionShape shape{
        spec.query_heads, spec.kv_heads, spec.head_size,
        batch_invariant_, spec.window,   uses_gpu(info_.device) && gpu_info(info_.device).hopper_kernels};
    const std::size_t plan = std::ranges::find(shapes_, shape) - shapes_.begin();
    if (plan == shapes_.size()) shapes_.push_back(shape);
    const cache::PageKind kind = page_kind(spec, info_.max_context);
    return {step,
            kind,
            place(kind, layer_pages(spec, cache_bits_).bytes()),
            plan,
            frequencies,
            load_norm(source, spec.query_norm, spec.head_size),
            load_norm(source, spec.key_norm, spec.head_size),
            load_vector(source, spec.sinks, spec.query_heads)};
  }

  LoadedDeltaNet load(LayerSource& source, const DeltaNetStep& step) {
    const DeltaNetSpec& spec = step.spec;
    const DeltaNetSizes sizes = sizes_of(spec);
    return {step,
            place(cache::kState, state_bytes(spec)),
            {.sizes = sizes,
             .convolution = upload(
                 source.vector(spec.convolution, {sizes.convolved_columns(), 1, DeltaNetSizes::kTaps})),
             .decay_logs = load_vector(source, spec.decay_logs, spec.value_heads),
             .decay_biases = load_vector(source, spec.decay_biases, spec.value_heads),
             .norm_weight = load_vector(source, weight_of(spec.norm), spec.value_size),
             .norm_epsilon = epsilon_}};
  }

  LoadedExperts load(LayerSource& source, const ExpertsStep& step) {
    const std::int64_t hidden = step.y_columns();
    const ExpertsCall constants{.norm_weight = load_norm(source, step.norm, hidden),
                                .router_norm_weight = load_vector(source, step.router_scale, hidden, 0,
                                                                  1 / std::sqrt(static_cast<float>(hidden))),
                                .norm_epsilon = hidden_epsilon_,
                                .expert_scales = load_vector(source, step.expert_scales, step.config.experts),
                                .residual = step.x == step.y};
    ops::ExpertsLayers layers{.expert = [&](int number) { return source.expert(step, number); },
                              .router = source.linears(step.router).front()};
    for (const ProjectionGroup& group : step.shared) {
      const Linears own = source.linears(group);
      if (group.role == ProjectionGroup::Role::router) {
        layers.shared_gate = own.front();
      } else {
        layers.shared.insert(layers.shared.end(), own.begin(), own.end());
      }
    }
    const auto layer = std::make_shared<ops::Experts>(step.config, layers);
    info_.weight_bytes += layer->bytes();
    return {step.x, step.y, constants, layer};
  }

  LoadedNorm load(LayerSource& source, const NormStep& step) {
    return {step, load_norm(source, step.norm, step.columns),
            step.scale.empty() ? 1 : source.vector(step.scale, {1}).front()};
  }

  /// Gives a layer its part of each page.
  std::size_t place(cache::PageKind kind, std::size_t bytes) {
    return std::exchange(page_bytes_[kind], page_bytes_[kind] + bytes);
  }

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
    for (int i = 0; i < kBuffers; ++i) pass.buffers[i] = arena.take(dtype_, {tokens, columns_[i]});
    for (std::size_t i = 0; i < step.buffers.size(); ++i) {
      if (step.buffers[i]) pass.buffers[i] = step.buffers[i];
    }
    pass.picked = arena.take(dtype_, {logit_rows, columns_[kHidden]});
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
    ops::delta_net(call);
  }

  CachePages cache_pages(const LoadedAttention& attention, const Step& step, bool keys) const {
    const StepPool& pool = step.pools[attention.kind];
    return layer_pages(attention.step.spec, cache_bits_)
        .view(keys, static_cast<std::byte*>(pool.data) + attention.page_offset, pool.pages,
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

  DType dtype_;
  int cache_bits_;
  bool batch_invariant_;
  float epsilon_;  ///< For the norms of anything but the hidden rows.
  float hidden_epsilon_;
  float embedding_factor_;
  float norm_offset_;
  float logit_cap_;
  NetworkInfo info_;
  bool has_fp8_kernel_ = false;  ///< In any block.

  std::vector<std::shared_ptr<void>> vectors_;  ///< Owns the norm weights and the frequencies.
  std::map<std::vector<float>, TensorView> frequencies_;
  std::array<std::int64_t, kBuffers> columns_{};
  std::vector<ops::AttentionShape> shapes_;
  std::pair<std::string, TensorView> last_norm_;
  cache::ByKind<std::size_t> page_bytes_{};  ///< Of the layers that are loaded so far.
  ops::LinearPtr embedding_;
  std::vector<std::variant<LoadedGemm, LoadedAttention, LoadedDeltaNet, LoadedExperts, LoadedNorm>> steps_;
  TensorView final_norm_;
  ops::LinearPtr head_;
};

}  // namespace

ops::PackedExpert LayerSource::expert(const ExpertsStep& step, int number) {
  ops::PackedExpert packed;
  for (const ProjectionGroup& group : step.expert(number)) {
    for (const ops::LinearPtr& layer : linears(group)) packed.push_back({layer});
  }
  return packed;
}

cache::CacheFormat cache_format(const DecoderConfig& config, const ModelOptions& options) {
  cache::CacheFormat format;
  for (int layer = 0; layer < config.layers; ++layer) {
    const LayerSpec spec = config.layer_spec(layer);
    if (spec.delta_net) {
      format.bytes[cache::kState] += state_bytes(*spec.delta_net);
      continue;
    }
    const AttentionSpec& attention = spec.attention;
    const cache::PageKind kind = page_kind(attention, config.max_context);
    format.page_tokens = kPageTokens;
    format.bytes[kind] += layer_pages(attention, cache_bits(options)).bytes();
    if (kind == cache::kWindowed) format.window = std::max<std::int64_t>(format.window, attention.window);
    if (attention.rope.scaling == RopeScaling::longrope)
      format.short_context = attention.rope.original_context;
  }
  return format;
}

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
