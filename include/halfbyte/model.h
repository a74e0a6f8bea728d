#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "halfbyte/device.h"
#include "halfbyte/error.h"
#include "halfbyte/gating.h"
#include "halfbyte/generation.h"
#include "halfbyte/linear.h"
#include "halfbyte/quantized_matrix.h"
#include "halfbyte/rwkv_state.h"
#include "halfbyte/tensor.h"
#include "halfbyte/weight.h"

namespace halfbyte {

enum class RopeScaling {
  none,
  linear,    ///< Every frequency is divided by `factor`.
  llama3,    ///< Low frequencies are divided by `factor`, high ones kept, and those between blended.
  yarn,      ///< As `llama3`, but YaRN's bounds say which frequencies are low and high.
  longrope,  ///< Each frequency has its own factor, and another once a sequence exceeds `original_context`.
  proportional,  ///< `linear` over the whole head, of whose pairs only the first `fraction` turn.
};

struct RopeConfig {
  double theta = 10000;
  RopeScaling scaling = RopeScaling::none;
  double factor = 1;

  // For `llama3` only.
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;

  std::int64_t original_context = 8192;  ///< For `llama3`, `yarn` and `longrope`.

  double fraction = 1;          ///< Of a head's channels, the first so many turn. It may be 0.
  double attention_factor = 1;  ///< Multiplies the cosines and sines.

  // For `yarn` only: the turns over the original context between which it blends, and whether those bounds
  // are widened to whole pairs.
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;

  // For `longrope` only, one for each pair.
  std::vector<double> short_factors{}, long_factors{};
};

// Matrices and norms are named as their module is, without ".weight" or ".bias". Other tensors have their
// whole names. An empty name stands for a part that the block lacks.

struct LinearSpec {
  std::string name;
  bool bias = false;
};

/// Rotary grouped-query attention.
struct AttentionSpec {
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  RopeConfig rope;

  /// The first three all have a bias, or none has. Without `value`, the keys before their norm are the values
  /// too. Without `key` either, `query` has the rows of all three.
  LinearSpec query, key, value, output;

  std::string query_norm, key_norm;  ///< Both or neither: an RMS norm of each head, before the rotation.
  double score_scale = 0;            ///< Multiplies the scores. 0 stands for 1 / sqrt(head_size).

  // As in KvCacheOptions.
  int window = 0;
  float soft_cap = 0;
  std::string sinks{};

  bool normalize_values = false;  ///< With an RMS norm of each head that has no weight.

  /// `query` gives, head by head, the queries and then as many gates, whose sigmoids multiply the head's
  /// output.
  bool gated = false;
};

/// Gated DeltaNet, as in Qwen3.5.
struct DeltaNetSpec {
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  std::string qkv, gate, decay, rate, output;  ///< Matrices without biases.
  std::string convolution;                     ///< [channels, 1, 4]
  std::string decay_logs, decay_biases;
  std::string norm;  ///< It has no `norm_offset`.
};

/// An expert that every token takes, times sigmoid(router(x)) if it has that matrix of one row.
struct SharedExpertSpec {
  std::int64_t intermediate_size = 0;  ///< 0 for none.
  std::string gate, up, down, router;  ///< Matrices without biases.
};

/// down(silu(gate(x)) * up(x)), or a mixture of such experts as in halfbyte/experts.h.
struct MlpSpec {
  std::int64_t intermediate_size = 0;

  /// The first two both have a bias, or neither has. Without `up`, a plain MLP's `gate` has the rows of both.
  LinearSpec gate, up, down;

  /// 0 for a plain MLP. With experts, "{}" in the three names above stands for an expert's number.
  int experts = 0;
  int top_k = 0;
  bool normalize = true;  ///< The softmax is over the chosen experts alone.
  LinearSpec router{};

  Gating gating{};  ///< Takes the place of SiLU.
  SharedExpertSpec shared{};

  // As in Gemma 4.
  std::string router_scale{};   ///< The router reads rms_norm(x) * this / sqrt(hidden_size), in place of the
                                ///< MLP's norm.
  std::string expert_scales{};  ///< Multiplies the routing weights.
};

/// A second MLP beside a block's own. Their sum is then own_output_norm(own) + output_norm(mlp(norm(x))).
struct SideMlpSpec {
  std::string norm;
  MlpSpec mlp;
  std::string output_norm;
  std::string own_output_norm;
};

/// One block: x += attention(attention_norm(x)), and then x += mlp(mlp_norm(x)). The norms are RMS norms.
struct LayerSpec {
  std::string attention_norm;
  AttentionSpec attention;
  std::string mlp_norm;
  MlpSpec mlp;

  std::optional<DeltaNetSpec> delta_net{};  ///< Takes the place of `attention`.

  // As in Gemma.
  std::string attention_output_norm{}, mlp_output_norm{};  ///< Of each branch, before it is added.
  std::optional<SideMlpSpec> side_mlp{};                   ///< It needs `mlp_output_norm`, as does:
  std::string output_scale{};                              ///< One number, which multiplies x at the end.
};

/// A decoder: by default a Llama, with RMS norms, rotary grouped-query attention and a SwiGLU MLP.
struct DecoderConfig {
  std::int64_t vocabulary_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  int layers = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  std::int64_t max_context = 0;  ///< The longest sequence. It reserves no memory.
  float norm_epsilon = 1e-6F;
  RopeConfig rope;

  bool tied_head = false;    ///< The head is the embedding.
  bool qk_norm = false;      ///< Each query and key head has an RMS norm, as in Qwen3.
  bool qkv_bias = false;     ///< q_proj, k_proj and v_proj have biases, as in Qwen2.
  bool output_bias = false;  ///< o_proj has one.
  bool mlp_bias = false;     ///< gate_proj, up_proj and down_proj have them.

