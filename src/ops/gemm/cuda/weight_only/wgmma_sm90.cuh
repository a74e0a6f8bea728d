// The GEMM for any number of tokens on Hopper.
//
// wgmma takes only its A operand from registers, so the GEMM is transposed: unpacked weights are A, and
// tokens run along the instruction's N, which can be fitted to M. One producer thread feeds a ring with
// TMA; a stage is 128 columns of weights and of activations, or 64 of dense weights. Two consumer
// warpgroups unpack and multiply, one hiding the other's unpacking.
//
// With enough output tiles the blocks are persistent. With too few, a cluster shares each tile and divides K.
// Persistent blocks with large stages come in pairs, each of which copies half of their activations into
// both. A grouped GEMM knows its tiles, and so fetches weights early, only if its rows are settled.
//
// The FP8 form rounds the unpacked weights to E4M3 and takes activations that a pass before it has rounded.
// Its tensor cores run twice as fast, and sum all of K in somewhat fewer bits than float32 has.
#pragma once

#include "device/cuda/cluster_sum.cuh"
#include "device/cuda/grouped_tiles.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/tma.cuh"
#include "device/cuda/ptx/wgmma.cuh"
#include "device/cuda/ring.cuh"
#include "device/cuda/tensor_map.h"
#include "device/cuda/tile_scheduler.h"
#include "ops/gemm/cuda/epilogue.cuh"
#include "ops/gemm/cuda/weight_only/fp8_weights.cuh"
#include "ops/gemm/cuda/weight_only/kernels.h"
#include "ops/gemm/cuda/weight_only/unpack.cuh"

namespace halfbyte::cuda {

struct WgmmaArguments {
  CUtensorMap activations;
  CUtensorMap weights;
  int pieces_per_stage;  ///< A side of a box has at most 2 KiB, so the map cuts larger tiles.
  TileLayout layout;
  TileScheduler scheduler;  ///< With pairs, its channel tiles are those of both blocks.
  bool paired;
  WgmmaMemory memory;
  Output output;
  RowGroups groups;
  Company company;
};

enum class WgmmaForm { plain, grouped, fp8 };

/// T is the type of the output, and but for the FP8 form also that of the operands.
template <class T, int kBits, Codes kCodes, int kChannels, int kTokens, WgmmaForm kForm>
class WgmmaBlock {
 public:
  static constexpr bool kGrouped = kForm == WgmmaForm::grouped;
  static constexpr bool kFp8 = kForm == WgmmaForm::fp8;
  static constexpr int kCodeBits = kBits;
  static constexpr Codes kCodeKind = kCodes;
  static constexpr bool kLight = is_light({kChannels, kTokens});

  /// Registers can only be moved between whole warpgroups, so a heavy block has three idle producer warps.
  static constexpr int kThreads = (kConsumerWarps + (kLight ? 1 : 4)) * kWarpThreads;

  /// Registers of a thread at launch, and in a heavy block once the producers have given theirs up.
  static constexpr int kLaunchRegisters = kLight ? 96 : leaves_room({kChannels, kTokens}) ? 104 : 168;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = (3 * kLaunchRegisters - kProducerRegisters) / 2;

  static constexpr int kPanels = kChannels / kTileChannels;

  struct Barriers {
    RingBarriers<kMaxRingStages> ring;
    ClusterSum<kConsumerWarps, kPanels> cluster_sum;
  };

  __device__ WgmmaBlock(const WgmmaArguments& arguments, std::byte* shared, Barriers& barriers)
      : arguments_(arguments),
        scheduler_(arguments.scheduler),
        shared_(shared),
        cluster_sum_(barriers.cluster_sum),
        ring_(barriers.ring, arguments.memory.stages),
        first_stage_(scheduler_.first_stage(paired(arguments) ? 0 : blockIdx.x) * kStagesPerBlock),
        end_stage_(scheduler_.first_stage(paired(arguments) ? 1 : blockIdx.x + 1) * kStagesPerBlock) {}

  static __device__ bool paired(const WgmmaArguments& arguments) {
    return !kGrouped && runs_in_pairs(kBits, {kChannels, kTokens}) && arguments.paired;
  }

  /// Whether later kernels must not start before the earlier ones have ended.
  static __device__ bool holds_back_dependents(const WgmmaArguments& arguments) {
    return kGrouped || arguments.company == Company::first;
  }

