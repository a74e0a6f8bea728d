// Routes tokens, sorts their pairs by counting, and copies each token to its rows.
//
// Many tokens take three kernels: one routes chunks of tokens and counts their pairs, one adds up the counts,
// and one copies. The order of an expert's rows may differ from run to run, which changes no bit of a result.
// Up to 512 tokens and experts take two, as every block that copies adds up the counts for itself. Up to 32
// take one, in which every block routes all tokens for itself.
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/warp_scan.cuh"
#include "ops/moe/cuda/routing.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kChunkTokens = DispatchCall::kChunkTokens;
constexpr int kMaxExperts = ExpertsConfig::kMaxExperts;
constexpr int kMaxTopK = ExpertsConfig::kMaxTopK;
constexpr int kCopyThreads = 512;
constexpr int kCopyWarps = kCopyThreads / kWarpThreads;
constexpr int kFewTokens = 32;
constexpr int kBatchChunks = 16;  ///< Whose counts a thread reads at once.

struct Arguments {
  Router router;
  FloatRows x;
  FloatRows norm_weight;
  FloatRows sorted;
  float norm_epsilon;
  int tokens;
  std::int32_t* pair_rows;
  float* pair_weights;
  std::int32_t* row_starts;
  std::int32_t* counts;
};

/// One block's copy of one token. Both kernels that copy use it, so a row's bits do not depend on its batch.
template <bool kWhole>
class TokenCopy {
 public:
  /// Starts the first loads, so that other work can hide them.
  __device__ TokenCopy(const Arguments& arguments, float* squares)
      : arguments_(arguments), squares_(squares) {
    const FloatRows& x = arguments.x;
    if (first_column() < x.width) {
      first_ = x.fetch<kWhole>(blockIdx.x, first_column());
      if (arguments.norm_weight) first_weights_ = arguments.norm_weight.load<kWhole>(0, first_column());
    }
  }

  /// Leaves each warp's sum in shared memory. A barrier must follow.
  __device__ void add_squares() const {
    const FloatRows& x = arguments_.x;
    if (!arguments_.norm_weight) return;
    float sum = 0;
    for (int column = first_column(); column < x.width; column += kStepColumns) {
      const Vec4 values = values_at(column);
#pragma unroll
      for (const float value : values.at) sum = fmaf(value, value, sum);
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) squares_[threadIdx.x / kWarpThreads] = sum;
  }

  __device__ void store(const int* rows) const {
    const FloatRows& x = arguments_.x;
    const FloatRows& norm_weight = arguments_.norm_weight;
    float factor = 0;
    if (norm_weight) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kCopyWarps; ++warp) sum += squares_[warp];
      factor = rsqrtf(sum / static_cast<float>(x.width) + arguments_.norm_epsilon);
    }
    for (int column = first_column(); column < x.width; column += kStepColumns) {
      Vec4 values = values_at(column);
      if (norm_weight) {
        const Vec4 weights = column < kStepColumns ? first_weights_ : norm_weight.load<kWhole>(0, column);
#pragma unroll
        for (int i = 0; i < 4; ++i) values.at[i] *= factor * weights.at[i];
      }
      for (int slot = 0; slot < arguments_.router.config.top_k; ++slot) {
        if (rows[slot] >= 0) arguments_.sorted.store<kWhole>(rows[slot], column, values);
      }
    }
  }

 private:
  static constexpr int kStepColumns = 4 * kCopyThreads;
  static __device__ int first_column() { return 4 * static_cast<int>(threadIdx.x); }

  __device__ Vec4 values_at(int column) const {
    const FloatRows& x = arguments_.x;
    return to_vec4(column < kStepColumns ? first_ : x.fetch<kWhole>(blockIdx.x, column), x.dtype);
  }

  const Arguments& arguments_;
  float* squares_;
  uint4 first_{};
  Vec4 first_weights_{};
};

