// Requests to a model, and their tokens as they come.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "halfbyte/rwkv_state.h"

namespace halfbyte {

namespace engine {
class Engine;
class Job;
}  // namespace engine

inline constexpr int kMaxTopLogprobs = 20;

/// A logit gets its bias, the repetition penalty, the other two penalties and the mask, in that order. Then
/// come the temperature, `top_k`, `top_p` and `min_p`.
struct Request {
  std::vector<std::int32_t> prompt;

  /// A request also ends when the context is full, or when it fills `max_cache_tokens` by itself.
  std::int64_t max_tokens = 64;

  float temperature = 0;   ///< 0 is greedy.
  std::int32_t top_k = 0;  ///< 0 keeps all.
  float top_p = 1;
  std::uint64_t seed = 0;
  std::vector<std::int32_t> stop_tokens;

  /// Each token generated so far has its logit lowered by presence_penalty + count * frequency_penalty. After
  /// every step the counts are multiplied by `penalty_decay`, and then the new token's rises by 1.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float penalty_decay = 1;

  /// For RWKV-7: what the model has read before the prompt.
  std::optional<RwkvState> state;

  /// Keeps the tokens that are at least this many times as likely as the likeliest.
  float min_p = 0;

  /// For each token of the prompt or generated so far, it divides a positive logit and multiplies a negative
  /// one.
  float repetition_penalty = 1;

  /// Is added to these tokens' logits. Minus infinity bans one.
  std::map<std::int32_t, float> logit_bias;

  /// Each token waits for a call of `Generation::allow`. Other requests go on meanwhile.
  bool masked = false;

  /// Ask for the log-probability of each generated or each prompt token, and of so many of the likeliest in
  /// its place. A prompt that is scored is read in full, whatever could be reused.
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
};

struct TopLogprob {
  std::int32_t token = 0;
  float logprob = 0;
};

/// Of the model's own softmax: before the bias, the penalties, the mask and the temperature.
struct Logprobs {
  float logprob = 0;
  std::vector<TopLogprob> top;  ///< The likeliest first.
};

enum class Finish {
  none,    ///< More tokens follow.
  stop,    ///< This is a stop token, and no part of the continuation.
  length,  ///< This is the last token that `max_tokens` or the context allows.
};

struct TokenEvent {
  std::size_t request = 0;  ///< An index into the requests that the generation began with.
  std::int32_t token = 0;
  Finish finish = Finish::none;
  std::optional<Logprobs> logprobs;
};

/// Requests in progress. Copies share them, and dropping the last cancels them. All methods are safe from any
/// thread, and only `step` waits.
///
/// The model runs at most 64 steps ahead of the reader. Then these requests rest, and give way to others.
class Generation {
 public:
  /// Returns the tokens made since the last call. If there are none, it waits for some, for the end, or until
  /// `patience` is over. An error ends all requests, and is thrown once the tokens before it have been
  /// returned.
  std::vector<TokenEvent> step(std::optional<std::chrono::milliseconds> patience = {});

  /// Calls `notify` once, as soon as `step` would not wait: now, or later on any thread. It must be quick,
  /// and must not use the model. A later call replaces it.
  void when_ready(std::function<void()> notify);

  /// The mask for a masked request's next token: (vocabulary + 31) / 32 words, in which bit t % 32 of word t
  /// / 32 allows token t. A `step` that could only wait for masks is an ArgumentError.
  void allow(std::size_t request, std::span<const std::uint32_t> mask);

  /// Ends one request and frees its cache. `step` returns no more of its tokens.
  void cancel(std::size_t request);
  void cancel_all();

  /// Whether `step` has nothing more to return.
  bool done() const;

  // These two are known once the request has made a token or has run to its end, and 0 or empty until then.

  /// How many tokens of the prompt were reused.
  std::int64_t cached_tokens(std::size_t request) const;

  /// For each token of the prompt but the first.
  std::vector<Logprobs> prompt_logprobs(std::size_t request) const;

 private:
  friend class engine::Engine;
  class Handle;

  Generation(std::shared_ptr<engine::Engine> engine, std::shared_ptr<engine::Job> job);

  std::shared_ptr<Handle> handle_;
};

}  // namespace halfbyte
