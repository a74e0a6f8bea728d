// Every function of src/cuda/ptx/, for the emulator.
#pragma once

#include <algorithm>
#include <cstring>

#include "bulk_copies.h"
#include "intrinsics.h"
#include "tensor_cores.h"

namespace halfbyte::cuda::ptx {

inline float ex2(float x) { return std::exp2(x); }
inline float lg2(float x) { return std::log2(x); }
inline float rcp(float x) { return 1 / x; }
inline float rsqrt(float x) { return 1 / std::sqrt(x); }
inline float tanh(float x) { return std::tanh(x); }

inline float max_nan(float a, float b) { return std::isnan(a) || a > b ? a : b; }
inline std::uint32_t redux_max(std::uint32_t value) {
  for (int distance = 16; distance > 0; distance /= 2)
    value = std::max(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

inline void griddepcontrol_launch_dependents() {}
inline void griddepcontrol_wait() { emulator::note_dependency_wait(); }
inline std::int32_t ld_relaxed(const std::int32_t* address) { return *address; }

using emulator::shared_address;
template <class T>
T* computed_once(T* pointer) {
  return __shfl_sync(~0U, pointer, 0);
}
template <class T>
T* computed_once_per_lane(T* pointer) {
  return __shfl_sync(~0U, pointer, emulator::lane());
}

// Barriers and clusters.

template <int kBarrier, int kThreads>
void bar_sync() {
  emulator::named_barrier(kBarrier, kThreads);
}

inline void bar_sync(int barrier, int threads) { emulator::named_barrier(barrier, threads); }
inline void bar_arrive(int barrier, int threads) { emulator::arrive_at_barrier(barrier, threads); }

using Mbarrier = std::uint64_t;
using emulator::mbarrier_init;
using emulator::mbarrier_test_wait;
using emulator::mbarrier_wait;
inline void fence_mbarrier_init() {}
inline void mbarrier_arrive(Mbarrier* barrier) { emulator::mbarrier_arrive(barrier, 0); }
inline void mbarrier_arrive_expect_tx(Mbarrier* barrier, int bytes) {
  emulator::mbarrier_arrive(barrier, bytes);
}

inline constexpr bool kHasClusters = true;
inline void barrier_cluster_relaxed() { emulator::cluster_barrier(); }
inline std::uint32_t mapa(const void* local, int rank) {
  return emulator::address_in_block(shared_address(local), rank);
}
inline void barrier_cluster() { emulator::cluster_barrier(); }
template <class T>
T* in_block(T* local, int rank) {
  return reinterpret_cast<T*>(emulator::shared_pointer(mapa(local, rank)));
}
inline void mbarrier_arrive_remote(std::uint32_t barrier) {
  emulator::mbarrier_arrive(emulator::shared_pointer(barrier), 0);
}
inline void st_async(std::uint32_t to, const float* values, std::uint32_t barrier) {
  std::memcpy(emulator::shared_pointer(to), values, 16);
  emulator::mbarrier_complete_bytes(emulator::shared_pointer(barrier), 16);
}

// Copies.

inline void cp_async(void* to, const void* from, int bytes = 16) { emulator::thread_copy(to, from, bytes); }
inline void cp_async_commit_group() { emulator::commit_thread_copies(); }
template <int kPending>
void cp_async_wait_group() {
  emulator::wait_for_thread_copies(kPending);
}

inline std::uint32_t clock() {
  thread_local std::uint32_t cycles = 0;
  return cycles += 100;
}

inline void prefetch_l2(const void*) {}
inline void cp_async_bulk_prefetch_l2(const void*, int) {}
inline void prefetch_tensormap(const CUtensorMap&) {}

inline bool elect_one() {
  __syncwarp();
  return emulator::lane() == 0;
}

using CachePolicy = std::uint64_t;
inline CachePolicy createpolicy_evict_first() { return 0; }
inline CachePolicy createpolicy_evict_normal() { return 0; }

inline void cp_async_bulk(void* to, const void* from, int bytes, Mbarrier* barrier, CachePolicy) {
  emulator::bulk_copy(to, from, bytes, barrier);
}
inline void cp_async_bulk_tensor_2d(void* to, const CUtensorMap& map, int2 at, Mbarrier* barrier) {
  emulator::tensor_copy(to, map, {at.x, at.y, 0}, barrier);
}
inline void cp_async_bulk_tensor_3d(void* to, const CUtensorMap& map, int3 at, Mbarrier* barrier,
                                    CachePolicy) {
  emulator::tensor_copy(to, map, {at.x, at.y, at.z}, barrier);
}
inline void cp_async_bulk_tensor_4d(void* to, const CUtensorMap& map, int4 at, Mbarrier* barrier) {
  emulator::tensor_copy(to, map, {at.x, at.y, at.z, at.w}, barrier);
}
inline void mbarrier_expect_tx(Mbarrier* barrier, int bytes) {
  emulator::mbarrier_complete_bytes(barrier, -bytes);
}
inline void fence_proxy_async() {}
inline void cp_async_bulk_tensor_2d_multicast(void* to, const CUtensorMap& map, int2 at, Mbarrier* barrier,
                                              std::uint16_t blocks) {
  for (int rank = 0; rank < 16; ++rank) {
    if ((blocks >> rank & 1) == 0) continue;
    emulator::tensor_copy(emulator::shared_pointer(mapa(to, rank)), map, {at.x, at.y, 0},
                          emulator::shared_pointer(mapa(barrier, rank)));
  }
}

// Tensor cores.

template <class T>
constexpr emulator::Element element_of() {
  if (std::is_same_v<T, half>) return emulator::Element::f16;
  if (std::is_same_v<T, nv_bfloat16>) return emulator::Element::bf16;
  return std::is_same_v<T, std::int8_t> ? emulator::Element::s8 : emulator::Element::e4m3;
}

template <class T>
void mma_m16n8k16(float* d, const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  emulator::mma(element_of<T>(), element_of<T>(), d, a, b0, b1);
}
inline void mma_m16n8k32(int* d, const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  emulator::mma(emulator::Element::s8, emulator::Element::s8, d, a, b0, b1);
}
template <bool kUnsignedA>
void mma_m16n8k64(int* d, const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  emulator::mma(kUnsignedA ? emulator::Element::u4 : emulator::Element::s4, emulator::Element::s4, d, a, b0,
                b1);
}
inline void ldmatrix_x4(std::uint32_t (&to)[4], const void* row) { emulator::ldmatrix(to, row, false); }
inline void ldmatrix_x4_trans(std::uint32_t (&to)[4], const void* row) { emulator::ldmatrix(to, row, true); }
inline void stmatrix_x4(void* row, const std::uint32_t (&from)[4]) { emulator::stmatrix(row, from); }

inline void wgmma_fence() {}
inline void wgmma_commit_group() { emulator::wgmma_commit(); }
template <int kPending>
void wgmma_wait_group() {
  emulator::wgmma_wait(kPending);
}
template <class Registers>
void pin_registers(Registers&) {}
template <int kRegisters>
void setmaxnreg_inc() {}
template <int kRegisters>
void setmaxnreg_dec() {}

inline std::uint64_t swizzled_descriptor(std::uint32_t address) { return address; }
inline std::uint64_t transposed_descriptor(std::uint32_t address, unsigned slab_bytes) {
  return std::uint64_t{slab_bytes} << 32 | address;
}
inline std::uint64_t advance_descriptor(std::uint64_t descriptor, unsigned bytes) {
  return descriptor + bytes;
}

template <class T, int kCount>
void wgmma(float (&d)[kCount], const std::uint32_t (&a)[4], std::uint64_t b) {
  emulator::wgmma(element_of<T>(), 2 * kCount, d, a, 0, b);
}
template <class T, int kCount>
void wgmma_transposed(float (&d)[kCount], const std::uint32_t (&a)[4], std::uint64_t b) {
  emulator::wgmma(element_of<T>(), 2 * kCount, d, a, 0, b, b >> 32);
}
template <int kCount>
void wgmma_e4m3(float (&d)[kCount], const std::uint32_t (&a)[4], std::uint64_t b) {
  emulator::wgmma(emulator::Element::e4m3, 2 * kCount, d, a, 0, b);
}
template <class T, int kColumns, bool kAdds = true, class Sum, int kCount>
void wgmma_shared(Sum (&d)[kCount], std::uint64_t a, std::uint64_t b) {
  if (!kAdds) std::fill_n(d, kColumns / 2, 0);
  emulator::wgmma(element_of<T>(), kColumns, d, nullptr, a, b);
}

}  // namespace halfbyte::cuda::ptx
