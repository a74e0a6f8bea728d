// Dense GEMMs of many rows: tiles of 128 by 128, cp.async stages and mma.sync. The accumulators leave through
// shared memory, so that a warp finishes and stores whole runs of a row. Low-rank GEMMs spend most of
// their time there.
//
// It stays beside the weight-only loop because it reads the caller's weights where they lie, also as [K, N].
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "ops/dense_gemm/cuda/arguments.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = rwkv::kGpuTileSize;
constexpr int kStageInputs = 32;
constexpr int kStages = 4;
constexpr int kWarpRows = 64;
constexpr int kWarpColumns = 32;

/// 16-bit values, with K along the rows or down the columns. The padding puts the eight rows of an ldmatrix
/// in different banks.
template <bool kInputsAlongRows>
struct StagedMatrix {
  static constexpr int kRows = kInputsAlongRows ? kTile : kStageInputs;
  static constexpr int kRowVectors = (kInputsAlongRows ? kStageInputs : kTile) / 8;

  __device__ uint4* at(int row, int column) { return &vectors[row][column / 8]; }

  uint4 vectors[kRows][kRowVectors + 1];
};

/// A thread's share of filling the stages from one operand. Inputs past the end become 0, or meet a 0. Past
/// the end of the other axis it copies values from within, whose accumulators are dropped.
template <bool kInputsAlongRows, bool kPlain>
class Copier {
 public:
  using Staged = StagedMatrix<kInputsAlongRows>;

  /// `first` and `size` are along the other axis.
  __device__ Copier(const FloatRows& matrix, int first, int size) : matrix_(matrix) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int wanted = first + (kInputsAlongRows ? row(i) : column());
      others_[i] = wanted < size ? wanted : 0;
      from_[i] = kInputsAlongRows ? matrix.vector<std::uint16_t>(others_[i], 0)
                                  : matrix.vector<std::uint16_t>(0, others_[i]);
    }
  }

  __device__ void fill(Staged& staged, int first_input, int inputs, bool whole,
                       Nonlinearity activation) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int input = first_input + (kInputsAlongRows ? column() : row(i));
      uint4* to = staged.at(row(i), column());
      if (kPlain || (whole && activation == Nonlinearity::none)) {
        const int k = input < inputs ? input : 0;
        ptx::cp_async(to, from_[i] + (kInputsAlongRows ? k : k * matrix_.stride), input < inputs ? 16 : 0);
      } else if (input < inputs) {
        *to = fetch_eight(matrix_, whole, kInputsAlongRows ? others_[i] : input,
                          kInputsAlongRows ? input : others_[i], activation);
      } else {
        *to = uint4{};
      }
    }
  }

 private:
  static constexpr int kCopies = Staged::kRows * Staged::kRowVectors / kThreads;
  __device__ static int row(int i) { return (i * kThreads + threadIdx.x) / Staged::kRowVectors; }
  __device__ static int column() { return threadIdx.x % Staged::kRowVectors * 8; }

  const FloatRows& matrix_;
  int others_[kCopies];
  const std::uint16_t* from_[kCopies];
};

template <bool kOutIn>
struct Stage {
  StagedMatrix<true> x;
  StagedMatrix<kOutIn> weight;
};

template <bool kOutIn>
union Shared {
  Stage<kOutIn> stages[kStages];
  float accumulators[kTile][kTile + 8];
};

using WarpAccumulators = float[kWarpRows / 16][kWarpColumns / 8][4];