  /// Called by a whole warp.
  __device__ void produce() {
    if constexpr (kGrouped) {
      produce_groups();
    } else if (ptx::elect_one()) {
      produce_matrix();
    }
  }

  /// Whether the tile's sum is spread over several warps. Such a block computes only one tile.
  __device__ bool divides_k() const { return kWarpsAlongK > 1 || scheduler_.splits > 1; }

  /// Each way to unpack has its own copy of the epilogue. With one for all, ptxas serializes the wgmmas.
  template <Unpacking kUnpacking>
  __device__ __forceinline__ void consume(int warp) {
    const Output& out = arguments_.output;
    const TileLayout& layout = arguments_.layout;
    const int panel = warp % kPanels;
    const TileAddress<kBits> address(
        weights(0) + (panel * kWarpsAlongK + warp / kPanels) * (layout.tile_bytes() / kStagesPerBlock),
        layout);
    const std::uint64_t descriptor = ptx::swizzled_descriptor(
        ptx::shared_address(ptx::computed_once(activations(0) + warp / kPanels * 2 * kBoxBytes)));

    for (int index = blockIdx.y; index < scheduler_.tiles(); index += gridDim.y) {
      if constexpr (kGrouped) ptx::griddepcontrol_wait();
      const Tile tile = tile_at(index);
      if (kGrouped && tile.tokens.first >= tile.tokens.end) return;
      const int first_channel = tile.channel_tile * kChannels + panel * kTileChannels;
      const Place origin = first_place(tile.tokens.first, first_channel);
      ScaleAndBias affine(out, origin.channel, std::int64_t{tile.earlier_panels} * kTileChannels);
      wait_for_inputs();

      float accumulators[kTokens / 2] = {};
      multiply<kUnpacking>(accumulators, address, descriptor);
      auto* inbox = reinterpret_cast<float4*>(shared_);
      if (divides_k() && !cluster_sum_.add(accumulators, inbox, blockIdx.x, scheduler_.splits, warp)) return;
      if constexpr (kFp8) {
        affine.values.x *= 1 / fp8_weight_factor(kCodes, 0);
        affine.values.z *= 1 / fp8_weight_factor(kCodes, 1);
      }
      finish_linear<T>(out, affine, accumulators, origin, kGrouped ? tile.tokens.end : out.tokens);
      __syncwarp();
    }
  }

 private:
  static constexpr int kWarpsAlongK = warps_along_k({kChannels, kTokens});
  static constexpr int kBoxColumns = kFp8 ? kTileColumns : kTileColumns / 2;  ///< Of one copy of activations.
  static constexpr int kBoxBytes = kTokens * kTileColumns;
  static constexpr int kStagesPerBlock = stages_per_block(kBits, {kChannels, kTokens});
  static constexpr int kStageBoxes = kWarpsAlongK * kTileColumns / kBoxColumns / kStagesPerBlock;
  static constexpr int kActivationBytes = kStageBoxes * kBoxBytes;

  using Operands = std::conditional_t<kFp8, Fp8Fragments, Fragments>;

  struct Tile {
    int channel_tile;
    int earlier_panels;  ///< Of the matrices before this one.
    TokenTile tokens;
  };

  /// In a grouped GEMM, a whole warp calls it with growing numbers.
  __device__ Tile tile_at(int index) {
    const int tokens = arguments_.output.tokens;
    if constexpr (kGrouped) {
      const TokenTile own = grouped_tiles_.tile(arguments_.groups, tokens, index / scheduler_.channel_tiles);
      return {index % scheduler_.channel_tiles, own.matrix * arguments_.layout.channel_tiles, own};
    } else {
      const OutputTile tile = scheduler_.tile(index);
      return {paired(arguments_) ? 2 * tile.channel_tile + static_cast<int>(blockIdx.x) : tile.channel_tile,
              0,
              {0, tile.token_tile * kTokens, tokens}};
    }
  }

