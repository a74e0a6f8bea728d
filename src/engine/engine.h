// A network with its loop and the loop's thread. It turns calls into jobs, and never waits for a step.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/loop.h"
#include "engine/worker.h"
#include "halfbyte/model.h"

namespace halfbyte::engine {

/// Must be owned by a shared_ptr. All methods are safe from any thread. Destroying it waits for the present
/// step.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  /// Of the options it reads `max_batch`, `prefill_chunk`, `max_cache_tokens` and `reuse_prefixes`, which
  /// have been validated.
  Engine(const std::shared_ptr<const models::Network>& network, const ModelOptions& options);

  Generation start(std::vector<Request> requests);

  /// A generation without tokens, whose steps fill `logits` as `Model::logits` does. Nothing is written once
  /// it has been dropped.
  Generation start_logits(std::span<const std::int32_t> tokens, const TensorView& logits,
                          const std::optional<RwkvState>& state = {});

  /// Likewise, but its last step sets `result` as `Model::prefill` returns it.
  Generation start_prefill(std::span<const std::int32_t> tokens, const std::optional<RwkvState>& state,
                           std::optional<RwkvState>& result);

  const models::NetworkInfo& info() const { return network_->info(); }
  MemoryUse memory_use() const { return loop_.memory_use(); }
  ModelStats stats() const { return loop_.stats(); }

 private:
  friend class halfbyte::Generation;

  Task task_for(Request request) const;
  const models::RecurrentNetwork& recurrent_network() const;  ///< Throws if it is of another kind.
  Generation enqueue(std::vector<Task> tasks);
  void send(Command command);
  bool turn();

  std::shared_ptr<const models::Network> network_;
  bool reuses_prefixes_;
  std::int64_t longest_sequence_;
  std::atomic<int> cpu_threads_ = 1;  ///< The last caller's setting.
  Loop loop_;
  Worker worker_;
};

/// An engine for a model of named weights.
std::unique_ptr<Engine> load(const DecoderConfig& config, const WeightReader& weights,
                             const ModelOptions& options);
std::unique_ptr<Engine> load(const RwkvConfig& config, const WeightReader& weights,
                             const ModelOptions& options);

}  // namespace halfbyte::engine
