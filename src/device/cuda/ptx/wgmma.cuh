// Warpgroup-level tensor core instructions (sm_90a). Each of the four warps holds 16 rows of A and of the
// accumulator, laid out as in ptx/mma.cuh; the accumulator repeats that layout every 8 columns.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "device/cuda/ptx/shared_address.cuh"

namespace halfbyte::cuda::ptx {

/// Orders register writes before the wgmma instructions that follow.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of an accumulator across a fence or a wait.
template <int kCount>
__device__ void pin_registers(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
__device__ void pin_registers(int (&values)[kCount]) {
#pragma unroll
  for (int& value : values) asm volatile("" : "+r"(value)::"memory");
}

/// Makes the compiler finish these A operands before the fence, rather than between the instructions.
template <int kCount>
__device__ void pin_registers(std::uint32_t (&operands)[kCount][4]) {
#pragma unroll
  for (auto& a : operands) asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

template <int kRegisters>
__device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Describes an operand with 128 bytes of K to a row or column, in the 128-byte swizzle, within a tile that
/// starts on a multiple of 1024 bytes.
__device__ inline std::uint64_t swizzled_descriptor(std::uint32_t address) {
  constexpr std::uint64_t kEightColumnStride = std::uint64_t{1024 >> 4} << 32;
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  return kSwizzle128 | kEightColumnStride | (address & 0x3FFFF) >> 4;
}

/// Describes a B operand whose rows of 128 bytes are 64 columns at one k. The next 64 columns lie
/// `slab_bytes` on.
__device__ inline std::uint64_t transposed_descriptor(std::uint32_t address, unsigned slab_bytes) {
  return swizzled_descriptor(address) | (slab_bytes >> 4) << 16;
}

__device__ inline std::uint64_t advance_descriptor(std::uint64_t descriptor, unsigned bytes) {
  return descriptor + (bytes >> 4);
}

// An instruction must spell out its N / 2 accumulator registers.
// clang-format off
#define HALFBYTE_NAMES_8 "%0, %1, %2, %3"
#define HALFBYTE_NAMES_16 HALFBYTE_NAMES_8 ", %4, %5, %6, %7"
#define HALFBYTE_NAMES_32 HALFBYTE_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define HALFBYTE_NAMES_64 HALFBYTE_NAMES_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HALFBYTE_NAMES_96 HALFBYTE_NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define HALFBYTE_NAMES_128 HALFBYTE_NAMES_96 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define HALFBYTE_NAMES_144 HALFBYTE_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define HALFBYTE_NAMES_192 HALFBYTE_NAMES_144 \
  ", %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, " \
  "%83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define HALFBYTE_NAMES_240 HALFBYTE_NAMES_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114, %115, %116, %117, %118, %119"
#define HALFBYTE_NAMES_256 HALFBYTE_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define HALFBYTE_D(i) "+f"(d[i])
#define HALFBYTE_D4(i) HALFBYTE_D(i), HALFBYTE_D((i) + 1), HALFBYTE_D((i) + 2), HALFBYTE_D((i) + 3)
#define HALFBYTE_D8(i) HALFBYTE_D4(i), HALFBYTE_D4((i) + 4)
#define HALFBYTE_D16(i) HALFBYTE_D8(i), HALFBYTE_D8((i) + 8)
#define HALFBYTE_D32(i) HALFBYTE_D16(i), HALFBYTE_D16((i) + 16)
#define HALFBYTE_D64(i) HALFBYTE_D32(i), HALFBYTE_D32((i) + 32)

#define HALFBYTE_WGMMA_ASM(N, TYPES, INPUTS, TRANSPOSED, ...)                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPES                     \
               " {" HALFBYTE_NAMES_##N "}, " INPUTS ", 1, 1, 1, " #TRANSPOSED ";"          \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

#define HALFBYTE_WGMMA(N, INPUTS, ...)                                                     \
  template <class T>                                                                       \
  __device__ void wgmma(float (&d)[N / 2], const std::uint32_t (&a)[4], std::uint64_t b) { \
    if constexpr (std::is_same_v<T, half>) {                                               \
      HALFBYTE_WGMMA_ASM(N, "f16.f16", INPUTS, 0, __VA_ARGS__);                            \
    } else {                                                                               \
      HALFBYTE_WGMMA_ASM(N, "bf16.bf16", INPUTS, 0, __VA_ARGS__);                          \
    }                                                                                      \
  }

// wgmma<T>(d, a, b) starts d[64, N] += a[64, 16] * b[16, N], with a in registers and b in shared memory.
HALFBYTE_WGMMA(8, "{%4, %5, %6, %7}, %8", HALFBYTE_D4(0))
HALFBYTE_WGMMA(16, "{%8, %9, %10, %11}, %12", HALFBYTE_D8(0))
HALFBYTE_WGMMA(32, "{%16, %17, %18, %19}, %20", HALFBYTE_D16(0))
HALFBYTE_WGMMA(64, "{%32, %33, %34, %35}, %36", HALFBYTE_D32(0))
HALFBYTE_WGMMA(96, "{%48, %49, %50, %51}, %52", HALFBYTE_D32(0), HALFBYTE_D16(32))
HALFBYTE_WGMMA(128, "{%64, %65, %66, %67}, %68", HALFBYTE_D64(0))
HALFBYTE_WGMMA(144, "{%72, %73, %74, %75}, %76", HALFBYTE_D64(0), HALFBYTE_D8(64))
HALFBYTE_WGMMA(192, "{%96, %97, %98, %99}, %100", HALFBYTE_D64(0), HALFBYTE_D32(64))
HALFBYTE_WGMMA(240, "{%120, %121, %122, %123}, %124", HALFBYTE_D64(0), HALFBYTE_D32(64), HALFBYTE_D16(96),
               HALFBYTE_D8(112))
HALFBYTE_WGMMA(256, "{%128, %129, %130, %131}, %132", HALFBYTE_D64(0), HALFBYTE_D64(64))

/// The same with b's rows in place of its columns in shared memory, as `transposed_descriptor` describes it.
template <class T, int kCount>
__device__ void wgmma_transposed(float (&d)[kCount], const std::uint32_t (&a)[4], std::uint64_t b) {
#define HALFBYTE_WGMMA_TRANSPOSED(TYPES)                                                                 \
  if constexpr (kCount == 32) {                                                                          \
    HALFBYTE_WGMMA_ASM(64, TYPES, "{%32, %33, %34, %35}, %36", 1, HALFBYTE_D32(0));                      \
  } else { \
    static_assert(kCount == 64); \
    HALFBYTE_WGMMA_ASM(128, TYPES, "{%64, %65, %66, %67}, %68", 1, HALFBYTE_D64(0)); \
  }
  if constexpr (std::is_same_v<T, half>) {
    HALFBYTE_WGMMA_TRANSPOSED("f16.f16")
  } else {
    HALFBYTE_WGMMA_TRANSPOSED("bf16.bf16")
  }
}

#define HALFBYTE_WGMMA_E4M3(N, INPUTS, ...)                                                              \
  __device__ inline void wgmma_e4m3(float (&d)[N / 2], const std::uint32_t (&a)[4], std::uint64_t b) {   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" HALFBYTE_NAMES_##N "}, "   \
                 INPUTS ", 1, 1, 1;"                                                                     \
                 : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                    \
  }

// wgmma_e4m3(d, a, b) starts d[64, N] += a[64, 32] * b[32, N] in E4M3.
HALFBYTE_WGMMA_E4M3(128, "{%64, %65, %66, %67}, %68", HALFBYTE_D64(0))
HALFBYTE_WGMMA_E4M3(256, "{%128, %129, %130, %131}, %132", HALFBYTE_D64(0), HALFBYTE_D64(64))

#define HALFBYTE_WGMMA_SHARED_ASM(N, FORM, INPUTS, ...)                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N FORM " {" HALFBYTE_NAMES_##N "}, " INPUTS ";" \
               : __VA_ARGS__ : "l"(a), "l"(b), "n"(int{kAdds}))

#define HALFBYTE_WGMMA_SHARED(FORM, FLAGS)                                                             \
  if constexpr (kColumns == 64) {                                                                      \
    HALFBYTE_WGMMA_SHARED_ASM(64, FORM, "%32, %33, %34" FLAGS, HALFBYTE_D32(0));                       \
  } else if constexpr (kColumns == 128) {                                                              \
    HALFBYTE_WGMMA_SHARED_ASM(128, FORM, "%64, %65, %66" FLAGS, HALFBYTE_D64(0));                      \
  } else {                                                                                             \
    static_assert(kColumns == 256);                                                                    \
    HALFBYTE_WGMMA_SHARED_ASM(256, FORM, "%128, %129, %130" FLAGS, HALFBYTE_D64(0), HALFBYTE_D64(64)); \
  }

/// Starts d[64, kColumns] += a * b over 32 bytes of K, with both operands in shared memory. Without `kAdds`
/// the product replaces d.
template <class T, int kColumns, bool kAdds = true, int kCount>
__device__ void wgmma_shared(float (&d)[kCount], std::uint64_t a, std::uint64_t b) {
  if constexpr (std::is_same_v<T, __nv_fp8_e4m3>) {
    HALFBYTE_WGMMA_SHARED("k32.f32.e4m3.e4m3", ", 1, 1")
  } else if constexpr (std::is_same_v<T, half>) {
    HALFBYTE_WGMMA_SHARED("k16.f32.f16.f16", ", 1, 1, 0, 0")
  } else {
    HALFBYTE_WGMMA_SHARED("k16.f32.bf16.bf16", ", 1, 1, 0, 0")
  }
}

#undef HALFBYTE_D
#define HALFBYTE_D(i) "+r"(d[i])
template <class T, int kColumns, bool kAdds = true, int kCount>
__device__ void wgmma_shared(int (&d)[kCount], std::uint64_t a, std::uint64_t b) {
  static_assert(std::is_same_v<T, std::int8_t>);
  HALFBYTE_WGMMA_SHARED("k32.s32.s8.s8", "")
}
// clang-format on

}  // namespace halfbyte::cuda::ptx
