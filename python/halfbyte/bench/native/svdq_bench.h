// Checks and times one SVDQuant or W8A8 layer, alone and with an epilogue.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "ops/gemm/call.h"

namespace halfbyte::bench {

/// A requantization comes after a GELU, and makes the unsigned codes of a layer of the same rank.
enum class SvdqEpilogue { none, gelu, silu, glu, requantization, rotated_heads, linear_attention };

struct SvdqProblem {
  LinearFormat format;  ///< x and y have its `dtype`.
  std::int64_t rows = 0;
  std::int64_t batch = 1;  ///< The items that share a rotary table, or that attend on their own.
  SvdqEpilogue epilogue = SvdqEpilogue::none;
};

struct SvdqMeasurement {
  double seconds = 0;
  double plain_seconds = 0;    ///< Without the epilogue.
  double unfused_seconds = 0;  ///< For a requantization: the layer with its GELU, and then the quantizer.
  double error = 0;            ///< The largest relative L2 error of the checks.
  std::string kernel;
  std::size_t bytes = 0;
  std::size_t workspace_bytes = 0;
  std::size_t copies = 0;
};

/// Throws an Error instead of timing a wrong result.
SvdqMeasurement measure_svdq(Device device, const SvdqProblem& problem, std::size_t rotation_bytes);

}  // namespace halfbyte::bench
