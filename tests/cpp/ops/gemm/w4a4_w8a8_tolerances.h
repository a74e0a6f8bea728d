#pragma once

#include "ops/gemm/call.h"
#include "support/expectations.h"

namespace halfbyte::test {

struct ScaledExpectation {
  Expected y;
  Expected stage_output;  ///< The pool, or the attention's sums.
};

/// The reference's results for a call on the host, and how far a device that computes in `dtype` may be off.
ScaledExpectation expect_scaled(const ScaledCall& call, const SvdqWeights& weights, Activations route,
                                DeviceKind device, DType dtype);

}  // namespace halfbyte::test
