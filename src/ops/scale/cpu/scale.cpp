#include "ops/scale/scale.h"

#include "core/floats.h"

namespace halfbyte::cpu {

void HALFBYTE_ISA::scale(const TensorView& x, float factor, Stream /*stream*/) {
  const std::int64_t count = x.elements();
  for (std::int64_t i = 0; i < count; ++i)
    store_float(x.data, x.dtype, i, load_float(x.data, x.dtype, i) * factor);
}

}  // namespace halfbyte::cpu
