// The RWKV-7 network.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "core/arena.h"
#include "halfbyte/model.h"
#include "models/network.h"
#include "models/rwkv_weights.h"

namespace halfbyte::models {

/// A float16 state is rounded wherever a step ends, and that depends on the other requests.
inline DType state_dtype(const ModelOptions& options) {
  return options.batch_invariant ? DType::float32 : options.state_dtype.value_or(DType::float32);
}

/// The memory of one sequence's state.
std::size_t slot_bytes(const RwkvConfig& config, const ModelOptions& options);

class Rwkv final : public RecurrentNetwork {
 public:
  /// Is given each channel mix's activations before the ReLU, once the work that writes them is queued.
  using Observer = std::function<void(const TensorView& hidden)>;

  /// The order of `Step::buffers`. Both mixes write `kInput`, and the first layer's time mix `kFirstValue`.
  enum Buffer : std::uint8_t {
    kResidual,
    kFirstValue,
    kInput,
    kKeyInput,
    kValueInput,
    kHeads,
    kInner,
    kBuffers
  };

  Rwkv(const RwkvConfig& config, const ModelOptions& options, const WeightReader& weights,
       const RwkvPart* part = nullptr);

  const NetworkInfo& info() const override { return info_; }
  std::size_t scratch_bytes(const StepSize& size) const override;
  StepPlan plan(std::span<const std::int32_t> token_starts, std::span<const std::int32_t> lengths,
                int graph_pages) const override;
  void forward(const Step& step) const override { forward(step, {}); }
  void forward(const Step& step, const Observer& observe) const;

  void check_state(const RwkvState& state) const override;
  void write_state(const RwkvState& state, void* slot, Stream stream) const override;
  RwkvState read_state(const void* slot, Stream stream) const override;

 private:
  struct Pass;

  Pass lay_out(Arena& arena, std::int64_t tokens, std::int64_t logit_rows) const;
  void mix_time(int layer, const Pass& pass) const;
  /// The way down, and the way up.
  std::array<rwkv::ProductsCall, 2> branches(const TimeMixWeights& weights, const Pass& pass) const;
  void mix_channels(int layer, const Pass& pass, const Observer& observe) const;

  RwkvConfig config_;
  RwkvWeights weights_;
  DType dtype_;
  DType state_dtype_;
  bool batch_invariant_;
  NetworkInfo info_;
};

}  // namespace halfbyte::models
