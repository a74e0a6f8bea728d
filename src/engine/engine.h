// Decides which tokens run in each step.
//
// Requests are admitted in order, each with all the pages that it can come to need, so a running request is
// never short of memory. While an admitted prompt is unread, a step reads up to a chunk of prompt tokens;
// otherwise it decodes one token of every running request. There is no thread of its own: whoever waits for
// tokens runs the next step, for everybody's requests.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "cache/page_pool.h"
#include "engine/repetitions.h"
#include "engine/runner.h"
#include "halfbyte/model.h"
#include "models/network.h"

namespace halfbyte::engine {

struct MemoryUse {
  std::size_t weight_bytes = 0;
  std::size_t cache_bytes = 0;
  std::size_t buffer_bytes = 0;
};

/// Throws unless the options that belong to the engine are in range.
void validate(const ModelOptions& options);

/// The most prompt tokens in one step.
std::int64_t prefill_chunk(const ModelOptions& options);

/// An engine for a model of named weights.
std::shared_ptr<Engine> load(const DecoderConfig& config, const WeightReader& weights,
                             const ModelOptions& options);
std::shared_ptr<Engine> load(const RwkvConfig& config, const WeightReader& weights,
                             const ModelOptions& options);

/// Must be owned by a shared_ptr. All methods are safe to call from several threads.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  /// Of the options it reads `max_batch`, `prefill_chunk` and `max_cache_tokens`.
  Engine(std::shared_ptr<const models::Network> network, const ModelOptions& options);

  Generation start(std::vector<Request> requests);

  /// A generation without tokens, whose steps fill `logits` as `Model::logits` does. Nothing is written once
  /// it has been dropped.
  Generation start_logits(std::span<const std::int32_t> tokens, const TensorView& logits,
                          const std::optional<RwkvState>& state = {});

  /// Likewise, but its last step sets `result` as `Model::prefill` returns it.
  Generation start_prefill(std::span<const std::int32_t> tokens, const std::optional<RwkvState>& state,
                           std::optional<RwkvState>& result);

  const models::NetworkInfo& info() const { return network_->info(); }
  MemoryUse memory_use() const;

 private:
  friend class halfbyte::Generation;
  friend struct Job;

  struct Sequence {
    Job* job = nullptr;
    std::size_t index = 0;  ///< In its job.
    Request request;        ///< `max_tokens` is cut to the context.
    float* logits = nullptr;
    std::optional<RwkvState>* final_state = nullptr;

    std::vector<std::int32_t> pages;
    std::int64_t cached = 0;  ///< Tokens that have been run.
    std::int64_t generated = 0;
    std::int32_t last_token = 0;
    Repetitions repetitions;
    bool ended = false;

    std::int64_t unread() const { return std::ssize(request.prompt) - cached; }
    std::int64_t most_tokens() const { return std::ssize(request.prompt) + request.max_tokens - 1; }
  };

  void check(const Request& request) const;
  const models::RecurrentNetwork& recurrent_network() const;  ///< Throws if it is of another kind.
  Generation enqueue(std::list<Sequence> sequences);

  // These need the lock.
  void step();
  void admit();
  Chunk begin_chunk(Sequence& sequence, std::span<const std::int32_t> tokens);
  void* slot(const Sequence& sequence) const;
  void run_logits(Sequence& sequence);
  void run_tokens();
  void accept(Sequence& sequence, std::int32_t token);
  void end(Sequence& sequence);
  void cancel(Job& job, std::optional<std::size_t> request = {});  ///< By default all of them.
  void abandon(Job& job, const std::exception_ptr& error);  ///< Its next step throws `error`, if given.

  std::shared_ptr<const models::Network> network_;
  std::size_t max_batch_;
  std::int64_t prefill_chunk_;

  mutable std::mutex mutex_;
  PagePool cache_;
  Runner runner_;
  std::list<Sequence> waiting_;
  std::list<Sequence> running_;
  bool may_admit_ = false;  ///< A request has come or gone since the last try.

  // The current step.
  std::vector<Sequence*> batch_;
  std::vector<Chunk> chunks_;
};

}  // namespace halfbyte::engine
