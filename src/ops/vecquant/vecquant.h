// A checked `quantized_matmul`, as the kernels of both devices take it.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "device/dispatch.h"
#include "halfbyte/products.h"

namespace halfbyte {

/// Every packing as one rule. A stored row holds `depth` rows of W, column by column, so code (k, n) is field
/// n * depth + k % depth of stored row k / depth. Along N, little-endian words are the same as their bytes.
struct CodeLayout {
  int bits = 8;
  int depth = 1;
  std::int64_t stored_rows = 0;
  std::int64_t row_bytes = 0;
};

/// Rows of scales or of zeros: one for each matrix of the batch, or for each of its groups.
struct ParameterTable {
  const void* data = nullptr;
  DType dtype = DType::float32;
  int field_bits = 0;      ///< Not 0 if the values are fields of int32 words.
  std::int64_t pitch = 0;  ///< In values, spare fields included.
};

/// Value `index` of a sequence of fields.
HALFBYTE_HOST_DEVICE inline int field_at(const void* data, int bits, std::int64_t index) {
  const std::int64_t bit = index * bits;
  return static_cast<const std::uint8_t*>(data)[bit >> 3] >> (bit & 7) & ((1 << bits) - 1);
}

struct VecquantCall {
  std::int64_t batch = 0;
  std::int64_t rows = 0;     ///< M
  std::int64_t inputs = 0;   ///< K
  std::int64_t columns = 0;  ///< N
  std::int64_t groups = 1;

  const void* x = nullptr;
  void* out = nullptr;
  DType x_dtype = DType::float32;
  DType out_dtype = DType::float32;
  bool accumulate = false;

  const std::uint8_t* codes = nullptr;
  CodeLayout layout;
  ScalesPer scales_per = ScalesPer::column;
  ParameterTable scales;
  ParameterTable zeros;
  float zero_offset = 0;
  const std::int32_t* g_idx = nullptr;
};

namespace ops {

/// Checks the arguments of `quantized_matmul`, and describes them for a kernel.
VecquantCall checked_vecquant(const TensorView& x, const CodedMatrices& weights, const TensorView& out,
                              bool accumulate);

}  // namespace ops

/// No size of the call is 0.
HALFBYTE_DECLARE_KERNELS(void vecquant(const VecquantCall& call, Device device, Stream stream);)

}  // namespace halfbyte
