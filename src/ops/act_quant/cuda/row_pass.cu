// The pass over whole rows of activations. Persistent blocks take one row after another, the last ones first:
// the kernel before this one has left those in L2.
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/act_quant/cuda/quantizer.cuh"
#include "ops/act_quant/cuda/rank_sum.cuh"

namespace halfbyte::cuda::act_quant {
namespace {

/// As many as fill a multiprocessor's registers.
constexpr int kMaxThreads = 512;

/// The vectors of a row that a thread keeps in registers. Any further ones are read again.
constexpr int kHeld = 3;

__device__ inline int column_of(int vector) { return (vector * blockDim.x + threadIdx.x) * 8; }

/// Every thread gets the result. Calls alternate between two buffers, so that one barrier is enough.
class BlockReduction {
 public:
  __device__ float sum(float value) {
    return reduce(value, [](float part) { return warp_sum(part); });
  }
  __device__ std::uint32_t largest(std::uint32_t value) {
    return reduce(value, [](std::uint32_t part) { return ptx::redux_max(part); });
  }

 private:
  template <class Value, class AcrossWarp>
  __device__ Value reduce(Value value, AcrossWarp across_warp) {
    __shared__ Value buffers[2][kMaxThreads / kWarpThreads];
    value = across_warp(value);
    turn_ ^= 1;
    if (lane_index() == 0) buffers[turn_][threadIdx.x / kWarpThreads] = value;
    __syncthreads();
    return across_warp(lane_index() * kWarpThreads < blockDim.x ? buffers[turn_][lane_index()] : 0);
  }

  int turn_ = 0;
};

// A source of rows has `start(row, reduction)`, and `for_each(function)`, which calls `function(column, u)`
// for the thread's part of that row.

/// The layers' own rows: u = (x + shift) * factor, unrounded, where the factor is 1 / smooth or a norm's
/// weight. A thread's factors serve all its rows, and the next rows are always on their way.
/// `kWhole` promises that the rows of x and of the codes are whole, aligned vectors.
template <class T, bool kWhole>
class FactoredRows {
 public:
  static constexpr bool kWholeVectors = kWhole;
  static constexpr bool kRounded = false;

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

  /// The next row comes into registers, and the one after it as far as L2.
  __device__ void fetch(int row) {
    const auto* vectors =
        reinterpret_cast<const uint4*>(static_cast<const T*>(pass_.x.data) + row * pass_.x.stride);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if constexpr (kWhole) {
        next_[i] = column_of(i) < pass_.x.width ? vectors[column_of(i) / 8] : uint4{};
      } else {
        next_[i] = load_one<uint4>(pass_.x, row, column_of(i));
      }
    }
    if (kWhole && row >= gridDim.x && 64 * threadIdx.x < pass_.x.width)
      ptx::prefetch_l2(vectors - gridDim.x * (pass_.x.stride / 8) + 8 * threadIdx.x);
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
    squares = reduction.sum(squares);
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
  static constexpr bool kWholeVectors = false;
  static constexpr bool kRounded = true;

  __device__ RoundedRows(const RowPass& pass, int) : pass_(pass) {}

  __device__ void start(int row, BlockReduction&) { row_ = row; }

  template <class Function>
  __device__ void for_each(Function function) const {
#pragma unroll 1
    for (int i = 0; column_of(i) < pass_.quantizer.out.width; ++i) {
      const Quantizer& quantizer = pass_.quantizer;
      Eight v = quantizer.glu ? gated(column_of(i)) : read(column_of(i));
      if (quantizer.smooth.data == nullptr) {
        shift_and_smooth(quantizer, nullptr, column_of(i), v);
      } else {
        const Eight values = load_one<Eight>(quantizer.smooth, 0, column_of(i));
        EightDivisors smooth;
#pragma unroll
        for (int j = 0; j < 8; ++j) smooth[j] = Divisor(values[j]);
        shift_and_smooth(quantizer, &smooth, column_of(i), v);
      }
      function(column_of(i), v);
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
  const auto code = [&](int i) { return integer_code(v[i], -128.0F - zero, 127.0F - zero) + zero; };
  const auto pair = [&](int i) { return __byte_perm(code(i), code(i + 1), 0x40); };
  return {__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)};
}

template <CodeType kType, class Source>
__device__ void encode_row(const Quantizer& quantizer, const Source& source, int row, std::uint32_t largest) {
  const Step step(quantizer, kType, largest);
  if (threadIdx.x == 0) quantizer.out.scales[row] = step.scale();
  source.for_each([&](int column, Eight u) {
    if (kType == CodeType::int8) step.divide(quantizer, kType, u);
    const uint2 bytes = kType == CodeType::int8 ? encode_int8(u, quantizer.int8.zero) : encode_e4m3(step, u);
    store_bytes<Source::kWholeVectors>(quantizer.out, row, column, bytes);
  });
}

template <class Source>
__device__ void quantize_row(Quantizer quantizer, const Source& source, int row, BlockReduction& reduction) {
  std::uint32_t largest = 0;
  source.for_each([&](int, const Eight& u) { largest = max(largest, largest_magnitude(u)); });
  largest = reduction.largest(largest);
  if constexpr (!Source::kRounded) {
    quantizer.dtype = DType::float32;
    quantizer.by_reciprocal = false;
    if (quantizer.out.type == CodeType::e4m3)
      return encode_row<CodeType::e4m3>(quantizer, source, row, largest);
  }
  encode_row<CodeType::int8>(quantizer, source, row, largest);
}

template <class T, class Source>
__global__ void __launch_bounds__(kMaxThreads) row_pass_kernel(const __grid_constant__ RowPass pass) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const int first_row = pass.rows - 1 - blockIdx.x;
  Source source(pass, first_row);
  sum_ranks<T>(pass.rank_sum, pass.rows, gridDim.x);
  BlockReduction reduction;
  for (int row = first_row; row >= 0; row -= gridDim.x) {
    source.start(row, reduction);
    if (pass.wide.data == nullptr) {
      quantize_row(pass.quantizer, source, row, reduction);
    } else if constexpr (!Source::kRounded) {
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
      quantizer.out.type == CodeType::int8 && (quantizer.dtype != DType::float32 || quantizer.glu ||
                                               quantizer.by_reciprocal || quantizer.smooth.data != nullptr);
  const bool whole = pass.x.aligned && pass.x.width % 8 == 0 && quantizer.out.in_whole_vectors();
  const int threads = std::min(round_up(ceil_div(pass.x.width, 8 * kHeld), kWarpThreads), kMaxThreads);
  const int resident = gpu_info(queue.device).multiprocessors * (kMaxThreads / threads) * (rounded ? 2 : 1);
  const Grid grid{dim3(std::min(pass.rows, resident)), threads};
  with_type(dtype, [&]<class T>() {
    if (rounded) return launch<row_pass_kernel<T, RoundedRows<T>>>(queue, grid, pass);
    if (whole) return launch<row_pass_kernel<T, FactoredRows<T, true>>>(queue, grid, pass);
    launch<row_pass_kernel<T, FactoredRows<T, false>>>(queue, grid, pass);
  });
}

}  // namespace halfbyte::cuda::act_quant