  __device__ void produce_groups() {
    ptx::prefetch_tensormap(arguments_.activations);
    // With few rows to a matrix, its weights are read about once.
    const ptx::CachePolicy policy = scheduler_.token_tiles < 2 * arguments_.groups.matrices
                                        ? ptx::createpolicy_evict_first()
                                        : ptx::createpolicy_evict_normal();
    if (!arguments_.groups.settled) ptx::griddepcontrol_wait();
    for (int index = blockIdx.y; index < scheduler_.tiles(); index += gridDim.y) {
      const Tile tile = tile_at(index);
      if (tile.tokens.first >= tile.tokens.end) return;
      // Always the same lane, which alone knows its place in the ring.
      if (ptx::elect_one()) produce_tile(tile, policy, index == blockIdx.y);
      __syncwarp();
    }
  }

  __device__ void produce_matrix() {
    ptx::prefetch_tensormap(arguments_.activations);
    const ptx::CachePolicy policy =
        scheduler_.token_tiles == 1 ? ptx::createpolicy_evict_first() : ptx::createpolicy_evict_normal();
    for (int index = blockIdx.y; index < scheduler_.tiles(); index += gridDim.y)
      produce_tile(tile_at(index), policy, index == blockIdx.y);
    if (paired(arguments_)) ring_.wait_until_all_empty();
    if (arguments_.company == Company::beside) ptx::griddepcontrol_wait();
  }

  /// Weights do not depend on the previous kernel, so the ring's first lap is half filled before the wait.
  __device__ void produce_tile(const Tile& tile, ptx::CachePolicy policy, bool is_first) {
    const int early_end = first_stage_ + (is_first ? arguments_.memory.stages : 0);
    if (is_first) {
      RingCursor early = ring_;
#pragma unroll 1
      for (int k_stage = first_stage_; k_stage < min(early_end, end_stage_); ++k_stage, early.advance())
        load_weights(early, tile, k_stage, policy);
      wait_for_inputs();
      if (holds_back_dependents(arguments_)) ptx::griddepcontrol_launch_dependents();
    }
#pragma unroll 1
    for (int k_stage = first_stage_; k_stage < end_stage_; ++k_stage, ring_.advance()) {
      if (k_stage >= early_end) {
        ring_.wait_until_empty();
        load_weights(ring_, tile, k_stage, policy);
      }
      load_activations(tile, k_stage);
    }
  }

  __device__ void wait_for_inputs() const {
    if (arguments_.company != Company::beside) ptx::griddepcontrol_wait();
  }

  __device__ void release(const RingCursor& stage, bool condition) const {
    paired(arguments_) ? stage.release_in_pair_if(condition) : stage.release_if(condition);
  }

  __device__ std::byte* activations(int stage) const { return shared_ + stage * kActivationBytes; }
  __device__ std::byte* weights(int stage) const {
    return activations(arguments_.memory.stages) + stage * arguments_.memory.weight_bytes;
  }

  __device__ void load_weights(const RingCursor& at, const Tile& tile, int k_stage,
                               ptx::CachePolicy policy) const {
    at.expect_bytes(kActivationBytes + arguments_.memory.weight_bytes);
    const int3 corner{0, k_stage * arguments_.pieces_per_stage,
                      tile.earlier_panels + tile.channel_tile * kPanels};
    ptx::cp_async_bulk_tensor_3d(weights(at.stage()), arguments_.weights, corner, at.full_barrier(), policy);
  }

  __device__ void load_activations(const Tile& tile, int k_stage) const {
#pragma unroll
    for (int box = 0; box < kStageBoxes; ++box) {
      const int2 corner{(k_stage * kStageBoxes + box) * kBoxColumns, tile.tokens.first};
      std::byte* to = activations(ring_.stage()) + box * kBoxBytes;
      if (paired(arguments_)) {
        const int first = blockIdx.x * (kTokens / 2);
        ptx::cp_async_bulk_tensor_2d_multicast(to + first * kTileColumns, arguments_.activations,
                                               {corner.x, corner.y + first}, ring_.full_barrier(), 0b11);
      } else {
        ptx::cp_async_bulk_tensor_2d(to, arguments_.activations, corner, ring_.full_barrier());
      }
    }
  }

  template <class Half>
  __device__ void unpack(const Half& codes, Operands& operands) const {
    if constexpr (kFp8) {
      Fragments wide;
      codes.unpack(wide, arguments_.layout);
      round_weights<kCodes>(wide, operands);
    } else {
      codes.unpack(operands, arguments_.layout);
    }
  }

