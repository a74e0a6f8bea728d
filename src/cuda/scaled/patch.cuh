// A warp's 16 rows by 64 columns of activations: their down projection, and their 4-bit codes. The rows may
// come from memory or from a product's accumulators.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/scaled/quantizer.cuh"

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

/// The down projection to 32 ranks.
template <class T>
class RankAccumulator {
 public:
  static constexpr int kOctets = 4;
  static constexpr int kRanks = 8 * kOctets;

  __device__ RankAccumulator(const Projection& projection, int first_rank)
      : projection_(projection), first_rank_(first_rank) {}

  /// The order of K within an instruction is free, so both operands are plain 16-byte vectors.
  __device__ void add(const Position& at, const PatchWords& words) {
    uint4 down[2 * kOctets];
    load_all(projection_.down, down, [&](int i) {
      return Cell{min(first_rank_ + i % kOctets * 8 + lane_index() / 4, projection_.rank - 1),
                  at.column(i / kOctets)};
    });
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const uint4* rows = words.at + i / kOctets * 2;
      float* sums = sums_[i % kOctets];
      ptx::mma_m16n8k16<T>(sums, {rows[0].x, rows[1].x, rows[0].y, rows[1].y}, down[i].x, down[i].y);
      ptx::mma_m16n8k16<T>(sums, {rows[0].z, rows[1].z, rows[0].w, rows[1].w}, down[i].z, down[i].w);
    }
  }

  /// Goes on from what this thread has stored.
  __device__ void resume(const Position& at, int slice) {
    for_each_pair(at, slice, [](float* sums, const float2* part) {
      const float2 pair = *part;
      sums[0] = pair.x;
      sums[1] = pair.y;
    });
  }

  __device__ void store(const Position& at, int slice) {
    for_each_pair(at, slice, [](const float* sums, float2* part) { *part = make_float2(sums[0], sums[1]); });
  }

 private:
  template <class Function>
  __device__ void for_each_pair(const Position& at, int slice, Function function) {
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int rank = first_rank_ + i / 2 * 8 + lane_index() % 4 * 2;
      const std::int64_t row = std::int64_t{slice} * projection_.rows + at.row(i % 2);
      if (!at.has_row(i % 2) || rank >= projection_.pitch()) continue;
      function(sums_[i / 2] + i % 2 * 2,
               reinterpret_cast<float2*>(projection_.parts + row * projection_.pitch() + rank));
    }
  }

  const Projection& projection_;
  int first_rank_;
  float sums_[kOctets][4] = {};
};

/// The patch starts on a multiple of 64 columns.
template <class T>
__device__ void quantize_patch(const Quantizer& quantizer, const Position& at, const PatchWords& words) {
  Eight v[2][2] = {{unpack<T>(words.at[0]), unpack<T>(words.at[1])},
                   {unpack<T>(words.at[2]), unpack<T>(words.at[3])}};
  const Codes& out = quantizer.out;
  const bool short_groups = out.type == CodeType::e2m1;
  shift_and_smooth(quantizer, at.column(0), v[0]);
  shift_and_smooth(quantizer, at.column(1), v[1]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    std::uint32_t largest[] = {largest_magnitude(v[0][half]), largest_magnitude(v[1][half])};
#pragma unroll
    for (std::uint32_t& bits : largest) bits = max(bits, __shfl_xor_sync(kAllLanes, bits, 1));
    if (!short_groups) {
      const std::uint32_t both = max(largest[0], largest[1]);
      largest[0] = max(both, __shfl_xor_sync(kAllLanes, both, 2));
    }
    Step step(quantizer, out.type, largest[0]);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      if (run == 1 && short_groups) step = Step(quantizer, CodeType::e2m1, largest[1]);
      step.divide(quantizer, out.type, v[run][half]);
      const std::uint32_t word = encode_nibbles(out.type, v[run][half]);
      const int group = at.column(run) >> out.group_shift();
      if (!at.has_row(half) || group >= out.groups()) continue;
      const std::int64_t row = at.row(half);
      *reinterpret_cast<std::uint32_t*>(out.data + row * out.stride + at.column(run) / 2) = word;
      if (at.column(run) == group << out.group_shift()) out.scales[row * out.groups() + group] = step.scale();
    }
  }
}

}  // namespace halfbyte::cuda::scaled
