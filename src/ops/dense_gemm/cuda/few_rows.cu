// Dense GEMMs of a few rows, with operands that go straight from memory into tensor core fragments.
//
// A sum does not care in which order K is taken, so lane 4g + t simply takes the eight inputs from 8t of each
// chunk of 32: one 16-byte load of x, and one of a row of weights [N, K]. Of weights [K, N] it loads four
// columns of eight rows, and pairs them up. A long K is divided among the warps of a block, and a short one
// leaves each warp its own columns. That depends on K alone, so a row's bits do not depend on its batch.
//
// This is no grouped `Linear`, whose matrices are packed and have one shape. As one, the eight low-rank GEMMs
// of an RWKV-7 7.2B block take 22 us for one row on an H200, and here they take 8.
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "ops/dense_gemm/cuda/arguments.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kTileRows = 16;
constexpr int kChunkInputs = 32;

/// A warp's weights for one chunk: `kTiles` tensor core tiles of 8 columns.
template <bool kOutIn, bool kPlain>
struct WeightChunk {
  static constexpr int kTiles = kOutIn ? 1 : 4;
  static constexpr int kColumns = 8 * kTiles;
  static constexpr int kBatch = (kOutIn ? 2 : 1) * (kPlain ? 2 : 1);  ///< Chunks that a warp has in flight.

  /// `column` is the lane's first, and `k` its first input. Inputs past the end get weights of 0.
  __device__ void fetch(const DenseGemm& p, int column, int k) {
    const int inputs = p.x.width;
    if constexpr (kOutIn) {
      uint4 bits{};
      if (k < inputs)
        bits = kPlain ? *p.weight.vector<uint4>(column, k) : fetch_eight(p.weight, p.whole_weight, column, k);
      words = bit_cast<Words>(bits);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        uint2 bits{};
        if (kPlain && k < inputs) {
          bits = *p.weight.vector<uint2>(k + i, column);
        } else if (!kPlain && k + i < inputs) {
          const uint4 parts =
              p.whole_weight ? p.weight.fetch<true>(k + i, column) : p.weight.fetch<false>(k + i, column);
          bits = make_uint2(parts.x, parts.y);
        }
        words.at[2 * i] = bits.x;
        words.at[2 * i + 1] = bits.y;
      }
    }
  }

  /// Inputs 2i and 2i + 1 of the lane's column `tile`.
  __device__ std::uint32_t pair(int tile, int i) const {
    if constexpr (kOutIn) return words.at[i];
    return __byte_perm(words.at[4 * i + tile / 2], words.at[4 * i + 2 + tile / 2],
                       tile % 2 == 0 ? 0x5410 : 0x7632);
  }

  /// `x` is of row g of the tile's upper or lower half.
  template <class T>
  __device__ void multiply(uint4 x, int half, float (&accumulators)[kTiles][4]) const {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      std::uint32_t a[4] = {};
      a[half] = step == 0 ? x.x : x.z;
      a[half + 2] = step == 0 ? x.y : x.w;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        ptx::mma_m16n8k16<T>(accumulators[tile], a, pair(tile, 2 * step), pair(tile, 2 * step + 1));
      }
    }
  }

  struct Words {
    std::uint32_t at[4 * kTiles];
  } words;
};

/// A power of two, which gives a warp about 256 inputs.
HALFBYTE_HOST_DEVICE constexpr int warps_along_k(int inputs) {
  int warps = 1;
  while (warps < kWarps && warps * 256 < inputs) warps *= 2;
  return warps;
}

