// The GEMM for a few tokens, where the time goes to reading weights and to the gaps between kernels.
//
// Each block owns whole panels of 16 channels, so its weights are one contiguous run and no sum crosses
// blocks. It keeps all activations in shared memory, and has three kinds of warp:
//   the loader streams tiles into a ring, and starts before the previous kernel has finished;
//   eight multipliers divide each panel along K, and pass their partial sums through a second ring;
//   the finisher adds those in a fixed order and runs the epilogue.
//
// A block with a multiprocessor to itself may start behind several short kernels, and has room for the
// weights of ten microseconds. Asked for at once, they would queue ahead of those kernels' loads. So it paces
// them.
//
// In a grouped GEMM each row is a GEMM of its own, whose weights are known only once the previous kernel has
// finished.
#pragma once

#include "device/cuda/ptx/clock.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "device/cuda/ptx/tma.cuh"
#include "device/cuda/ring.cuh"
#include "ops/gemm/cuda/epilogue.cuh"
#include "ops/gemm/cuda/weight_only/stage_input.cuh"
#include "ops/gemm/cuda/weight_only/unpack.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kLoaderWarp = kConsumerWarps;
constexpr int kFinisherWarp = kConsumerWarps + 1;
constexpr int kThreads = (kConsumerWarps + 2) * kWarpThreads;
constexpr int kPairsPerTile = kTileChannels / 2;
constexpr int kPieceBytes = 4096;
constexpr int kSlotPairs = GemvMemory::kSlotBytes / sizeof(float2);
static_assert(GemvMemory::kMaxTokens * kPairsPerTile == kWarpThreads,
              "Each lane of the finisher has one pair");

struct Arguments {
  GemvMemory memory;
  int piece_cycles;  ///< Between two paced copies, or 0.
  std::array<Gemm, kMaxJointGemms> gemms;
};

struct Barriers {
  RingBarriers<kMaxRingStages> tiles;
  RingBarriers<GemvMemory::kSumSlots> sums;
  ptx::Mbarrier started;
};

template <class T, int kBits, Codes kCodes>
class GemvBlock {
 public:
  __device__ GemvBlock(const Arguments& arguments, const Gemm& gemm, std::byte* shared, Barriers& barriers)
      : gemm_(gemm),
        layout_(arguments.gemms[0].layout),
        memory_(arguments.memory),
        shared_(shared),
        tiles_(barriers.tiles, memory_.stages),
        sums_(barriers.sums, GemvMemory::kSumSlots),
        first_panel_(blockIdx.x * layout_.channel_tiles / gridDim.x),
        end_panel_((blockIdx.x + 1) * layout_.channel_tiles / gridDim.x) {}

  /// Pacing ends with the previous kernel, when `started` completes.
  __device__ void load(int piece_cycles, ptx::Mbarrier* started) {
    const ptx::CachePolicy read_once = ptx::createpolicy_evict_first();
    const std::byte* from = gemm_.tiles + layout_.tile_offset(first_panel_, 0);
    bool paced = piece_cycles > 0;
    std::uint32_t due = ptx::clock();
    for (int panel = first_panel_; panel < end_panel_; ++panel) {
      for (int first = 0; first < layout_.k_blocks; first += kStageTiles, tiles_.advance()) {
        const int bytes = min(kStageTiles, layout_.k_blocks - first) * layout_.tile_bytes();
        tiles_.wait_until_empty();
        tiles_.expect_bytes(bytes);
        for (int done = 0; done < bytes;) {
          const int piece = paced ? min(kPieceBytes, bytes - done) : bytes - done;
          ptx::cp_async_bulk(stage() + done, from + done, piece, tiles_.full_barrier(), read_once);
          done += piece;
          due += piece_cycles;
          paced = paced && is_pending_until(due, started);
        }
        from += bytes;
      }
    }
  }

