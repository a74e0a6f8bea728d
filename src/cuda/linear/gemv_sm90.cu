// The product for a few tokens, where the time goes to reading weights and to the gaps between kernels.
//
// Each block owns whole strips of 16 channels, so its weights are one contiguous run and no sum crosses
// blocks. It keeps all activations in shared memory, and has three kinds of warp:
//   the loader streams tiles into a ring, and starts before the previous kernel has finished;
//   eight multipliers divide each strip along K, and pass their partial sums through a second ring;
//   the finisher adds those in a fixed order and runs the epilogue.
#include "cuda/common/epilogue.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/linear/stage_input.cuh"
#include "cuda/linear/unpack.cuh"
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tma.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kLoaderWarp = kConsumerWarps;
constexpr int kFinisherWarp = kConsumerWarps + 1;
constexpr int kThreads = (kConsumerWarps + 2) * kWarpThreads;
constexpr int kPairsPerTile = kTileChannels / 2;

struct Arguments {
  Product product;
  GemvMemory memory;
};

struct Barriers {
  RingBarriers<kMaxRingStages> tiles;
  RingBarriers<GemvMemory::kSumSlots> sums;
};

template <class T, int kBits>
class GemvBlock {
 public:
  __device__ GemvBlock(const Arguments& arguments, std::byte* shared, Barriers& barriers)
      : product_(arguments.product),
        layout_(arguments.product.layout),
        memory_(arguments.memory),
        shared_(shared),
        tiles_(barriers.tiles, memory_.stages),
        sums_(barriers.sums, GemvMemory::kSumSlots),
        first_strip_(blockIdx.x * layout_.channel_tiles / gridDim.x),
        end_strip_((blockIdx.x + 1) * layout_.channel_tiles / gridDim.x) {}

  __device__ void load() {
    const ptx::CachePolicy read_once = ptx::createpolicy_evict_first();
    const std::byte* from = product_.tiles + layout_.tile_offset(first_strip_, 0);
    for (int strip = first_strip_; strip < end_strip_; ++strip) {
      for (int first = 0; first < layout_.k_blocks; first += kStageTiles, tiles_.advance()) {
        const int bytes = min(kStageTiles, layout_.k_blocks - first) * layout_.tile_bytes();
        tiles_.wait_until_empty();
        tiles_.expect_bytes(bytes);
        ptx::cp_async_bulk(stage(), from, bytes, tiles_.full_barrier(), read_once);
        from += bytes;
      }
    }
  }

  __device__ void multiply(int warp) {
    stage_activations();
    with_unpacking<kBits>(layout_, [&]<Unpacking kUnpacking>() {
      for (int strip = first_strip_; strip < end_strip_; ++strip) multiply_strip<kUnpacking>(warp);
    });
  }

  __device__ void finish() {
    const Output& out = product_.output;
    for (int i = first_strip_ * kTileChannels + lane_index() * 4; i < end_strip_ * kTileChannels;
         i += kWarpThreads * 4) {
      ptx::prefetch_l2(out.affine + i);
    }
    const int pair = lane_index() % kPairsPerTile;
    ScaleAndBias affine(out, first_strip_ * kTileChannels + 2 * pair);
    ptx::griddepcontrol_wait();

    for (int strip = first_strip_; strip < end_strip_; ++strip, sums_.advance()) {
      const int channel = strip * kTileChannels + 2 * pair;
      const auto epilogue = linear_epilogue(affine, ElementAccess<T>{out}, out.ending);
      affine = ScaleAndBias(out, channel + kTileChannels);
      for (int first_token = 0; first_token < out.tokens; first_token += kWarpThreads / kPairsPerTile) {
        const Place at{first_token + lane_index() / kPairsPerTile, channel};
        const bool inside = at.token < out.tokens && channel < out.channels;
        typename decltype(epilogue)::Operands operands{};
        if (inside) operands = epilogue.fetch(at);
        sums_.wait_until_full();
        if (inside) epilogue.finish(at, total(at.token, pair), operands);
      }
      sums_.release();
    }
  }

 private:
  static constexpr int kTilesPerWarp = GemvMemory::tiles_per_warp(kBits);
  static constexpr int kStageTiles = kTilesPerWarp * kConsumerWarps;
  using Stager = InputStager<T, kConsumerWarps * kWarpThreads>;

  __device__ std::byte* stage() const { return shared_ + tiles_.stage() * memory_.stage_bytes; }

  __device__ T* activations(int token) const {
    return reinterpret_cast<T*>(shared_ + memory_.stages * memory_.stage_bytes + token * memory_.row_bytes);
  }

