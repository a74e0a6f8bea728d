// Programmatic dependent launch. Both instructions vanish outside sm_90a, where launches do not ask for it.
//
// A kernel lets its successor start, usually at once, and waits before it touches anything but weights. It
// must wait even if it needs nothing, or its successor could overtake its predecessor. Data read after the
// wait must not be reached through `const __restrict__` or __ldg, which would let the compiler hoist the
// load.
#pragma once

namespace halfbyte::cuda::ptx {

__device__ inline void griddepcontrol_launch_dependents() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void griddepcontrol_wait() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace halfbyte::cuda::ptx
