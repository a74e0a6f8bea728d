// A few rows of x times codes that are read once, straight into registers. With 4 rows the arithmetic takes
// about as long as the reading, so it stays in float32, which every input type and any zero fit.
//
// A block walks K in chunks. It stages the chunk's x in shared memory, times the rows' scales if they have
// any, and each split of its threads (see VecquantTiling) sums its share of the stored rows. The splits are
// added in a fixed order at the end.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/vecquant/cuda/loads.cuh"
#include "ops/vecquant/cuda/tiling.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = VecquantTiling::kThreads;
constexpr int kRows = VecquantTiling::kRows;
constexpr int kColumns = VecquantTiling::kThreadColumns;
constexpr int kThreadInputs = 4;
constexpr int kChunkInputs = kThreads * kThreadInputs;

struct Arguments {
  VecquantCall call;
  VecquantTiling tiling;
  bool aligned;  ///< Every span is whole, and can be loaded as vectors.
};

struct alignas(16) RowValues {
  float at[kRows];
};

struct Chunk {
  RowValues x[kChunkInputs];  ///< 0 beyond K.
  float zeros[kChunkInputs];
  int groups[kChunkInputs];
};

union Shared {
  Chunk chunk;
  float sums[kRows][kThreads * kColumns];  ///< [row][split][column]
};

/// Loads beyond an edge repeat the last element, so that they need no branch.
__device__ std::int64_t within(std::int64_t index, std::int64_t size) {
  return index < size ? index : size - 1;
}

/// The block's part of `out`.
struct Tile {
  __device__ explicit Tile(const Arguments& arguments) {
    const auto row_tiles = static_cast<unsigned>(arguments.tiling.row_tiles);
    const auto column_tiles = static_cast<unsigned>(arguments.tiling.column_tiles);
    matrix = blockIdx.x / row_tiles / column_tiles;
    first_row = std::int64_t{blockIdx.x % row_tiles} * kRows;
    first_column = std::int64_t{blockIdx.x / row_tiles % column_tiles} * arguments.tiling.columns();
  }

  std::int64_t matrix;
  std::int64_t first_row;
  std::int64_t first_column;
};

template <bool kGrouped>
__device__ void stage(const VecquantCall& call, const Tile& tile, std::int64_t first, Chunk& chunk) {
  const auto place = [](int i) { return i * kThreads + static_cast<int>(threadIdx.x); };
  const auto input = [&](int i) { return within(first + place(i), call.inputs); };
  const auto x_index = [&](int i) {
    return (tile.matrix * call.rows + within(tile.first_row + i % kRows, call.rows)) * call.inputs +
           input(i / kRows);
  };
  float x[kThreadInputs * kRows];
  gather(call.x, call.x_dtype, x_index, x);
  Parameters<kThreadInputs> rows;
  rows.set_neutral();
  if (!kGrouped && call.scales_per == ScalesPer::row) rows.load(call, tile.matrix, input);

#pragma unroll
  for (int i = 0; i < kThreadInputs; ++i) {
    if constexpr (kGrouped) {
      const int group = call.g_idx[input(i)];
      const bool known = group >= 0 && group < call.groups;
      chunk.groups[place(i)] = known ? group : 0;
      if (!known) rows.scales[i] = NAN;
    } else {
      chunk.zeros[place(i)] = rows.zeros[i];
    }
    RowValues values;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      values.at[row] = first + place(i) < call.inputs ? x[i * kRows + row] * rows.scales[i] : 0;
    }
    chunk.x[place(i)] = values;
  }
}

/// One thread's sums. Scales of groups go into each weight; those of columns wait until the end.
template <class Span, bool kGrouped>
class ThreadSums {
 public:
  __device__ ThreadSums(const Arguments& arguments, const Tile& tile)
      : arguments_(arguments),
        matrix_(tile.matrix),
        first_column_(tile.first_column + threadIdx.x % arguments.tiling.split_threads * kColumns) {
    columns_.set_neutral();
    if (arguments.call.scales_per == ScalesPer::column && !kGrouped) use_group(0);
  }

