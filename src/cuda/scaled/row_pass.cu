// The pass over whole rows of activations. Persistent blocks take one row after another, the last ones first:
// the kernel before this one has left those in L2.
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/scaled/quantizer.cuh"
#include "cuda/scaled/rank_sum.cuh"

namespace halfbyte::cuda::scaled {
namespace {

/// As many as fill a multiprocessor's registers.
constexpr int kMaxThreads = 512;

/// The vectors of a row that a thread keeps in registers. Any further ones are read again.
constexpr int kHeld = 3;

__device__ inline int column_of(int vector) { return (vector * blockDim.x + threadIdx.x) * 8; }

/// Every thread gets the result. Calls alternate between two buffers, so that one barrier is enough.
class BlockReduction {
 public:
  template <class Value, class Combine>
  __device__ Value reduce(Value value, Combine combine) {
    __shared__ Value buffers[2][kMaxThreads / kWarpThreads];
    const auto across_warp = [&] {
#pragma unroll
      for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
      }
    };
    across_warp();
    turn_ ^= 1;
    if (lane_index() == 0) buffers[turn_][threadIdx.x / kWarpThreads] = value;
    __syncthreads();
    value = lane_index() * kWarpThreads < blockDim.x ? buffers[turn_][lane_index()] : 0;
    across_warp();
    return value;
  }

 private:
  int turn_ = 0;
};

// A source of rows has `start(row, reduction)`, and `for_each(function)`, which calls `function(column, u)`
// for the thread's part of that row.

/// The layers' own rows: u = (x + shift) * factor, unrounded, where the factor is 1 / smooth or a norm's
/// weight. A thread's factors serve all its rows, and the next row is always on its way.
template <class T>
class FactoredRows {
 public:
  __device__ FactoredRows(const RowPass& pass, int first_row) : pass_(pass) {
    fetch(first_row);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) factors_[i] = factors(i);
  }

  __device__ void start(int row, BlockReduction& reduction) {
    row_ = row;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = unpack<T>(next_[i]);
    if (row >= gridDim.x) fetch(row - gridDim.x);
    if (pass_.norm_weight.data != nullptr) normalize(reduction);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) apply(factors_[i], held_[i]);
  }

  template <class Function>
  __device__ void for_each(Function function) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) function(column_of(i), held_[i]);
#pragma unroll 1
    for (int i = kHeld; column_of(i) < pass_.x.width; ++i) {
      Eight v = read(i);
      v.update([&](float value, int) { return value * norm_factor_; });
      apply(factors(i), v);
      function(column_of(i), v);
    }
  }

 private:
  __device__ Eight read(int vector) const {
    return unpack<T>(load_one<uint4>(pass_.x, row_, column_of(vector)));
  }

  __device__ void fetch(int row) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) next_[i] = load_one<uint4>(pass_.x, row, column_of(i));
  }

  /// Zeros past the end of the row.
  __device__ Eight factors(int vector) const {
    const bool normed = pass_.norm_weight.data != nullptr;
    const Matrix& from = normed ? pass_.norm_weight : pass_.quantizer.smooth;
    Eight v{{1, 1, 1, 1, 1, 1, 1, 1}};
    if (from.data != nullptr) v = load_one<Eight>(from, 0, column_of(vector));
    if (from.data != nullptr && !normed) v.update([](float value, int) { return __frcp_rn(value); });
    clear_past(pass_.x.width, column_of(vector), v);
    return v;
  }

  __device__ void apply(const Eight& factors, Eight& v) const {
    v.update(
        [&](float value, int i) { return __fmul_rn(__fadd_rn(value, pass_.quantizer.shift), factors[i]); });
  }

  __device__ void normalize(BlockReduction& reduction) {
    float squares = 0;
    const auto add = [&](const Eight& v) {
#pragma unroll
      for (int i = 0; i < 8; ++i) squares = fmaf(v[i], v[i], squares);
    };
#pragma unroll
    for (const Eight& v : held_) add(v);
#pragma unroll 1
    for (int i = kHeld; column_of(i) < pass_.x.width; ++i) add(read(i));
    squares = reduction.reduce(squares, [](float a, float b) { return a + b; });
    norm_factor_ = rsqrtf(squares / pass_.x.width + pass_.norm_epsilon);
#pragma unroll
    for (Eight& v : held_) v.update([&](float value, int) { return value * norm_factor_; });
  }

  const RowPass& pass_;
  Eight factors_[kHeld];
  Eight held_[kHeld];
  uint4 next_[kHeld];
  int row_ = 0;
  float norm_factor_ = 1;
};

/// The rows of any other int8 quantizer, computed anew each time.
template <class T>
class RoundedRows {
 public:
  __device__ RoundedRows(const RowPass& pass, int) : pass_(pass) {}

  __device__ void start(int row, BlockReduction&) { row_ = row; }

