// The one linear layer, under the public classes and the models: one or more matrices on one device, and
// optionally an input quantizer and a low-rank branch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "ops/gather/gather.h"
#include "ops/gemm/call.h"
#include "ops/kernel_choice.h"

namespace halfbyte::ops {

class Linear;

struct LayerCall {
  const Linear* layer;
  GemmCall call;
};

/// All that the choice of a kernel may depend on, beside the layer.
struct CallShape {
  std::int64_t rows = 0;
  bool svdq_stage = false;  ///< As `has_svdq_stage` says.
  friend bool operator==(const CallShape&, const CallShape&) = default;
};

/// The public methods check their arguments, then call the back end. Immutable.
class Linear {
 public:
  virtual ~Linear() = default;

  /// Runs `kernel` if it is given, else the one named in the options, else the automatic choice.
  void run(const GemmCall& call, const std::string& kernel = {}) const;

  /// Runs calls on one stream that do not touch each other's outputs, and that follow short kernels. With few
  /// rows a GPU makes them one launch, which fetches its weights while those kernels run.
  static void run_after_gap(std::span<const LayerCall> calls);

  /// Rows of the weights, converted to `call.out`'s type: an embedding that a tied head can share. On a GPU
  /// the weights must be dense.
  void gather_rows(const GatherCall& call) const;

  /// The exact weights, to a contiguous float32 host tensor [matrices * N, K].
  void dequantize(const TensorView& weight) const;

  /// Enough for any call of up to `rows` rows that has the norm and the epilogue of `like`, of which only
  /// shapes are read.
  virtual std::size_t workspace_bytes(std::int64_t rows, const GemmCall& like = {}) const = 0;

  /// The kernel that `run` picks for this many rows, and all those that are worth timing.
  std::string kernel(std::int64_t rows) const;
  std::vector<std::string> kernels(std::int64_t rows, const Epilogue& epilogue = {}) const;

  virtual std::size_t bytes() const = 0;

  /// For weight-only layers: a grouped layer of this one's format, which `copy_matrix` must then fill. So
  /// only one matrix need be on the host at a time. They all have one input order.
  virtual std::shared_ptr<Linear> blank_stack(int matrices) const;

  /// Makes matrix `index` that of number `source` in a layer of the same weight format and device.
  virtual void copy_matrix(int index, const Linear& layer, int source);

  const LinearFormat& format() const { return format_; }
  const LinearOptions& options() const { return options_; }

 protected:
  Linear(const LinearFormat& format, LinearOptions options) : format_(format), options_(std::move(options)) {}

  LinearFormat stacked_format(int matrices) const;

  /// The `Candidate::id` of the kernel of that name, else of the options', else of the best.
  int choose(const CallShape& shape, const std::string& name = {}) const;

 private:
  virtual std::vector<Candidate> candidates(const CallShape& shape) const = 0;

  /// `call` has at least one row, and its workspace, if it has one, holds `workspace_bytes`.
  virtual void run_checked(const GemmCall& call, int kernel) const = 0;

  /// This is the first call's layer. Returns false, having done nothing, if the calls are better run singly.
  virtual bool run_as_one(std::span<const LayerCall> /*calls*/) const { return false; }

  virtual void gather_rows_checked(const GatherCall& call) const;
  virtual void dequantize_checked(float* weight) const = 0;

  void check(const GemmCall& call) const;

  LinearFormat format_;
  LinearOptions options_;

  /// Choosing takes microseconds, and a layer is mostly called as it was the last time.
  mutable struct {
    std::mutex mutex;
    CallShape shape{-1};
    std::string name;
    int kernel = 0;
  } last_choice_;
};

class SvdqLayer;
using LinearPtr = std::shared_ptr<const Linear>;
using SvdqPtr = std::shared_ptr<const SvdqLayer>;

/// A layer with an input quantizer and a low-rank branch: SVDQuant, or W8A8.
class SvdqLayer : public Linear {
 public:
  /// A layer with another low-rank branch, which shares everything else.
  virtual SvdqPtr with_low_rank(const LowRank& low_rank) const = 0;

  /// What makes this layer's codes, if its format `takes_codes`. The tensors are the layer's own.
  virtual ActivationQuantizer quantizer() const = 0;

  /// Read back from the device. They describe the same layer as those that it was made from, but a row's
  /// scales may have traded a power of two with its channel scale.
  virtual SvdqWeights weights() const = 0;
  virtual LowRank low_rank() const = 0;

  /// The dense layer that this one is when activations are not quantized. `bias` may be null.
  void dequantize_with(std::span<const float> rank_scales, float* weight, float* bias) const;

 protected:
  using Linear::Linear;

 private:
  void dequantize_checked(float* weight) const override { dequantize_with({}, weight, nullptr); }
};

/// One matrix of a weight-only layer, on the host: codes, or else a contiguous float tensor [N, K].
struct HostMatrix {
  const QuantizedMatrix* codes = nullptr;
  TensorView dense;
  std::span<const float> bias;  ///< Empty, or N values.
};

/// The matrices have one format and one input order, and lie in one allocation. One with `int8_inputs` makes
/// a W8A8 layer, unless activations are `floating`. The CPU keeps the type of dense weights, and takes
/// activations of any type. A GPU converts them to `gpu_dtype`, which the activations must then have.
LinearPtr pack_linear(std::span<const HostMatrix> matrices, DType gpu_dtype, const LinearOptions& options);

LinearPtr pack_linear(const QuantizedMatrix& weight, std::span<const float> bias,
                      const LinearOptions& options);
LinearPtr pack_dense_linear(const TensorView& weight, std::span<const float> bias, DType gpu_dtype,
                            const LinearOptions& options);

/// `automatic` becomes int8 on the CPU and for W8A8, fp8 on a GPU with the Hopper kernels, and else int4.
SvdqPtr pack_svdq(const SvdqWeights& weights, const LinearOptions& options);

/// What a layer of this format would take and run, without making it.
struct LinearPlan {
  std::size_t bytes = 0;
  int stored_bits = 0;  ///< 2 and 3 bits are widened to 4.
  std::string kernel;
};
LinearPlan plan_linear(const WeightFormat& format, std::int64_t rows, const LinearOptions& options);

}  // namespace halfbyte::ops
