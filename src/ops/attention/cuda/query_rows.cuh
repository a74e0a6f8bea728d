// Queries in shared memory, ready to meet the cache's keys.
#pragma once

#include "ops/attention/cuda/arguments.h"
#include "ops/attention/cuda/head_fragment.cuh"
#include "ops/attention/cuda/shared_page.h"
#include "ops/attention/cuda/splits.h"

namespace halfbyte::cuda {

template <class T, int kHeadSize>
struct QueryRows {
  /// Codes meet the queries as subnormal numbers. Those of bfloat16 are so small that the queries are
  /// enlarged, which leaves queries and keys a range of up to 2^60.
  static constexpr float kEnlargement = std::is_same_v<T, half> ? 1 : 0x1p64F;
  static constexpr float kScoreUnit = std::is_same_v<T, half> ? 0x1p-24F : 0x1p-69F;  ///< Of their products.

  /// Its last 16 bytes also keep ldmatrix free of bank conflicts.
  struct alignas(16) Row {
    T values[kHeadSize];
    float start;  ///< Of an operand's sum with a key's codes: minus its sum with the middle code.
  };

  Row* rotated;  ///< For unquantized keys, and for the offsets of quantized ones.
  Row* operand;  ///< For quantized keys: spread as they are, and in their order. Otherwise the same rows.

  static HALFBYTE_HOST_DEVICE constexpr int bytes(const AttentionArguments& arguments) {
    return (arguments.key_pages.bits < 16 ? 2 : 1) * kQueryRows * sizeof(Row);
  }

  __device__ QueryRows(const AttentionArguments& arguments, std::byte* memory)
      : rotated(reinterpret_cast<Row*>(memory)),
        operand(rotated + (arguments.key_pages.bits < 16 ? kQueryRows : 0)) {}

  /// Called by a whole warp, with a rotated query.
  __device__ void set(const AttentionArguments& arguments, int row, HeadFragment<kHeadSize> query) const {
    query.store(rotated[row].values);
    if (operand == rotated) return;
    query.spread();
    const bool nibbles = arguments.key_pages.bits == 4;
    const float odd_unit = nibbles ? 16 : 1;  // See `isolate_codes`.
    float sum = 0;
    query.for_each_two([&](int channel, float first, float second) {
      // An even channel and the next one are 8 apart in both orders.
      T* at = operand[row].values + (nibbles ? key_order(4, channel) : key_order(8, channel));
      const Pair<T> both(T(first * kEnlargement), T(second * (nibbles ? kEnlargement / 16 : kEnlargement)));
      at[0] = both.x;
      at[8] = both.y;
      sum += fmaf(float(both.y), odd_unit, float(both.x));
    });
    sum = warp_sum(sum) * (1 / kEnlargement);
    if (lane_index() == 0) operand[row].start = sum * (nibbles ? -8 : -128) * kScoreUnit;
  }

  __device__ void clear(int row) const {
    HeadFragment<kHeadSize>().store(rotated[row].values);
    HeadFragment<kHeadSize>().store(operand[row].values);
    if (lane_index() == 0) operand[row].start = 0;
  }
};

}  // namespace halfbyte::cuda
