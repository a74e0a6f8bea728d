// A call costs a fixed part, plus its memory time and its compute time added in quadrature: they overlap, but
// not fully. The Hopper constants are fitted to `halfbyte bench --sweep`; all times are in microseconds.
#include "ops/gemm/cuda/weight_only/cost.h"

#include <algorithm>
#include <cmath>

namespace halfbyte::ops {
namespace {

using cuda::KernelConfig;

double memory_time(const CudaProblem& problem, const GpuInfo& gpu) {
  constexpr double kReachedShare = 0.9;
  return static_cast<double>(problem.layout.bytes() * used_matrices(problem)) /
         (kReachedShare * gpu.memory_bytes_per_second) * 1e6;
}

constexpr double kReread = 0.74;

/// Further tiles of tokens read the weights again, though more and more of that from L2. Those of a grouped
/// GEMM's matrix run side by side.
double tiled_memory_time(const KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu,
                         double reread) {
  const int rereads =
      problem.matrices > 1 ? 0 : std::min(ceil_div(problem.tokens, config.tile.tokens) - 1, 3);
  return memory_time(problem, gpu) * (1 + reread * rereads);
}

/// In a grouped GEMM it is the expected number, if each row draws its matrix at random.
std::int64_t token_tiles(const CudaProblem& problem, int tile_tokens) {
  if (problem.matrices == 1) return ceil_div(problem.tokens, tile_tokens);
  const double mean = static_cast<double>(problem.tokens) / problem.matrices;
  double tiles = 1 - std::exp(-mean);
  for (std::int64_t full = tile_tokens; static_cast<double>(full) < mean + 4 * std::sqrt(mean);
       full += tile_tokens)
    tiles += std::erfc((static_cast<double>(full) + 0.5 - mean) / std::sqrt(2 * mean)) / 2;
  return static_cast<std::int64_t>(std::ceil(tiles * problem.matrices));
}

double gemv_time(const KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu) {
  constexpr double kEightTiles = 0.092;
  constexpr double kActivation = 4.5e-5;  // Every block reads all of them.
  constexpr double kScatteredActivation = 6e-5;
  constexpr double kSecondToken = 0.9;
  constexpr double kFourthToken = 0.6;  // Fitted to whole models, whose norms take the tokens in turn.
  constexpr double kShallowRingFactor = 1.16;
  constexpr int kDeepRingBytes = 48 * 1024;

  const cuda::TileLayout& layout = problem.layout;
  // Each row of a grouped GEMM is a GEMM of its own.
  const int gemms = problem.matrices > 1 ? problem.tokens : 1;
  const int tokens = problem.tokens / gemms;
  const cuda::GemvMemory memory(config, layout, tokens);
  const bool shallow = memory.stages * memory.stage_bytes < kDeepRingBytes;
  const double fixed = (config.blocks_per_sm == 2 ? 1.4 : 2.1) + (tokens > 1 ? kSecondToken : 0) +
                       (tokens > 3 ? kFourthToken : 0);
  const double input =
      (kActivation + (problem.reordered ? kScatteredActivation : 0)) * tokens * layout.columns();
  const int rounds = ceil_div(layout.channel_tiles, std::max(gpu.multiprocessors / gemms, 1)) *
                     ceil_div(layout.k_blocks, cuda::kConsumerWarps);
  const double compute = kEightTiles * rounds * ceil_div(gemms, gpu.multiprocessors);
  const double reading = memory_time(problem, gpu) * gemms / used_matrices(problem);
  return fixed + input + std::hypot(reading * (shallow ? kShallowRingFactor : 1), compute);
}

double wgmma_time(const KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu) {
  constexpr double kUnpackStage = 0.11;
  constexpr double kTokenBesideUnpacking = 0.0031;
  constexpr double kUnpackAtPeak = 0.026;  // Hidden, but it takes power from the tensor cores.
  constexpr double kTokenAtPeak = 0.0044;
  constexpr double kUnpackToFp8Stage = 0.21;
  constexpr double kFp8Token = 0.0023;
  constexpr double kByteFromL2 = 12e-6;  // It limits only 8-bit weights, whose blocks share no copies.
  constexpr double kShallowRingFactor = 1.06;
  constexpr double kTile = 0.27;
  constexpr double kExtraWave = 3.2;  // Of blocks that are not persistent.

  // A cluster must lie within one group of multiprocessors, and those do not divide evenly by three or more.
  const int usable = config.splits <= 2 ? gpu.multiprocessors : std::max(gpu.multiprocessors * 7 / 8, 1);
  const std::int64_t blocks = output_tiles(config, problem) * config.splits;
  const int parts = config.splits * cuda::warps_along_k(config.tile);
  const bool halves = config.blocks_per_sm == 2;
  const bool shares_weights = problem.matrices == 1 && problem.tokens > config.tile.tokens;
  std::int64_t busiest = ceil_div(blocks, usable);
  // Both blocks of some multiprocessor get a tile of the last lap.
  if (halves && shares_weights && busiest > 2) busiest = round_up(busiest, 2);

  double stage = std::max(kUnpackStage + kTokenBesideUnpacking * config.tile.tokens,
                          kUnpackAtPeak + kTokenAtPeak * config.tile.tokens);
  if (config.fp8_operands) stage = kUnpackToFp8Stage + kFp8Token * config.tile.tokens;
  if (shares_weights && problem.layout.bits == 8) {
    const cuda::WgmmaMemory memory(config, problem.layout);
    stage = std::max(stage, kByteFromL2 * (memory.activation_bytes + memory.weight_bytes));
    if (memory.stages <= 3) stage *= kShallowRingFactor;
  }
  // Two half-size blocks may land on one multiprocessor while another idles, more often the fuller the grid
  // is.
  if (halves && busiest == 1) stage *= 1 + static_cast<double>(blocks) / gpu.multiprocessors;

  double block = ceil_div(problem.layout.k_blocks, parts) * stage + kTile;
  double waves = 0;
  if (parts > 1) {
    block += 0.082 + 0.012 * config.tile.tokens * std::log2(parts);
    waves = kExtraWave * static_cast<double>(ceil_div(busiest, config.blocks_per_sm) - 1);
  }
  // Dense weights are slow enough to arrive that blocks which run at the same time stay in step.
  const double reread = problem.layout.bits == 16 && busiest == 1 ? 0.3 : kReread;
  return (halves ? 1.9 : 3.5) + std::hypot(tiled_memory_time(config, problem, gpu, reread),
                                           static_cast<double>(busiest) * block + waves);
}

double fp8_time(const KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu) {
  constexpr double kStage = 0.88;
  constexpr double kTile = 2;
  const double rounding =
      3 + 3.0 * problem.tokens * problem.layout.columns() / gpu.memory_bytes_per_second * 1e6;
  const auto busiest = static_cast<double>(ceil_div(output_tiles(config, problem), gpu.multiprocessors));
  return 3.5 + rounding +
         std::hypot(tiled_memory_time(config, problem, gpu, kReread),
                    busiest * (problem.layout.k_blocks * kStage + kTile));
}

/// Not fitted to any card. A round of eight weight tiles costs their unpacking, and more for each token.
double mma_time(const KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu) {
  const auto busiest = static_cast<double>(ceil_div(output_tiles(config, problem), gpu.multiprocessors));
  const int rounds = ceil_div(problem.layout.k_blocks, cuda::warps_along_k(config.tile));
  return 5 + std::hypot(memory_time(problem, gpu), busiest * rounds * (0.4 + 0.012 * config.tile.tokens));
}

}  // namespace

std::int64_t output_tiles(const KernelConfig& config, const CudaProblem& problem) {
  return std::int64_t{ceil_div(problem.layout.channel_tiles * cuda::kTileChannels, config.tile.channels)} *
         token_tiles(problem, config.tile.tokens);
}

double estimated_microseconds(const KernelConfig& config, const CudaProblem& problem, const GpuInfo& gpu) {
  if (config.family == cuda::Family::gemv) return gemv_time(config, problem, gpu);
  if (config.family == cuda::Family::fp8) return fp8_time(config, problem, gpu);
  const double gemm = config.family == cuda::Family::wgmma ? wgmma_time(config, problem, gpu)
                                                           : mma_time(config, problem, gpu);
  // The kernel that reorders the input also hides some of a whole-multiprocessor block's late start.
  const double preparing = config.blocks_per_sm == 2 ? 1.8 : 1.3;
  return gemm + (problem.reordered ? preparing : 0);
}

}  // namespace halfbyte::ops
