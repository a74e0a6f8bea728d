// The delta rule in chunks of 16 tokens on tensor cores, for RWKV-7 and Gated DeltaNet.
//
// Within a chunk, what each token adds to the state depends on what the earlier ones added, through a
// triangular system. Its inverse and the other products among a chunk's tokens need no state. So a block,
// which has one head, has two kinds of warp. Helpers take the chunks in turn: each prepares one in shared
// memory, and later finishes its outputs. Walkers carry the state through the chunks in float32 accumulators.
// Each has 16 value channels as its rows, so they never exchange anything, and each result is already laid
// out as the next product's A operand.
//
// The warps are all at different places in the code, so that must fit the instruction cache: a helper's loops
// over tokens are not unrolled.
#pragma once

#include <algorithm>

#include "core/arithmetic.h"
#include "device/cuda/launch.h"
#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/barrier.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/mma.cuh"

namespace halfbyte::cuda {

inline constexpr int kChunkRows = 16;

// Tensor core operands of 16 by 16. A product is left * right^T.
struct Left {
  std::uint32_t words[4];
};
struct Right {
  std::uint32_t words[4];  ///< Two for each eight rows.
};

/// A row for each token, padded so that ldmatrix meets no bank conflicts.
template <class T, int kColumns>
struct alignas(16) ChunkMatrix {
  T rows[kChunkRows][kColumns + 8];

  /// The 16 columns from `column`, or their transpose.
  template <class Operand, bool kTransposed = false>
  __device__ Operand as(int column) const {
    const int quarter = lane_index() / 8;
    const bool rows_first = std::is_same_v<Operand, Left> != kTransposed;
    const T* own = &rows[lane_index() % 8 + (rows_first ? quarter % 2 : quarter / 2) * 8]
                        [column + (rows_first ? quarter / 2 : quarter % 2) * 8];
    Operand operand;
    kTransposed ? ptx::ldmatrix_x4_trans(operand.words, own) : ptx::ldmatrix_x4(operand.words, own);
    return operand;
  }
  __device__ Left left(int column) const { return as<Left>(column); }
  __device__ Right right(int column) const { return as<Right>(column); }
  __device__ Left transposed_left(int column) const { return as<Left, true>(column); }
  __device__ Right transposed_right(int column) const { return as<Right, true>(column); }
};

/// A warp's accumulators of 16 by 16.
template <class T>
struct Square {
  float at[8] = {};

  /// Calls `function(element, row, column)` for the lane's own.
  template <class Function>
  __device__ void for_each(Function function) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      function(at[i], lane_index() / 4 + i % 4 / 2 * 8, i / 4 * 8 + lane_index() % 4 * 2 + i % 2);
  }

  __device__ void add(const Left& a, const Right& b) {
    ptx::mma_m16n8k16<T>(at, a.words, b.words[0], b.words[1]);
    ptx::mma_m16n8k16<T>(at + 4, a.words, b.words[2], b.words[3]);
  }

  /// `factors` is aligned to 8 bytes.
  __device__ void scale_columns(const float* factors) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float2 pair = reinterpret_cast<const float2*>(factors)[i / 4 * 4 + lane_index() % 4];
      at[i] *= pair.x;
      at[i + 1] *= pair.y;
    }
  }

  __device__ Left rounded() const {
    return {{pack_pair<T>(at[0], at[1]), pack_pair<T>(at[2], at[3]), pack_pair<T>(at[4], at[5]),
             pack_pair<T>(at[6], at[7])}};
  }
};

/// An operand that one warp leaves for others, each lane for the same lane.
struct alignas(16) KeptOperand {
  uint4 lanes[kWarpThreads];

  __device__ void set(const Left& matrix) {
    lanes[lane_index()] = make_uint4(matrix.words[0], matrix.words[2], matrix.words[1], matrix.words[3]);
  }
  __device__ Right get() const { return bit_cast<Right>(lanes[lane_index()]); }
};

/// What the walkers leave for a helper.
template <int kValues>
struct alignas(16) ChunkOutputs {
  float rows[kChunkRows][kValues + 4];

  template <class T>
  __device__ void set(int first_value, Square<T> transposed) {
    transposed.for_each(
        [&](float value, int channel, int token) { rows[token][first_value + channel] = value; });
  }
};

