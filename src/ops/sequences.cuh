#pragma once

#include "device/cuda/ptx/ld.cuh"
#include "ops/sequences.h"

namespace halfbyte::cuda {

/// A sequence's slot as it stands before the wait for earlier kernels: good for a prefetch and nothing else.
__device__ inline std::int64_t likely_slot(const rwkv::Sequences& sequences, int sequence,
                                           std::int64_t slots) {
  if (sequences.slots == nullptr) return sequence;
  const std::int32_t slot = ptx::ld_relaxed(sequences.slots + sequence * sequences.slot_stride);
  return slot >= 0 && slot < slots ? slot : 0;
}

}  // namespace halfbyte::cuda
