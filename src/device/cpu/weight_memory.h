#pragma once

#include <cstddef>
#include <memory>

namespace halfbyte::cpu {

/// Memory that lives long and is read from start to end for every token. Layers of a few megabytes or less
/// share huge pages, which they could not fill alone. It may be called from several threads.
std::shared_ptr<void> allocate_weights(std::size_t bytes);

}  // namespace halfbyte::cpu
