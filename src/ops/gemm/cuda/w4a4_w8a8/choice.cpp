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

std::vector<Candidate> svdq_kernels(const LinearFormat& format, const CallShape& shape, const GpuInfo& gpu) {
  const std::int64_t rows = shape.rows;
  std::vector<Candidate> kernels;
  const auto add = [&](SvdqKernel kernel) {
    constexpr std::array kNames{"gemv", "wgmma-paired", "wgmma", "mma"};
    kernels.push_back({kNames.at(static_cast<int>(kernel)), static_cast<int>(kernel)});
  };
  if (format.int8_inputs && format.rank == 0 && rows <= kMostGemvRows && !shape.svdq_stage)
    add(SvdqKernel::gemv);
  if (gpu.hopper_kernels) {
    const std::int64_t tiles = ceil_div(rows, cuda::act_quant::kTileTokens);
    const bool paired = tiles % 2 == 0 || tiles >= kAlwaysPairedTiles;
    add(paired ? SvdqKernel::wgmma_paired : SvdqKernel::wgmma);
    add(paired ? SvdqKernel::wgmma : SvdqKernel::wgmma_paired);
  }
  if (format.compute != Activations::fp8) add(SvdqKernel::mma);
  if (kernels.empty()) {
    fail<UnsupportedError>("activations: fp8 needs a Hopper GPU and a build for sm_90a; ", gpu.name,
                           " can run int4 or float");
  }
  return kernels;
}

}  // namespace halfbyte::ops
