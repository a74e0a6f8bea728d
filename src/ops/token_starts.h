#pragma once

#include <cstdint>
#include <span>

namespace halfbyte::ops {

/// How many of a step's first sequences have one new token each. `token_starts` is on the host.
inline int decoding_sequences(std::span<const std::int32_t> token_starts) {
  int count = 0;
  while (count + 1 < std::ssize(token_starts) && token_starts[count + 1] == count + 1) ++count;
  return count;
}

}  // namespace halfbyte::ops
