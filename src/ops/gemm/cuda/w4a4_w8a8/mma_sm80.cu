// The GEMM on cards without wgmma. A block computes one tile through a pipeline of cp.async stages, each
// 64 bytes of K, and then runs the same pipeline over the low-rank branch.
//
// 4-bit operands go straight to the tensor cores: one instruction is one group, and its exact sum is scaled
// into a float32 accumulator.
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/gemm/cuda/w4a4_w8a8/epilogue.cuh"

namespace halfbyte::cuda::act_quant {
namespace {

constexpr int kStages = 3;  ///< As many as fit the 99 KiB of the smallest cards.
constexpr int kRowVectors = 4;
constexpr int kRowBytes = 16 * kRowVectors;
constexpr int kSteps = 2;

struct Stage {
  uint4 tokens[kTileTokens * kRowVectors];
  uint4 channels[kTileChannels * kRowVectors];
  uint4 scales[kSteps][kTileChannels / 8];
};

struct Shared {
  union {
    Stage stages[kStages];
    StageMemory epilogue;
  };
  TileConstants constants;
};

/// Keeps ldmatrix free of bank conflicts. It repeats every eight rows.
__device__ inline int swizzled(int row, int vector) { return row * kRowVectors + (vector ^ row / 2 % 4); }

template <int kRows>
__device__ void load_rows(uint4* to, const Operand& operand, int first_row, int index) {
  const int vector = threadIdx.x % kRowVectors;
  const int offset = index * kRowBytes + 16 * vector;
#pragma unroll
  for (int first = 0; first < kRows; first += kTileThreads / kRowVectors) {
    const int row = first + threadIdx.x / kRowVectors;
    const int bytes = first_row + row < operand.rows ? max(min(operand.bytes - offset, 16), 0) : 0;
    const std::int64_t from = bytes > 0 ? (first_row + row) * operand.stride + offset : 0;
    ptx::cp_async(to + swizzled(row - first, vector) + first * kRowVectors,
                  static_cast<const std::byte*>(operand.data) + from, bytes);
  }
}

/// Calls `function(octet, a, b0, b1)` with a warp's fragments of one step, for each eight rows of weights.
template <class Function>
__device__ void for_each_octet(const Stage& stage, int step, Function function) {
  const int lane = lane_index();
  std::uint32_t a[4];
  ptx::ldmatrix_x4(a, stage.tokens + swizzled(threadIdx.x / kWarpThreads * kFragmentRows + lane % 16,
                                              2 * step + lane / 16));
  const uint4* rows = stage.channels + swizzled(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
#pragma unroll
  for (int octet = 0; octet < kTileChannels / 8; octet += 2) {
    std::uint32_t b[4];
    ptx::ldmatrix_x4(b, rows + 8 * octet * kRowVectors);
    function(octet, a, b[0], b[1]);
    function(octet + 1, a, b[2], b[3]);
  }
}

template <class T>
class MmaBlock {
 public:
  __device__ MmaBlock(const Gemm& gemm, Shared& shared)
      : gemm_(gemm),
        tile_(
            gemm.tiling.tile(blockIdx.x % gemm.tiling.token_tiles(), blockIdx.x / gemm.tiling.token_tiles())),
        shared_(shared),
        at_(Position::of(tile_.first_token + threadIdx.x / kWarpThreads * kFragmentRows, tile_.end_token,
                         tile_.first_channel)) {}

  __device__ void run() const {
    shared_.constants.fill(gemm_, tile_, threadIdx.x, kTileThreads);  // The pipeline waits for it.
    float accumulators[kTileAccumulators] = {};
    if (gemm_.kind == OperandKind::wide) add_wide<false>(accumulators, gemm_.activations, gemm_.weights);
    if (gemm_.kind == OperandKind::int8) multiply_int8(accumulators);
    if (gemm_.kind == OperandKind::int4) add_groups<false>(accumulators);
    if (gemm_.kind == OperandKind::uint4) add_groups<true>(accumulators);
    scale_accumulators(accumulators, shared_.constants);
    if (gemm_.live_ranks != 0) add_wide<true>(accumulators, gemm_.low_rank, gemm_.up);

    shared_.epilogue.fill<T>(gemm_, tile_, threadIdx.x, kTileThreads);
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
    __syncthreads();
    apply_residual_gate(accumulators, gemm_.finish, shared_.epilogue);
    HeldOutput<T> held;
    Finisher<T>(gemm_, tile_, shared_.epilogue).run(accumulators, held);
    held.store();
    __syncthreads();
    shared_.epilogue.drain(gemm_.finish, tile_, threadIdx.x, kTileThreads);
  }

 private:
  /// Calls `multiply(stage, step, index)`, where `index` counts the steps of all stages. It leaves shared
  /// memory free.
  template <bool kScaled, class Multiply>
  __device__ void pipeline(const Operand& tokens, const Operand& channels, Multiply multiply) const {
    const int count = ceil_div(tokens.bytes, kRowBytes);
#pragma unroll 1
    for (int index = 1 - kStages; index < count; ++index) {
      ptx::cp_async_wait_group<kStages - 2>();
      __syncthreads();  // This stage is complete, and the one before it is free.
      if (const int next = index + kStages - 1; next < count) {
        Stage& stage = shared_.stages[next % kStages];
        load_rows<kTileTokens>(stage.tokens, tokens, tile_.first_token, next);
        load_rows<kTileChannels>(stage.channels, channels, tile_.first_channel, next);
        if (kScaled && threadIdx.x < kSteps * kWarpThreads) {
          const int step = threadIdx.x / kWarpThreads;
          const std::int64_t first = std::int64_t{kSteps * next + step} * gemm_.layout.channels();
          ptx::cp_async(&stage.scales[step][lane_index()],
                        gemm_.weight_scales + first + tile_.first_channel + 8 * lane_index());
        }
      }
      ptx::cp_async_commit_group();
#pragma unroll 1
      for (int step = 0; index >= 0 && step < kSteps; ++step)
        multiply(shared_.stages[index % kStages], step, kSteps * index + step);
    }
    __syncthreads();
  }

  template <bool kRanks>
  __device__ void add_wide(float (&accumulators)[kTileAccumulators], const Operand& tokens,
                           const Operand& channels) const {
    pipeline<false>(tokens, channels, [&](const Stage& stage, int step, int index) {
      if (kRanks && (gemm_.live_ranks >> index & 1) == 0) return;
      for_each_octet(stage, step, [&](int octet, const auto& a, std::uint32_t b0, std::uint32_t b1) {
        ptx::mma_m16n8k16<T>(accumulators + 4 * octet, a, b0, b1);
      });
    });
  }

  __device__ void multiply_int8(float (&result)[kTileAccumulators]) const {
    int accumulators[kTileAccumulators] = {};
    pipeline<false>(gemm_.activations, gemm_.weights, [&](const Stage& stage, int step, int) {
      for_each_octet(stage, step, [&](int octet, const auto& a, std::uint32_t b0, std::uint32_t b1) {
        ptx::mma_m16n8k32(accumulators + 4 * octet, a, b0, b1);
      });
    });
    integers_to_floats(accumulators, gemm_, tile_, result);
  }

  template <bool kUnsigned>
  __device__ void add_groups(float (&accumulators)[kTileAccumulators]) const {
    // A sum that starts at these bits is also a float: itself plus this much. That saves a slow conversion.
    constexpr float kBias = 0x1.8p23F;
    constexpr int kBiasBits = 0x4B400000;
    const int groups = gemm_.activations.bytes / (kRowBytes / kSteps);
    pipeline<true>(gemm_.activations, gemm_.weights, [&](const Stage& stage, int step, int group) {
      if (group >= groups) return;
      float row_scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        row_scales[half] = gemm_.activation_scales[std::int64_t{at_.nearest_row(half)} * groups + group];
      }
      for_each_octet(stage, step, [&](int octet, const auto& a, std::uint32_t b0, std::uint32_t b1) {
        int exact[4] = {kBiasBits, kBiasBits, kBiasBits, kBiasBits};
        ptx::mma_m16n8k64<kUnsigned>(exact, a, b0, b1);
        const auto* pairs =
            reinterpret_cast<const std::uint32_t*>(stage.scales[step] + octet / 4 * 4 + lane_index() % 4);
        const float2 scales = unpack_pair<half>(pairs[octet % 4]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float scale = i % 2 == 0 ? scales.x : scales.y;
          const float scaled = fmaf(__uint_as_float(exact[i]), scale, -kBias * scale);
          accumulators[4 * octet + i] = fmaf(scaled, row_scales[i / 2], accumulators[4 * octet + i]);
        }
      });
    });
  }

  const Gemm& gemm_;
  Tile tile_;
  Shared& shared_;
  Position at_;
};

template <class T>
__global__ void __launch_bounds__(kTileThreads, 1) mma_kernel(const __grid_constant__ Gemm gemm) {
  extern __shared__ __align__(128) std::byte shared[];
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  MmaBlock<T>(gemm, *reinterpret_cast<Shared*>(shared)).run();
}

}  // namespace

void launch_mma(const Queue& queue, const Gemm& gemm, DType dtype) {
  const Grid grid{dim3(gemm.tiling.token_tiles() * gemm.tiling.channel_tiles()), kTileThreads,
                  sizeof(Shared)};
  with_type(dtype, [&]<class T>() { launch<mma_kernel<T>>(queue, grid, gemm); });
}

}  // namespace halfbyte::cuda::act_quant