  template <class Function>
  __device__ void for_each(Function function) const {
#pragma unroll 1
    for (int i = 0; column_of(i) < pass_.quantizer.out.width; ++i) {
      Eight v[] = {pass_.quantizer.glu ? gated(column_of(i)) : read(column_of(i))};
      shift_and_smooth(pass_.quantizer, column_of(i), v);
      function(column_of(i), v[0]);
    }
  }

 private:
  __device__ Eight read(int column) const { return unpack<T>(load_one<uint4>(pass_.x, row_, column)); }

  __device__ Eight gated(int column) const {
    const Eight pairs[] = {read(2 * column), read(2 * column + 8)};
    Eight v;
    v.update([&](float, int i) {
      // Not by the hardware's tanh, whose error would show after rounding.
      const float z = pairs[i / 4][i % 4 * 2 + 1];
      return __fdividef(z, 1 + __expf(-2 * gelu_argument(z)));
    });
    round_to(pass_.quantizer.dtype, v);
    v.update([&](float gate, int i) { return __fmul_rn(gate, pairs[i / 4][i % 4 * 2]); });
    round_to(pass_.quantizer.dtype, v);
    return v;
  }

  const RowPass& pass_;
  int row_ = 0;
};

__device__ inline uint2 encode_int8(const Eight& v, int zero) {
  const auto code = [&](int i) { return (integer_code(v[i], -128.0F - zero, 127.0F - zero) + zero) & 255; };
  const auto word = [&](int i) { return code(i) | code(i + 1) << 8 | code(i + 2) << 16 | code(i + 3) << 24; };
  return {word(0), word(4)};
}

__device__ inline void store_bytes(const Codes& out, std::int64_t row, int column, uint2 bytes) {
  std::uint8_t* to = out.data + row * out.stride + column;
  if (reinterpret_cast<std::uintptr_t>(to) % 8 == 0 && column + 8 <= out.width) {
    *reinterpret_cast<uint2*>(to) = bytes;
    return;
  }
#pragma unroll 1
  for (int i = 0; i < min(8, out.width - column); ++i) to[i] = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
}

template <class Source>
__device__ void quantize_row(const Quantizer& quantizer, const Source& source, int row,
                             BlockReduction& reduction) {
  const CodeType type = quantizer.out.type == CodeType::int8 ? CodeType::int8 : CodeType::e4m3;
  std::uint32_t largest = 0;
  source.for_each([&](int, const Eight& u) { largest = max(largest, largest_magnitude(u)); });
  largest = reduction.reduce(largest, [](std::uint32_t a, std::uint32_t b) { return max(a, b); });
  const Step step(quantizer, type, largest);
  if (threadIdx.x == 0) quantizer.out.scales[row] = step.scale();
  source.for_each([&](int column, Eight u) {
    step.divide(quantizer, type, u);
    uint2 bytes{};
    if (type == CodeType::int8) {
      bytes = encode_int8(u, quantizer.int8.zero);
    } else if (step.scale() != 0) {
      bytes = pack_e4m3(u);
    }
    store_bytes(quantizer.out, row, column, bytes);
  });
}

template <class T, class Source>
__global__ void __launch_bounds__(kMaxThreads) row_pass_kernel(const __grid_constant__ RowPass pass) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const int first_row = pass.rows - 1 - blockIdx.x;
  Source source(pass, first_row);
  sum_ranks<T>(pass.rank_sum, pass.rows);
  BlockReduction reduction;
  for (int row = first_row; row >= 0; row -= gridDim.x) {
    source.start(row, reduction);
    if (pass.wide.data == nullptr) {
      quantize_row(pass.quantizer, source, row, reduction);
    } else if constexpr (std::is_same_v<Source, FactoredRows<T>>) {
      source.for_each([&](int column, const Eight& u) {
        if (column < pass.x.width) store_words<T>(pass.wide, row, column, u);
      });
    }
  }
}

}  // namespace

void run(const Queue& queue, const RowPass& pass, DType dtype) {
  const Quantizer& quantizer = pass.quantizer;
  const bool rounded =
      quantizer.out.type == CodeType::int8 &&
      (quantizer.dtype != DType::float32 || quantizer.glu || quantizer.smooth.data != nullptr);
  const int threads = std::min(round_up(ceil_div(pass.x.width, 8 * kHeld), kWarpThreads), kMaxThreads);
  const int resident = gpu_info(queue.device).multiprocessors * (kMaxThreads / threads) * (rounded ? 2 : 1);
  const Grid grid{dim3(std::min(pass.rows, resident)), threads};
  with_type(dtype, [&]<class T>() {
    if (rounded) return launch<row_pass_kernel<T, RoundedRows<T>>>(queue, grid, pass);
    launch<row_pass_kernel<T, FactoredRows<T>>>(queue, grid, pass);
  });
}

}  // namespace halfbyte::cuda::scaled
