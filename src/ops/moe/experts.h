// A mixture of experts, under the public class and the models. A call is:
//
//     logits = router(x)
//     sorted = a copy of each token for each of its experts, sorted by expert     (dispatch)
//     inner  = swiglu(gate_up(sorted))                                            (grouped GEMMs, once for
//     sorted = down(inner)                                                         each format)
//     y      = each token's weighted sum of its rows, and the shared expert       (combine)
//
// On Hopper, a few tokens skip the sort.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "core/arena.h"
#include "ops/moe/kernels.h"
#include "ops/moe/packing.h"

namespace halfbyte {

struct ExpertsCall {
  TensorView x;     ///< [M, H]
  TensorView y;     ///< Of x's shape and type. It may be x.
  Routing routing;  ///< Without tensors, the layer's router makes it.

  /// As in GemmCall, for all experts, and for the router unless that has its own.
  TensorView norm_weight;
  TensorView router_norm_weight;
  float norm_epsilon = 0;

  TensorView expert_scales;  ///< As in DispatchCall.
  bool residual = false;     ///< Adds x, as it was before the norm.
  Stream stream;
  Workspace workspace;
};

namespace ops {

/// As ExpertsWeights, packed for one device.
struct ExpertsLayers {
  std::function<PackedExpert(int)> expert;
  LinearPtr router;
  std::vector<LinearPtr> shared;  ///< From `pack_shared_expert`, or empty.
  LinearPtr shared_gate;
};

/// Immutable.
class Experts {
 public:
  Experts(const ExpertsConfig& config, const ExpertsLayers& layers);

  /// With a workspace, it only launches kernels.
  void run(const ExpertsCall& call) const;

  /// Enough for any call of up to `rows` rows, with a norm or without.
  std::size_t workspace_bytes(std::int64_t rows) const;

  std::size_t bytes() const;
  const ExpertsConfig& config() const { return config_; }
  std::int64_t hidden_size() const { return hidden_size_; }
  Device device() const { return device_; }

 private:
  struct Buffers;

  void check_layer(const char* name, const LinearPtr& layer, std::int64_t outputs) const;
  void place_experts();
  void check(const ExpertsCall& call) const;
  Buffers lay_out(Arena& arena, std::int64_t tokens, DType dtype) const;
  void run_piece(const ExpertsCall& call, void* memory, std::size_t bytes) const;
  bool run_unsorted(const DispatchCall& dispatch, const CombineCall& combine, const Buffers& buffers) const;
  void run_sorted(const DispatchCall& dispatch, const CombineCall& combine, const Buffers& buffers) const;
  void run_shared(const ExpertsCall& call, const Buffers& buffers) const;

  ExpertsConfig config_;
  LinearPtr router_;
  LinearPtr shared_gate_;
  std::vector<ExpertGroup> groups_;
  std::vector<LinearPtr> shared_;

  Device device_;
  std::int64_t hidden_size_ = 0;
  std::int64_t inner_columns_ = 0;      ///< The largest intermediate size.
  std::int64_t reordered_columns_ = 0;  ///< The longest input order.
  TensorView places_;                   ///< As in DispatchCall. The groups follow one another.
  std::shared_ptr<void> place_memory_;
};

}  // namespace ops
}  // namespace halfbyte
