// Layer norm, and layer norm with token shift.
//
// A block takes a run of rows. It first finds their means and variances, and then goes down the run a vec4 of
// columns to a thread, with the parameters and the previous token in registers. With few rows the columns are
// divided among blocks too, each of which finds the statistics again. With many, a run of float32 rows is
// first copied to shared memory, as reading its rows in turn would leave memory idle.
//
// The block with a sequence's first row reads that sequence's slot, and also normalizes its last row and
// writes the slot. So no block reads what another writes.
#include <algorithm>

#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/norm/cuda/moments.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = kNormThreads;
constexpr int kWarps = kNormWarps;
constexpr int kMaxRunRows = 8;
constexpr int kMaxStagedBytes = 80 * 1024;  ///< Two such blocks fit on an H100, and one on any card.

struct Arguments {
  FloatRows x;
  FloatRows residual;
  FloatRows weight;
  FloatRows bias;
  FloatRows sum;
  float epsilon;
  int rows;
  rwkv::Sequences sequences;
  const std::int32_t* indices;
  FloatRows shift;
  std::int64_t slots;
  int count;  ///< Of outs. A plain norm has one, and no mixes.
  FloatRows mixes[rwkv::kMaxMixes];
  FloatRows outs[rwkv::kMaxMixes];
  int run_rows;
  bool staged;
};

struct RowRole {
  bool starts_sequence;
  bool fresh;
  int last_row;
  std::int64_t slot;
};

/// Statistics have these places: the run's rows, the last rows of the sequences that they start, and the row
/// before the run.
constexpr int kLastRows = kMaxRunRows;
constexpr int kRowBefore = 2 * kMaxRunRows;

struct Shared {
  Moments parts[kRowBefore + 1][kWarps];
  Scaling scalings[kRowBefore + 1];
  RowRole roles[kMaxRunRows];
};

template <bool kWhole, bool kShifted>
class NormBlock {
 public:
  __device__ NormBlock(const Arguments& arguments, Shared& shared, float* staged)
      : a_(arguments),
        shared_(shared),
        staged_(staged),
        first_(blockIdx.x * a_.run_rows),
        rows_(min(a_.run_rows, a_.rows - first_)) {}

  /// A decode step finds its parameters and its slot in no cache.
  __device__ void prefetch() const {
    const int column = first_column();
    if (a_.run_rows > 1 || column >= a_.x.width || threadIdx.x % 8 != 0) return;
    ptx::prefetch_l2(a_.weight.address(0, column));
    ptx::prefetch_l2(a_.bias.address(0, column));
    if constexpr (kShifted) {
      for (int i = 0; i < a_.count; ++i) ptx::prefetch_l2(a_.mixes[i].address(0, column));
      if (a_.sequences.single_rows) {
        ptx::prefetch_l2(a_.shift.address(likely_slot(a_.sequences, first_, a_.slots), column));
      }
    }
  }

  /// What a vec4 of columns needs whatever the statistics are.
  struct Operands {
    uint4 weight;
    uint4 bias;
    uint4 mixes[rwkv::kMaxMixes];
    uint4 x;       ///< Of the first row.
    uint4 stored;  ///< Its slot, in a decode step.
  };

  __device__ Operands fetch(int column) const {
    Operands operands{};
    if (column >= a_.x.width) return operands;
    const std::int64_t slot = kShifted && a_.sequences.single_rows ? a_.sequences.slot(first_) : 0;
    operands.weight = a_.weight.fetch<kWhole>(0, column);
    operands.bias = a_.bias.fetch<kWhole>(0, column);
#pragma unroll
    for (int m = 0; kShifted && m < rwkv::kMaxMixes; ++m) {
      if (m < a_.count) operands.mixes[m] = a_.mixes[m].fetch<kWhole>(0, column);
    }
    operands.x = a_.x.fetch<kWhole>(source_row(0), column);
    if (kShifted && a_.sequences.single_rows) operands.stored = a_.shift.fetch<kWhole>(slot, column);
    return operands;
  }

