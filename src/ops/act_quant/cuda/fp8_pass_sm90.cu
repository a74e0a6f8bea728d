// E4M3 codes and up to 32 ranks of the down projection, from one read of x, after any adaptive norm.
//
// A persistent block keeps 3072 columns of the projection in shared memory, and takes eight rows at a time,
// the last ones first: the kernel before this one has left those in L2. Its warps divide the columns. Wider
// rows are divided among the blocks of a cluster, which tell each other their largest magnitudes.
#include "device/cuda/occupancy.h"
#include "device/cuda/ptx/cluster.cuh"
#include "device/cuda/ptx/cp_async_bulk_prefetch.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "device/cuda/ptx/tma.cuh"
#include "ops/act_quant/cuda/adaptive_norm.cuh"
#include "ops/act_quant/cuda/split.cuh"

namespace halfbyte::cuda::act_quant {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kRows = 8;
constexpr int kColumns = Fp8Pass::kSplitColumns;
constexpr int kRuns = kColumns / (kWarps * kRunChannels);  ///< Of one warp.
constexpr int kLaneSums = kSplitRanks * kRows / kWarpThreads;
static_assert(Fp8Pass::kMaxRank == kSplitRanks);

struct Shared {
  DownSplit<kColumns> down;
  Vector<float, 8> factors[kColumns / 8];  ///< 1 / smooth, and zeros past the end of the row.
  float sums[kWarps][kLaneSums * kWarpThreads];
  alignas(16) std::uint32_t warps_largest[kRows][kWarps];
  alignas(16) float2 warps_moments[2][kRows][kWarps];  ///< For a norm's first and second try.

  // Tasks alternate between two of each. No block can be further ahead than that.
  alignas(16) float blocks_largest[2][Fp8Pass::kMaxSplits][kRows];
  ptx::Mbarrier delivered[2];
  ptx::Mbarrier down_arrived;
};
static_assert(sizeof(Shared) <= 227 * 1024);

/// Lane 4g + t has row g, and eight columns from 8t in each of its warp's runs.
template <class T, bool kNormed>
class Fp8Block {
 public:
  __device__ Fp8Block(const Fp8Pass& pass, Shared& shared)
      : pass_(pass), shared_(shared), first_column_(blockIdx.x * kColumns) {}

