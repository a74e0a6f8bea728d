// Picking rows of a matrix.
#pragma once

#include "device/dispatch.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

/// out[i] = table[indices[i]]. The caller keeps the indices in range.
struct GatherCall {
  TensorView table;    ///< Contiguous [any, width]; not given when the table is a layer's weights.
  TensorView indices;  ///< int32 [rows]
  TensorView out;      ///< Contiguous [rows, width]
  Stream stream;
};

namespace ops {
void gather_rows(const GatherCall& call);
}

HALFBYTE_DECLARE_KERNELS(void gather_rows(const GatherCall& call);)

}  // namespace halfbyte
