// All kernels for the vector layer that the including file has defined.
#pragma once

#include "cpu/simd/append.h"
#include "cpu/simd/attention.h"
#include "cpu/simd/linear.h"
#include "cpu/simd/products.h"
#include "cpu/simd/rwkv.h"
#include "cpu/simd/scaled/kernels.h"

namespace halfbyte::cpu {
namespace {

inline float maximum(const float* values, std::int64_t count) {
  Floats highs = broadcast(-kInfinity);
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) highs = larger(highs, load<Floats>(values + i));
  for (; i < count; ++i) highs = larger(highs, broadcast(values[i]));
  return largest_lane(highs);
}

inline std::uint32_t read_lines(const std::byte* data, std::int64_t lines) {
  Words words{};
  HALFBYTE_PRAGMA(GCC unroll 4)
  for (std::int64_t line = 0; line < lines; ++line, data += kLineBytes) {
    prefetch_ahead(data, kLineBytes);
    for (std::size_t i = 0; i < kLineBytes; i += sizeof words) words ^= load<Words>(data + i);
  }
  std::uint32_t result = 0;
  for (int i = 0; i < kLanes; ++i) result ^= words[i];
  return result;
}

consteval Kernels make_kernels(const char* name) {
  return {
      .name = name,
      .floating = {kFloatTileRows, sizeof(FloatBlock), prepare_row<FloatBlock>,
                   multiply_panel<FloatBlock, kFloatTileRows>},
      .int8 = {kInt8TileRows, sizeof(Int8Block), prepare_row<Int8Block>,
               multiply_panel<Int8Block, kInt8TileRows>},
      .append = append_run,
      .attend = attend_tile,
      .maximum = maximum,
      .read_lines = read_lines,
      .product = product_tile,
      .rwkv = kRwkvKernels,
      .scaled = &scaled::kKernels,
  };
}

}  // namespace
}  // namespace halfbyte::cpu
