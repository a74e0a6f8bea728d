// The one way from an operator to its kernels. Both devices define functions of the same names.
#pragma once

#include "core/runtime.h"
#include "device/cpu/isa.h"

/// Within the namespace halfbyte, declares an operator's functions for each instruction set and for GPUs.
/// Their arguments have been checked, and calls have at least one row.
#define HALFBYTE_DECLARE_KERNELS(...)    \
  HALFBYTE_DECLARE_FOR_ISAS(__VA_ARGS__) \
  namespace cuda {                       \
  __VA_ARGS__                            \
  }

/// Evaluates one of two expressions. A GPU that cannot be used is a DeviceError, as all are without CUDA.
#if HALFBYTE_CUDA
#define HALFBYTE_CPU_OR_CUDA(device, on_cpu, on_cuda) (uses_gpu(device) ? (on_cuda) : (on_cpu))
#else
#define HALFBYTE_CPU_OR_CUDA(device, on_cpu, on_cuda) \
  (uses_gpu(device), static_cast<void>(noexcept(on_cuda)), (on_cpu))
#endif

/// Makes a call such as `attention(call)` with the device's kernels, and on the CPU with the best.
#define HALFBYTE_ON_DEVICE(device, ...) \
  HALFBYTE_CPU_OR_CUDA(device, HALFBYTE_ON_ISA(cpu::best_isa(), __VA_ARGS__), cuda::__VA_ARGS__)
