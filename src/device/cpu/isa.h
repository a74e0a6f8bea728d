// The instruction sets of the CPU. Each operator's cpu/ file is compiled once for each, into its namespace.
#pragma once

#include <span>

namespace halfbyte::cpu {

enum class Isa { portable, avx2, avx512, neon };

/// Those that this processor can run, fastest first.
std::span<const Isa> available_isas();

inline Isa best_isa() { return available_isas().front(); }

constexpr const char* name_of(Isa isa) {
  constexpr const char* kNames[] = {"portable", "avx2", "avx512", "neon"};
  return kNames[static_cast<int>(isa)];
}

}  // namespace halfbyte::cpu

/// Within the namespace halfbyte, declares functions in each instruction set's namespace.
#define HALFBYTE_DECLARE_FOR_ISAS(...) \
  namespace cpu::portable {            \
  __VA_ARGS__                          \
  }                                    \
  namespace cpu::avx2 {                \
  __VA_ARGS__                          \
  }                                    \
  namespace cpu::avx512 {              \
  __VA_ARGS__                          \
  }                                    \
  namespace cpu::neon {                \
  __VA_ARGS__                          \
  }

/// Makes a call such as `attention(call)` in the namespace of an available instruction set.
#if defined(__x86_64__)
#define HALFBYTE_ON_ISA(isa, ...)                       \
  ((isa) == cpu::Isa::avx512 ? cpu::avx512::__VA_ARGS__ \
   : (isa) == cpu::Isa::avx2 ? cpu::avx2::__VA_ARGS__   \
                             : cpu::portable::__VA_ARGS__)
#elif defined(__aarch64__)
#define HALFBYTE_ON_ISA(isa, ...) \
  ((isa) == cpu::Isa::neon ? cpu::neon::__VA_ARGS__ : cpu::portable::__VA_ARGS__)
#else
#define HALFBYTE_ON_ISA(isa, ...) cpu::portable::__VA_ARGS__
#endif