  __device__ void run() {
    int group = ceil_div(pass_.rows, kRows) - 1 - blockIdx.y;
    uint4 words[kRuns];
    if (!pass_.constant) ptx::griddepcontrol_wait();
    const Eight smooth = load_smooth();
    request_down();
    ptx::griddepcontrol_wait();
    fetch(group, words);  // Before the prefetch, which holds its warps until TMA has taken all of `down`.
    prefetch(group - gridDim.y);
    fill_factors(smooth);
    ptx::cp_async_wait_group<0>();
    __syncthreads();
    if (copies_down_in_bulk()) ptx::mbarrier_wait(&shared_.down_arrived, 0);
#pragma unroll 1
    for (int task = 0; group >= 0; group -= gridDim.y, ++task) {
      prefetch(group - 2 * gridDim.y);
      if constexpr (kNormed) normalize(group, words);
      Eight u[kRuns];
      float sums[kLaneSums] = {};
      std::uint32_t own_largest = 0;
      // One step waits for shared memory and the other for arithmetic, so they alternate.
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        project(words[run], run, sums);
        u[run] = smoothed(words[run], run);
        own_largest = max(own_largest, largest_magnitude(u[run]));
      }
      if (group >= gridDim.y) fetch(group - gridDim.y, words);
      own_largest = across_row(own_largest);

      __syncthreads();  // The last task's results have been read.
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i)
        shared_.sums[threadIdx.x / kWarpThreads][i * kWarpThreads + lane_index()] = sums[i];
      if (lane_index() % 4 == 0)
        shared_.warps_largest[lane_index() / 4][threadIdx.x / kWarpThreads] = own_largest;
      __syncthreads();
      std::uint32_t largest = block_largest();
      if (gridDim.x > 1) send(largest, task);
      store_projection(group * kRows);
      if (gridDim.x > 1) largest = cluster_largest(task);
      encode(u, group * kRows + lane_index() / 4, largest);
    }
  }

 private:
  /// Within the split.
  static __device__ int column_of(int run) {
    return (threadIdx.x / kWarpThreads * kRuns + run) * kRunChannels + threadIdx.x % 4 * 8;
  }

  static __device__ std::uint32_t across_row(std::uint32_t largest) {
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    return max(largest, __shfl_xor_sync(kAllLanes, largest, 2));
  }

  /// Shared memory leaves L1 too little room for the loads that would have to be on their way from memory.
  __device__ void prefetch(int group) const {
    const int row = group * kRows + threadIdx.x / kWarpThreads;
    if (!pass_.x.aligned || lane_index() != 0 || group < 0 || row >= min((group + 1) * kRows, pass_.rows))
      return;
    const int bytes = min(pass_.x.width - first_column_, kColumns) / 8 * 16;
    if (bytes > 0)
      ptx::cp_async_bulk_prefetch_l2(
          static_cast<const T*>(pass_.x.data) + row * pass_.x.stride + first_column_, bytes);
  }

  __device__ int row_of(int group) const { return min(group * kRows + lane_index() / 4, pass_.rows - 1); }

  /// From a matrix of whole, aligned vectors.
  __device__ void load_runs(const Matrix& matrix, int row, uint4 (&words)[kRuns]) const {
    const T* first = static_cast<const T*>(matrix.data) + row * matrix.stride;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int column = first_column_ + column_of(run);
      words[run] = column < matrix.width ? *reinterpret_cast<const uint4*>(first + column) : uint4{};
    }
  }

  __device__ void fetch(int group, uint4 (&words)[kRuns]) const {
    const int row = row_of(group);
    if (pass_.x.aligned && pass_.x.width % 8 == 0) return load_runs(pass_.x, row, words);
    load_all(pass_.x, words, [&](int run) { return Cell{row, first_column_ + column_of(run)}; });
  }

  __device__ bool copies_down_in_bulk() const {
    return pass_.projection.down.aligned && first_column_ + kColumns <= pass_.x.width;
  }

  __device__ void request_down() const {
    const Projection& projection = pass_.projection;
    if (!copies_down_in_bulk()) {
      shared_.down.fill(projection, 0, first_column_, threadIdx.x, kThreads);
      ptx::cp_async_commit_group();
    } else if (lane_index() == 0) {
      // Blocks start at different ranks, so that they do not all ask for the same lines at once.
#pragma unroll 1
      for (int i = threadIdx.x / kWarpThreads; i < kSplitRanks; i += kWarps) {
        const int rank = (i + blockIdx.y) % kSplitRanks;
        const T* from = static_cast<const T*>(projection.down.data) +
                        min(rank, projection.rank - 1) * projection.down.stride;
        ptx::mbarrier_arrive_expect_tx(&shared_.down_arrived, kColumns * sizeof(T));
        ptx::cp_async_bulk(shared_.down.row(rank), from + first_column_, kColumns * sizeof(T),
                           &shared_.down_arrived, ptx::createpolicy_evict_normal());
      }
    }
  }

  __device__ Eight load_smooth() const {
    if (threadIdx.x >= kColumns / 8 || pass_.quantizer.smooth.data == nullptr)
      return {{1, 1, 1, 1, 1, 1, 1, 1}};
    return load_one<Eight>(pass_.quantizer.smooth, 0, first_column_ + 8 * threadIdx.x);
  }

  __device__ void fill_factors(Eight smooth) const {
    if (threadIdx.x >= kColumns / 8) return;
    smooth.update([](float value, int) { return __frcp_rn(value); });
    clear_past(pass_.x.width, first_column_ + 8 * threadIdx.x, smooth);
    shared_.factors[threadIdx.x] = bit_cast<Vector<float, 8>>(smooth);
  }

  /// A row's totals of what one of its lanes in each warp has.
  __device__ float2 block_sums(float2 own, bool has, int buffer) const {
    auto& row = shared_.warps_moments[buffer][lane_index() / 4];
    if (has) row[threadIdx.x / kWarpThreads] = own;
    __syncthreads();
    const auto four = reinterpret_cast<const Vector<float, 8>*>(row)[lane_index() % 4];
    const auto total = [&](int i) {
      return warp_sum<4>(four.at[i] + four.at[i + 2] + (four.at[i + 4] + four.at[i + 6]));
    };
    return make_float2(total(0), total(1));
  }

  /// The mean and the variance of the lane's row.
  __device__ float2 moments(const uint4 (&words)[kRuns]) const {
    // The rows and then ones, times the rows: the diagonal has the sums of squares, and below it the sums.
    const std::uint32_t ones = pack_pair<T>(1, 1);
    float products[2][4] = {};
#pragma unroll
    for (const uint4& w : words) {
      ptx::mma_m16n8k16<T>(products[0], {w.x, ones, w.y, ones}, w.x, w.y);
      ptx::mma_m16n8k16<T>(products[1], {w.z, ones, w.w, ones}, w.z, w.w);
    }
    const int row = lane_index() / 4;
    const auto own = [&](int i) {
      return row % 2 == 0 ? products[0][i] + products[1][i] : products[0][i + 1] + products[1][i + 1];
    };
    const float2 totals = block_sums(make_float2(own(2), own(0)), lane_index() % 4 == row / 2, 0);
    const float mean = totals.x / pass_.x.width;
    const float variance = totals.y / pass_.x.width - mean * mean;
    // That difference cancels where a mean is far beyond its deviation. All warps see the same rows.
    if (!__any_sync(kAllLanes, mean * mean > 64 * variance)) return make_float2(mean, variance);

    float squares = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Eight v = unpack<T>(words[run]);
#pragma unroll
      for (int i = 0; column_of(run) < pass_.x.width && i < 8; ++i)
        squares = fmaf(v[i] - mean, v[i] - mean, squares);
    }
    squares = block_sums(make_float2(warp_sum<4>(squares), 0), lane_index() % 4 == 0, 1).x;
    return make_float2(mean, mean * mean > 64 * variance ? squares / pass_.x.width : variance);
  }

  __device__ void normalize(int group, uint4 (&words)[kRuns]) const {
    const Norm& norm = pass_.norm;
    const int item = row_of(group) / norm.item_rows;
    uint4 scales[kRuns];
    uint4 shifts[kRuns];
    load_runs(norm.scale, item, scales);
    load_runs(norm.shift, item, shifts);
    const float2 row = moments(words);
    const float factor = rsqrtf(row.y + norm.epsilon);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (column_of(run) < pass_.x.width)
        words[run] = modulated<T>(unpack<T>(words[run]), row.x, factor, scales[run], shifts[run]);
    }
  }

  /// The ranks are the instruction's rows, so that eight tokens fill it.
  __device__ void project(uint4 words, int run, float (&sums)[kLaneSums]) const {
#pragma unroll
    for (int rank = 0; rank < kSplitRanks; rank += 16) {
      const uint4 upper = shared_.down.at(rank + lane_index() / 4, column_of(run));
      const uint4 lower = shared_.down.at(rank + 8 + lane_index() / 4, column_of(run));
      ptx::mma_m16n8k16<T>(sums + rank / 4, {upper.x, lower.x, upper.y, lower.y}, words.x, words.y);
      ptx::mma_m16n8k16<T>(sums + rank / 4, {upper.z, lower.z, upper.w, lower.w}, words.z, words.w);
    }
  }

  __device__ void store_projection(int first_row) const {
    const Projection& projection = pass_.projection;
    const int i = threadIdx.x / kWarpThreads;
    const int rank = i / 2 * 8 + lane_index() / 4;
    const int row = first_row + lane_index() % 4 * 2 + i % 2;
    if (rank >= projection.pitch() || row >= pass_.rows) return;
    float sum = 0;
#pragma unroll
    for (const auto& parts : shared_.sums) sum += parts[threadIdx.x];
    projection.parts[(std::int64_t{blockIdx.x} * projection.rows + row) * projection.pitch() + rank] = sum;
  }

  __device__ Eight smoothed(uint4 words, int run) const {
    const Vector<float, 8> factors = shared_.factors[column_of(run) / 8];
    Eight u = unpack<T>(words);
    u.update([&](float value, int i) {
      return __fmul_rn(__fadd_rn(value, pass_.quantizer.shift), factors.at[i]);
    });
    return u;
  }

  __device__ std::uint32_t block_largest() const {
    const uint4 four = reinterpret_cast<const uint4*>(shared_.warps_largest)[lane_index()];
    return across_row(max(max(four.x, four.y), max(four.z, four.w)));
  }

  /// Warp w tells block w.
  __device__ void send(std::uint32_t largest, int task) const {
    ptx::Mbarrier* delivered = &shared_.delivered[task % 2];
    if (threadIdx.x == 0) ptx::mbarrier_arrive_expect_tx(delivered, gridDim.x * kRows * sizeof(float));
    const int block = warp_index();
    if (block >= gridDim.x) return;
    float four[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      four[i] = __uint_as_float(__shfl_sync(kAllLanes, largest, lane_index() % 2 * 16 + 4 * i));
    if (lane_index() >= 2) return;
    ptx::st_async(ptx::mapa(&shared_.blocks_largest[task % 2][blockIdx.x][4 * lane_index()], block), four,
                  ptx::mapa(delivered, block));
  }

  __device__ std::uint32_t cluster_largest(int task) const {
    ptx::mbarrier_wait(&shared_.delivered[task % 2], task / 2 % 2);
    std::uint32_t largest = 0;
    for (int block = lane_index() % 4; block < gridDim.x; block += 4)
      largest = max(largest, __float_as_uint(shared_.blocks_largest[task % 2][block][lane_index() / 4]));
    return across_row(largest);
  }

  __device__ void encode(const Eight (&u)[kRuns], int row, std::uint32_t largest) const {
    if (row >= pass_.rows) return;
    const Quantizer unrounded{};
    const Codes& out = pass_.quantizer.out;
    const Step step(unrounded, CodeType::e4m3, largest);
    if (first_column_ + column_of(0) == 0) out.scales[row] = step.scale();
    uint2 bytes[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) bytes[run] = encode_e4m3(step, u[run]);
    const auto store = [&]<bool kWhole>() {
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        store_bytes<kWhole>(out, row, first_column_ + column_of(run), bytes[run]);
    };
    out.in_whole_vectors() ? store.template operator()<true>() : store.template operator()<false>();
  }

  const Fp8Pass& pass_;
  Shared& shared_;
  int first_column_;
};