/// Writes inverse(I - L), where L is the part of `lower` below the diagonal, with column j times lane j's
/// `factor`. This is forward substitution in float32: a series in powers of L cancels badly on a run of equal
/// keys.
template <class T, int kValues>
__device__ void invert(Square<T> lower, float factor, ChunkOutputs<kValues>& scratch,
                       ChunkMatrix<T, kChunkRows>& inverse) {
  lower.for_each([&](float value, int row, int column) { scratch.rows[row][column] = value; });
  __syncwarp();
  const int own = lane_index() % kChunkRows;
  float column[kChunkRows];
#pragma unroll
  for (int row = 0; row < kChunkRows; ++row) {
    column[row] = row == own ? factor : 0;
#pragma unroll
    for (int earlier = 0; earlier < row; ++earlier)
      column[row] = fmaf(scratch.rows[row][earlier], column[earlier], column[row]);
  }
#pragma unroll
  for (int row = 0; row < kChunkRows; ++row) {
    if (lane_index() < kChunkRows) inverse.rows[row][own] = T(column[row]);
  }
}

/// For each helper's chunk. Every thread arrives for itself, which lets racecheck follow the order.
template <int kHelpers>
struct ChunkBarriers {
  ptx::Mbarrier prepared[kHelpers];
  ptx::Mbarrier walked[kHelpers];
};

/// A `Rule` is made by the whole block, for one head of one sequence, and has
///   kWalkers, kMostHelpers; Arguments, Constants, Chunk and State, of which the middle two are shared memory
///   tokens()
///   prefetch(first token), prepare(chunk, first), finish(chunk, first)   for a helper
///   load(state, warp), walk(state, chunk, warp), store(state, warp)      for a walker
template <class Rule>
__global__ void __launch_bounds__((Rule::kWalkers + Rule::kMostHelpers) * kWarpThreads, 1)
    chunks_kernel(const __grid_constant__ typename Rule::Arguments arguments) {
  extern __shared__ uint4 memory[];
  __shared__ typename Rule::Constants constants;
  __shared__ ChunkBarriers<Rule::kMostHelpers> barriers;
  auto* chunks = reinterpret_cast<typename Rule::Chunk*>(memory);
  ptx::griddepcontrol_launch_dependents();
  if (threadIdx.x < Rule::kMostHelpers) {
    ptx::mbarrier_init(&barriers.prepared[threadIdx.x], kWarpThreads);
    ptx::mbarrier_init(&barriers.walked[threadIdx.x], Rule::kWalkers * kWarpThreads);
  }
  ptx::griddepcontrol_wait();
  const Rule rule(arguments, constants);
  __syncthreads();
  const int warp = warp_index();
  const int helpers = blockDim.x / kWarpThreads - Rule::kWalkers;
  const int count = ceil_div(rule.tokens(), kChunkRows);

  if (warp < Rule::kWalkers) {
    typename Rule::State state;
    rule.load(state, warp);
#pragma unroll 1
    for (int chunk = 0, helper = 0, parity = 0; chunk < count; ++chunk) {
      ptx::mbarrier_wait(&barriers.prepared[helper], parity);
      rule.walk(state, chunks[helper], warp);
      ptx::mbarrier_arrive(&barriers.walked[helper]);
      helper = helper + 1 == helpers ? 0 : helper + 1;
      parity ^= helper == 0 ? 1 : 0;
    }
    rule.store(state, warp);
    return;
  }
  const int helper = warp - Rule::kWalkers;
#pragma unroll 1
  for (int chunk = helper, parity = 0; chunk < count; chunk += helpers, parity ^= 1) {
    rule.prepare(chunks[helper], chunk * kChunkRows);
    ptx::mbarrier_arrive(&barriers.prepared[helper]);
    rule.prefetch((chunk + helpers) * kChunkRows);
    ptx::mbarrier_wait(&barriers.walked[helper], parity);
    rule.finish(chunks[helper], chunk * kChunkRows);
    __syncwarp();
  }
}

template <class Rule>
void launch_chunks(const Queue& queue, int blocks, const typename Rule::Arguments& arguments) {
  constexpr int kChunkBytes = sizeof(typename Rule::Chunk);
  const int room =
      gpu_info(queue.device).shared_bytes_per_block -
      static_cast<int>(sizeof(typename Rule::Constants) + sizeof(ChunkBarriers<Rule::kMostHelpers>));
  const int helpers = std::min(room / kChunkBytes, Rule::kMostHelpers);
  launch<chunks_kernel<Rule>>(
      queue, {dim3(blocks), (Rule::kWalkers + helpers) * kWarpThreads, helpers * kChunkBytes}, arguments);
}

}  // namespace halfbyte::cuda
