// Queries in shared memory, ready to meet the cache's keys.
#pragma once

#include "ops/attention/cuda/arguments.h"
#include "ops/attention/cuda/head_fragment.cuh"
#include "ops/attention/cuda/shared_page.h"
#include "ops/attention/cuda/splits.h"

namespace halfbyte::cuda {

template <class T, int kHeadSize>
struct QueryRows {
  /// Padded, so that ldmatrix meets no bank conflicts.
  struct alignas(16) Row {
    T values[kHeadSize + 8];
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
    query.for_each_two([&](int channel, float first, float second) {
      // An even channel and the next one are 8 apart in both orders.
      T* at = operand[row].values + (nibbles ? key_order(4, channel) : key_order(8, channel));
      at[0] = T(first);
      at[8] = T(second);
    });
  }

  __device__ void clear(int row) const {
    HeadFragment<kHeadSize>().store(rotated[row].values);
    HeadFragment<kHeadSize>().store(operand[row].values);
  }
};

}  // namespace halfbyte::cuda
