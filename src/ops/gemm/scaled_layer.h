// An SVDQuant or W8A8 layer on one device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ops/gemm/call.h"

namespace halfbyte::ops {

class ScaledLayer;
using ScaledPtr = std::shared_ptr<const ScaledLayer>;

/// The public methods check their arguments, then call the back end. Immutable.
class ScaledLayer {
 public:
  virtual ~ScaledLayer() = default;

  /// Runs `kernel` if it is given, else the one named in the options, else the automatic choice.
  void run(const ScaledCall& call, const std::string& kernel = {}) const;

  /// A layer with another low-rank branch, which shares everything else.
  ScaledPtr with_low_rank(const LowRank& low_rank) const;

  /// What makes this layer's codes, if its format `takes_codes`. The tensors are the layer's own.
  virtual ActivationQuantizer quantizer() const = 0;

  /// Read back from the device. They describe the same layer as those that it was made from, but a row's
  /// scales may have traded a power of two with its channel scale.
  virtual SvdqWeights weights() const = 0;
  virtual LowRank low_rank() const = 0;

  /// Enough workspace for any call of up to `rows` rows with such an epilogue, of which only shapes are read.
  virtual std::size_t workspace_bytes(std::int64_t rows, const Epilogue& epilogue) const = 0;

  /// The kernel that `run` picks for this many rows, and all those that it could be told to use.
  virtual std::string kernel(std::int64_t rows) const = 0;
  virtual std::vector<std::string> kernels(std::int64_t rows) const = 0;

  virtual std::size_t bytes() const = 0;

  const ScaledFormat& format() const { return format_; }
  const LinearOptions& options() const { return options_; }

 protected:
  ScaledLayer(const ScaledFormat& format, LinearOptions options)
      : format_(format), options_(std::move(options)) {}

 private:
  /// `call` has at least one row. An empty `kernel` asks for the automatic choice.
  virtual void run_checked(const ScaledCall& call, const std::string& kernel) const = 0;
  virtual ScaledPtr with_low_rank_checked(const LowRank& low_rank) const = 0;

  ScaledFormat format_;
  LinearOptions options_;
};

/// `automatic` becomes int8 on the CPU and for W8A8, fp8 on a GPU with the Hopper kernels, and else int4.
ScaledPtr pack_scaled(const SvdqWeights& weights, const LinearOptions& options);

}  // namespace halfbyte::ops
