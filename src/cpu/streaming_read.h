#pragma once

#include <cstddef>
#include <cstdint>

namespace halfbyte::cpu {

/// Reads every byte once, with the threads, vectors and prefetching of the kernels, and does nothing else:
/// the floor under any kernel that needs those bytes. Returns their exclusive or.
std::uint8_t streaming_read(const void* data, std::size_t bytes);

}  // namespace halfbyte::cpu
