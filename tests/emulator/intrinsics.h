// What nvcc gives a kernel, for a host compiler.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>
#include <utility>

#include "machine.h"

#undef __launch_bounds__
#undef __grid_constant__
#undef __maxnreg__
#define __launch_bounds__(...)
#define __grid_constant__
#define __maxnreg__(...)

using std::isfinite;
using std::isinf;
using std::isnan;

template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}
template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

inline void __syncthreads() { halfbyte::emulator::block_barrier(); }

inline void __syncwarp(unsigned mask = ~0U) {
  halfbyte::emulator::across_warp(
      mask, [](unsigned* const*) {}, mask);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  namespace emulator = halfbyte::emulator;
  struct Operands {
    T sent;
    int source;
    T received;
  } mine{value, (emulator::lane() & -width) + (source & (width - 1)), value};
  const auto exchange = [](Operands* const* lanes) {
    for (int lane = 0; lane < emulator::kLanes; ++lane) {
      if (lanes[lane] == nullptr) continue;
      if (lanes[lanes[lane]->source] == nullptr) emulator::fault("a shuffle reads a lane that takes no part");
      lanes[lane]->received = lanes[lanes[lane]->source]->sent;
    }
  };
  emulator::across_warp(mine, exchange, mask);
  return mine.received;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, halfbyte::emulator::lane() ^ flip);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = halfbyte::emulator::lane();
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance) {
  const int lane = halfbyte::emulator::lane();
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  unsigned mine = vote ? 1U << halfbyte::emulator::lane() : 0;
  const auto count = [](unsigned* const* lanes) {
    unsigned votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= lanes[lane] != nullptr ? *lanes[lane] : 0;
    for (int lane = 0; lane < 32; ++lane) {
      if (lanes[lane] != nullptr) *lanes[lane] = votes;
    }
  };
  halfbyte::emulator::across_warp(mine, count, mask);
  return mine;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
T atomicAdd(T* to, std::type_identity_t<T> value) {
  return std::exchange(*to, *to + value);
}
inline void __threadfence() {}

template <class T>
T __ldg(const T* from) {
  return *from;
}

template <class T>
T __ldcv(const T* from) {
  return *from;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return result;
}

inline int __ffs(unsigned bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }

inline int __float2int_rn(float value) {
  return isnan(value) ? 0 : static_cast<int>(std::clamp<double>(std::nearbyint(value), -0x1p31, 0x1p31 - 1));
}

// The C library declares some of these names.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
inline float __fdividef(float a, float b) { return a / b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __frcp_rn(float value) { return 1 / value; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }

template <class Pair>
Pair __hfma2(Pair a, Pair b, Pair c) {
  using T = decltype(a.x);
  const auto fused = [](T x, T y, T z) { return T(double{float(x)} * float(y) + float(z)); };
  return {fused(a.x, b.x, c.x), fused(a.y, b.y, c.y)};
}

// Only now: the headers of CUDA would expect the rest of nvcc too.
#define __CUDACC__
