// W8A8 layers behind the interface of weight-only ones, so that `Linear` and models take them.
#pragma once

#include "ops/gemm/backends.h"

namespace halfbyte::ops {

/// For weights with `int8_inputs`, on any device. It has no `pack_dense`.
const LinearBackend& w8a8_linear_backend();

}  // namespace halfbyte::ops
