// The channel mix of a few rows, which reads only the weights of active inputs.
//
// A warp takes 256 columns and a piece of up to 128 inputs of one group. It lists the piece's active inputs,
// and then has several of their rows in flight at a time. That is some two thousand warps for a large model,
// all resident at once. A block adds its warps' sums, and a second kernel adds the blocks', in a fixed order.
#include <algorithm>

#include "device/cuda/float_rows.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/with_bits.h"
#include "ops/sparse_ffn/channel_mix.h"

namespace halfbyte::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kLaneColumns = 8;
constexpr int kSlabColumns = kLaneColumns * kWarpThreads;
constexpr int kPieceInputs = 128;
constexpr int kMaxSplits = 32;

struct Arguments {
  rwkv::InputRows weights;
  FloatRows hidden;
  FloatRows residual;
  FloatRows y;
  float* parts;  ///< [rows, splits, padded columns]
  int splits;
};

HALFBYTE_HOST_DEVICE int pieces_per_group(const rwkv::InputRows& weights) {
  return ceil_div(weights.group_size, kPieceInputs);
}

int splits_of(const rwkv::InputRows& weights) {
  return std::min(ceil_div(weights.groups() * pieces_per_group(weights), kWarps), kMaxSplits);
}

struct Active {
  int input;
  float value;
};

/// Small enough for a block to start beside one of the GEMM before it.
union WarpMemory {
  Active list[kPieceInputs];
  float totals[kSlabColumns];
};

template <int kBits>
constexpr int kMiddleCode = 1 << (kBits - 1);

/// A lane's eight weights of one input.
template <int kBits>
struct alignas(kBits) LaneWeights {
  static constexpr int kWords = kBits / 4;

  /// Within the slab.
  __device__ static int column(int lane, int i) {
    if constexpr (kBits == 16) return kLaneColumns * lane + i;
    constexpr int kLine = rwkv::InputRows::kLineWords;
    const int word = lane * kWords + i % kWords;
    return word / kLine * (kLine * 32 / kBits) + i / kWords * kLine + word % kLine;
  }

  /// Of a code, its distance from the middle one. Under the exponent of 2^23 a code is a float, without a
  /// conversion.
  template <class T>
  __device__ float weight(int i) const {
    if constexpr (kBits == 16) {
      const float2 pair = unpack_pair<T>(words[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    } else {
      return __uint_as_float((words[i % kWords] >> (i / kWords * kBits) & ((1U << kBits) - 1)) |
                             0x4B000000U) -
             (0x1p23F + kMiddleCode<kBits>);
    }
  }

  std::uint32_t words[kWords];
};

/// Returns how many inputs from `first` up to `end` are active. A NaN is, and reaches the output.
template <class T>
__device__ int list_active(const FloatRows& hidden, int first, int end, Active* list) {
  const auto* row = reinterpret_cast<const std::uint16_t*>(hidden.address(blockIdx.z, 0));
  const int lane = lane_index();
  std::uint32_t bits[kPieceInputs / kWarpThreads];
#pragma unroll
  for (int i = 0; i < kPieceInputs / kWarpThreads; ++i) {
    const int input = first + i * kWarpThreads + lane;
    bits[i] = input < end ? row[input] : 0;
  }
  int count = 0;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPieceInputs / kWarpThreads; ++i) {
    const float value = unpack_pair<T>(bits[i]).x;
    const bool active = !(value <= 0);
    const unsigned votes = __ballot_sync(kAllLanes, active);
    if (active)
      list[count + __popc(votes & ((1U << lane) - 1))] = {first + i * kWarpThreads + lane, value * value};
    count += __popc(votes);
  }
  __syncwarp();
  return count;
}

/// Adds the rows of `count` inputs, at least one, times their values. Returns the sum of those.
template <class T, int kBits>
__device__ float add_rows(const std::byte* rows, std::int64_t row_bytes, const Active* list, int count,
                          float (&sums)[kLaneColumns]) {
  constexpr int kBatch = kBits == 16 ? 6 : 8;
  LaneWeights<kBits> batch[kBatch];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int b = 0; b < kBatch; ++b)
      batch[b] = *reinterpret_cast<const LaneWeights<kBits>*>(rows + list[min(first + b, count - 1)].input *
                                                                         row_bytes);
  };
  // Loads end a step of the loop, so that the compiler cannot put them off singly.
  fetch(0);
  float values = 0;
#pragma unroll 1
  for (int first = 0;;) {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const float value = first + b < count ? list[first + b].value : 0;
      values += value;
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) sums[i] = fmaf(value, batch[b].template weight<T>(i), sums[i]);
    }
    first += kBatch;
    if (first >= count) return values;
    fetch(first);
  }
}

