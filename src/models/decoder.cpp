// A block is five operator calls. Norms, the rotation, SiLU and the residual adds all happen inside them:
//
//     qkv    = qkv_proj(norm(hidden))
//     heads  = attention(qkv)
//     hidden = hidden + o_proj(heads)
//     inner  = swiglu(gate_up_proj(norm(hidden)))
//     hidden = hidden + down_proj(inner)
#include "models/decoder.h"

#include <algorithm>

#include "core/arena.h"
#include "core/runtime.h"
#include "ops/attention/attention.h"

namespace halfbyte::models {
namespace {

using Linears = std::vector<ops::LinearPtr>;

struct Block {
  TensorView attention_norm;
  Linears qkv;
  TensorView query_norm;
  TensorView key_norm;
  ops::LinearPtr output;
  TensorView mlp_norm;
  Linears gate_up;
  ops::LinearPtr down;
};

/// The activations of one step.
struct Buffers {
  TensorView hidden;
  TensorView qkv;
  TensorView heads;
  TensorView inner;
  TensorView picked;  ///< The rows of `hidden` that go through the head.
  Workspace workspace;
};

int cache_bits(const ModelOptions& options) {
  return options.kv_cache_bits != 0 ? options.kv_cache_bits : 8 * size_of(activation_dtype(options));
}

class Decoder final : public Network {
 public:
  Decoder(const DecoderConfig& config, const ModelOptions& options, LayerSource& source)
      : config_(config),
        dtype_(activation_dtype(options)),
        cache_bits_(cache_bits(options)),
        batch_invariant_(options.batch_invariant),
        info_{options.device, config.vocabulary_size, config.max_context, page_format(config, options)} {
    rope_frequencies_ = upload(rope_frequencies(config.rope, config.head_size));
    const Linears embedding = load(source, embedding_projection(config));
    embedding_ = embedding.front();
    for (int layer = 0; layer < config.layers; ++layer) blocks_.push_back(load_block(source, layer));
    final_norm_ = upload(source.norm_weight(kFinalNorm, config.hidden_size));
    head_ = config.tied_head ? embedding.back() : load(source, head_projection(config)).front();
    // Steps run on a stream that does not wait for the default one.
    Runtime::of(info_.device).synchronize({});
  }

  const NetworkInfo& info() const override { return info_; }

  std::size_t scratch_bytes(const StepSize& size) const override {
    std::size_t workspace = ops::attention_workspace_bytes(
        info_.device, config_.query_heads, config_.head_size, static_cast<int>(size.sequences));
    const auto fit = [&](const ops::LinearPtr& layer, std::int64_t rows, bool normed) {
      if (rows > 0) workspace = std::max(workspace, layer->workspace_bytes(rows, normed));
    };
    for (const Block& block : blocks_) {
      for (const ops::LinearPtr& layer : block.qkv) fit(layer, size.tokens, true);
      fit(block.output, size.tokens, false);
      for (const ops::LinearPtr& layer : block.gate_up) fit(layer, size.tokens, true);
      fit(block.down, size.tokens, false);
    }
    fit(head_, size.logit_rows, true);
    Arena arena;
    lay_out(arena, size.tokens, size.logit_rows);
    arena.take(std::max(workspace, Arena::kAlignmentBytes));
    return arena.used_bytes();
  }