  __device__ void multiply(int warp) {
    const int tokens = gemm_.input.tokens;
    const TileAddress<kBits> address(shared_ + warp * layout_.tile_bytes(), layout_);
    // The tensor core's spare columns repeat the last token.
    const T* x = ptx::computed_once_per_lane(activations(min(lane_index() % 8, tokens - 1)) +
                                             lane_index() / 8 * 8 + warp * kTileColumns);
    const int first_token = lane_index() % 4 * 2;
    float2* first_sum = ptx::computed_once_per_lane(partial_sum(warp, first_token, lane_index() / 4));
    stage_activations();

    with_unpacking<kBits, kCodes>(layout_, [&]<Unpacking kUnpacking>() {
      for (int panel = first_panel_; panel < end_panel_; ++panel, sums_.advance()) {
        const float4 sums = multiply_panel<kUnpacking>(address, x, warp);
        sums_.wait_until_empty();
        float2* sum = first_sum + sums_.stage() * kSlotPairs;
        if (first_token < tokens) sum[0] = make_float2(sums.x, sums.z);
        if (first_token + 1 < tokens) sum[kConsumerWarps * kPairsPerTile] = make_float2(sums.y, sums.w);
        sums_.publish_as_thread();
      }
    });
  }

  __device__ void finish(ptx::Mbarrier* started) {
    const Output& out = gemm_.output;
    for (int i = first_panel_ * kTileChannels + lane_index() * 4; i < end_panel_ * kTileChannels;
         i += kWarpThreads * 4) {
      ptx::prefetch_l2(out.affine + i);
    }
    const int pair = lane_index() % kPairsPerTile;
    ScaleAndBias affine(out, first_panel_ * kTileChannels + 2 * pair);
    ptx::griddepcontrol_wait();
    if (lane_index() == 0) ptx::mbarrier_arrive(started);
    const int token = lane_index() / kPairsPerTile;
    const float row_scale = out.row_scales != nullptr && token < out.tokens ? out.row_scales[token] : 1;

    for (int panel = first_panel_; panel < end_panel_; ++panel, sums_.advance()) {
      const int channel = panel * kTileChannels + 2 * pair;
      const PairEpilogue<ElementAccess<T>> epilogue{{out, {token, channel}}, affine, out.combine, out.gating};
      affine = ScaleAndBias(out, channel + kTileChannels);
      const bool inside = token < out.tokens && channel < out.channels;
      const float2 operand = inside ? epilogue.fetch(0) : float2{};
      sums_.wait_until_full();
      if (inside) epilogue.store(0, epilogue.compute(total(token, pair, row_scale), operand));
      sums_.release_as_thread();
    }
  }

 private:
  static constexpr int kTilesPerWarp = GemvMemory::tiles_per_warp(kBits);
  static constexpr int kStageTiles = kTilesPerWarp * kConsumerWarps;

  static __device__ bool is_pending_until(std::uint32_t cycle, ptx::Mbarrier* barrier) {
    while (!ptx::mbarrier_test_wait(barrier, 0)) {
      if (static_cast<int>(ptx::clock() - cycle) >= 0) return true;
    }
    return false;
  }

  __device__ std::byte* stage() const { return shared_ + tiles_.stage() * memory_.stage_bytes; }

  __device__ T* activations(int token) const {
    return reinterpret_cast<T*>(shared_ + memory_.stages * memory_.stage_bytes + token * memory_.row_bytes);
  }

  /// In the first slot.
  __device__ float2* partial_sum(int warp, int token, int pair) const {
    return reinterpret_cast<float2*>(activations(gemm_.input.tokens)) +
           (token * kConsumerWarps + warp) * kPairsPerTile + pair;
  }

