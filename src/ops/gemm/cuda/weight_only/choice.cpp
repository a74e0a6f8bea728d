#include "ops/gemm/cuda/weight_only/choice.h"

#include <algorithm>
#include <limits>

#include "core/check.h"
#include "ops/gemm/cuda/weight_only/cost.h"

namespace halfbyte::ops {
namespace {

using cuda::Family;
using cuda::KernelConfig;

const std::vector<KernelConfig>& all_kernels() {
  static const std::vector<KernelConfig> kernels = [] {
    std::vector<KernelConfig> list{{Family::gemv, {}, 1, 2}, {Family::gemv, {}, 1, 1}};
    for (const cuda::TileShape tile : cuda::kWgmmaTiles) {
      for (const int splits : {1, 2, 3, 4, 8}) {
        if (splits * cuda::warps_along_k(tile) > 8) break;
        if (cuda::is_light(tile)) list.push_back({Family::wgmma, tile, splits, 2});
        list.push_back({Family::wgmma, tile, splits, 1});
      }
    }
    for (const cuda::TileShape tile : cuda::kMmaTiles) list.push_back({Family::mma, tile});
    return list;
  }();
  return kernels;
}

/// Whether the kernel sums along K in the one order that this layer uses for every batch.
bool keeps_summation_order(const KernelConfig& config, const cuda::TileLayout& layout, const GpuInfo& gpu) {
  if (!gpu.hopper_kernels) return config.tile == cuda::kMmaTiles[1];
  const bool few_tiles = 2 * ceil_div(layout.channel_tiles, cuda::kConsumerWarps) <= gpu.multiprocessors;
  return config.family == Family::wgmma && cuda::warps_along_k(config.tile) == 1 &&
         config.splits == (few_tiles && layout.k_blocks >= 8 ? 2 : 1);
}

bool is_candidate(const KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu) {
  if (!can_run(config, problem, gpu)) return false;
  if (config.family != Family::wgmma) return true;
  const bool too_narrow = config.tile.tokens < 96 && problem.tokens > 8 * config.tile.tokens;
  const bool needless_split = !problem.batch_invariant && config.splits > 1 &&
                              output_tiles(config, problem) * config.splits > 4 * gpu.multiprocessors;
  return !too_narrow && !needless_split;
}

}  // namespace

std::string kernel_name(const KernelConfig& config) {
  if (config.family == Family::gemv) return concat("gemv-b", config.blocks_per_sm);
  const std::string tile = concat("-c", config.tile.channels, "-t", config.tile.tokens);
  if (config.family == Family::mma) return "mma" + tile;
  return concat("wgmma", tile, "-k", config.splits, "-b", config.blocks_per_sm);
}

KernelConfig parse_kernel_name(std::string_view name) {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> list;
    std::ranges::transform(all_kernels(), std::back_inserter(list), kernel_name);
    return list;
  }();
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    fail("kernel: expected a GPU kernel such as ", names.front(), " or ", names.back(), ", found '", name,
         "'");
  }
  return all_kernels()[found - names.begin()];
}

bool can_run(const KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu) {
  if (problem.batch_invariant && !keeps_summation_order(config, problem.layout, gpu)) return false;
  if (config.family == Family::mma) return true;
  if (!gpu.hopper_kernels) return false;
  if (config.family == Family::gemv) {
    return problem.tokens <= cuda::GemvMemory::kMaxTokens &&
           cuda::GemvMemory(config, problem.layout, problem.tokens).fits();
  }
  constexpr int kMaxClusters = 65535;
  return config.splits <= ceil_div(problem.layout.k_blocks, cuda::warps_along_k(config.tile)) &&
         cuda::WgmmaMemory(config, problem.layout).fits() &&
         (config.splits * cuda::warps_along_k(config.tile) == 1 ||
          output_tiles(config, problem) <= kMaxClusters);
}

std::vector<KernelConfig> candidate_kernels(const CudaProblem& problem, const GpuInfo& gpu) {
  std::vector<KernelConfig> candidates;
  std::ranges::copy_if(all_kernels(), std::back_inserter(candidates),
                       [&](const KernelConfig& config) { return is_candidate(config, problem, gpu); });
  return candidates;
}

KernelConfig choose_kernel(const CudaProblem& problem, const GpuInfo& gpu) {
  KernelConfig best;
  double best_time = std::numeric_limits<double>::infinity();
  for (const KernelConfig& config : all_kernels()) {
    if (!is_candidate(config, problem, gpu)) continue;
    const double time = estimated_microseconds(config, problem, gpu);
    if (time < best_time) {
      best = config;
      best_time = time;
    }
  }
  return best;
}

}  // namespace halfbyte::ops
