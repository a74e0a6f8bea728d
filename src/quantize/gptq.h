// GPTQ: rounds the inputs one after another, and makes up for each error in those that follow.
#pragma once

#include <cstdint>
#include <vector>

#include "quantize/float_matrix.h"
#include "quantize/grid.h"

namespace halfbyte::quantize {

/// Serves all the matrices that read one input. It works in float32 on the CPU, as the 16 bits that the GPU
/// kernels take are too few for a factorization.
class Gptq {
 public:
  /// `moments` are the finite `second_moments` of the input.
  explicit Gptq(const FloatMatrix& moments, Poll poll = {});

  /// The largest inputs are always rounded first. With `act_order` the groups follow that order too, which
  /// gives the matrix an input order; without, they are runs of neighbours.
  QuantizedMatrix quantize(const FloatMatrix& weight, const GridRule& rule, bool act_order) const;

 private:
  bool factorize(const FloatMatrix& moments, float damping);

  Poll poll_;
  std::vector<std::int32_t> inputs_;  ///< By rising size. The members below are in this order.
  FloatMatrix lower_;                 ///< L, with ones on its diagonal, of the damped moments L D L^T.
  std::vector<float> pivots_;         ///< D
};

}  // namespace halfbyte::quantize