  __device__ void find_statistics() const {
    RowRole role{};
    const int thread = static_cast<int>(threadIdx.x);
    if (kShifted && thread < rows_) {
      const rwkv::Sequences& sequences = a_.sequences;
      const int s = sequences.owner(first_ + thread);
      role = {first_ + thread == sequences.first_row(s), sequences.fresh(s), sequences.end_row(s) - 1,
              sequences.slot(s)};
    }
    request_rows();
    for (int i = 0; i < rows_; ++i) measure(source_row(i), i);
    if constexpr (kShifted) {
      if (thread < rows_) shared_.roles[thread] = role;
      if (!a_.sequences.single_rows) {
        __syncthreads();
        if (!shared_.roles[0].starts_sequence) measure(first_ - 1, kRowBefore);
        for (int i = 0; i < rows_; ++i) {
          if (writes_later_row(i)) measure(shared_.roles[i].last_row, kLastRows + i);
        }
      }
    }
    __syncthreads();
    // Places that were not measured give numbers that nobody reads.
    const int place = min(thread / kWarps, kRowBefore);
    const Scaling scaling = Scaling::of(shared_.parts[place][thread % kWarps], a_.epsilon);
    if (thread == place * kWarps) shared_.scalings[place] = scaling;
    __syncthreads();
  }

  __device__ void run() const {
    Operands operands = fetch(first_column());
    find_statistics();
    const int stride = gridDim.y * 4 * kThreads;
#pragma unroll 1
    for (int column = first_column(); column < a_.x.width; column += stride) {
      write_vec4(column, operands);
      operands = fetch(column + stride);
    }
  }

 private:
  __device__ int first_column() const { return 4 * (blockIdx.y * kThreads + threadIdx.x); }

  __device__ int source_row(int i) const {
    return !kShifted && a_.indices != nullptr ? a_.indices[first_ + i] : first_ + i;
  }

  __device__ bool staged() const { return kWhole && kShifted && a_.staged; }

  /// The stage starts with the row before the run. A thread reads only the columns that it has copied.
  __device__ float* staged_at(int row, int column) const {
    return staged_ + (row - first_ + 1) * a_.x.width + column;
  }

  __device__ void request_rows() const {
    if (staged()) {
      for (int row = max(first_ - 1, 0); row < first_ + rows_; ++row) {
        for (int column = first_column(); column < a_.x.width; column += 4 * kThreads)
          ptx::cp_async(staged_at(row, column), a_.x.address(row, column));
      }
      ptx::cp_async_commit_group();
      return ptx::cp_async_wait_group<0>();
    }
    for (int i = 1; i < rows_; ++i) {
      for (int column = 32 * threadIdx.x; column < a_.x.width; column += 32 * kThreads)
        ptx::prefetch_l2(a_.x.address(source_row(i), column));
    }
  }

  __device__ uint4 fetch_x(int row, int column) const {
    if (staged() && row < first_ + rows_) return *reinterpret_cast<const uint4*>(staged_at(row, column));
    return a_.x.fetch<kWhole>(row, column);
  }

  __device__ bool writes_later_row(int i) const {
    return shared_.roles[i].starts_sequence && shared_.roles[i].last_row != first_ + i;
  }

  __device__ Vec4 add_residual(uint4 x, int row, int column) const {
    Vec4 sum = to_vec4(x, a_.x.dtype);
    if (!a_.residual) return sum;
    const Vec4 residual = a_.residual.load<kWhole>(row, column);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.at[i] += residual.at[i];
    return sum;
  }

  __device__ Vec4 load_sum(int row, int column) const {
    return add_residual(fetch_x(row, column), row, column);
  }

  __device__ void measure(int row, int place) const {
    const Moments warp = warp_moments<kWhole>(
        a_.x.width, [&](int column) { return fetch_x(row, column); },
        [&](uint4 bits, int column) { return add_residual(bits, row, column); });
    if (lane_index() == 0) shared_.parts[place][threadIdx.x / kWarpThreads] = warp;
  }

