#pragma once

#include <cstdio>
#include <cstdlib>

namespace halfbyte::fuzz {

/// libFuzzer saves the input of a run that aborts.
inline void require(bool condition, const char* failure) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", failure);
  std::abort();
}

}  // namespace halfbyte::fuzz