  void forward(const Step& step) const override {
    const std::int64_t tokens = step.tokens.shape[0];
    const std::int64_t logit_rows = step.logits.shape[0];
    Arena arena(step.scratch.data, info_.device);
    Buffers buffers = lay_out(arena, tokens, logit_rows);
    buffers.workspace = {arena.take(0), step.scratch.bytes - arena.used_bytes()};

    embedding_->gather_rows({.indices = step.tokens, .out = buffers.hidden, .stream = step.stream});
    for (int layer = 0; layer < config_.layers; ++layer) {
      attend(layer, step, buffers);
      feed_forward(blocks_[layer], step, buffers);
    }
    if (logit_rows == 0) return;
    TensorView last = buffers.hidden;
    if (logit_rows < tokens) {
      ops::gather_rows({buffers.hidden, step.logit_rows, buffers.picked, step.stream});
      last = buffers.picked;
    }
    head_->run(normed_call(last, final_norm_, step.logits, step, buffers));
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

  Linears load(LayerSource& source, const ProjectionGroup& group) {
    Linears layers = source.linears(group);
    for (const ops::LinearPtr& layer : layers) info_.weight_bytes += layer->bytes();
    return layers;
  }

  Block load_block(LayerSource& source, int layer) {
    const auto norm = [&](const std::string& name, std::int64_t size) {
      return upload(source.norm_weight(name, size));
    };
    const BlockModules modules = block_modules(config_, layer);
    return {.attention_norm = norm(modules.attention_norm, config_.hidden_size),
            .qkv = load(source, modules.qkv),
            .query_norm = config_.qk_norm ? norm(modules.query_norm, config_.head_size) : TensorView{},
            .key_norm = config_.qk_norm ? norm(modules.key_norm, config_.head_size) : TensorView{},
            .output = load(source, modules.output).front(),
            .mlp_norm = norm(modules.mlp_norm, config_.hidden_size),
            .gate_up = load(source, modules.gate_up),
            .down = load(source, modules.down).front()};
  }

  Buffers lay_out(Arena& arena, std::int64_t tokens, std::int64_t logit_rows) const {
    const std::int64_t head_size = config_.head_size;
    return {.hidden = arena.take(dtype_, {tokens, config_.hidden_size}),
            .qkv = arena.take(dtype_, {tokens, (config_.query_heads + 2 * config_.kv_heads) * head_size}),
            .heads = arena.take(dtype_, {tokens, config_.query_heads * head_size}),
            .inner = arena.take(dtype_, {tokens, config_.intermediate_size}),
            .picked = arena.take(dtype_, {logit_rows, config_.hidden_size})};
  }

  LinearCall normed_call(const TensorView& x, const TensorView& norm_weight, const TensorView& y,
                         const Step& step, const Buffers& buffers) const {
    return {.x = x,
            .y = y,
            .norm_weight = norm_weight,
            .norm_epsilon = config_.norm_epsilon,
            .stream = step.stream,
            .workspace = buffers.workspace};
  }

  static LinearCall residual_call(const TensorView& x, const Step& step, const Buffers& buffers) {
    return {.x = x,
            .y = buffers.hidden,
            .ending = Ending::add,
            .other = buffers.hidden,
            .stream = step.stream,
            .workspace = buffers.workspace};
  }

  /// A layer has one plane, in which a page holds the keys of all heads and then their values.
  CachePages cache_pages(const Step& step, int layer, bool keys) const {
    const PageLayout layout{config_.head_size, cache_bits_, keys};
    const auto plane_bytes = static_cast<std::int64_t>(info_.page.plane_bytes);
    const std::int64_t skipped = keys ? 0 : plane_bytes - std::int64_t{config_.kv_heads} * layout.bytes();
    TensorView memory(static_cast<char*>(step.cache) + layer * step.cache_pages * plane_bytes + skipped,
                      DType::uint8, {step.cache_pages, config_.kv_heads, layout.bytes()}, info_.device);
    memory.strides[0] = plane_bytes;
    return {memory, cache_bits_};
  }

  void attend(int layer, const Step& step, const Buffers& buffers) const {
    const Block& block = blocks_[layer];
    std::int64_t column = 0;
    for (const ops::LinearPtr& part : block.qkv) {
      const TensorView y = buffers.qkv.slice(1, column, part->format().out_features);
      part->run(normed_call(buffers.hidden, block.attention_norm, y, step, buffers));
      column += y.shape[1];
    }
    const std::int64_t query_columns = buffers.heads.shape[1];
    const std::int64_t kv_columns = std::int64_t{config_.kv_heads} * config_.head_size;
    ops::attention({.query_heads = config_.query_heads,
                    .kv_heads = config_.kv_heads,
                    .head_size = config_.head_size,
                    .queries = buffers.qkv.slice(1, 0, query_columns),
                    .keys = buffers.qkv.slice(1, query_columns, kv_columns),
                    .values = buffers.qkv.slice(1, query_columns + kv_columns, kv_columns),
                    .out = buffers.heads,
                    .rope_frequencies = rope_frequencies_,
                    .query_norm_weight = block.query_norm,
                    .key_norm_weight = block.key_norm,
                    .norm_epsilon = config_.norm_epsilon,
                    .key_pages = cache_pages(step, layer, true),
                    .value_pages = cache_pages(step, layer, false),
                    .page_table = step.page_table,
                    .token_starts = step.token_starts,
                    .lengths = step.lengths,
                    .max_new_tokens = step.max_new_tokens,
                    .batch_invariant = batch_invariant_,
                    .stream = step.stream,
                    .workspace = buffers.workspace});
    block.output->run(residual_call(buffers.heads, step, buffers));
  }

  void feed_forward(const Block& block, const Step& step, const Buffers& buffers) const {
    LinearCall call = normed_call(buffers.hidden, block.mlp_norm, buffers.inner, step, buffers);
    if (block.gate_up.size() == 1) {
      call.ending = Ending::swiglu;
    } else {
      block.gate_up.front()->run(call);
      call.ending = Ending::gate;
      call.other = buffers.inner;
    }
    block.gate_up.back()->run(call);
    block.down->run(residual_call(buffers.inner, step, buffers));
  }

  DecoderConfig config_;
  DType dtype_;
  int cache_bits_;
  bool batch_invariant_;
  NetworkInfo info_;

  std::vector<std::shared_ptr<void>> vectors_;  ///< Owns the norm weights and the frequencies.
  TensorView rope_frequencies_;
  ops::LinearPtr embedding_;
  std::vector<Block> blocks_;
  TensorView final_norm_;
  ops::LinearPtr head_;
};

}  // namespace

PageFormat page_format(const DecoderConfig& config, const ModelOptions& options) {
  const int bits = cache_bits(options);
  const std::size_t head_bytes =
      PageLayout{config.head_size, bits, true}.bytes() + PageLayout{config.head_size, bits, false}.bytes();
  return {.tokens = kPageTokens, .planes = config.layers, .plane_bytes = config.kv_heads * head_bytes};
}

std::shared_ptr<const Network> make_decoder(const DecoderConfig& config, const ModelOptions& options,
                                            LayerSource& source) {
  validate(config, options);
  return std::make_shared<Decoder>(config, options, source);
}

}  // namespace halfbyte::models