/// The grid is (splits, clusters).
template <class T, bool kNormed>
__global__ void __launch_bounds__(kThreads, 1) fp8_pass_kernel(const __grid_constant__ Fp8Pass pass) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  ptx::griddepcontrol_launch_dependents();
  if (threadIdx.x < 2) ptx::mbarrier_init(&shared.delivered[threadIdx.x], 1);
  if (threadIdx.x == 2) ptx::mbarrier_init(&shared.down_arrived, kSplitRanks);
  ptx::fence_mbarrier_init();
  __syncthreads();
  if (gridDim.x > 1) ptx::barrier_cluster_relaxed();
  Fp8Block<T, kNormed>(pass, shared).run();
}

template <class T, bool kNormed>
void launch_pass(const Queue& queue, const Fp8Pass& pass) {
  const int splits = ceil_div(pass.x.width, kColumns);
  Grid grid{dim3(splits), kThreads, sizeof(Shared), splits};
  const int resident =
      splits == 1
          ? gpu_info(queue.device).multiprocessors
          : resident_clusters(reinterpret_cast<const void*>(fp8_pass_kernel<T, kNormed>), queue.device, grid);
  grid.blocks.y = std::clamp(resident, 1, ceil_div(pass.rows, kRows));
  launch<fp8_pass_kernel<T, kNormed>>(queue, grid, pass);
}

}  // namespace

void run(const Queue& queue, const Fp8Pass& pass, DType dtype) {
  const bool normed = pass.norm.scale.data != nullptr;
  with_type(dtype, [&]<class T>() {
    normed ? launch_pass<T, true>(queue, pass) : launch_pass<T, false>(queue, pass);
  });
}

}  // namespace halfbyte::cuda::act_quant
