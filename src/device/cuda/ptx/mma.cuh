// Warp-level tensor core instructions (sm_80).
//
// With g = lane / 4 and t = lane % 4, and two neighbouring k in each register, a lane holds
//   a[0..3]: (row g, k 2t), (row g + 8, k 2t), (row g, k 2t + 8), (row g + 8, k 2t + 8)
//   b[0..1]: (k 2t, column g), (k 2t + 8, column g)
//   d[0..3]: (row g, column 2t), (row g, column 2t + 1), (row g + 8, column 2t), (row g + 8, column 2t + 1)
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "device/cuda/ptx/shared_address.cuh"

namespace halfbyte::cuda::ptx {

/// d[0..3] += a * b
template <class T>
__device__ void mma_m16n8k16(float* d, const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
#define HALFBYTE_MMA(TYPES)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, half>) {
    HALFBYTE_MMA("f16.f16");
  } else {
    HALFBYTE_MMA("bf16.bf16");
  }
#undef HALFBYTE_MMA
}

// The integer instructions have the same layout, with four or eight neighbouring k in each register.
#define HALFBYTE_MMA(SHAPE, TYPES)                                           \
  asm("mma.sync.aligned." SHAPE ".row.col.s32." TYPES                        \
      ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

__device__ inline void mma_m16n8k32(int* d, const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  HALFBYTE_MMA("m16n8k32", "s8.s8");
}

/// Only sm_80 to sm_89 have tensor cores for it.
template <bool kUnsignedA>
__device__ void mma_m16n8k64(int* d, const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  if constexpr (kUnsignedA) {
    HALFBYTE_MMA("m16n8k64", "u4.s4");
  } else {
    HALFBYTE_MMA("m16n8k64", "s4.s4");
  }
}
#undef HALFBYTE_MMA

/// Four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ inline void ldmatrix_x4(std::uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ inline void ldmatrix_x4_trans(std::uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

/// The inverse of `ldmatrix_x4` (sm_90).
__device__ inline void stmatrix_x4(void* row, const std::uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

}  // namespace halfbyte::cuda::ptx
