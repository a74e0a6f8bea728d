// Two operators that no model here needs, for programs that were written against Albatross's.
#pragma once

#include <cstdint>

#include "device/dispatch.h"
#include "halfbyte/tensor.h"

namespace halfbyte::rwkv {

/// out = x + y, for float matrices.
void add(const TensorView& x, const TensorView& y, const TensorView& out, Stream stream);

/// Adds to each element of an int32 vector, modulo 2^32.
void advance(const TensorView& counters, std::int32_t amount, Stream stream);

}  // namespace halfbyte::rwkv

namespace halfbyte {
HALFBYTE_DECLARE_KERNELS(void add(const TensorView& x, const TensorView& y, const TensorView& out,
                                  Stream stream);
                         void advance(const TensorView& counters, std::int32_t amount, Stream stream);)
}
