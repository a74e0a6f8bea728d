// A linear layer on one device, with the fused forms that models use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "halfbyte/linear.h"
#include "ops/gather/gather.h"
#include "ops/gemm/call.h"
#include "weights/format.h"

namespace halfbyte::ops {

class PackedLinear;

struct LayerCall {
  const PackedLinear* layer;
  LinearCall call;
};

/// The public methods check their arguments, then call the back end. Immutable.
class PackedLinear {
 public:
  virtual ~PackedLinear() = default;

  /// Runs `kernel` if it is given, else the one named in the options, else the automatic choice.
  void run(const LinearCall& call, const std::string& kernel = {}) const;

  /// Runs calls on one stream that do not touch each other's outputs, and that follow short kernels. With few
  /// rows a GPU makes them one launch, which fetches its weights while those kernels run.
  static void run_after_gap(std::span<const LayerCall> calls);

  /// Rows of the weights, converted to `call.out`'s type: an embedding that a tied head can share. On a GPU
  /// the weights must be dense.
  void gather_rows(const GatherCall& call) const;

  /// The exact weights, to a contiguous float32 host tensor [N, K].
  void dequantize(const TensorView& weight) const;

  /// Enough workspace for any call of up to `rows` rows. `normed` says whether calls may have a norm.
  virtual std::size_t workspace_bytes(std::int64_t rows, bool normed) const = 0;

  /// The kernel that `run` picks for this many rows, and all those that it could be told to use.
  virtual std::string kernel(std::int64_t rows) const = 0;
  virtual std::vector<std::string> kernels(std::int64_t rows) const = 0;

  virtual std::size_t bytes() const = 0;

  const WeightFormat& format() const { return format_; }
  const LinearOptions& options() const { return options_; }

 protected:
  PackedLinear(const WeightFormat& format, LinearOptions options)
      : format_(format), options_(std::move(options)) {}

 private:
  /// `call` has at least one row. An empty `kernel` asks for the automatic choice.
  virtual void run_checked(const LinearCall& call, const std::string& kernel) const = 0;
  /// This is the first call's layer. Returns false, having done nothing, if the calls are better run singly.
  virtual bool run_as_one(std::span<const LayerCall> /*calls*/) const { return false; }
  virtual void gather_rows_checked(const GatherCall& call) const = 0;
  virtual void dequantize_checked(float* weight) const = 0;

  WeightFormat format_;
  LinearOptions options_;
};

using LinearPtr = std::shared_ptr<const PackedLinear>;

/// `bias` is empty or has N values. Weights with `int8_inputs` make a W8A8 layer, unless activations are
/// `floating`.
LinearPtr pack_linear(const QuantizedMatrix& weight, std::span<const float> bias,
                      const LinearOptions& options);

/// Packs a contiguous float host tensor [N, K]. The CPU keeps its type, and takes activations of any type.
/// A GPU converts it to `gpu_dtype`, which the activations must then have.
LinearPtr pack_dense_linear(const TensorView& weight, std::span<const float> bias, DType gpu_dtype,
                            const LinearOptions& options);

/// A layer of random weights with a standard deviation near 1 / sqrt(K), made on its device. For benchmarks.
LinearPtr random_linear(const WeightFormat& format, std::uint64_t seed, const LinearOptions& options);

/// What a layer of this format would take and run, without making it.
struct LinearPlan {
  std::size_t bytes = 0;
  int stored_bits = 0;  ///< 2 and 3 bits are widened to 4.
  std::string kernel;
};
LinearPlan plan_linear(const WeightFormat& format, std::int64_t rows, const LinearOptions& options);

}  // namespace halfbyte::ops
