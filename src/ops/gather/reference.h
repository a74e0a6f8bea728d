#pragma once

#include "ops/gather/gather.h"
#include "ops/reference.h"

namespace halfbyte::reference {

inline std::vector<double> gather_rows(const GatherCall& call) {
  const auto* indices = static_cast<const std::int32_t*>(call.indices.data);
  Values out;
  for (std::int64_t i = 0; i < call.indices.shape[0]; ++i) append(out, row_of(call.table, indices[i]));
  return out;
}

}  // namespace halfbyte::reference
