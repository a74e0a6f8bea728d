// These run a few times for each layer of a model, so they are plain: no tensor cores and no pipelines.
#include <algorithm>

#include "core/arithmetic.h"
#include "device/cuda/launch.h"
#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "quantize/kernels.h"

namespace halfbyte::cuda {
namespace {

/// A matrix with any strides, or nothing.
struct Elements {
  explicit Elements(const TensorView& matrix)
      : data(matrix ? matrix.data : nullptr),
        dtype(matrix.dtype),
        rows(static_cast<int>(matrix.shape[0])),
        columns(static_cast<int>(matrix.shape[1])),
        row_stride(matrix.strides[0]),
        column_stride(matrix.strides[1]) {}

  template <class T = float>
  __device__ T& at(int row, int column) const {
    return static_cast<T*>(data)[row * row_stride + column * column_stride];
  }

  __device__ float load(int row, int column) const {
    if (dtype == DType::float32) return at(row, column);
    const std::uint32_t bits = at<std::uint16_t>(row, column);
    return dtype == DType::float16 ? unpack_pair<half>(bits).x : unpack_pair<nv_bfloat16>(bits).x;
  }

  __device__ void store(int row, int column, float value) const {
    if (dtype == DType::float32) {
      at(row, column) = value;
    } else if (dtype == DType::uint8) {
      at<std::uint8_t>(row, column) = static_cast<std::uint8_t>(value);
    } else {
      at<std::uint16_t>(row, column) = static_cast<std::uint16_t>(
          dtype == DType::float16 ? pack_pair<half>(value, 0) : pack_pair<nv_bfloat16>(value, 0));
    }
  }

  void* data;
  DType dtype;
  int rows, columns;
  std::int64_t row_stride, column_stride;
};

template <class T>
const T* pointer(const TensorView& vector) {
  return vector ? static_cast<const T*>(vector.data) : nullptr;
}

constexpr int kRowThreads = 128;

struct CopyArguments {
  Elements from, to, minus;
  const std::int32_t *rows, *columns;
  const float *row_factors, *column_factors;
  bool mirrored, squared_relu;
};

/// A block for each row.
__global__ void __launch_bounds__(kRowThreads) copy_kernel(const __grid_constant__ CopyArguments a) {
  ptx::griddepcontrol_wait();
  const int row = blockIdx.x;
  const int i = a.rows != nullptr ? a.rows[row] : row;
  for (int column = threadIdx.x; column < a.to.columns; column += kRowThreads) {
    const int j = a.columns != nullptr ? a.columns[column] : column;
    const bool swap = a.mirrored && j < i;
    float value = a.from.load(swap ? j : i, swap ? i : j);
    if (a.minus.data != nullptr) value -= a.minus.load(swap ? j : i, swap ? i : j);
    if (a.row_factors != nullptr) value *= a.row_factors[row];
    if (a.column_factors != nullptr) value *= a.column_factors[column];
    a.to.store(row, column, a.squared_relu ? value * fmaxf(value, 0) : value);
  }
}

struct SquaresArguments {
  Elements x;
  float* out;
};

/// A warp for each row.
__global__ void __launch_bounds__(kWarpThreads) squares_kernel(const __grid_constant__ SquaresArguments a) {
  ptx::griddepcontrol_wait();
  float sum = 0;
  for (int column = threadIdx.x; column < a.x.columns; column += kWarpThreads) {
    const float value = a.x.load(blockIdx.x, column);
    sum = fmaf(value, value, sum);
  }
  sum = warp_sum(sum);
  if (threadIdx.x == 0) a.out[blockIdx.x] = sum;
}

constexpr int kTile = 128;
constexpr int kDepth = 16;
constexpr int kProductThreads = 256;
constexpr int kFetches = kTile * kDepth / kProductThreads;

struct ProductArguments {
  Elements a, b, c;
  float factor;
  bool upper;
};

/// A block makes a tile of c. Each thread has a square of 4 x 4 sums in each quarter of it, and fetches its
/// part of the next operands while it multiplies.
__global__ void __launch_bounds__(kProductThreads, 2)
    product_kernel(const __grid_constant__ ProductArguments p) {
  __shared__ float4 a_tile[kDepth][kTile / 4 + 1];
  __shared__ float4 b_tile[kDepth][kTile / 4];
  ptx::griddepcontrol_wait();
  if (p.upper && blockIdx.x < blockIdx.y) return;
  const int thread = threadIdx.x;
  const int first_row = blockIdx.y * kTile;
  const int first_column = blockIdx.x * kTile;
  const int own = thread % kTile;
  const int first_k = thread / kTile * kFetches;
  const float* a = &p.a.at(min(first_row + own, p.c.rows - 1), first_k);
  const float* b = &p.b.at(first_k, min(first_column + own, p.c.columns - 1));

  float a_next[kFetches];
  float b_next[kFetches];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int i = 0; i < kFetches; ++i, a += p.a.column_stride, b += p.b.row_stride) {
      const bool inside = first + first_k + i < p.b.rows;
      a_next[i] = inside ? *a : 0;
      b_next[i] = inside ? *b : 0;
    }
    a += (kDepth - kFetches) * p.a.column_stride;
    b += (kDepth - kFetches) * p.b.row_stride;
  };

