#include "ops/gemm/cuda/w4a4_w8a8/choice.h"

#include <array>

#include "core/check.h"
#include "ops/gemm/cuda/w4a4_w8a8/layout.h"

namespace halfbyte::ops {
namespace {

/// `gemv` reads the weights again for every 32 rows.
constexpr std::int64_t kMostGemvRows = 64;

/// An odd tile of tokens leaves one block of a pair idle. From here on, that is a small share.
constexpr std::int64_t kAlwaysPairedTiles = 8;

}  // namespace

std::string kernel_name(ScaledKernel kernel) {
  constexpr std::array kNames{"gemv", "wgmma-paired", "wgmma", "mma"};
  return kNames.at(static_cast<int>(kernel));
}

std::vector<ScaledKernel> scaled_kernels(const ScaledFormat& format, std::int64_t rows, const GpuInfo& gpu) {
  std::vector<ScaledKernel> kernels;
  if (format.weights == CodeType::int8 && format.rank == 0 && rows <= kMostGemvRows) {
    kernels.push_back(ScaledKernel::gemv);
  }
  if (gpu.hopper_kernels) {
    const std::int64_t tiles = ceil_div(rows, cuda::act_quant::kTileTokens);
    const bool paired = tiles % 2 == 0 || tiles >= kAlwaysPairedTiles;
    kernels.push_back(paired ? ScaledKernel::wgmma_paired : ScaledKernel::wgmma);
    kernels.push_back(paired ? ScaledKernel::wgmma : ScaledKernel::wgmma_paired);
  }
  if (format.route != Activations::fp8) kernels.push_back(ScaledKernel::mma);
  if (kernels.empty()) {
    fail<UnsupportedError>("activations: fp8 needs a Hopper GPU and a build for sm_90a; ", gpu.name,
                           " can run int4 or float");
  }
  return kernels;
}

ScaledKernel choose_scaled_kernel(const ScaledFormat& format, std::int64_t rows, const GpuInfo& gpu,
                                  const std::string& name) {
  std::string names;
  for (const ScaledKernel kernel : scaled_kernels(format, rows, gpu)) {
    if (name.empty() || name == kernel_name(kernel)) return kernel;
    names += concat(names.empty() ? "" : ", ", kernel_name(kernel));
  }
  fail("kernel: expected one of ", names, " for ", rows, " rows, found '", name, "'");
}

}  // namespace halfbyte::ops
