#include "ops/sequences.h"
#include <algorithm>
#include <span>
#include <vector>
#include "core/tensor_checks.h"

namespace halfbyte::rwkv {
namespace {

using ops::check_tensor;

void check_batch_values(const Batch& batch, std::int64_t rows, std::int64_t slots) {
  const Sequences sequences(batch, rows);
  if (const std::int32_t* starts = sequences.starts) {
    const std::span all(starts, batch.sequences + 1);
    if (all.front() != 0 || all.back() != rows) {
      fail("token_starts: expected to run from 0 to ", rows, ", found ", all.front(), " to ", all.back());
    }
    const auto stall = std::ranges::adjacent_find(all, std::greater_equal());
    if (stall != all.end())
      fail("token_starts: expected rising values, found ", stall[0], " before ", stall[1]);
  }
  std::vector<std::int64_t> taken;
  for (int s = 0; s < batch.sequences; ++s) {
    taken.push_back(sequences.slot(s));
    if (taken[s] < 0 || taken[s] >= slots) fail("slots: expected 0 to ", slots - 1, ", found ", taken[s]);
    const int count = sequences.end_row(s) - sequences.first_row(s);
    if (batch.lengths && sequences.lengths[s] < count) {
      fail("lengths: expected at least the sequence's ", count, " new tokens, found ", sequences.lengths[s]);
    }
  }
  std::ranges::sort(taken);
  const auto twice = std::ranges::adjacent_find(taken);
  if (twice != taken.end()) fail("slots: expected each at most once, found ", *twice, " twice");
}

}  // namespace

void check_batch(const Batch& batch, std::int64_t rows, std::int64_t slots, Device device) {
  if (rows == 0) return;
  if (batch.sequences < 1 || batch.sequences > std::min(rows, slots)) {
    fail("sequences: expected at least 1, and no more than the ", rows, " rows or the ", slots,
         " slots, found ", batch.sequences);
  }
  if (batch.token_starts) {
    check_tensor("token_starts", batch.token_starts, {batch.sequences + 1}, DType::int32, device);
  } else if (rows % batch.sequences != 0) {
    fail("sequences: expected a divisor of the ", rows, " rows, or token_starts, found ", batch.sequences);
  }
  if (batch.slots) {
    check_shape("slots", batch.slots, {batch.sequences});
    check_tensor("slots", {batch.slots.data, batch.slots.dtype, {1}, batch.slots.device}, {1}, DType::int32,
                 device);
  }
  if (batch.lengths) check_tensor("lengths", batch.lengths, {batch.sequences}, DType::int32, device);
  if (device.kind == DeviceKind::cpu) check_batch_values(batch, rows, slots);
}

}  // namespace halfbyte::rwkv
