#include "ops/elementwise/elementwise.h"
#include <span>
#include "core/floats.h"

namespace halfbyte::cpu {

void HALFBYTE_ISA::add(const TensorView& x, const TensorView& y, const TensorView& out, Stream /*stream*/) {
  for (std::int64_t row = 0; row < x.shape[0]; ++row) {
    for (std::int64_t i = 0; i < x.shape[1]; ++i) {
      store_float(out.data, out.dtype, row * out.strides[0] + i,
                  load_float(x.data, x.dtype, row * x.strides[0] + i) +
                      load_float(y.data, y.dtype, row * y.strides[0] + i));
    }
  }
}

void HALFBYTE_ISA::advance(const TensorView& counters, std::int32_t amount, Stream /*stream*/) {
  for (auto& value : std::span(static_cast<std::uint32_t*>(counters.data), counters.shape[0]))
    value += amount;
}

}  // namespace halfbyte::cpu
