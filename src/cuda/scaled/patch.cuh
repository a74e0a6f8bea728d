// A warp's 16 rows by 64 columns of activations: their down projection, and their 4-bit codes. The rows may
// come from memory or from a product's accumulators.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/scaled/slice.cuh"

namespace halfbyte::cuda::scaled {

inline constexpr int kPatchRows = 16;
inline constexpr int kPatchColumns = 64;

/// In each run of 32 columns, a thread holds eight neighbours in two rows that lie eight apart.
struct Position {
  int first_row;
  int end_row;  ///< Rows from here on are not written.
  int first_column;

  /// For a warp's rows and columns from these on.
  static __device__ Position of(int row, int end_row, int column) {
    return {row + lane_index() / 4, end_row, column + lane_index() % 4 * 8};
  }

  __device__ int row(int half) const { return first_row + 8 * half; }
  __device__ bool has_row(int half) const { return row(half) < end_row; }
  __device__ int nearest_row(int half) const { return min(row(half), end_row - 1); }
  __device__ int column(int run) const { return first_column + run * kRunChannels; }
};

/// A thread's part of a patch in 16 bits, as [2 * run + half].
struct PatchWords {
  uint4 at[4];
};

/// The down projection to the ranks of a slice.
template <class T>
class RankAccumulator {
 public:
  template <int kColumns>
  __device__ void add(const Slice<kColumns>& slice, const Position& at, const PatchWords& words) {
    uint4 down[2 * kOctets];
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) down[i] = slice.down(rank_of(i), at.column(i / kOctets));
    multiply(down, words);
  }

  /// Slower, for ranks that are in no slice.
  __device__ void add(const Projection& projection, int first_rank, const Position& at,
                      const PatchWords& words) {
    uint4 down[2 * kOctets];
    load_all(projection.down, down, [&](int i) {
      return Cell{min(first_rank + rank_of(i), projection.rank - 1), at.column(i / kOctets)};
    });
    multiply(down, words);
  }

  __device__ void store(const Projection& projection, int first_rank, const Position& at, int slice) const {
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int rank = first_rank + i / 2 * 8 + lane_index() % 4 * 2;
      const std::int64_t row = std::int64_t{slice} * projection.rows + at.row(i % 2);
      if (!at.has_row(i % 2) || rank >= projection.pitch()) continue;
      const float* pair = sums_[i / 2] + i % 2 * 2;
      *reinterpret_cast<float2*>(projection.parts + row * projection.pitch() + rank) = {pair[0], pair[1]};
    }
  }

 private:
  static constexpr int kOctets = kSliceRanks / 8;

  static __device__ int rank_of(int vector) { return vector % kOctets * 8 + lane_index() / 4; }

  /// The order of K within an instruction is free, so both operands are plain 16-byte vectors.
  __device__ void multiply(const uint4 (&down)[2 * kOctets], const PatchWords& words) {
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const uint4* rows = words.at + i / kOctets * 2;
      float* sums = sums_[i % kOctets];
      ptx::mma_m16n8k16<T>(sums, {rows[0].x, rows[1].x, rows[0].y, rows[1].y}, down[i].x, down[i].y);
      ptx::mma_m16n8k16<T>(sums, {rows[0].z, rows[1].z, rows[0].w, rows[1].w}, down[i].z, down[i].w);
    }
  }

  float sums_[kOctets][4] = {};
};

template <class T, int kColumns>
__device__ void encode_patch(const Quantizer& quantizer, const Slice<kColumns>& slice, const Position& at,
                             const PatchWords& words, const Matrix& wide) {
  const Codes& out = quantizer.out;
  const bool short_groups = out.type == CodeType::e2m1;
  Eight v[2][2];
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    const EightDivisors smooth = slice.smooth(at.column(run));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      v[run][half] = unpack<T>(words.at[2 * run + half]);
      shift_and_smooth(quantizer, &smooth, at.column(run), v[run][half]);
    }
  }

  std::uint32_t codes[2][2];
  float scales[2][2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    std::uint32_t largest[] = {largest_magnitude(v[0][half]), largest_magnitude(v[1][half])};
    if (!short_groups) largest[0] = max(largest[0], largest[1]);
    largest[0] = max(largest[0], __shfl_xor_sync(kAllLanes, largest[0], 1));
    if (short_groups) largest[1] = max(largest[1], __shfl_xor_sync(kAllLanes, largest[1], 1));
    if (!short_groups) largest[0] = max(largest[0], __shfl_xor_sync(kAllLanes, largest[0], 2));
    Step step(quantizer, out.type, largest[0]);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      if (run == 1 && short_groups) step = Step(quantizer, CodeType::e2m1, largest[1]);
      step.divide(quantizer, out.type, v[run][half]);
      codes[run][half] = encode_nibbles(out.type, v[run][half]);
      scales[run][half] = step.scale();
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int run = i % 2;
    const int half = i / 2;
    const std::int64_t row = at.row(half);
    const int group = at.column(run) >> out.group_shift();
    if (wide.data != nullptr) {
      Eight values = decode_nibbles(out.type, codes[run][half]);
      values.update([&](float value, int) { return value * scales[run][half]; });
      if (at.has_row(half) && at.column(run) < out.width) store_words<T>(wide, row, at.column(run), values);
    } else if (at.has_row(half) && group < out.groups()) {
      *reinterpret_cast<std::uint32_t*>(out.data + row * out.stride + at.column(run) / 2) = codes[run][half];
      if (at.column(run) == group << out.group_shift())
        out.scales[row * out.groups() + group] = scales[run][half];
    }
  }
}

/// The patch starts on a multiple of 64 columns. If `wide` has data, it gets the codes times their scales,
/// and the quantizer's own output nothing.
template <class T, int kColumns>
__device__ void quantize_patch(Quantizer quantizer, const Slice<kColumns>& slice, const Position& at,
                               const PatchWords& words, const Matrix& wide = {}) {
  if (quantizer.dtype != kDtypeOf<T> || quantizer.by_reciprocal || quantizer.out.type == CodeType::e2m1) {
    return encode_patch<T>(quantizer, slice, at, words, wide);
  }
  // An INT4 layer's own quantizer. Told what it is, the compiler makes a copy without the branches.
  quantizer.dtype = kDtypeOf<T>;
  quantizer.by_reciprocal = false;
  quantizer.out.type = quantizer.out.type == CodeType::int4 ? CodeType::int4 : CodeType::uint4;
  encode_patch<T>(quantizer, slice, at, words, wide);
}

}  // namespace halfbyte::cuda::scaled