template <class T, int kBits>
__global__ void __maxnreg__(56) sparse_mix_kernel(const __grid_constant__ Arguments a) {
  using Weights = LaneWeights<kBits>;
  __shared__ WarpMemory memory[kWarps];
  ptx::griddepcontrol_launch_dependents();
  const rwkv::InputRows& w = a.weights;
  const int warp = warp_index();
  const int slab = blockIdx.x * kSlabColumns;
  // Where the slab is only one panel wide, the upper lanes repeat the lower ones, and their sums are dropped.
  const int lane =
      slab + kSlabColumns <= w.padded_columns() ? lane_index() : lane_index() % (kWarpThreads / 2);
  const std::byte* rows = w.rows + slab * kBits / 8 + lane * sizeof(Weights);
  const std::int64_t row_bytes = w.row_bytes();
  const int per_group = pieces_per_group(w);
  Active* list = memory[warp].list;
  ptx::griddepcontrol_wait();

  float totals[kLaneColumns] = {};
#pragma unroll 1
  for (int piece = blockIdx.y * kWarps + warp; piece < w.groups() * per_group; piece += a.splits * kWarps) {
    const int group = piece / per_group;
    const int first = group * w.group_size + piece % per_group * kPieceInputs;
    const std::int64_t parameters = std::int64_t{group} * w.padded_columns() + slab;
    if constexpr (kBits < 16) ptx::prefetch_l2(w.scales + parameters + kLaneColumns * lane);
    if (kBits < 16 && w.zeros != nullptr) ptx::prefetch_l2(w.zeros + parameters + kLaneColumns * lane);
    const int count = list_active<T>(
        a.hidden, first, min(min(first + kPieceInputs, (group + 1) * w.group_size), w.inputs), list);
    // All rows come as far as L2 at once. Each lane asks for its own part of every eighth.
#pragma unroll 1
    for (int i = lane_index() % 8; i < count; i += 8) ptx::prefetch_l2(rows + list[i].input * row_bytes);
    if (count == 0) continue;
    if constexpr (kBits == 16) {
      add_rows<T, kBits>(rows, row_bytes, list, count, totals);
    } else {
      float sums[kLaneColumns] = {};
      const float values = add_rows<T, kBits>(rows, row_bytes, list, count, sums);
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        const std::int64_t at = parameters + Weights::column(lane, i);
        const int offset = w.zeros == nullptr ? 0 : kMiddleCode<kBits> - w.zeros[at];
        totals[i] = fmaf(fmaf(offset, values, sums[i]), w.scales[at], totals[i]);
      }
    }
  }

  __syncwarp();
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) memory[warp].totals[Weights::column(lane_index(), i)] = totals[i];
  __syncthreads();
  const int column = slab + threadIdx.x;
  if (threadIdx.x >= kSlabColumns || column >= w.padded_columns()) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i) sum += memory[i].totals[threadIdx.x];
  a.parts[(std::int64_t{blockIdx.z} * a.splits + blockIdx.y) * w.padded_columns() + column] = sum;
}

/// One warp to a block, so that the loads are spread over many multiprocessors.
__global__ void __launch_bounds__(kWarpThreads) add_splits_kernel(const __grid_constant__ Arguments a) {
  constexpr int kBatch = 8;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const int column = 4 * (blockIdx.x * kWarpThreads + threadIdx.x);
  if (column >= a.weights.columns) return;
  const std::int64_t pitch = a.weights.padded_columns();
  const float* parts = a.parts + blockIdx.y * a.splits * pitch + column;
  uint4 residual{};
  Vec4 total{};
  for (int first = 0; first < a.splits; first += kBatch) {
    float4 batch[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      batch[b] =
          first + b < a.splits ? *reinterpret_cast<const float4*>(parts + (first + b) * pitch) : float4{};
    }
    if (first == 0 && a.residual) residual = a.residual.fetch<false>(blockIdx.y, column);
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) total.at[i % 4] += as_vec4(batch[i / 4]).at[i % 4];
  }
  const Vec4 added = to_vec4(residual, a.residual.dtype);
#pragma unroll
  for (int i = 0; i < 4; ++i) total.at[i] += added.at[i];
  a.y.store<false>(blockIdx.y, column, total);
}

}  // namespace

std::size_t sparse_mix_bytes(const rwkv::InputRows& weights, std::int64_t rows) {
  return rows * splits_of(weights) * weights.padded_columns() * sizeof(float);
}

void sparse_channel_mix(const rwkv::InputRows& weights, const rwkv::ChannelMixCall& call) {
  const Arguments arguments{weights,
                            FloatRows(call.hidden),
                            FloatRows(call.residual),
                            FloatRows(call.y),
                            static_cast<float*>(call.workspace.data),
                            splits_of(weights)};
  const Queue queue{call.y.device, call.stream};
  const auto rows = static_cast<int>(call.y.shape[0]);
  const Grid grid{dim3(ceil_div(weights.columns, kSlabColumns), arguments.splits, rows), kThreads};
  with_type(call.hidden.dtype, [&]<class T>() {
    with_bits(weights.bits,
              [&]<int kBits>() { launch<sparse_mix_kernel<T, kBits>>(queue, grid, arguments); });
  });
  launch<add_splits_kernel>(queue, {dim3(ceil_div(weights.columns, 4 * kWarpThreads), rows), kWarpThreads},
                            arguments);
}

}  // namespace halfbyte::cuda