  __device__ void add_chunk(const Chunk& chunk, std::int64_t first_input) {
    const VecquantCall& call = arguments_.call;
    if (first_column_ >= call.columns) return;
    const std::int64_t row_bytes = call.layout.row_bytes;
    const std::int64_t first_row = first_input / Span::kDepth;
    const std::int64_t first_byte = first_column_ / kColumns * Span::kBytes;
    const std::uint8_t* codes =
        call.codes + (matrix_ * call.layout.stored_rows + first_row) * row_bytes + first_byte;
    const int rows = min(call.layout.stored_rows - first_row, std::int64_t{kChunkInputs / Span::kDepth});
    const int bytes = min(row_bytes - first_byte, std::int64_t{Span::kBytes});
    const int splits = arguments_.tiling.splits();

    for (int row = threadIdx.x / arguments_.tiling.split_threads; row < rows; row += kInFlight * splits) {
      const auto address = [&](int i) { return codes + min(row + i * splits, rows - 1) * row_bytes; };
      Span spans[kInFlight];
      if (arguments_.aligned) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) spans[i].load_aligned(address(i));
      } else {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) spans[i].load_ragged(address(i), bytes);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (row + i * splits < rows) add_span(spans[i], chunk, (row + i * splits) * Span::kDepth);
      }
    }
  }

  __device__ void publish(Shared& shared) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        shared.sums[row][threadIdx.x * kColumns + i] = sums_[row][i] * (kGrouped ? 1 : columns_.scales[i]);
      }
    }
  }

 private:
  /// Spans that are loaded before the first is used. With groups, it is their parameters that a thread
  /// awaits.
  static constexpr int kInFlight = kGrouped ? 1 : std::max(2, 8 / Span::kDepth);

  __device__ void use_group(int group) {
    if (group == group_) return;
    group_ = group;
    const VecquantCall& call = arguments_.call;
    columns_.load(call, matrix_ * call.groups + group,
                  [&](int i) { return within(first_column_ + i, call.columns); });
  }

  __device__ void add_span(const Span& span, const Chunk& chunk, int first_input) {
#pragma unroll
    for (int depth = 0; depth < Span::kDepth; ++depth) {
      const int input = first_input + depth;
      if constexpr (kGrouped) use_group(chunk.groups[input]);
      const RowValues x = chunk.x[input];
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const float centred = span.code(i, depth) - columns_.zeros[i];
        const float weight = kGrouped ? centred * columns_.scales[i] : centred - chunk.zeros[input];
#pragma unroll
        for (int row = 0; row < kRows; ++row) sums_[row][i] = fmaf(x.at[row], weight, sums_[row][i]);
      }
    }
  }

  const Arguments& arguments_;
  std::int64_t matrix_;
  std::int64_t first_column_;
  int group_ = -1;
  Parameters<kColumns> columns_;
  float sums_[kRows][kColumns] = {};
};

__device__ void store(void* data, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::float32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == DType::float16) {
    static_cast<half*>(data)[index] = __float2half_rn(value);
  } else {
    static_cast<nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
  }
}

/// Adds up the splits. Neighbouring threads write neighbouring columns.
__device__ void write_tile(const Arguments& arguments, const Tile& tile, const Shared& shared) {
  const VecquantCall& call = arguments.call;
  const int width = arguments.tiling.columns();
  const int columns = min(call.columns - tile.first_column, std::int64_t{width});
  const int thread = threadIdx.x;
  if (thread >= columns) return;
  // Past the edge a thread reads its own first element again: any other belongs to a thread that writes it.
  const auto column = [&](int i) { return thread + i * kThreads < columns ? thread + i * kThreads : thread; };
#pragma unroll 1
  for (int row = 0; row < kRows && tile.first_row + row < call.rows; ++row) {
    const std::int64_t first =
        (tile.matrix * call.rows + tile.first_row + row) * call.columns + tile.first_column;
    const auto index = [&](int i) { return first + column(i); };
    float earlier[kColumns] = {};
    if (call.accumulate) gather(call.out, call.out_dtype, index, earlier);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (thread + i * kThreads >= columns) break;
      float sum = 0;
#pragma unroll 1
      for (int place = column(i); place < kThreads * kColumns; place += width) sum += shared.sums[row][place];
      store(call.out, call.out_dtype, index(i), earlier[i] + sum);
    }
  }
}

template <class Span, bool kGrouped>
__global__ void __launch_bounds__(kThreads, kGrouped ? 1 : 2)
    vecquant_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ Shared shared;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const Tile tile(arguments);
  ThreadSums<Span, kGrouped> sums(arguments, tile);
  for (std::int64_t first = 0; first < arguments.call.inputs; first += kChunkInputs) {
    stage<kGrouped>(arguments.call, tile, first, shared.chunk);
    __syncthreads();
    sums.add_chunk(shared.chunk, first);
    __syncthreads();
  }
  sums.publish(shared);
  __syncthreads();
  write_tile(arguments, tile, shared);
}

template <class Span>
void launch_product(const VecquantCall& call, const Queue& queue) {
  const VecquantTiling tiling = choose_tiling(call, gpu_info(queue.device).multiprocessors);
  const std::int64_t blocks = call.batch * tiling.row_tiles * tiling.column_tiles;
  if (blocks > std::numeric_limits<int>::max()) {
    fail<UnsupportedError>("out: expected fewer than 2^31 tiles on a GPU, found ", blocks);
  }
  const bool aligned = reinterpret_cast<std::uintptr_t>(call.codes) % Span::kAlignment == 0 &&
                       call.layout.row_bytes % Span::kBytes == 0;
  const Grid grid{dim3(blocks), kThreads};
  if (call.scales_per == ScalesPer::group) {
    launch<vecquant_kernel<Span, true>>(queue, grid, Arguments{call, tiling, aligned});
  } else {
    launch<vecquant_kernel<Span, false>>(queue, grid, Arguments{call, tiling, aligned});
  }
}

}  // namespace

void vecquant(const VecquantCall& call, Device device, Stream stream) {
  const Queue queue{device, stream};
  const int depth = call.layout.depth;
  if (depth == 1 && call.layout.bits == 8) return launch_product<CodeSpan<8, 1>>(call, queue);
  if (depth == 1) return launch_product<CodeSpan<4, 1>>(call, queue);
  if (depth == 2) return launch_product<CodeSpan<4, 2>>(call, queue);
  if (depth == 4) return launch_product<CodeSpan<8, 4>>(call, queue);
  launch_product<CodeSpan<4, 8>>(call, queue);
}

}  // namespace halfbyte::cuda
