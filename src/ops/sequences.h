// Which rows belong to which sequence, for the operators that keep a state for each.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "halfbyte/rwkv_ops.h"

namespace halfbyte::rwkv {

/// A `Batch` with its defaults applied. It has at least one sequence.
struct Sequences {
  Sequences(const Batch& batch, std::int64_t rows)
      : starts(static_cast<const std::int32_t*>(batch.token_starts.data)),
        slots(static_cast<const std::int32_t*>(batch.slots.data)),
        lengths(static_cast<const std::int32_t*>(batch.lengths.data)),
        slot_stride(batch.slots.strides[0]),
        count(batch.sequences),
        mean_rows(static_cast<int>(rows / batch.sequences)),
        single_rows(rows == batch.sequences) {}

  HALFBYTE_HOST_DEVICE int first_row(int sequence) const {
    return starts == nullptr || single_rows ? sequence * mean_rows : starts[sequence];
  }
  HALFBYTE_HOST_DEVICE int end_row(int sequence) const { return first_row(sequence + 1); }

  HALFBYTE_HOST_DEVICE std::int64_t slot(int sequence) const {
    return slots == nullptr ? sequence : slots[sequence * slot_stride];
  }

  HALFBYTE_HOST_DEVICE bool fresh(int sequence) const {
    return lengths != nullptr && lengths[sequence] == end_row(sequence) - first_row(sequence);
  }

  HALFBYTE_HOST_DEVICE int owner(int row) const {
    if (starts == nullptr || single_rows) return row / mean_rows;
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (starts[middle] <= row ? low : high) = middle;
    }
    return low;
  }

  const std::int32_t* starts;
  const std::int32_t* slots;
  const std::int32_t* lengths;
  std::int64_t slot_stride;
  int count;
  int mean_rows;
  bool single_rows;  ///< A decode step, whose starts need not be read.
};

/// For a state of `slots` slots. Only on the CPU are the values read.
void check_batch(const Batch& batch, std::int64_t rows, std::int64_t slots, Device device);

}  // namespace halfbyte::rwkv
