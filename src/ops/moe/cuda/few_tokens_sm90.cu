// The experts of a few tokens in two kernels, without a sort. Every warp chooses its token's experts for
// itself, and then streams its part of the columns of one panel: 16 channels of one expert's weights.
//
// In the first kernel, a block has neighbouring panels of one pair's gate and up projections. In the second,
// it has the same panel of the down projection for all of a token's experts, and adds them up. The first lets
// the second start only once the router has ended. So the second can route, and fetch weights, while the
// first runs.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "device/cuda/ptx/tma.cuh"
#include "ops/gemm/cuda/epilogue.cuh"
#include "ops/gemm/cuda/weight_only/stage_input.cuh"
#include "ops/gemm/cuda/weight_only/unpack.cuh"
#include "ops/moe/cuda/routing.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kGateUpWarps = kStagingThreads / kWarpThreads;
constexpr int kMostWarps = 16;

// The first kernel's rings leave room for the second's, which fill while it runs.
constexpr int kGateUpStages = 2;
constexpr int kDownStages = 4;

struct Arguments {
  Router router;
  Gemm gemm;
  int parts;  ///< Warps that share a panel, 1 or 2. With one token there would be too few to hide latencies.

  // As in CombineCall.
  FloatRows shared;
  const float* shared_logits;
  FloatRows residual;
  FloatRows y;

  HALFBYTE_HOST_DEVICE int part_tiles() const { return (gemm.layout.k_blocks + parts - 1) >> (parts - 1); }
  HALFBYTE_HOST_DEVICE int ring_bytes(int stages) const {
    return std::min(part_tiles(), stages * (gemm.layout.bits == 4 ? 2 : 1)) * gemm.layout.tile_bytes();
  }
  int shared_bytes(int warps, int stages, int rows) const {
    return warps * ring_bytes(stages) + rows * gemm.layout.columns() * 2;
  }

  // Of the calling warp.
  __device__ int part() const { return warp_index() & (parts - 1); }
  __device__ int team() const { return warp_index() >> (parts - 1); }

  __device__ ScaleAndBias affine(int matrix, int panel) const {
    return {gemm.output, panel * kTileChannels + lane_index() / 4 * 2,
            std::int64_t{matrix} * gemm.layout.channel_tiles * kTileChannels};
  }

  /// Called by the whole block. A team's first warp gets its sum.
  __device__ float2 add_parts(float2 own) const {
    __shared__ float2 others[kMostWarps / 2][kWarpThreads];
    if (parts == 1) return own;
    float2& other = others[team()][lane_index()];
    if (part() == 1) other = own;
    __syncthreads();
    return make_float2(own.x + other.x, own.y + other.y);
  }
};

/// One warp's part of a panel's product with one row. It has a ring of its own, and refills each stage
/// itself.
template <class T, int kBits, Codes kCodes, int kStages>
class PanelStream {
 public:
  /// Starts the first copies.
  __device__ PanelStream(const Arguments& arguments, int matrix, int panel, std::byte* rings,
                         ptx::Mbarrier* barriers)
      : layout_(arguments.gemm.layout),
        first_tile_(arguments.part() * arguments.part_tiles()),
        count_(min(arguments.part_tiles(), layout_.k_blocks - first_tile_)),
        tiles_(arguments.gemm.tiles +
               layout_.tile_offset(std::int64_t{matrix} * layout_.channel_tiles + panel, first_tile_)),
        ring_(rings + warp_index() * arguments.ring_bytes(kStages)),
        barriers_(barriers) {
    if (lane_index() < kStages) ptx::mbarrier_init(barriers + lane_index(), 1);
    ptx::fence_mbarrier_init();
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) request(stage);
  }

  __device__ int first_column() const { return first_tile_ * kTileColumns; }
  __device__ int end_column() const { return (first_tile_ + count_) * kTileColumns; }

  /// Lanes 4g to 4g + 3 get channels 2g and 2g + 1. `x` is in shared memory, and padded with zeros.
  __device__ float2 multiply(const T* x) const {
    float sums[2 * kStageTiles][4] = {};
    const TileAddress<kBits> address(ring_, layout_);
    x += first_column() + lane_index() / 8 * 8;
    with_unpacking<kBits, kCodes>(layout_, [&]<Unpacking kUnpacking>() {
#pragma unroll 1
      for (int turn = 0; turn * kStageTiles < count_; ++turn, x += kStageTiles * kTileColumns) {
        ptx::mbarrier_wait(barriers_ + turn % kStages, turn / kStages % 2);
        const int offset = turn % kStages * kStageTiles * layout_.tile_bytes();
        if ((turn + 1) * kStageTiles <= count_) {
          multiply_tiles<kUnpacking, kStageTiles>(sums, address, offset, x);
        } else if constexpr (kStageTiles > 1) {
          multiply_tiles<kUnpacking, 1>(sums, address, offset, x);
        }
        request(turn + kStages);
      }
    });
    float2 total{};
#pragma unroll
    for (const auto& part : sums) total = make_float2(total.x + part[0], total.y + part[2]);
    return total;
  }

 private:
  static constexpr int kStageTiles = kBits == 4 ? 2 : 1;

  __device__ void request(int turn) const {
    const int bytes = min(count_ - turn * kStageTiles, kStageTiles) * layout_.tile_bytes();
    __syncwarp();
    if (bytes > 0 && ptx::elect_one()) {
      const int stage_bytes = kStageTiles * layout_.tile_bytes();
      ptx::mbarrier_arrive_expect_tx(barriers_ + turn % kStages, bytes);
      ptx::cp_async_bulk(ring_ + turn % kStages * stage_bytes, tiles_ + turn * stage_bytes, bytes,
                         barriers_ + turn % kStages, ptx::createpolicy_evict_first());
    }
    __syncwarp();
  }

  /// Each half tile has its own accumulator, as one chain of products would be the slowest part.
  template <Unpacking kUnpacking, int kTiles>
  __device__ void multiply_tiles(float (&sums)[2 * kStageTiles][4], const TileAddress<kBits>& address,
                                 int offset, const T* x) const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      Fragments weights;
      HalfTile<T, kBits, kUnpacking>(address, offset + i / 2 * layout_.tile_bytes(), i % 2, layout_)
          .unpack(weights, layout_);