  float sums[8][8] = {};
  fetch(0);
  for (int first = 0; first < p.b.rows; first += kDepth) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      reinterpret_cast<float*>(a_tile[first_k + i])[own] = a_next[i];
      reinterpret_cast<float*>(b_tile[first_k + i])[own] = b_next[i];
    }
    __syncthreads();
    fetch(first + kDepth);
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
      const float4 a0 = a_tile[k][thread / 16];
      const float4 a1 = a_tile[k][thread / 16 + 16];
      const float4 b0 = b_tile[k][thread % 16];
      const float4 b1 = b_tile[k][thread % 16 + 16];
      const float rows[] = {a0.x, a0.y, a0.z, a0.w, a1.x, a1.y, a1.z, a1.w};
      const float columns[] = {b0.x, b0.y, b0.z, b0.w, b1.x, b1.y, b1.z, b1.w};
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[i / 8][i % 8] = fmaf(rows[i / 8], columns[i % 8], sums[i / 8][i % 8]);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = first_row + i / 4 * 64 + thread / 16 * 4 + i % 4;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int column = first_column + j / 4 * 64 + thread % 16 * 4 + j % 4;
      if (row < p.c.rows && column < p.c.columns) p.c.at(row, column) += p.factor * sums[i][j];
    }
  }
}

constexpr int kPanel = SubstitutionCall::kMaxRows;

struct SubstitutionArguments {
  Elements triangle, x, weights, scales, zeros;
  const std::int32_t* groups;
  const float* factors;
  float top;
  bool upper;
};

/// A thread for each column of x. Shared memory is in the order of the steps.
__global__ void __launch_bounds__(kPanel)
    substitution_kernel(const __grid_constant__ SubstitutionArguments a) {
  __shared__ float triangle[kPanel][kPanel];
  __shared__ float solved[kPanel][kPanel];
  ptx::griddepcontrol_wait();
  const int rows = a.x.rows;
  const int thread = threadIdx.x;
  const auto place = [&](int step) { return a.upper ? rows - 1 - step : step; };
  for (int step = thread; step < rows; ++step)
    triangle[step][thread] = a.triangle.at(place(step), place(thread));
  __syncthreads();
  const int column = blockIdx.x * kPanel + thread;
  if (column >= a.x.columns) return;
  for (int step = 0; step < rows; ++step) {
    const int k = place(step);
    float x = a.x.at(k, column);
    for (int j = 0; j < step; ++j) x = fmaf(-triangle[step][j], solved[j][thread], x);
    x /= triangle[step][step];
    if (a.weights.data != nullptr) {
      const float weight = a.weights.at(k, column);
      const float size = a.scales.at(a.groups[k], column) / a.factors[k];
      const float zero = a.zeros.at(a.groups[k], column);
      const float code = fminf(fmaxf(rintf((weight + x) / size) + zero, 0), a.top);
      x = (code - zero) * size - weight;
      a.weights.at(k, column) = code;
    }
    a.x.at(k, column) = solved[step][thread] = x;
  }
}

}  // namespace

void copy_matrix(const MatrixCopyCall& call) {
  launch<copy_kernel>({call.to.device}, {dim3(call.to.shape[0]), kRowThreads},
                      CopyArguments{Elements(call.from), Elements(call.to), Elements(call.minus),
                                    pointer<std::int32_t>(call.rows), pointer<std::int32_t>(call.columns),
                                    pointer<float>(call.row_factors), pointer<float>(call.column_factors),
                                    call.mirrored, call.squared_relu});
}

void sum_row_squares(const RowSquaresCall& call) {
  launch<squares_kernel>({call.x.device}, {dim3(call.x.shape[0]), kWarpThreads},
                         SquaresArguments{Elements(call.x), static_cast<float*>(call.out.data)});
}

void add_product(const MatrixProductCall& call) {
  const dim3 tiles(ceil_div(call.c.shape[1], kTile), ceil_div(call.c.shape[0], kTile));
  launch<product_kernel>(
      {call.c.device}, {tiles, kProductThreads},
      ProductArguments{Elements(call.a), Elements(call.b), Elements(call.c), call.factor, call.upper});
}

void substitute(const SubstitutionCall& call) {
  launch<substitution_kernel>(
      {call.x.device}, {dim3(ceil_div(call.x.shape[1], kPanel)), kPanel},
      SubstitutionArguments{Elements(call.triangle), Elements(call.x), Elements(call.weights),
                            Elements(call.scales), Elements(call.zeros), pointer<std::int32_t>(call.groups),
                            pointer<float>(call.factors), call.top, call.upper});
}

}  // namespace halfbyte::cuda
