// TMA (sm_90). Each copy counts its bytes on an mbarrier.
#pragma once

#include <cuda.h>

#include "device/cuda/ptx/barrier.cuh"

namespace halfbyte::cuda::ptx {

/// True in one lane of a converged warp. Unlike a test of the lane index, it lets the compiler keep a copy's
/// operands in uniform registers.
__device__ inline bool elect_one() {
  int elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected != 0;
}

using CachePolicy = std::uint64_t;

/// For data that is read once, so that it does not push activations out of L2.
__device__ inline CachePolicy createpolicy_evict_first() {
  CachePolicy policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline CachePolicy createpolicy_evict_normal() {
  CachePolicy policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// Addresses and size are multiples of 16.
__device__ inline void cp_async_bulk(void* to, const void* from, int bytes, Mbarrier* barrier,
                                     CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

__device__ inline void cp_async_bulk_tensor_2d(void* to, const CUtensorMap& map, int2 at, Mbarrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(shared_address(barrier))
      : "memory");
}

/// To the same place, and the same barrier, in each block of the cluster that has a bit in `blocks`.
__device__ inline void cp_async_bulk_tensor_2d_multicast(void* to, const CUtensorMap& map, int2 at,
                                                         Mbarrier* barrier, std::uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(shared_address(barrier)), "h"(blocks)
      : "memory");
}

__device__ inline void cp_async_bulk_tensor_3d(void* to, const CUtensorMap& map, int3 at, Mbarrier* barrier,
                                               CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

__device__ inline void cp_async_bulk_tensor_4d(void* to, const CUtensorMap& map, int4 at, Mbarrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(barrier))
      : "memory");
}

/// Counts further bytes on a barrier, without arriving at it.
__device__ inline void mbarrier_expect_tx(Mbarrier* barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

/// Shows this thread's stores in shared memory to the wgmma instructions after the next barrier.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace halfbyte::cuda::ptx