  __device__ void write_vec4(int column, const Operands& operands) const {
    const auto normalized = [&](Vec4 values, int place) {
      values = shared_.scalings[place].normalize(values, to_vec4(operands.weight, a_.weight.dtype),
                                                 to_vec4(operands.bias, a_.bias.dtype));
      return kShifted ? to_vec4(to_bits(values, a_.shift.dtype), a_.shift.dtype) : values;
    };

    uint4 next = operands.x;
    Vec4 previous{};
    if (kShifted && !shared_.roles[0].starts_sequence)
      previous = normalized(load_sum(first_ - 1, column), kRowBefore);
#pragma unroll 1
    for (int i = 0; i < rows_; ++i) {
      const int row = first_ + i;
      const RowRole role = kShifted ? shared_.roles[i] : RowRole{};
      uint4 stored{};
      if (role.starts_sequence && !role.fresh)
        stored =
            i == 0 && a_.sequences.single_rows ? operands.stored : a_.shift.fetch<kWhole>(role.slot, column);
      const Vec4 sum = add_residual(next, source_row(i), column);
      if (i + 1 < rows_) next = fetch_x(source_row(i + 1), column);
      if (a_.sum) a_.sum.store<kWhole>(row, column, sum);
      const Vec4 u = normalized(sum, i);
      if constexpr (kShifted) {
        if (role.starts_sequence) {
          previous = to_vec4(stored, a_.shift.dtype);
          a_.shift.store<kWhole>(
              role.slot, column,
              role.last_row == row ? u : normalized(load_sum(role.last_row, column), kLastRows + i));
        }
#pragma unroll
        for (int m = 0; m < rwkv::kMaxMixes; ++m) {
          if (m >= a_.count) break;
          const Vec4 mix = to_vec4(operands.mixes[m], a_.mixes[m].dtype);
          a_.outs[m].store<kWhole>(row, column, mix_tokens(mix, previous, u));
        }
        previous = u;
      } else {
        a_.outs[0].store<kWhole>(row, column, u);
      }
    }
  }

  const Arguments& a_;
  Shared& shared_;
  float* staged_;
  int first_;
  int rows_;
};

template <bool kWhole, bool kShifted>
__global__ void __maxnreg__(112) norm_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) float staged[];
  __shared__ Shared shared;
  ptx::griddepcontrol_launch_dependents();
  const NormBlock<kWhole, kShifted> block(arguments, shared, staged);
  block.prefetch();
  ptx::griddepcontrol_wait();
  block.run();
}

Arguments norm_arguments(const rwkv::Norm& norm, const rwkv::Batch& batch, std::int64_t rows) {
  return {FloatRows(norm.x),      FloatRows(norm.residual),    FloatRows(norm.weight),
          FloatRows(norm.bias),   FloatRows(norm.sum),         norm.epsilon,
          static_cast<int>(rows), rwkv::Sequences(batch, rows)};
}

template <bool kShifted>
void launch_norm(const Queue& queue, Arguments a) {
  const auto in_fours = [](const FloatRows& rows) { return rows.in_units_of(4); };
  const bool whole =
      std::ranges::all_of(std::array{a.x, a.residual, a.weight, a.bias, a.sum, a.shift}, in_fours) &&
      std::ranges::all_of(a.mixes, in_fours) && std::ranges::all_of(a.outs, in_fours);
  const int multiprocessors = gpu_info(queue.device).multiprocessors;
  a.run_rows = std::clamp(ceil_div(a.rows, 4 * multiprocessors), 1, kMaxRunRows);
  const int room_rows = kMaxStagedBytes / static_cast<int>(sizeof(float)) / a.x.width - 1;
  a.staged = whole && kShifted && a.x.dtype == DType::float32 && a.run_rows > 1 && room_rows > 1;
  if (a.staged) a.run_rows = std::min(a.run_rows, room_rows);
  const int runs = ceil_div(a.rows, a.run_rows);
  const int passes = ceil_div(a.x.width, 4 * kThreads);
  const Grid grid{dim3(runs, std::min(passes, ceil_div(multiprocessors, runs))), kThreads,
                  a.staged ? (a.run_rows + 1) * a.x.width * 4 : 0};
  if (whole) return launch<norm_kernel<true, kShifted>>(queue, grid, a);
  launch<norm_kernel<false, kShifted>>(queue, grid, a);
}

}  // namespace

void layer_norm(const rwkv::LayerNormCall& call) {
  Arguments arguments = norm_arguments(call.norm, {}, call.out.shape[0]);
  arguments.indices = static_cast<const std::int32_t*>(call.indices.data);
  arguments.count = 1;
  arguments.outs[0] = FloatRows(call.out);
  launch_norm<false>({call.out.device, call.stream}, arguments);
}

void token_shift(const rwkv::TokenShiftCall& call) {
  if (takes_one_token_kernel(call)) return shift_one_token(call);
  Arguments arguments = norm_arguments(call.norm, call.batch, call.norm.x.shape[0]);
  arguments.shift = FloatRows(call.shift);
  arguments.slots = call.shift.shape[0];
  arguments.count = call.count;
  for (int i = 0; i < call.count; ++i) {
    arguments.mixes[i] = FloatRows(call.mixes[i]);
    arguments.outs[i] = FloatRows(call.outs[i]);
  }
  launch_norm<true>({call.shift.device, call.stream}, arguments);
}

}  // namespace halfbyte::cuda
