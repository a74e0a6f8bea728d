// Asynchronous copies, and the barriers that count their bytes. A copy poisons its destination at once, and
// writes it as late as it may.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace halfbyte::emulator {

void mbarrier_init(void* barrier, int arrivals);
void mbarrier_arrive(void* barrier, int expected_bytes);
void mbarrier_complete_bytes(void* barrier, int bytes);
bool mbarrier_test_wait(const void* barrier, std::uint32_t parity);
void mbarrier_wait(const void* barrier, std::uint32_t parity);

/// 16 bytes, of which those after the first `bytes` are zeros.
void thread_copy(void* to, const void* from, int bytes);
void commit_thread_copies();
void wait_for_thread_copies(int pending_groups);

void bulk_copy(void* to, const void* from, int bytes, void* barrier);
void tensor_copy(void* to, const CUtensorMap& map, std::array<int, 4> corner, void* barrier);

/// Where the 128-byte swizzle puts a byte of shared memory.
constexpr std::uint32_t swizzled(std::uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

/// cuTensorMapEncodeTiled, with the driver's limits.
CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                           const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                           const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                           CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                           CUtensorMapFloatOOBfill fill);

}  // namespace halfbyte::emulator