/// One block copies one token, and its warps route all of them. A pair's row is the number of pairs that sort
/// before it.
template <bool kWhole>
__global__ void __launch_bounds__(kCopyThreads)
    dispatch_few_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ int places[kFewTokens * kMaxTopK];
  __shared__ int rows[kMaxTopK];
  __shared__ float squares[kCopyWarps];
  const int warp = warp_index();
  const int lane = lane_index();
  const int token = blockIdx.x;
  const int experts = arguments.router.config.experts;
  const int top_k = arguments.router.config.top_k;
  const int pairs = arguments.tokens * top_k;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();

  const TokenCopy<kWhole> copy(arguments, squares);
#pragma unroll 1
  for (int other = warp; other < arguments.tokens; other += kCopyWarps) {
    const RoutedPair pair = arguments.router.route(other);
    if (lane < top_k) places[other * top_k + lane] = pair.place < 0 ? experts : pair.place;
    if (lane < top_k && other == token) arguments.pair_weights[token * top_k + lane] = pair.weight;
  }
  copy.add_squares();
  __syncthreads();

  // Pairs at `place` itself count if their number is below `end`.
  const auto pairs_before = [&](int place, int end) {
    int count = 0;
#pragma unroll 4
    for (int other = lane; other - lane < pairs; other += kWarpThreads)
      count +=
          __popc(__ballot_sync(kAllLanes, other < pairs && places[other] < place + (other < end ? 1 : 0)));
    return count;
  };
  for (int slot = warp; slot < top_k; slot += kCopyWarps) {
    const int own = token * top_k + slot;
    const int row = pairs_before(places[own], own);
    if (lane == 0) arguments.pair_rows[own] = rows[slot] = places[own] == experts ? -1 : row;
  }
  // The blocks share the starts. Their last warps have the least to do.
  for (int place = (kCopyWarps - 1 - warp) * arguments.tokens + token; place <= experts;
       place += kCopyWarps * arguments.tokens) {
    const int start = pairs_before(place, 0);
    if (lane == 0) arguments.row_starts[place] = start;
  }
  __syncthreads();
  copy.store(rows);
}

/// One block takes a chunk. Until the copy, a pair's row is its rank in the chunk * kMaxExperts + its place.
__global__ void __launch_bounds__(kChunkTokens* kWarpThreads)
    route_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ int counts[kMaxExperts];
  static_assert(kMaxExperts == kChunkTokens * kWarpThreads, "A thread has one count");
  const ExpertsConfig& config = arguments.router.config;
  const int token = blockIdx.x * kChunkTokens + warp_index();
  ptx::griddepcontrol_launch_dependents();
  counts[threadIdx.x] = 0;
  __syncthreads();
  ptx::griddepcontrol_wait();
  if (token < arguments.tokens) {
    const auto [place, weight] = arguments.router.route(token);
    if (lane_index() < config.top_k) {
      const int pair = token * config.top_k + lane_index();
      arguments.pair_rows[pair] = place < 0 ? -1 : atomicAdd(&counts[place], 1) * kMaxExperts + place;
      arguments.pair_weights[pair] = weight;
    }
  }
  __syncthreads();
  if (static_cast<int>(threadIdx.x) < config.experts)
    arguments.counts[blockIdx.x * config.experts + threadIdx.x] = counts[threadIdx.x];
}

/// Called by a whole block, with a thread for each place. It calls `note(chunk, the place's pairs in earlier
/// chunks)` and returns the place's first row. The first block stores the rows' starts.
template <class Note>
__device__ int add_counts(const Arguments& arguments, Note note) {
  __shared__ int warp_totals[kMaxExperts / kWarpThreads];
  const int experts = arguments.router.config.experts;
  const int place = threadIdx.x;
  const int warp = warp_index();
  const int chunks = place < experts ? ceil_div(arguments.tokens, kChunkTokens) : 0;
  int total = 0;
  for (int first = 0; first < chunks; first += kBatchChunks) {
    const std::int32_t* counts = arguments.counts + first * experts + place;
    int batch[kBatchChunks];
#pragma unroll
    for (int i = 0; i < kBatchChunks; ++i) batch[i] = first + i < chunks ? counts[i * experts] : 0;
#pragma unroll
    for (int i = 0; i < kBatchChunks; ++i) {
      if (first + i < chunks) note(first + i, total);
      total += batch[i];
    }
  }
  int end = warp_inclusive_sum(total);
  if (lane_index() == kWarpThreads - 1) warp_totals[warp] = end;
  __syncthreads();
  for (int earlier = 0; earlier < warp; ++earlier) end += warp_totals[earlier];
  if (blockIdx.x == 0 && place == 0) arguments.row_starts[0] = 0;
  if (blockIdx.x == 0 && place < experts) arguments.row_starts[place + 1] = end;
  return end - total;
}

