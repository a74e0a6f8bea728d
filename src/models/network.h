// What the engine needs from a model. The engine owns all memory but the weights.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cache/page_pool.h"
#include "halfbyte/rwkv_state.h"
#include "halfbyte/tensor.h"

namespace halfbyte::models {

using cache::PageFormat;

struct NetworkInfo {
  Device device;
  std::int64_t vocabulary_size = 0;
  std::int64_t max_context = 0;
  PageFormat page;
  std::size_t weight_bytes = 0;
};

struct StepSize {
  std::int64_t tokens = 0;
  std::int64_t sequences = 0;
  std::int64_t logit_rows = 0;
};

/// The new tokens of several sequences, one sequence after another. All of it is on the model's device.
struct Step {
  TensorView tokens;  ///< int32 [tokens]

  // As in AttentionCall.
  TensorView token_starts;
  TensorView lengths;
  TensorView page_table;
  int max_new_tokens = 1;

  TensorView logits;      ///< Output: float32 [logit_rows, vocabulary]. It may have no rows.
  TensorView logit_rows;  ///< int32 [logit_rows]: the tokens whose logits are wanted, in rising order.

  void* cache = nullptr;
  std::int64_t cache_pages = 0;

  Workspace scratch;
  Stream stream;
};

/// Immutable.
class Network {
 public:
  virtual ~Network() = default;

  virtual const NetworkInfo& info() const = 0;

  /// Enough scratch for any step of up to this size.
  virtual std::size_t scratch_bytes(const StepSize& size) const = 0;

  /// Queues operators and nothing else, so that a step can be captured and each kernel can start while the
  /// one before it ends.
  virtual void forward(const Step& step) const = 0;
};

/// A network whose state has a fixed size. The cache has one plane, and a sequence has one page: its slot. A
/// sequence whose length in a step is that of its new tokens starts afresh, whatever its slot holds.
class RecurrentNetwork : public Network {
 public:
  /// Throws an ArgumentError unless the state has this network's shape.
  virtual void check_state(const RwkvState& state) const = 0;

  /// Both have finished on the device when they return.
  virtual void write_state(const RwkvState& state, void* slot) const = 0;
  virtual RwkvState read_state(const void* slot) const = 0;
};

}  // namespace halfbyte::models
