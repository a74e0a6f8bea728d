// The matrix instructions, with the fragment layouts of the PTX manual. Sums are plain float32: a real FP8
// sum keeps fewer bits.
#pragma once

#include <cstdint>

namespace halfbyte::emulator {

enum class Element { f16, bf16, e4m3, s8, s4, u4 };

/// One m16n8 instruction over 32 bytes of K. `d` is four floats, or four ints for integer elements.
void mma(Element a_type, Element b_type, void* d, const std::uint32_t* a, std::uint32_t b0, std::uint32_t b1);

void ldmatrix(std::uint32_t* to, const void* row, bool transposed);
void stmatrix(void* row, const std::uint32_t* from);

/// One m64 instruction over 32 bytes of K. A is `a`, or lies at `a_address` if that is null; B lies at
/// `b_address`, transposed if it has `b_slab_bytes`. Shared memory is read, and `d` written, only when the
/// warp waits for the result.
void wgmma(Element type, int columns, void* d, const std::uint32_t* a, std::uint32_t a_address,
           std::uint32_t b_address, std::uint32_t b_slab_bytes = 0);
void wgmma_commit();
void wgmma_wait(int pending_groups);

}  // namespace halfbyte::emulator
