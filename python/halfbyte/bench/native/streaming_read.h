#pragma once

#include <cstddef>
#include <cstdint>
#include "device/dispatch.h"

namespace halfbyte {
/// Reads every byte once, as the kernels would, and does nothing else: the floor under any kernel that needs
/// those bytes. The CPU returns their exclusive or. A GPU returns 0, takes a multiple of 16 bytes, and like a
/// layer may fetch before the kernel ahead of it has finished.
HALFBYTE_DECLARE_KERNELS(std::uint8_t streaming_read(Device device, const void* data, std::size_t bytes,
                                                     Stream stream);)
}  // namespace halfbyte