  __device__ float2& partial_sum(int warp, int token, int pair) const {
    const int tokens = product_.input.tokens;
    auto* slots = reinterpret_cast<float2*>(activations(tokens));
    return slots[((sums_.stage() * tokens + token) * kConsumerWarps + warp) * kPairsPerTile + pair];
  }

  __device__ float2 total(int token, int pair) const {
    float2 sum{};
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp) {
      const float2 part = partial_sum(warp, token, pair);
      sum = make_float2(sum.x + part.x, sum.y + part.y);
    }
    return sum;
  }

  __device__ void stage_activations() const {
    const Input& input = product_.input;
    const Stager stager(input);
    stager.prefetch();
    for (int token = 0; token < input.tokens; ++token)
      stager.clear_padding(activations(token), layout_.columns());
    Stager::synchronize();
    ptx::griddepcontrol_wait();

    for (int token = 0; token < input.tokens; ++token) {
      if (!input.plain()) {
        stager.stage(token, activations(token));
        continue;
      }
      const T* x = static_cast<const T*>(input.x) + token * input.stride;
      for (int i = threadIdx.x * 8; i < input.features; i += kConsumerWarps * kWarpThreads * 8) {
        ptx::cp_async(activations(token) + i, x + i, min(input.features - i, 8) * 2);
      }
    }
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
    Stager::synchronize();
  }

  /// Multiplies `kTiles` tiles that lie a warp count apart, each into its own accumulator.
  template <Unpacking kUnpacking, int kTiles>
  __device__ void multiply_tiles(float (&accumulators)[kTilesPerWarp][4], const std::byte* tile,
                                 const T* x) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        Fragments weights;
        HalfTile<T, kBits>(tile + i * kConsumerWarps * layout_.tile_bytes(), half, layout_)
            .template unpack<kUnpacking>(weights, layout_);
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
  __device__ void multiply_strip(int warp) {
    const int tokens = product_.input.tokens;
    // The tensor core's spare columns repeat the last token.
    const T* x = activations(min(lane_index() % 8, tokens - 1)) + lane_index() / 8 * 8;
    float accumulators[kTilesPerWarp][4] = {};
    for (int k_block = warp; k_block - warp < layout_.k_blocks; k_block += kStageTiles, tiles_.advance()) {
      tiles_.wait_until_full();
      const std::byte* tile = stage() + warp * layout_.tile_bytes();
      if (k_block + kStageTiles - kConsumerWarps < layout_.k_blocks) {
        multiply_tiles<kUnpacking, kTilesPerWarp>(accumulators, tile, x + k_block * kTileColumns);
      } else if (kTilesPerWarp > 1 && k_block < layout_.k_blocks) {
        multiply_tiles<kUnpacking, 1>(accumulators, tile, x + k_block * kTileColumns);
      }
      tiles_.release();
    }

    sums_.wait_until_empty();
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      float2 pair{};
#pragma unroll
      for (const auto& part : accumulators)
        pair = make_float2(pair.x + part[column], pair.y + part[column + 2]);
      const int token = lane_index() % 4 * 2 + column;
      if (token < tokens) partial_sum(warp, token, lane_index() / 4) = pair;
    }
    sums_.publish();
    sums_.advance();
  }

  const Product& product_;
  const TileLayout& layout_;
  const GemvMemory& memory_;
  std::byte* shared_;
  RingCursor tiles_;
  RingCursor sums_;
  int first_strip_;
  int end_strip_;
};

template <class T, int kBits>
__global__ void __launch_bounds__(kThreads, 2) gemv_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ Barriers barriers;
  const int warp = warp_index();
  ptx::griddepcontrol_launch_dependents();
  if (warp == kLoaderWarp) barriers.tiles.init(1, kConsumerWarps);
  if (warp == kFinisherWarp) barriers.sums.init(kConsumerWarps, 1);
  __syncthreads();

  GemvBlock<T, kBits> block(arguments, ptx::computed_once(shared), barriers);
  if (warp < kConsumerWarps) {
    block.multiply(warp);
  } else if (warp == kFinisherWarp) {
    block.finish();
  } else if (ptx::elect_one()) {
    block.load();
  }
}

}  // namespace

void gemv_product(const Queue& queue, const Product& product, const KernelConfig& config) {
  const Arguments arguments{product, GemvMemory(config, product.layout, product.input.tokens)};
  const int blocks = std::min(product.layout.channel_tiles, gpu_info(queue.device).multiprocessors);
  const Grid grid{dim3(blocks), kThreads, arguments.memory.bytes()};
  with_type(product.dtype, [&]<class T>() {
    with_bits(product.layout.bits,
              [&]<int kBits>() { launch<gemv_kernel<T, kBits>>(queue, grid, arguments); });
  });
}

}  // namespace halfbyte::cuda