  /// One for each layer, where the layers differ or have other names. They take the place of the heads, the
  /// rope, the intermediate size, `qk_norm` and the biases above.
  std::vector<LayerSpec> layer_specs;

  std::string embedding = "model.embed_tokens";
  std::string final_norm = "model.norm";
  std::string head = "lm_head";

  /// If not 0, and without `layer_specs`: every MLP is so many experts of `intermediate_size`, with the names
  /// that Transformers gives a Qwen3-MoE.
  int experts = 0;
  int top_k = 0;

  // As in Granite.
  float embedding_scale = 1;  ///< Multiplies the embedding's rows, but not a tied head.
  float residual_scale = 1;   ///< Multiplies the outputs of each attention and each MLP.
  float logit_scale = 1;      ///< Multiplies the logits.

  // As in Gemma.
  float norm_offset = 0;  ///< Is added to the weights of the norms.
  float logit_cap = 0;    ///< If not 0, each logit z becomes logit_cap * tanh(z / logit_cap).

  /// From `layer_specs`, or else what the other fields describe, with the names that Transformers gives a
  /// Llama.
  LayerSpec layer_spec(int layer) const;
};

/// RWKV-7, with heads of 64 channels.
struct RwkvConfig {
  std::int64_t vocabulary_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  int layers = 0;

  // Of the low-rank branches w, a, v and g. The first layer has no v.
  int decay_rank = 0;
  int rate_rank = 0;
  int value_rank = 0;
  int gate_rank = 0;

  /// The most tokens of one request. The model itself has no limit, and a state carries on past this one.
  std::int64_t max_context = std::int64_t{1} << 30;
};

/// Returns the weight with this name, or nothing if there is none. A decoder asks by the names in
/// its config, such as "model.layers.0.mlp.up_proj.weight", and RWKV-7 by the names and shapes of BlinkDL's
/// files, such as "blocks.0.att.w1". A model asks for each name once, and drops one layer's or expert's
/// weights before it asks for the next one's.
using WeightReader = std::function<std::optional<Weight>(const std::string& name)>;

struct ModelOptions {
  Device device;

  /// Of the activations and an unquantized KV cache. By default float32 on the CPU and float16 on a GPU.
  std::optional<DType> dtype;

  /// 4 or 8 rounds the dense projections of the blocks to that many bits.
  int weight_bits = 0;

  Activations activations = Activations::automatic;

  /// Makes a request's logits independent of the other requests, of `prefill_chunk`, of reused prefixes and
  /// of preemption, to the last bit.
  bool batch_invariant = false;

  /// The most requests that run at once. The others wait.
  int max_batch = 256;

  /// The tokens of one step that reads prompts. 0 means 2048 on a GPU and 256 on the CPU.
  int prefill_chunk = 0;

  /// A limit on the KV cache, in tokens of all requests and kept prefixes. 0 leaves it to the free memory.
  std::int64_t max_cache_tokens = 0;

  /// 4 or 8 stores keys and values in that many bits. 0 keeps them in `dtype`.
  int kv_cache_bits = 0;

  /// Of an RWKV-7 model's state matrices: float32, the default, or float16. `batch_invariant` keeps float32.
  std::optional<DType> state_dtype;

  /// 4 or 8 rounds a dense head to that many bits. On the CPU a tied embedding is then the rounded head; a
  /// GPU keeps the dense embedding beside it.
  int head_bits = 0;

  /// Keeps what earlier requests have read while there is room, so that later ones need not read it again.
  bool reuse_prefixes = true;
};

/// What a model is doing, as of its last step.
struct ModelStats {
  std::int64_t running = 0;  ///< Requests that have their pages.
  std::int64_t waiting = 0;

  // A page holds 64 tokens of the layers with a window, or of those without, or a recurrent state.
  std::int64_t pages = 0;
  std::int64_t held_pages = 0;  ///< By requests.
  std::int64_t idle_pages = 0;  ///< Prefixes that no request holds. The others are free.

  // Since it was loaded.
  std::int64_t steps = 0;
  std::int64_t prompt_tokens = 0;
  std::int64_t cached_tokens = 0;  ///< Prompt tokens that were not read again.
  std::int64_t generated_tokens = 0;
  std::int64_t preemptions = 0;
};

/// A language model on one device. Copies share it. Calls may come from any threads: a thread of its own
/// batches their requests. It stays usable after a wrong argument and after running out of memory.
class Model {
 public:
  Model(const DecoderConfig& config, const WeightReader& weights, const ModelOptions& options = {});

  /// If there are weights "blocks.N.att.time_state", a fresh state starts from them.
  Model(const RwkvConfig& config, const WeightReader& weights, const ModelOptions& options = {});

  /// Writes the logits after each token, from `state` or afresh, to a contiguous float32 host tensor
  /// [tokens, vocabulary].
  void logits(std::span<const std::int32_t> tokens, const TensorView& logits,
              const std::optional<RwkvState>& state = {}) const;

  /// For RWKV-7: the state after the tokens, read from `state` or afresh.
  RwkvState prefill(std::span<const std::int32_t> tokens, const std::optional<RwkvState>& state = {}) const;

  /// The continuation of each request, without its stop token.
  std::vector<std::vector<std::int32_t>> generate(std::vector<Request> requests) const;

  /// Queues the requests, for a caller that wants their tokens as they come.
  Generation start(std::vector<Request> requests) const;

  std::int64_t vocabulary_size() const;
  std::int64_t max_context() const;
  Device device() const;

  /// The memory that the weights, the cache and the buffers take now.
  std::size_t bytes() const;

  ModelStats stats() const;

 private:
  std::shared_ptr<engine::Engine> engine_;
};

}  // namespace halfbyte
