// Checks and times a `quantized_matmul` as Qwen-1 calls it: bytes of codes, and float16 for all the rest.
#pragma once

#include <cstddef>
#include <cstdint>

#include "bench/native/timing.h"
#include "halfbyte/products.h"

namespace halfbyte::bench {

struct VecquantProblem {
  std::int64_t batch = 1;
  std::int64_t rows = 1;
  std::int64_t inputs = 1;
  std::int64_t columns = 1;
  bool scales_per_row = false;
};

/// A call clears the output and adds the GEMM to it. Steps through enough copies of the codes to pass
/// `rotation_bytes`. Throws an Error instead of timing a wrong result.
Measurement measure_vecquant(Device device, const VecquantProblem& problem, std::size_t rotation_bytes);

}  // namespace halfbyte::bench
