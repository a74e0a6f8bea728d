#pragma once

#include <array>
#include <string>
#include <vector>

#include "device/cpu/isa.h"
#include "ops/kernel_choice.h"

namespace halfbyte::cpu {

/// How a CPU kernel multiplies, which ends its name.
enum class Compute { floating, int8, w8a8, fp8, int4 };

inline constexpr int kIsaCount = 4;

inline Isa isa_of(int kernel) { return static_cast<Isa>(kernel % kIsaCount); }
inline Compute compute_of(int kernel) { return static_cast<Compute>(kernel / kIsaCount); }

/// Adds a kernel such as "avx2_int8" for each instruction set of this processor, fastest first.
inline void add_candidates(Compute compute, std::vector<ops::Candidate>& candidates) {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> all;
    for (const char* suffix : {"_float", "_int8", "_w8a8", "_fp8", "_int4"}) {
      for (int isa = 0; isa < kIsaCount; ++isa) all.push_back(concat(name_of(isa_of(isa)), suffix));
    }
    return all;
  }();
  for (const Isa isa : available_isas()) {
    const int id = static_cast<int>(compute) * kIsaCount + static_cast<int>(isa);
    candidates.push_back({names[id], id});
  }
}

}  // namespace halfbyte::cpu