  /// For one of a stage's halves. An instruction takes 32 bytes of each token.
  static __device__ void start_wgmmas(float (&accumulators)[kTokens / 2], const Operands& operands,
                                      std::uint64_t stage, int half) {
#pragma unroll
    for (int step = 0; step < sizeof operands / sizeof operands[0]; ++step) {
      if constexpr (kFp8) {
        ptx::wgmma_e4m3(accumulators, operands[step], ptx::advance_descriptor(stage, half * 64 + step * 32));
      } else {
        ptx::wgmma<T>(accumulators, operands[step],
                      ptx::advance_descriptor(stage, half * kBoxBytes + step * 32));
      }
    }
  }

  /// Works through half tiles. Each is unpacked while the one before it is multiplied, so two sets of
  /// fragments alternate, and a stage is released only once the next has begun.
  template <Unpacking kUnpacking>
  __device__ void multiply(float (&accumulators)[kTokens / 2], const TileAddress<kBits>& address,
                           std::uint64_t first_descriptor) {
    const TileLayout& layout = arguments_.layout;
    using Half = HalfTile<std::conditional_t<kFp8, half, T>, kBits, kUnpacking>;
    const auto load = [&](int half) {
      return Half(address, ring_.stage() * arguments_.memory.weight_bytes, half, layout);
    };
    Operands fragments[2];
    RingCursor previous = ring_;
    ptx::pin_registers(accumulators);

#pragma unroll 1
    for (int k_stage = first_stage_; k_stage < end_stage_; k_stage += kStagesPerBlock) {
      ring_.wait_until_full();
      auto codes = load(0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int stage_half = kStagesPerBlock == 1 ? half : 0;
        if (half == 1 && stage_half == 0) {
          previous = ring_;
          ring_.advance();
          ring_.wait_until_full();
        }
        const std::uint64_t descriptor =
            ptx::advance_descriptor(first_descriptor, ring_.stage() * kActivationBytes);
        // A set of fragments must not be written before the wait that frees it, and the compiler does not
        // know that. Dense weights are loaded straight into it, so they cannot be loaded ahead as codes are.
        if (half == 1 && kBits == 16) codes = load(stage_half);
        codes.pin();
        unpack(codes, fragments[half]);
        if (half == 0 && kBits < 16) codes = load(1);
        ptx::pin_registers(fragments[half]);
        ptx::wgmma_fence();
        start_wgmmas(accumulators, fragments[half], descriptor, stage_half);
        ptx::wgmma_commit_group();
        ptx::wgmma_wait_group<1>();  // Anywhere later, ptxas serializes the instructions (C7513).
        if (stage_half == 0) release(previous, half == 1 || k_stage > first_stage_);
      }
      previous = ring_;
      ring_.advance();
    }
    ptx::wgmma_wait_group<0>();
    ptx::pin_registers(accumulators);
    release(previous, true);
  }

