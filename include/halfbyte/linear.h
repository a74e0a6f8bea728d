#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include <functional>
#include "halfbyte/device.h"
#include "halfbyte/error.h"
#include "halfbyte/quantized_matrix.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

namespace ops {
class Linear;
}

/// How a layer treats its input.
enum class Activations {
  /// The fastest accurate compute type. For weight-only layers: `int8` on the CPU, `floating` on a GPU.
  /// Hopper rounds the inputs of a layer with `fp8_inputs` where that is faster.
  automatic,
  floating,  ///< Never quantized.
  int8,      ///< W8A8 layers: as their checkpoint says. Others, on the CPU only: rounded in small blocks.
  fp8,       ///< E4M3. SVDQuant layers; on Hopper also long calls of 4-bit and FP8 weight-only layers.
  int4,      ///< SVDQuant layers only: 4 bits in groups, as published.
};

struct LinearOptions {
  Device device;
  Activations activations = Activations::automatic;

  /// Makes the bits of each output row independent of the other rows of the call, at some cost in speed.
  bool batch_invariant = false;

  /// A name as `Linear::kernel` returns it, to use instead of the automatic choice.
  std::string kernel;

  /// Gives the memory for packed weights: so many bytes on `device`, aligned to 256. The layer holds the
  /// pointer for as long as it needs them. By default the library allocates.
  std::function<std::shared_ptr<void>(std::size_t bytes)> allocate;
};

/// y = x * W^T + bias, with W packed once for one device. Immutable: copies share the weights, and calls may
/// come from several threads and streams.
class Linear {
 public:
  /// `bias` is a float host tensor [N], or no tensor.
  Linear(const QuantizedMatrix& weight, const TensorView& bias, const LinearOptions& options = {});

  /// Multiplies x [M, K] into y [M, N], which have the same float type (16 bits on a GPU), lie on the layer's
  /// device and may have any row stride. On a GPU it is queued on `stream` and can be captured in a graph.
  /// A call that needs a workspace and is given none takes one from the stream-ordered allocator.
  void run(const TensorView& x, const TensorView& y, Stream stream = {}, Workspace workspace = {}) const;

  /// Enough workspace for any call of up to `rows` rows.
  std::size_t workspace_bytes(std::int64_t rows) const;

  /// Writes the exact weights to a contiguous float32 host tensor [N, K].
  void dequantize(const TensorView& weight) const;

  /// The kernel that a call of `rows` rows runs.
  std::string kernel(std::int64_t rows) const;

  std::int64_t in_features() const;
  std::int64_t out_features() const;
  Device device() const;

  /// The memory that the packed layer takes.
  std::size_t bytes() const;

 private:
  std::shared_ptr<const ops::Linear> packed_;
};

}  // namespace halfbyte
