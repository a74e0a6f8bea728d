#include "ops/gather/gather.h"
#include <cstring>

namespace halfbyte::cpu {

void HALFBYTE_ISA::gather_rows(const GatherCall& call) {
  const std::int64_t row_bytes = call.out.shape[1] * size_of(call.out.dtype);
  for (std::int64_t i = 0; i < call.out.shape[0]; ++i) {
    const std::int64_t index = static_cast<const std::int32_t*>(call.indices.data)[i];
    std::memcpy(static_cast<std::byte*>(call.out.data) + i * row_bytes,
                static_cast<const std::byte*>(call.table.data) + index * row_bytes, row_bytes);
  }
}

}  // namespace halfbyte::cpu