  __device__ float2 total(int token, int pair, float scale) const {
    float2 sum{};
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp) {
      const float2 part = partial_sum(warp, token, pair)[sums_.stage() * kSlotPairs];
      sum = make_float2(sum.x + part.x, sum.y + part.y);
    }
    return make_float2(sum.x * scale, sum.y * scale);
  }

  __device__ void stage_activations() const {
    static_assert(kStagingThreads == kConsumerWarps * kWarpThreads);
    const Input& input = gemm_.input;
    for (int token = 0; token < input.tokens; ++token)
      clear_padding(input, activations(token), layout_.columns());
    synchronize_staging();
    if (input.norm_weight != nullptr) {
      transform_activations<true>();
    } else if (!input.plain() || input.features % 8 != 0) {
      transform_activations<false>();
    } else {
      copy_activations();
    }
    synchronize_staging();
  }

  template <bool kNormed>
  __device__ void transform_activations() const {
    InputStager<T, kNormed, kNormed ? 3 : 7> stager(gemm_.input);
    ptx::griddepcontrol_wait();
#pragma unroll 1
    for (int token = 0; token < gemm_.input.tokens; ++token) stager.stage(token, activations(token));
  }

  __device__ void copy_activations() const {
    const Input& input = gemm_.input;
    ptx::griddepcontrol_wait();
#pragma unroll 1
    for (int token = 0; token < input.tokens; ++token) {
      const T* x = static_cast<const T*>(input.x) + token * input.stride;
#pragma unroll 1
      for (int i = threadIdx.x * 8; i < input.features; i += kStagingThreads * 8)
        ptx::cp_async(activations(token) + i, x + i);
    }
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
  }

  /// Multiplies `kTiles` tiles that lie a warp count apart, each into its own accumulator.
  template <Unpacking kUnpacking, int kTiles>
  __device__ void multiply_tiles(float (&accumulators)[kTilesPerWarp][4], const TileAddress<kBits>& address,
                                 const T* x) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        Fragments weights;
        const int offset = tiles_.stage() * memory_.stage_bytes + i * memory_.round_bytes;
        HalfTile<T, kBits, kUnpacking>(address, offset, half, layout_).unpack(weights, layout_);
#pragma unroll
        for (int step = 0; step < kHalfTileSteps; step += 2) {
          std::uint32_t b[4];
          ptx::ldmatrix_x4(
              b, x + i * kConsumerWarps * kTileColumns + (half * kHalfTileSteps + step) * kStepColumns);
          ptx::mma_m16n8k16<T>(accumulators[i], weights[step], b[0], b[1]);
          ptx::mma_m16n8k16<T>(accumulators[i], weights[step + 1], b[2], b[3]);
        }
      }
    }
  }

  template <Unpacking kUnpacking>
  __device__ float4 multiply_panel(const TileAddress<kBits>& address, const T* x, int warp) {
    float accumulators[kTilesPerWarp][4] = {};
    for (int remaining = layout_.k_blocks; remaining > 0;
         remaining -= kStageTiles, x += kStageTiles * kTileColumns) {
      tiles_.wait_until_full();
      if (warp + kStageTiles - kConsumerWarps < remaining) {
        multiply_tiles<kUnpacking, kTilesPerWarp>(accumulators, address, x);
      } else if (kTilesPerWarp > 1 && warp < remaining) {
        multiply_tiles<kUnpacking, 1>(accumulators, address, x);
      }
      tiles_.release();
      tiles_.advance();
    }
    float* sums = accumulators[0];
#pragma unroll
    for (int i = 4; i < kTilesPerWarp * 4; ++i) sums[i % 4] += accumulators[i / 4][i % 4];
    return make_float4(sums[0], sums[1], sums[2], sums[3]);
  }

  const Gemm& gemm_;
  const TileLayout& layout_;
  const GemvMemory& memory_;
  std::byte* shared_;
  RingCursor tiles_;
  RingCursor sums_;
  int first_panel_;
  int end_panel_;
};

/// The matrix that takes a row, or a number out of range. Called by a whole warp.
__device__ inline int matrix_of_row(const RowGroups& groups, int row) {
  constexpr int kBatch = 8;
  int begun = 0;
  for (int first = 0; first <= groups.matrices; first += kBatch * kWarpThreads) {
    int starts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * kWarpThreads + lane_index();
      starts[i] = index <= groups.matrices ? groups.row_starts[index] : row + 1;
    }
#pragma unroll
    for (const int start : starts) begun += __popc(__ballot_sync(kAllLanes, start <= row));
  }
  return begun - 1;
}

