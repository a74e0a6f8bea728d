// Layers whose activations are quantized too: SVDQuant (INT4 or NVFP4, with a low-rank branch) and W8A8.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfbyte/activation_codes.h"
#include "halfbyte/adaptive_norm.h"
#include "halfbyte/epilogue.h"
#include "halfbyte/linear.h"
#include "halfbyte/svdq_weights.h"

namespace halfbyte {

namespace ops {
class SvdqLayer;
}

/// Where a LoRA lies among a layer's ranks.
struct LoraRanks {
  std::string name;
  std::int64_t first = 0;  ///< A multiple of 16.
  std::int64_t count = 0;
};

/// The layer that `SvdqWeights` describe, packed once for one device. Immutable: copies share the weights,
/// and calls may come from several threads and streams.
class SvdqLinear {
 public:
  /// `Activations::automatic` is int8 on the CPU and for W8A8, fp8 on Hopper, and int4 on other GPUs.
  explicit SvdqLinear(const SvdqWeights& weights, const LinearOptions& options = {});

  /// Multiplies x [M, K] into y [M, `output_width`], which has x's type or float32. Both lie on the layer's
  /// device and may have any row stride. On a GPU it is queued on `stream` and can be captured in a graph.
  /// A call that needs a workspace and is given none takes one from the stream-ordered allocator.
  void run(const TensorView& x, const TensorView& y, const Epilogue& epilogue = {}, Stream stream = {},
           Workspace workspace = {}, const AdaptiveNorm& norm = {}) const;

  /// The same, for rows that `quantizer` has been applied to.
  void run(const ActivationCodes& x, const TensorView& y, const Epilogue& epilogue = {}, Stream stream = {},
           Workspace workspace = {}) const;

  /// What makes this layer's codes; nothing on a compute type that takes none. Its tensors live as long as
  /// the layer.
  std::optional<ActivationQuantizer> quantizer() const;

  /// Enough workspace for any call of up to `rows` rows with such an epilogue and norm. Only their shapes are
  /// read.
  std::size_t workspace_bytes(std::int64_t rows, const Epilogue& epilogue = {},
                              const AdaptiveNorm& norm = {}) const;

  /// The columns of y: N, or fewer after a GLU or linear attention.
  std::int64_t output_width(const Epilogue& epilogue) const;

  // Each of the next four returns a layer that shares this one's 4- or 8-bit weights. The last two touch no
  // device memory, and a graph that has been captured keeps the scales that it was captured with.

  /// Adds strength * up * down, as further ranks from the next multiple of 16. `name` is not yet in use.
  [[nodiscard]] SvdqLinear with_lora(const std::string& name, const LowRank& lora, float strength = 1) const;
  [[nodiscard]] SvdqLinear without_lora(const std::string& name) const;

  /// Sets the scales of a LoRA's ranks. At 0 the result has the bits that it has without the LoRA.
  [[nodiscard]] SvdqLinear with_lora_strength(const std::string& name, float strength) const;
  [[nodiscard]] SvdqLinear with_rank_scales(std::vector<float> scales) const;

  /// What each 16 ranks are multiplied by: at first 1, and for a LoRA its strength.
  const std::vector<float>& rank_scales() const { return rank_scales_; }
  const std::vector<LoraRanks>& loras() const { return loras_; }

  /// Read back from the device, with the LoRAs' ranks and without `rank_scales`. A row's scales may have
  /// traded a power of two with its channel scale.
  SvdqWeights weights() const;

  /// Writes the dense layer that this one is when activations are not quantized, LoRAs at their strengths, to
  /// contiguous float32 host tensors [N, K] and [N]. `bias` is optional.
  void dequantize(const TensorView& weight, const TensorView& bias = {}) const;

  /// The kernel that a call of `rows` rows runs.
  std::string kernel(std::int64_t rows) const;

  std::int64_t in_features() const;
  std::int64_t out_features() const;
  std::int64_t rank() const;     ///< LoRAs and the padding before them included.
  CodeType weight_type() const;  ///< int4, e2m1 or int8.
  bool shifted() const;
  DType dtype() const;
  Activations activations() const;  ///< The compute type in use; never `automatic`.
  Device device() const;

  /// The memory that the packed layer takes.
  std::size_t bytes() const;

 private:
  std::shared_ptr<const ops::SvdqLayer> layer_;
  std::int64_t base_rank_ = 0;
  std::vector<float> rank_scales_;
  std::vector<LoraRanks> loras_;
};

/// y = fc2(gelu(fc1(x))). If fc2 has the int4 compute type, fc1's kernel writes fc2's codes; otherwise it
/// writes the hidden rows in x's type. Either way they lie in the workspace.
class SvdqMlp {
 public:
  SvdqMlp(SvdqLinear fc1, SvdqLinear fc2);

  /// As `SvdqLinear::run`. `norm` goes before fc1. `residual` and `residual_gate` are those of fc2's
  /// epilogue.
  void run(const TensorView& x, const TensorView& y, Stream stream = {}, Workspace workspace = {},
           const AdaptiveNorm& norm = {}, const TensorView& residual = {},
           const TensorView& residual_gate = {}) const;
  std::size_t workspace_bytes(std::int64_t rows, const AdaptiveNorm& norm = {}) const;

  const SvdqLinear& fc1() const { return fc1_; }
  const SvdqLinear& fc2() const { return fc2_; }

 private:
  SvdqLinear fc1_;
  SvdqLinear fc2_;
};

/// Rounds a contiguous float host tensor [N, K] to a layer of rank 0, without smoothing.
///
///   int4   As an `ActivationQuantizer` of `dtype` does `by_reciprocal`.
///   e2m1   Every channel scale is max |weight| / (6 * 448), rounded up to `dtype`. The weights are divided
///          by it, and then rounded as activations are.
///   int8   W8A8 with dynamic inputs: a float32 scale of max |row| / 127.
SvdqWeights quantize_weights(const TensorView& weight, CodeType type, DType dtype = DType::bfloat16);

struct SvdqOptions {
  CodeType type = CodeType::int4;  ///< Or e2m1.
  std::int64_t rank = 32;
  bool shifted = false;  ///< For an INT4 layer that follows a GELU.
  DType dtype = DType::bfloat16;

  /// From 0 to 1: input k is divided by max |x[k]| ^ smoothing / max |weight[k]| ^ (1 - smoothing). By
  /// default, of a few values and no smoothing at all, what gives the int4 compute type the least error on
  /// the samples.
  std::optional<float> smoothing;
};

/// SVDQuant of the dense layer x * weight^T + bias: smoothing, a low-rank branch from a truncated SVD, and a
/// 4-bit residual. All are float host tensors. `bias` [N] is optional, and so is `samples` [any, K], inputs
/// that the layer is given in use; without them nothing is smoothed.
SvdqWeights quantize_svdq(const TensorView& weight, const TensorView& bias, const TensorView& samples,
                          const SvdqOptions& options = {});

}  // namespace halfbyte