  const WgmmaArguments& arguments_;
  const TileScheduler& scheduler_;
  std::byte* shared_;
  ClusterSum<kConsumerWarps, kPanels>& cluster_sum_;
  RingCursor ring_;
  GroupedTiles<kTokens> grouped_tiles_;
  int first_stage_;
  int end_stage_;
};

/// The grid is (blocks of a cluster, clusters).
template <class Block>
__global__ void __maxnreg__(Block::kLaunchRegisters)
    wgmma_kernel(const __grid_constant__ WgmmaArguments arguments) {
  extern __shared__ __align__(1024) std::byte swizzled_shared[];
  __shared__ typename Block::Barriers barriers;
  const int warp = warp_index();
  if (!Block::holds_back_dependents(arguments)) ptx::griddepcontrol_launch_dependents();
  if (warp == 0) barriers.ring.init(1, kConsumerWarps * (Block::paired(arguments) ? 2 : 1));
  if (warp == 1) barriers.cluster_sum.init();
  if (warp == kConsumerWarps) ptx::prefetch_tensormap(arguments.weights);
  __syncthreads();
  if (Block::paired(arguments)) ptx::barrier_cluster_relaxed();

  Block block(arguments, ptx::computed_once(swizzled_shared), *ptx::computed_once(&barriers));
  if (warp >= kConsumerWarps) {
    if constexpr (!Block::kLight) ptx::setmaxnreg_dec<Block::kProducerRegisters>();
    if (warp == kConsumerWarps) block.produce();
    __syncwarp();
    if (block.divides_k()) barriers.cluster_sum.stand_by();
  } else {
    if constexpr (!Block::kLight) ptx::setmaxnreg_inc<Block::kConsumerRegisters>();
    with_unpacking<Block::kCodeBits, Block::kCodeKind>(
        arguments.layout, [&]<Unpacking kUnpacking>() { block.template consume<kUnpacking>(warp); });
  }
}

inline WgmmaArguments wgmma_arguments(Device device, const Gemm& gemm, const KernelConfig& config) {
  constexpr int kBandTokens = 1024;
  const Input& input = gemm.input;
  const TileLayout& layout = gemm.layout;
  TensorView x(input.x, config.fp8_operands ? DType::uint8 : gemm.dtype, {input.tokens, input.features},
               device);
  x.strides[0] = input.stride;

  const unsigned pieces = ceil_div(layout.tile_bytes(), 2048);
  const unsigned piece_words = layout.tile_bytes() / pieces / 8;
  const unsigned panels = config.tile.channels / kTileChannels;
  const unsigned stage_pieces =
      pieces * warps_along_k(config.tile) / stages_per_block(layout.bits, config.tile);
  const bool grouped = gemm.groups.row_starts != nullptr;
  const int sharing = !grouped && runs_in_pairs(layout.bits, config.tile) && config.splits == 1 ? 2 : 1;
  return {swizzled_matrix_map(x, config.tile.tokens / sharing),
          word_array_map(device, gemm.tiles,
                         {piece_words, pieces * layout.k_blocks,
                          static_cast<unsigned>(gemm.groups.matrices * layout.channel_tiles)},
                         {piece_words, stage_pieces, panels}),
          static_cast<int>(stage_pieces),
          layout,
          {static_cast<int>(ceil_div(layout.channel_tiles, panels * sharing)),
           gemm.groups.token_tiles(input.tokens, config.tile.tokens), kBandTokens / config.tile.tokens,
           ceil_div(layout.k_blocks, warps_along_k(config.tile)), config.splits},
          sharing == 2,
          WgmmaMemory(config, layout),
          gemm.output,
          gemm.groups,
          config.company};
}

template <int kBits, Codes kCodes, WgmmaForm kForm, const auto& kTiles>
void launch_wgmma_as(const Queue& queue, const Gemm& gemm, const KernelConfig& config) {
  const WgmmaArguments arguments = wgmma_arguments(queue.device, gemm, config);
  const int tiles = arguments.scheduler.tiles();
  const int cluster = arguments.paired ? 2 : config.splits;
  const int resident = std::max(gpu_info(queue.device).multiprocessors * config.blocks_per_sm / cluster, 1);
  const dim3 blocks(cluster,
                    config.splits * warps_along_k(config.tile) > 1 ? tiles : std::min(tiles, resident));
  with_type(gemm.dtype, [&]<class T>() {
    with_tile<kTiles>(config.tile, [&]<int kChannels, int kTokens>() {
      if constexpr (has_wgmma_tile(kBits, {kChannels, kTokens})) {
        using Block = WgmmaBlock<T, kBits, kCodes, kChannels, kTokens, kForm>;
        launch<wgmma_kernel<Block>>(
            queue, {blocks, Block::kThreads, arguments.memory.bytes(), cluster, config.blocks_per_sm == 2},
            arguments);
      }
    });
  });
}

template <int kBits, Codes kCodes>
void launch_wgmma_for(const Queue& queue, const Gemm& gemm, const KernelConfig& config) {
  if (gemm.groups.row_starts != nullptr)
    return launch_wgmma_as<kBits, kCodes, WgmmaForm::grouped, kGroupedTiles>(queue, gemm, config);
  launch_wgmma_as<kBits, kCodes, WgmmaForm::plain, kWgmmaTiles>(queue, gemm, config);
}

template <int kBits>
void launch_wgmma(const Queue& queue, const Gemm& gemm, const KernelConfig& config) {
  if (gemm.layout.float_codes)
    return (kBits == 4 ? launch_e2m1_wgmma : launch_e4m3_wgmma)(queue, gemm, config);
  launch_wgmma_for<kBits, Codes::integers>(queue, gemm, config);
}

}  // namespace halfbyte::cuda