#pragma unroll
      for (int step = 0; step < kHalfTileSteps; step += 2) {
        std::uint32_t b[4];
        ptx::ldmatrix_x4(b, x + (i * kHalfTileSteps + step) * kStepColumns);
        ptx::mma_m16n8k16<T>(sums[i], weights[step], b[0], b[1]);
        ptx::mma_m16n8k16<T>(sums[i], weights[step + 1], b[2], b[3]);
      }
    }
  }

  const TileLayout& layout_;
  int first_tile_;
  int count_;
  const std::byte* tiles_;
  std::byte* ring_;
  ptx::Mbarrier* barriers_;
};

/// The grid is (pairs, runs of panels), so that pairs with the same expert read it at the same time.
template <class T, int kBits, Codes kCodes>
__global__ void __launch_bounds__(kStagingThreads, 4)
    gate_up_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ ptx::Mbarrier barriers[kGateUpWarps][kGateUpStages];
  const Gemm& gemm = arguments.gemm;
  const int token = blockIdx.x / arguments.router.config.top_k;
  const int slot = blockIdx.x % arguments.router.config.top_k;
  const int wanted = (blockIdx.y * kGateUpWarps >> (arguments.parts - 1)) + arguments.team();
  const int panel = min(wanted, gemm.layout.channel_tiles - 1);
  auto* x = reinterpret_cast<T*>(shared + kGateUpWarps * arguments.ring_bytes(kGateUpStages));
  clear_padding(gemm.input, x, gemm.layout.columns());
  for (int i = threadIdx.x * 32; gemm.input.norm_weight != nullptr && i < gemm.input.features;
       i += kStagingThreads * 32)
    ptx::prefetch_l2(gemm.input.norm_weight + i);
  ptx::griddepcontrol_wait();

  const int matrix = __shfl_sync(kAllLanes, arguments.router.route(token).place, slot);
  if (matrix < 0) return;
  const PanelStream<T, kBits, kCodes, kGateUpStages> stream(arguments, matrix, panel, shared,
                                                            barriers[warp_index()]);
  if (gemm.input.norm_weight != nullptr) {
    InputStager<T, true, 2>(gemm.input).stage(token, x);
  } else {
    InputStager<T, false, 2>(gemm.input).stage(token, x);
  }
  synchronize_staging();
  ptx::griddepcontrol_launch_dependents();  // Its reads would have delayed those above.
  const ScaleAndBias affine = arguments.affine(matrix, panel);
  const float2 pair = affine.apply(arguments.add_parts(stream.multiply(x)));
  const int channel = wanted * kTileChannels + lane_index() / 4 * 2;
  if (arguments.part() == 0 && lane_index() % 4 == 0 && channel < gemm.output.channels)
    WordAccess<T>(gemm.output, {static_cast<int>(blockIdx.x), channel})
        .write_product(0, gated(gemm.output.gating, pair.x, pair.y));
}