template <class T, bool kOutIn, bool kPlain>
__global__ void __maxnreg__((kPlain && kOutIn) ? 56 : 128)
    few_row_kernel(const __grid_constant__ DenseGemms arguments) {
  using Chunk = WeightChunk<kOutIn, kPlain>;
  constexpr int kVec4s = Chunk::kColumns / 4;
  __shared__ float4 parts[kWarps][kTileRows][kVec4s];
  ptx::griddepcontrol_launch_dependents();

  const DenseGemms::Share share = arguments.share(blockIdx.x);
  const DenseGemm& p = share.product;
  const int warp = warp_index();
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const int k_warps = warps_along_k(p.x.width);
  const int block_column = share.column_tile * (kWarps / k_warps) * Chunk::kColumns;
  // Lanes outside the matrices read something inside them instead, and their accumulators are dropped.
  const int own_column = block_column + warp / k_warps * Chunk::kColumns + g * Chunk::kTiles;
  const int column = own_column < p.y.width ? own_column : 0;
  const int first_row = share.row_tile * kTileRows;
  const int rows = min(kTileRows, arguments.rows - first_row);
  const int k_step = k_warps * kChunkInputs;

  Chunk chunks[Chunk::kBatch];
  const auto fetch_batch = [&](int first) {
#pragma unroll
    for (int i = 0; i < Chunk::kBatch; ++i) chunks[i].fetch(p, column, first + i * k_step + 8 * t);
  };
  const auto fetch_x = [&](int row, int k) {
    row = first_row + min(row, rows - 1);
    k = k < p.x.width ? k : 0;
    return kPlain ? *p.x.vector<uint4>(row, k) : fetch_eight(p.x, p.whole_x, row, k, p.before);
  };
  int first = warp % k_warps * kChunkInputs;
  if (!arguments.constant_weights) ptx::griddepcontrol_wait();
  fetch_batch(first);
  // The second batch comes as far as L2. More registers would keep this kernel from starting beside another.
  if (const int later = first + (Chunk::kBatch + t) * k_step; kOutIn && later < p.x.width) {
    ptx::prefetch_l2(p.weight.vector<std::uint16_t>(column, later));
  }
  if (p.value) ptx::prefetch_l2(p.gate_bias.address(0, column));
  ptx::griddepcontrol_wait();

  float accumulators[Chunk::kTiles][4] = {};
  // Eight rows at a time. Loads end a step of the loop, so that the compiler cannot put them off singly.
  uint4 x[Chunk::kBatch];
  const auto fetch_half = [&](int half) {
#pragma unroll
    for (int i = 0; i < Chunk::kBatch; ++i) x[i] = fetch_x(8 * half + g, first + i * k_step + 8 * t);
  };
  const auto multiply_half = [&](int half) {
#pragma unroll
    for (int i = 0; i < Chunk::kBatch; ++i) chunks[i].template multiply<T>(x[i], half, accumulators);
  };
  if (first < p.x.width) fetch_half(0);
#pragma unroll 1
  while (first < p.x.width) {
    multiply_half(0);
    if (rows > 8) {
      fetch_half(1);
      multiply_half(1);
    }
    first += Chunk::kBatch * k_step;
    if (first >= p.x.width) break;
    fetch_batch(first);
    fetch_half(0);
  }

#pragma unroll
  for (int i = 0; i < 4 * Chunk::kTiles; ++i) {
    const int tile = i / 4;
    reinterpret_cast<float*>(parts[warp][g + i % 4 / 2 * 8])[(2 * t + i % 2) * Chunk::kTiles + tile] =
        accumulators[tile][i % 4];
  }
  __syncthreads();
  const int row_vec4s = kWarps / k_warps * kVec4s;
#pragma unroll 1
  for (int item = threadIdx.x; item < rows * row_vec4s; item += kThreads) {
    const int row = item / row_vec4s;
    const int vec4 = item % row_vec4s;
    if (block_column + 4 * vec4 >= p.y.width) continue;
    Vec4 total{};
#pragma unroll 4
    for (int w = 0; w < k_warps; ++w) {
      const Vec4 part = as_vec4(parts[vec4 / kVec4s * k_warps + w][row][vec4 % kVec4s]);
#pragma unroll
      for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
    }
    p.finish(first_row + row, block_column + 4 * vec4, total);
  }
}

template <bool kOutIn>
void launch_in_order(const rwkv::ProductsCall& call) {
  const DenseGemms arguments(call, [](const DenseGemm& p) {
    return ceil_div(p.y.width, kWarps / warps_along_k(p.x.width) * WeightChunk<kOutIn, true>::kColumns);
  });
  const Queue queue{call.products[0].x.device, call.stream};
  const Grid grid{arguments.blocks(kTileRows), kThreads};
  with_type(call.products[0].x.dtype, [&]<class T>() {
    if (arguments.plain) return launch<few_row_kernel<T, kOutIn, true>>(queue, grid, arguments);
    launch<few_row_kernel<T, kOutIn, false>>(queue, grid, arguments);
  });
}

}  // namespace

void launch_few_rows(const rwkv::ProductsCall& call) {
  call.order == rwkv::WeightOrder::out_in ? launch_in_order<true>(call) : launch_in_order<false>(call);
}

}  // namespace halfbyte::cuda
