#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "halfbyte/gating.h"
#include "halfbyte/linear.h"
#include "halfbyte/weight.h"

namespace halfbyte {

namespace ops {
class Experts;
}

/// One projection, on the host.
struct LinearWeights {
  Weight matrix;
  std::vector<float> bias;  ///< Empty, or one value for each output.
};

/// down(silu(gate(x)) * up(x)). Each projection may have its own format and input order.
struct ExpertWeights {
  LinearWeights gate, up, down;
};

struct ExpertsWeights {
  /// Is called once for each expert, in order. One expert's weights are dropped before the next is asked for.
  std::function<ExpertWeights(int expert)> expert;

  /// [experts, hidden_size]. Without it, every call brings its own routing.
  std::optional<LinearWeights> router;

  /// An expert that every token takes, times sigmoid(shared_gate(x)) if there is such a gate [1,
  /// hidden_size].
  std::optional<ExpertWeights> shared;
  std::optional<LinearWeights> shared_gate;
};

struct ExpertsConfig {
  static constexpr int kMaxExperts = 1024;
  static constexpr int kMaxTopK = 32;

  int experts = 0;

  /// A token takes the experts with the `top_k` largest logits; of equal ones, those with the lowest numbers.
  int top_k = 0;

  /// Their weights are a softmax over those logits alone, or else their part of a softmax over all.
  bool normalize = true;

  /// A GPU converts dense weights to this type, which the activations must then have.
  DType dtype = DType::bfloat16;

  Gating gating{};  ///< Takes the place of SiLU in every expert.
};

/// The experts of each token, and their weights. Both are [M, top_k], with any row stride.
struct Routing {
  /// int32 or int64. A negative number stands for no expert. One that is too large is an error on the CPU,
  /// and no expert on a GPU.
  TensorView experts;
  TensorView weights;  ///< Of any float type.
};

/// A mixture of experts, packed once for one device: y = sum of weight * expert(x) over a token's experts,
/// plus the shared one. The sum is float32, in the order of the routing. Immutable: copies share the weights,
/// and calls may come from several threads and streams.
class Experts {
 public:
  /// Experts are weight-only layers. Those whose checkpoint rounds its inputs run without that rounding.
  Experts(const ExpertsConfig& config, ExpertsWeights weights, const LinearOptions& options = {});

  /// x and y are [M, hidden_size], as in `Linear::run`, but y may be x itself. Counts stay on the device, so
  /// a captured call can be replayed with other tokens.
  void run(const TensorView& x, const TensorView& y, Stream stream = {}, Workspace workspace = {}) const;

  /// The same with the caller's routing, which lies on the layer's device.
  void run(const TensorView& x, const Routing& routing, const TensorView& y, Stream stream = {},
           Workspace workspace = {}) const;

  /// Enough workspace for any call of up to `rows` rows.
  std::size_t workspace_bytes(std::int64_t rows) const;

  const ExpertsConfig& config() const;
  std::int64_t hidden_size() const;
  Device device() const;

  /// The memory that the packed layer takes.
  std::size_t bytes() const;

 private:
  std::shared_ptr<const ops::Experts> packed_;
};

}  // namespace halfbyte
