// What the engine needs from a model. The engine owns all memory but the weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cache/cache_format.h"
#include "halfbyte/rwkv_ops.h"
#include "halfbyte/rwkv_state.h"
#include "halfbyte/tensor.h"

namespace halfbyte::models {

struct NetworkInfo {
  Device device;
  std::int64_t vocabulary_size = 0;
  std::int64_t max_context = 0;
  cache::CacheFormat cache;
  std::size_t weight_bytes = 0;
};

struct StepSize {
  std::int64_t tokens = 0;
  std::int64_t sequences = 0;
  std::int64_t logit_rows = 0;
};

/// How a network divides a step's work, which the host knows better than the device.
struct StepPlan {
  std::vector<std::int32_t> counts;  ///< All that the launches depend on. They also set the size of `lists`.
  std::vector<std::int32_t> lists;   ///< For the device.
};

/// The pages of one kind, if the network has it.
struct StepPool {
  void* data = nullptr;
  std::int64_t pages = 0;  ///< A bound on their numbers.

  /// int32 [sequences, any]. A sequence whose length is that of its new tokens starts afresh, whatever its
  /// state holds.
  TensorView table;
};

/// The new tokens of several sequences, one sequence after another. Those of one token come first, by falling
/// length. All but `plan_counts` is on the model's device.
struct Step {
  TensorView tokens;  ///< int32 [tokens]

  // As in AttentionCall.
  TensorView token_starts;
  TensorView lengths;
  int max_new_tokens = 1;

  TensorView logits;      ///< Output: float32 [logit_rows, vocabulary]. It may have no rows.
  TensorView logit_rows;  ///< int32 [logit_rows]: the tokens whose logits are wanted, in rising order.

  // From `Network::plan`.
  std::span<const std::int32_t> plan_counts;
  const std::int32_t* plan_lists = nullptr;

  cache::ByKind<StepPool> pools;
  TensorView long_sequences;  ///< With a `short_context`, int32 [sequences]: 1 for those beyond it, else 0.

  /// For a network that is only a part of a model: the caller's activations, in the order of its family's
  /// buffers. Those that are missing or no tensor lie in the scratch.
  std::span<const TensorView> buffers;

  Workspace scratch;
  Stream stream;

  /// For the operators that keep a state.
  rwkv::Batch state_batch() const {
    const std::int64_t sequences = lengths.shape[0];
    return {static_cast<int>(sequences),
            token_starts,
            {pools[cache::kState].table.data, DType::int32, {sequences}, lengths.device},
            lengths};
  }
};

/// Immutable.
class Network {
 public:
  virtual ~Network() = default;

  virtual const NetworkInfo& info() const = 0;

  /// Enough scratch for any step of up to this size.
  virtual std::size_t scratch_bytes(const StepSize& size) const = 0;

  /// From a step's starts and lengths on the host. `graph_pages` is the width of the page table if the step
  /// is to be replayed, whose counts should then seldom change, and otherwise 0.
  virtual StepPlan plan(std::span<const std::int32_t> /*token_starts*/,
                        std::span<const std::int32_t> /*lengths*/, int /*graph_pages*/) const {
    return {};
  }

  /// Queues operators and nothing else, so that a step can be recorded and each kernel can start while the
  /// one before it ends.
  virtual void forward(const Step& step) const = 0;
};

/// A network that keeps nothing but a state, which callers can read and give back.
class RecurrentNetwork : public Network {
 public:
  /// Throws an ArgumentError unless the state has this network's shape.
  virtual void check_state(const RwkvState& state) const = 0;

  /// Both follow the work on `stream`, and have finished when they return.
  virtual void write_state(const RwkvState& state, void* slot, Stream stream) const = 0;
  virtual RwkvState read_state(const void* slot, Stream stream) const = 0;
};

}  // namespace halfbyte::models