/// One block. Each count becomes the sum of those of the earlier chunks.
__global__ void __launch_bounds__(kMaxExperts)
    add_counts_kernel(const __grid_constant__ Arguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  add_counts(arguments, [&](int chunk, int earlier) {
    arguments.counts[chunk * arguments.router.config.experts + threadIdx.x] = earlier;
  });
}

/// One block copies one token. With `kAdds` it first adds up the counts for itself.
template <bool kWhole, bool kAdds>
__global__ void __launch_bounds__(kCopyThreads) scatter_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ int rows[kMaxTopK];
  __shared__ float squares[kCopyWarps];
  __shared__ int chunk_starts[kAdds ? kCopyThreads : 1];
  const ExpertsConfig& config = arguments.router.config;
  const int own_chunk = blockIdx.x / kChunkTokens;
  const bool has_pair = static_cast<int>(threadIdx.x) < config.top_k;
  std::int32_t* pairs = arguments.pair_rows + blockIdx.x * config.top_k;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const TokenCopy<kWhole> copy(arguments, squares);
  int row = has_pair ? pairs[threadIdx.x] : -1;
  if constexpr (kAdds) {
    int before = 0;
    const int start = add_counts(arguments, [&](int chunk, int earlier) {
      if (chunk == own_chunk) before = earlier;
    });
    chunk_starts[threadIdx.x] = start + before;
    __syncthreads();
  }
  if (row >= 0) {
    const int place = row % kMaxExperts;
    row = row / kMaxExperts +
          (kAdds ? chunk_starts[place]
                 : arguments.row_starts[place] + arguments.counts[own_chunk * config.experts + place]);
  }
  if (has_pair) pairs[threadIdx.x] = rows[threadIdx.x] = row;
  copy.add_squares();
  __syncthreads();
  copy.store(rows);
}

template <bool kWhole>
void launch_kernels(const Queue& queue, const Arguments& arguments) {
  if (arguments.tokens <= kFewTokens)
    return launch<dispatch_few_kernel<kWhole>>(queue, {dim3(arguments.tokens), kCopyThreads}, arguments);
  launch<route_kernel>(queue, {dim3(ceil_div(arguments.tokens, kChunkTokens)), kChunkTokens * kWarpThreads},
                       arguments);
  const Grid copies{dim3(arguments.tokens), kCopyThreads};
  if (arguments.tokens <= kBatchChunks * kChunkTokens && arguments.router.config.experts <= kCopyThreads)
    return launch<scatter_kernel<kWhole, true>>(queue, copies, arguments);
  launch<add_counts_kernel>(queue, {dim3(1), round_up(arguments.router.config.experts, kWarpThreads)},
                            arguments);
  launch<scatter_kernel<kWhole, false>>(queue, copies, arguments);
}

}  // namespace

void dispatch_tokens(const DispatchCall& call) {
  const Arguments arguments{Router(call),
                            FloatRows(call.x),
                            FloatRows(call.norm_weight),
                            FloatRows(call.sorted),
                            call.norm_epsilon,
                            static_cast<int>(call.x.shape[0]),
                            static_cast<std::int32_t*>(call.pair_rows.data),
                            static_cast<float*>(call.pair_weights.data),
                            static_cast<std::int32_t*>(call.row_starts.data),
                            static_cast<std::int32_t*>(call.counts.data)};
  const bool whole = arguments.x.in_units_of(4) && arguments.norm_weight.in_units_of(4);
  (whole ? launch_kernels<true> : launch_kernels<false>)({call.x.device, call.stream}, arguments);
}

}  // namespace halfbyte::cuda
