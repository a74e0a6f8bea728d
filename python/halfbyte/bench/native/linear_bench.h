// Checks and times one weight matrix at any number of rows, with any of its kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bench/native/gemm_check.h"
#include "bench/native/tensors.h"
#include "bench/native/timing.h"
#include "ops/gemm/linear.h"

namespace halfbyte::bench {

class LinearBench {
 public:
  /// Random weights, in enough copies to pass `rotation_bytes`.
  LinearBench(const WeightFormat& format, const LinearOptions& options, std::size_t rotation_bytes);

  /// `layer` is held to the weights of `matrix`. The other copies are random.
  LinearBench(const QuantizedMatrix& matrix, ops::LinearPtr layer, std::size_t rotation_bytes);

  /// Throws an Error instead of timing a wrong result. An empty `kernel` asks for the automatic choice.
  /// Calls in a row with the same `rows` and `dtype` share their input and their reference.
  Measurement measure(std::int64_t rows, DType dtype, const std::string& kernel = {});

  const ops::Linear& layer() const { return *copies_.back(); }
  std::size_t copies() const { return copies_.size(); }

 private:
  struct Problem {
    Tensors tensors;
    GemmCall call;
    GemmCheck check;
    GemmCheck fp8_check;  ///< For the kernel that rounds its input.
  };

  LinearBench(const QuantizedMatrix& matrix, const LinearOptions& options, std::size_t rotation_bytes);
  Problem make_problem(std::int64_t rows, DType dtype) const;

  ChannelSample sample_;
  std::vector<ops::LinearPtr> copies_;  ///< The last has the known weights.
  std::shared_ptr<void> stream_;
  std::optional<Problem> problem_;
};

}  // namespace halfbyte::bench
