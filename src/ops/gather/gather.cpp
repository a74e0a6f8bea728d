#include "ops/gather/gather.h"
#include "core/tensor_checks.h"

namespace halfbyte::ops {

void gather_rows(const GatherCall& call) {
  const Device device = call.table.device;
  check_tensor("table", call.table, {kAnySize, kAnySize}, call.table.dtype, device);
  check_activation_dtype("table", call.table, device);
  check_indices(call.indices, call.table.shape[0], device);
  check_tensor("out", call.out, {call.indices.shape[0], call.table.shape[1]}, call.table.dtype, device);
  check_disjoint("out", call.out, "table", call.table);
  if (call.out.elements() > 0) HALFBYTE_ON_DEVICE(device, gather_rows(call));
}

}  // namespace halfbyte::ops
