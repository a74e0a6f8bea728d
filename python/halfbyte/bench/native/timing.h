// The timing method that every case and every peer shares.
#pragma once

#include <cstddef>
#include <functional>

#include "halfbyte/tensor.h"

namespace halfbyte::bench {

inline constexpr int kReplays = 7;

/// The most calls that `median_seconds` makes, untimed ones included.
inline constexpr int kMostReplays = 47;

/// The median time of `kReplays` calls of `replay`, which queues its work on `stream`, after a warm-up.
double median_seconds(Device device, Stream stream, const std::function<void()>& replay);

/// How many copies of `bytes` pass `rotation_bytes`. A run through all of them finds none in a smaller cache.
std::size_t copies_to_pass(std::size_t bytes, std::size_t rotation_bytes);

/// Captures `call(copy)` for each copy in turn as one graph, and returns the median time per call.
double seconds_per_copy(Device device, Stream stream, std::size_t copies,
                        const std::function<void(std::size_t)>& call);

struct Measurement {
  double seconds = 0;  ///< Per call.
  double error = 0;    ///< Relative L2, after the replays.
};

/// `seconds_per_copy`, or an Error if `error()` exceeds `tolerance` after a single call or after the replays.
/// Both end with the last copy, whose contiguous `output` is NaN before them.
Measurement check_and_time(const TensorView& output, Stream stream, std::size_t copies,
                           const std::function<void(std::size_t)>& call, const std::function<double()>& error,
                           double tolerance);

/// The time to read `bytes` that are in no cache, and to do nothing else.
double streaming_read_seconds(Device device, std::size_t bytes, std::size_t rotation_bytes);

}  // namespace halfbyte::bench