template <class T, bool kOutIn>
__device__ void multiply_stage(Stage<kOutIn>& stage, int warp_row, int warp_column,
                               WarpAccumulators& accumulators) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < kStageInputs; k += 16) {
    std::uint32_t b[kWarpColumns / 16][4];
#pragma unroll
    for (int n = 0; n < kWarpColumns / 16; ++n) {
      const int column = warp_column + 16 * n + lane / 16 * 8;
      if constexpr (kOutIn) {
        ptx::ldmatrix_x4(b[n], stage.weight.at(column + lane % 8, k + lane / 8 % 2 * 8));
      } else {
        ptx::ldmatrix_x4_trans(b[n], stage.weight.at(k + lane % 16, column));
      }
    }
#pragma unroll
    for (int m = 0; m < kWarpRows / 16; ++m) {
      std::uint32_t a[4];
      ptx::ldmatrix_x4(a, stage.x.at(warp_row + 16 * m + lane % 16, k + lane / 16 * 8));
#pragma unroll
      for (int n = 0; n < kWarpColumns / 8; ++n) {
        ptx::mma_m16n8k16<T>(accumulators[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }
}

template <class T, bool kOutIn, bool kPlain>
__global__ void __launch_bounds__(kThreads, kPlain ? 2 : 1)
    tiled_kernel(const __grid_constant__ DenseGemms arguments) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kOutIn>*>(memory);
  ptx::griddepcontrol_launch_dependents();
  const DenseGemms::Share share = arguments.share(blockIdx.x);
  const DenseGemm& p = share.product;
  const int first_row = share.row_tile * kTile;
  const int first_column = share.column_tile * kTile;
  const int warp = warp_index();
  const int warp_row = warp % 2 * kWarpRows;
  const int warp_column = warp / 2 * kWarpColumns;
  const bool has_work = first_row + warp_row < arguments.rows && first_column + warp_column < p.y.width;
  const int inputs = p.x.width;
  const int steps = ceil_div(inputs, kStageInputs);
  const Copier<true, kPlain> x_copier(p.x, first_row, arguments.rows);
  const Copier<kOutIn, kPlain> weight_copier(p.weight, first_column, p.y.width);
  ptx::griddepcontrol_wait();

  WarpAccumulators accumulators = {};
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step >= 0) {
      // After this the step's stage is full, and all warps have left the one that is filled next.
      ptx::cp_async_wait_group<kStages - 2>();
      __syncthreads();
    }
    if (const int next = step + kStages - 1; next < steps) {
      Stage<kOutIn>& stage = shared.stages[next % kStages];
      x_copier.fill(stage.x, next * kStageInputs, inputs, p.whole_x, p.before);
      weight_copier.fill(stage.weight, next * kStageInputs, inputs, p.whole_weight, Nonlinearity::none);
    }
    ptx::cp_async_commit_group();
    if (step >= 0 && has_work)
      multiply_stage<T>(shared.stages[step % kStages], warp_row, warp_column, accumulators);
  }

  __syncthreads();
  const int lane = lane_index();
#pragma unroll
  for (int m = 0; m < kWarpRows / 8; ++m) {
#pragma unroll
    for (int n = 0; n < kWarpColumns / 8; ++n) {
      const float* pair = &accumulators[m / 2][n][m % 2 * 2];
      *reinterpret_cast<float2*>(
          &shared.accumulators[warp_row + 8 * m + lane / 4][warp_column + 8 * n + lane % 4 * 2]) =
          make_float2(pair[0], pair[1]);
    }
  }
  __syncthreads();
  constexpr int kFinishedRows = kTile / (kThreads / kWarpThreads);
  const int row = warp * kFinishedRows;
  const int rows = min(kFinishedRows, arguments.rows - first_row - row);
  p.prefetch_rows(first_row + row, rows, first_column + 4 * lane);
  p.finish_rows(first_row + row, rows, first_column + 4 * lane,
                [&](int i) { return &shared.accumulators[row + i][4 * lane]; });
}

template <bool kOutIn>
void launch_in_order(const rwkv::ProductsCall& call) {
  const DenseGemms arguments(call, [](const DenseGemm& p) { return ceil_div(p.y.width, kTile); });
  const Queue queue{call.products[0].x.device, call.stream};
  const Grid grid{arguments.blocks(kTile), kThreads, sizeof(Shared<kOutIn>)};
  with_type(call.products[0].x.dtype, [&]<class T>() {
    if (arguments.plain) return launch<tiled_kernel<T, kOutIn, true>>(queue, grid, arguments);
    launch<tiled_kernel<T, kOutIn, false>>(queue, grid, arguments);
  });
}

}  // namespace

void launch_dense_mma(const rwkv::ProductsCall& call) {
  call.order == rwkv::WeightOrder::out_in ? launch_in_order<true>(call) : launch_in_order<false>(call);
}

}  // namespace halfbyte::cuda
