// Checks and times a whole layer of experts, from the router to the combined output.
#pragma once

#include <cstddef>
#include <cstdint>

#include "bench/native/timing.h"
#include "halfbyte/experts.h"
#include "weights/format.h"

namespace halfbyte::bench {

struct ExpertsMeasurement : Measurement {
  std::size_t read_bytes = 0;  ///< Of as many experts as uniform routing uses on average.
  std::size_t copies = 0;
};

/// The weights are random, and the router is dense. The activations have `config.dtype`. `gate_format` is
/// that of one expert's gate projection, and has no input order.
ExpertsMeasurement measure_experts(const ExpertsConfig& config, const WeightFormat& gate_format,
                                   const LinearOptions& options, std::int64_t tokens,
                                   std::size_t rotation_bytes);

}  // namespace halfbyte::bench
