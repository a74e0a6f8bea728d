#pragma once

#include "ops/gather/gather.h"
#include "ops/reference.h"

namespace halfbyte::reference {

inline std::vector<double> gather_rows(const GatherCall& call) {
  const std::int64_t width = call.table.shape[1];
  std::vector<double> out;
  for (std::int64_t i = 0; i < call.indices.shape[0]; ++i) {
    const std::vector<double> row =
        read(call.table, static_cast<const std::int32_t*>(call.indices.data)[i] * width, width);
    out.insert(out.end(), row.begin(), row.end());
  }
  return out;
}

}  // namespace halfbyte::reference
