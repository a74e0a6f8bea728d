// A warp's 16 rows by 64 columns of activations: their down projection, and their 4-bit codes. The rows may
// come from memory or from a GEMM's accumulators.
#pragma once

#include "device/cuda/ptx/mma.cuh"
#include "ops/act_quant/cuda/split.cuh"

namespace halfbyte::cuda::act_quant {

inline constexpr int kFragmentRows = 16;
inline constexpr int kFragmentColumns = 64;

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

/// A thread's part of a fragment in 16 bits, as [2 * run + half].
struct FragmentWords {
  uint4 at[4];
};

/// The down projection to the ranks of a split.
template <class T>
class RankAccumulator {
 public:
  /// The fragment starts at `first_column` of the split.
  template <int kColumns>
  __device__ void add(const DownSplit<kColumns>& split, int first_column, const FragmentWords& words) {
    const Position at = Position::of(0, 0, first_column);
    uint4 down[2 * kOctets];
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) down[i] = split.at(rank_of(i), at.column(i / kOctets));
    multiply(down, words);
  }

  /// Slower, for ranks that are in no split.
  __device__ void add(const Projection& projection, int first_rank, const Position& at,
                      const FragmentWords& words) {
    uint4 down[2 * kOctets];
    load_all(projection.down, down, [&](int i) {
      return Cell{min(first_rank + rank_of(i), projection.rank - 1), at.column(i / kOctets)};
    });
    multiply(down, words);
  }

  __device__ void store(const Projection& projection, int first_rank, const Position& at, int split) const {
    const int pitch = projection.pitch();
    float* first = projection.parts + (std::int64_t{split} * projection.rows + at.row(0)) * pitch +
                   first_rank + lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* row = reinterpret_cast<float2*>(first + half * 8 * pitch);
      const int ranks = at.has_row(half) ? pitch - first_rank : 0;
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (8 * octet < ranks) row[4 * octet] = {sums_[octet][2 * half], sums_[octet][2 * half + 1]};
      }
    }
  }

 private:
  static constexpr int kOctets = kSplitRanks / 8;

  static __device__ int rank_of(int vector) { return vector % kOctets * 8 + lane_index() / 4; }

  /// The order of K within an instruction is free, so both operands are plain 16-byte vectors.
  __device__ void multiply(const uint4 (&down)[2 * kOctets], const FragmentWords& words) {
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

/// For any quantizer, and at the end of a row.
template <class T, int kColumns>
__device__ void encode_fragment(const Quantizer& quantizer, const SmoothSplit<kColumns>& split,
                                const Position& at, const FragmentWords& words, const Matrix& wide) {
  const Codes& out = quantizer.out;
  const bool short_groups = out.type == CodeType::e2m1;
  Eight v[2][2];
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    const EightDivisors smooth = split.at(at.column(run));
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

/// The same result for an INT4 layer's own quantizer, in a third of the instructions: what is exact in 16
/// bits is done on pairs, and only the lower end of unsigned codes can need clamping.
template <class T, int kColumns>
__device__ void encode_integer_fragment(const Quantizer& quantizer, const SmoothSplit<kColumns>& split,
                                        const Position& at, const FragmentWords& words, const Matrix& wide) {
  const Codes& out = quantizer.out;
  const CodeType type = out.type == CodeType::int4 ? CodeType::int4 : CodeType::uint4;
  const auto both = [](float value) { return bit_cast<Pair<T>>(pack_pair<T>(value, value)); };
  const Pair<T> shift = both(quantizer.shift);
  const Pair<T> floor = both(type == CodeType::int4 ? -INFINITY : 0);
  std::array<Pair<T>, 4> u[4];
  Pair<T> largest[] = {both(0), both(0)};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const EightDivisors smooth = split.at(at.column(i / 2));
    u[i] = bit_cast<std::array<Pair<T>, 4>>(words.at[i]);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 v = unpack_pair<T>(bit_cast<std::uint32_t>(__hadd2(u[i][j], shift)));
      u[i][j] = bit_cast<Pair<T>>(pack_pair<T>(smooth[2 * j].divide(v.x), smooth[2 * j + 1].divide(v.y)));
      largest[i % 2] = __hmax2_nan(largest[i % 2], __habs2(u[i][j]));
      u[i][j] = __hmax2(u[i][j], floor);
    }
  }
  // From here on, one word holds both rows' largest.
  auto rows = __hmax2_nan(Pair<T>(largest[0].x, largest[1].x), Pair<T>(largest[0].y, largest[1].y));
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2)
    rows = __hmax2_nan(
        rows, bit_cast<Pair<T>>(__shfl_xor_sync(kAllLanes, bit_cast<std::uint32_t>(rows), distance)));

  const Quantizer plain{kDtypeOf<T>};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Step step(plain, type, __float_as_uint(half == 0 ? float(rows.x) : float(rows.y)));
    const float bias = __uint_as_float(kIntegerCodeBias);
    Eight v[2];
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      v[run] = unpack<T>(bit_cast<uint4>(u[2 * run + half]));
      step.divide(plain, type, v[run]);
      v[run].update([&](float value, int) { return __fadd_rn(value, bias); });
    }
    const std::int64_t row = at.row(half);
    if (wide.data != nullptr) {
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        v[run].update([&](float code, int) { return __fadd_rn(code, -bias) * step.scale(); });
        if (at.has_row(half)) store_words<T>(wide, row, at.column(run), v[run]);
      }
    } else {
      const unsigned column = at.column(0);
      auto* codes = reinterpret_cast<std::uint32_t*>(out.data + row * out.stride + column / 2);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const std::uint32_t word =
            join_nibbles(type == CodeType::int4 ? -8 : 0, [&](int i) { return __float_as_uint(v[run][i]); });
        if (at.has_row(half)) codes[run * kRunChannels / 8] = word;
      }
      if (at.has_row(half) && column % kFragmentColumns == 0)
        out.scales[row * ceil_div(out.width, kFragmentColumns) + column / kFragmentColumns] = step.scale();
    }
  }
}

template <class T>
__device__ bool encodes_in_pairs(const Quantizer& quantizer) {
  return quantizer.in_pairs && quantizer.dtype == kDtypeOf<T>;
}

/// For the fragment from `first_column`, a multiple of 64. If `wide` has data, it gets the codes times their
/// scales, and the quantizer's own output nothing.
template <class T, int kColumns>
__device__ void quantize_fragment(const Quantizer& quantizer, const SmoothSplit<kColumns>& split,
                                  int first_column, const Position& at, const FragmentWords& words,
                                  const Matrix& wide = {}) {
  if (encodes_in_pairs<T>(quantizer) && first_column + kFragmentColumns <= quantizer.out.width)
    return encode_integer_fragment<T>(quantizer, split, at, words, wide);
  encode_fragment<T>(quantizer, split, at, words, wide);
}

}  // namespace halfbyte::cuda::act_quant
