#include "device/cpu/isa.h"

#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace halfbyte::cpu {
namespace {

#ifdef __x86_64__
/// Clang's __builtin_cpu_supports does not know this one.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}
#endif

std::vector<Isa> detect() {
  std::vector<Isa> found;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni")) {
      found.push_back(Isa::avx512);
    }
    found.push_back(Isa::avx2);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) found.push_back(Isa::neon);
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  found.push_back(Isa::neon);
#endif
  found.push_back(Isa::portable);
  return found;
}

}  // namespace

std::span<const Isa> available_isas() {
  static const std::vector<Isa> kAvailable = detect();
  return kAvailable;
}

}  // namespace halfbyte::cpu
