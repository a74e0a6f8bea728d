#include "ops/gemm/cuda/weight_only/choice.h"

#include <algorithm>

#include "core/check.h"
#include "ops/gemm/cuda/weight_only/cost.h"
#include "ops/gemm/cuda/weight_only/pack.h"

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
    list.push_back({Family::fp8, cuda::kFp8Tile});
    for (const cuda::TileShape tile : cuda::kFp8OperandTiles) {
      for (const int splits : {1, 2}) list.push_back({Family::wgmma, tile, splits, 1, true});
    }
    return list;
  }();
  return kernels;
}

/// Whether the kernel sums along K in the one order that this layer uses for every batch.
bool keeps_summation_order(const KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu) {
  const cuda::TileLayout& layout = problem.layout;
  if (!gpu.hopper_kernels) return config.tile == cuda::kMmaTiles[1];
  const bool few_tiles = problem.matrices == 1 &&
                         2 * ceil_div(layout.channel_tiles, cuda::kConsumerWarps) <= gpu.multiprocessors;
  return config.family == Family::wgmma && cuda::warps_along_k(config.tile) == 1 &&
         config.splits == (few_tiles && layout.k_blocks >= 8 ? 2 : 1);
}

std::string kernel_name(const KernelConfig& config) {
  if (config.family == Family::gemv) return concat("gemv-b", config.blocks_per_sm);
  if (config.family == Family::fp8) return "wgmma-fp8";
  const std::string tile = concat("-c", config.tile.channels, "-t", config.tile.tokens);
  if (config.family == Family::mma) return "mma" + tile;
  return concat(config.fp8_operands ? "wgmma-fp8" : "wgmma", tile, "-k", config.splits, "-b",
                config.blocks_per_sm);
}

bool can_run(const KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu) {
  if (problem.batch_invariant && !keeps_summation_order(config, problem, gpu)) return false;
  if (config.family == Family::mma) return true;
  if (!gpu.hopper_kernels) return false;
  if (config.family == Family::fp8) return problem.may_round_input && problem.layout.bits == 8;
  if (config.fp8_operands && !(problem.may_round_input && problem.layout.bits == 4)) return false;
  if (problem.matrices > 1) {
    constexpr int kMaxGemvRows = 64;
    if (config.family == Family::gemv)
      return problem.tokens <= kMaxGemvRows && cuda::GemvMemory(config, problem.layout, 1).fits();
    return config.family == Family::wgmma && config.splits == 1 &&
           std::ranges::count(cuda::kGroupedTiles, config.tile) > 0 &&
           cuda::WgmmaMemory(config, problem.layout).fits();
  }
  if (config.family == Family::gemv) {
    return problem.tokens <= cuda::GemvMemory::kMaxTokens &&
           cuda::GemvMemory(config, problem.layout, problem.tokens).fits();
  }
  constexpr int kMaxClusters = 65535;
  return cuda::has_wgmma_tile(problem.layout.bits, config.tile) &&
         config.splits <= ceil_div(problem.layout.k_blocks, cuda::warps_along_k(config.tile)) &&
         cuda::WgmmaMemory(config, problem.layout).fits() &&
         (config.splits * cuda::warps_along_k(config.tile) == 1 ||
          output_tiles(config, problem) <= kMaxClusters);
}

bool is_worth_timing(const KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu) {
  // What was asked for costs accuracy, so where it begins is the same for every shape and card.
  constexpr int kLeastFp8Rows = 256;
  if (problem.may_round_input && problem.layout.bits == 4 &&
      config.fp8_operands != (problem.tokens >= kLeastFp8Rows))
    return false;
  if (config.family != Family::wgmma) return true;
  const bool too_narrow = config.tile.tokens < 96 && tokens_per_matrix(problem) > 8 * config.tile.tokens;
  const bool needless_split = !problem.batch_invariant && config.splits > 1 &&
                              output_tiles(config, problem) * config.splits > 4 * gpu.multiprocessors;
  return !too_narrow && !needless_split;
}

}  // namespace

bool has_fp8_kernel(const LinearFormat& format) {
  if (format.grouped()) return false;
  const cuda::WeightStorage storage(format);
  if (format.element == Element::e4m3)
    return storage.layout.groups == 1 && storage.format.ordered_columns == 0 && format.in_features % 16 == 0;
  return storage.layout.bits == 4 && format.zero_kind != ZeroKind::offset &&
         storage.layout.columns() <= cuda::Fp8Rows::kMaxColumns;
}

const KernelConfig& weight_only_kernel(int id) { return all_kernels().at(id); }

std::optional<KernelConfig> side_by_side_kernel(const CudaProblem& problem, int count, const GpuInfo& gpu) {
  for (const cuda::TileShape tile : cuda::kWgmmaTiles) {
    const KernelConfig config{Family::wgmma, tile};
    const std::int64_t blocks = count * output_tiles(config, problem);
    if (count > 1 && cuda::warps_along_k(tile) == 1 && blocks <= gpu.multiprocessors &&
        3 * blocks >= 2 * gpu.multiprocessors && can_run(config, problem, gpu)) {
      return config;
    }
  }
  return std::nullopt;
}

std::vector<Candidate> weight_only_kernels(const CudaProblem& problem, const GpuInfo& gpu) {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> list;
    std::ranges::transform(all_kernels(), std::back_inserter(list), kernel_name);
    return list;
  }();
  std::vector<Candidate> candidates;
  candidates.reserve(names.size());
  for (int id = 0; id < std::ssize(names); ++id) {
    const KernelConfig& config = all_kernels()[id];
    if (!can_run(config, problem, gpu)) continue;
    candidates.push_back({names[id], id,
                          is_worth_timing(config, problem, gpu) ? estimated_microseconds(config, problem, gpu)
                                                                : Candidate::kNeverChosen});
  }
  return candidates;
}

}  // namespace halfbyte::ops