/// The grid is (tokens, panels), with a team of warps for each slot.
template <class T, int kBits, Codes kCodes>
__global__ void __launch_bounds__(kMostWarps* kWarpThreads, 2)
    down_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ ptx::Mbarrier barriers[kMostWarps][kDownStages];
  __shared__ float2 products[kMostWarps][kTileChannels / 2];
  const Gemm& gemm = arguments.gemm;
  const int slot = arguments.team();
  const int slots = arguments.router.config.top_k;
  const int token = blockIdx.x;
  ptx::griddepcontrol_launch_dependents();
  const RoutedPair routed = arguments.router.route(token);
  const int matrix = __shfl_sync(kAllLanes, routed.place, slot);
  const float weight = __shfl_sync(kAllLanes, routed.weight, slot);

  // Like the logits, these were finished before the first kernel let this one start.
  const int column = blockIdx.y * kTileChannels + threadIdx.x;
  const bool writes = threadIdx.x < kTileChannels && column < arguments.y.width;
  float shared_part = 0;
  float residual = 0;
  if (writes && arguments.shared) {
    const float gate = arguments.shared_logits != nullptr ? sigmoid(arguments.shared_logits[token]) : 1;
    shared_part = gate * float(*arguments.shared.vector<T>(token, column));
  }
  if (writes && arguments.residual) residual = float(*arguments.residual.vector<T>(token, column));

  const ScaleAndBias affine = arguments.affine(max(matrix, 0), blockIdx.y);
  float2 product{};
  if (matrix >= 0) {
    const PanelStream<T, kBits, kCodes, kDownStages> stream(arguments, matrix, blockIdx.y, shared,
                                                            barriers[warp_index()]);
    T* x = reinterpret_cast<T*>(shared + slots * arguments.parts * arguments.ring_bytes(kDownStages)) +
           slot * gemm.layout.columns();
    const T* inner = static_cast<const T*>(gemm.input.x) + (token * slots + slot) * gemm.input.stride;
    ptx::griddepcontrol_wait();
    for (int i = stream.first_column() + lane_index() * 8; i < stream.end_column(); i += kWarpThreads * 8) {
      const int bytes = 2 * max(min(gemm.input.features - i, 8), 0);
      ptx::cp_async(x + i, bytes > 0 ? inner + i : inner, bytes);
    }
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
    __syncwarp();
    product = stream.multiply(x);
  }
  ptx::griddepcontrol_wait();
  product = affine.apply(arguments.add_parts(product));
  if (arguments.part() == 0 && lane_index() % 4 == 0)
    products[slot][lane_index() / 4] =
        matrix >= 0 ? make_float2(product.x * weight, product.y * weight) : float2{};
  __syncthreads();
  if (!writes) return;
  float sum = 0;
  for (int i = 0; i < slots; ++i) sum += reinterpret_cast<const float*>(products[i])[threadIdx.x];
  *arguments.y.vector<T>(token, column) = T(sum + shared_part + residual);
}

/// Calls `function.operator()<T, kBits, kCodes>()`.
template <class Function>
void with_format(const Gemm& gemm, Function function) {
  with_type(gemm.dtype, [&]<class T>() {
    with_bits(gemm.layout.bits, [&]<int kBits>() {
      if constexpr (kBits < 16) {
        if (gemm.layout.float_codes) return function.template operator()<T, kBits, Codes::floats>();
      }
      function.template operator()<T, kBits, Codes::integers>();
    });
  });
}

}  // namespace

bool run_few_tokens(const DispatchCall& dispatch, const ops::LayerCall& gate_up, const ops::LayerCall& down,
                    const CombineCall& combine) {
  constexpr int kMostTokens = 8;
  const auto tokens = static_cast<int>(dispatch.x.shape[0]);
  const int slots = dispatch.config.top_k;
  // Where pairs share experts, the same weights would be unpacked again and again.
  if (tokens > kMostTokens || (tokens > 1 && 2 * tokens * slots > dispatch.config.experts) ||
      slots > kMostWarps)
    return false;
  const int parts = tokens <= 2 ? 2 : 1;
  const Arguments first{Router(dispatch), gemm_of(*gate_up.layer, gate_up.call), parts};
  const Arguments second{Router(dispatch),
                         gemm_of(*down.layer, down.call),
                         std::min(parts, kMostWarps / slots),
                         FloatRows(combine.shared),
                         static_cast<const float*>(combine.shared_logits.data),
                         FloatRows(combine.residual),
                         FloatRows(combine.y)};
  const Grid first_grid{dim3(tokens * slots, ceil_div(first.gemm.layout.channel_tiles * parts, kGateUpWarps)),
                        kStagingThreads, first.shared_bytes(kGateUpWarps, kGateUpStages, 1)};
  const int warps = slots * second.parts;
  const Grid second_grid{dim3(tokens, second.gemm.layout.channel_tiles), warps * kWarpThreads,
                         second.shared_bytes(warps, kDownStages, slots)};
  constexpr int kMostBlocks = 65535;
  if (std::max(first_grid.shared_bytes, second_grid.shared_bytes) > hopper_shared_bytes(1) - 4096 ||
      std::max(first_grid.blocks.y, second_grid.blocks.y) > kMostBlocks) {
    return false;
  }

  const Queue queue{dispatch.x.device, dispatch.stream};
  with_format(first.gemm, [&]<class T, int kBits, Codes kCodes>() {
    launch<gate_up_kernel<T, kBits, kCodes>>(queue, first_grid, first);
  });
  with_format(second.gemm, [&]<class T, int kBits, Codes kCodes>() {
    launch<down_kernel<T, kBits, kCodes>>(queue, second_grid, second);
  });
  return true;
}

}  // namespace halfbyte::cuda
