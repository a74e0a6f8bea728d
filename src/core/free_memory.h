#pragma once

#include <cstddef>
#include <string>

namespace halfbyte {

/// The host memory that this process can still touch: what the machine has available, or less if the limit
/// of a control group, such as a container's, is nearer. /proc and /sys are looked for in `root`.
std::size_t free_host_bytes(const std::string& root = "");

}  // namespace halfbyte