template <class T>
__device__ __forceinline__ Gemm gemm_of_row(Gemm gemm, int row, int matrix) {
  Output& out = gemm.output;
  const std::int64_t element_bytes = out.float32 ? sizeof(float) : sizeof(T);
  gemm.input.x = static_cast<const T*>(gemm.input.x) + row * gemm.input.stride;
  gemm.input.tokens = out.tokens = 1;
  gemm.tiles += matrix * gemm.layout.bytes();
  out.affine += std::int64_t{matrix} * gemm.layout.channel_tiles * kTileChannels;
  out.y = static_cast<std::byte*>(out.y) + row * out.y_stride * element_bytes;
  out.operand = static_cast<const std::byte*>(out.operand) + row * out.operand_stride * element_bytes;
  if (out.row_scales != nullptr) out.row_scales += row;
  return gemm;
}

/// The grid is (blocks of a GEMM, GEMMs or the rows of a grouped one).
template <class T, int kBits, Codes kCodes, bool kGrouped>
__global__ void __launch_bounds__(kThreads, 2) gemv_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ Barriers barriers;
  const int warp = warp_index();
  if constexpr (!kGrouped) ptx::griddepcontrol_launch_dependents();
  if (warp == kLoaderWarp) barriers.tiles.init(1, kConsumerWarps);
  if (warp == kFinisherWarp) barriers.sums.init(kConsumerWarps * kWarpThreads, kWarpThreads);
  if (threadIdx.x == 0) ptx::mbarrier_init(&barriers.started, 1);
  __syncthreads();

  const Gemm& whole = arguments.gemms[kGrouped ? 0 : blockIdx.y];
  Gemm own;
  if constexpr (kGrouped) {
    ptx::griddepcontrol_wait();
    ptx::griddepcontrol_launch_dependents();  // Not earlier: see `GemmCall::settled_row_starts`.
    const int matrix = matrix_of_row(whole.groups, blockIdx.y);
    if (matrix < 0 || matrix >= whole.groups.matrices) return;
    own = gemm_of_row<T>(whole, blockIdx.y, matrix);
  }
  GemvBlock<T, kBits, kCodes> block(arguments, kGrouped ? own : whole, ptx::computed_once(shared),
                                    *ptx::computed_once(&barriers));
  if (warp < kConsumerWarps) {
    block.multiply(warp);
  } else if (warp == kFinisherWarp) {
    block.finish(&barriers.started);
  } else if (ptx::elect_one()) {
    block.load(arguments.piece_cycles, &barriers.started);
  }
}

template <int kBits, Codes kCodes>
void launch_gemv_for(const Queue& queue, std::span<const Gemm> gemms, const KernelConfig& config) {
  const GpuInfo& gpu = gpu_info(queue.device);
  // An H100's memory gives each multiprocessor a piece in about 320 cycles.
  const auto piece_cycles = static_cast<int>(320 * 3.35e12 / gpu.memory_bytes_per_second);
  const Gemm& gemm = gemms.front();
  const bool grouped = gemm.groups.row_starts != nullptr;
  Arguments arguments{GemvMemory(config, gemm.layout, grouped ? 1 : gemm.input.tokens),
                      config.blocks_per_sm == 1 && !grouped ? piece_cycles : 0};
  std::ranges::copy(gemms, arguments.gemms.begin());
  const int count = grouped ? gemm.input.tokens : static_cast<int>(gemms.size());
  const int blocks = std::clamp(gpu.multiprocessors / count, 1, gemm.layout.channel_tiles);
  const Grid grid{dim3(blocks, count), kThreads, arguments.memory.bytes(), 1, config.blocks_per_sm == 2};
  with_type(gemm.dtype, [&]<class T>() {
    if (grouped) return launch<gemv_kernel<T, kBits, kCodes, true>>(queue, grid, arguments);
    launch<gemv_kernel<T, kBits, kCodes, false>>(queue, grid, arguments);
  });
}

}  // namespace
}  // namespace halfbyte::cuda
