#pragma once

#include "ops/gemm/call.h"
#include "support/expectations.h"

namespace halfbyte::test {

struct SvdqExpectation {
  Expected y;
  Expected stage_output;  ///< The pool, or the attention's sums.
};

/// The reference's results for a call on the host, and how far a device that computes in `dtype` may be off.
SvdqExpectation expect_svdq(const GemmCall& call, const SvdqWeights& weights, Activations compute,
                            DeviceKind device, DType dtype);

}  // namespace halfbyte::test
