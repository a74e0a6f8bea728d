// One warp's attention of 16 query rows over keys that arrive in blocks, on tensor cores, with a running
// softmax.
#pragma once

#include "cuda/attention/page_stream.cuh"
#include "cuda/ptx/ex2.cuh"
#include "cuda/ptx/mma.cuh"

namespace halfbyte::cuda {

inline constexpr int kQueryRows = 16;

/// The running maximum before any key. It is finite, so that a row with nothing visible makes no NaN.
inline constexpr float kNoScore = -1e30F;

/// Index 0 and 1 are a lane's two rows, lane / 4 and lane / 4 + 8.
template <class T, int kHeadSize, int kKeys>
class RunningAttention {
 public:
  using Head = SharedHead<T, kHeadSize>;

  /// A row sees the first `visible[row]` of these keys.
  __device__ void add_keys(const Head* queries, const Head* keys, const int (&visible)[2], float log2_scale) {
    const int lane = lane_index();
    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int channel = 0; channel < kHeadSize; channel += 32) {
      std::uint32_t a[2][4];
      ptx::ldmatrix_x4(a[0], &queries[lane % 16].values[channel + lane / 16 * 8]);
      ptx::ldmatrix_x4(a[1], &queries[lane % 16].values[channel + 16 + lane / 16 * 8]);
#pragma unroll
      for (int block = 0; block < kKeys / 8; ++block) {
        std::uint32_t b[4];
        ptx::ldmatrix_x4(b, &keys[block * 8 + lane % 8].values[channel + lane / 8 * 8]);
        ptx::mma_m16n8k16<T>(scores[block], a[0], b[0], b[1]);
        ptx::mma_m16n8k16<T>(scores[block], a[1], b[2], b[3]);
      }
    }
    if (__any_sync(kAllLanes, min(visible[0], visible[1]) < kKeys)) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (i / 4 * 8 + lane % 4 * 2 + i % 2 >= visible[i % 4 / 2]) scores[i / 4][i % 4] = -INFINITY;
      }
    }
    weigh(scores, 0, log2_scale);
    weigh(scores, 1, log2_scale);
  }

  /// The values of the keys last added.
  __device__ void add_values(const Head* values) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int block = 0; block < kHeadSize / 8; block += 2) {
        std::uint32_t b[4];
        ptx::ldmatrix_x4_trans(b, &values[step * 16 + lane % 16].values[(block + lane / 16) * 8]);
        ptx::mma_m16n8k16<T>(outputs_[block], weights_[step], b[0], b[1]);
        ptx::mma_m16n8k16<T>(outputs_[block + 1], weights_[step], b[2], b[3]);
      }
    }
  }

  /// The exponent of 2 that has been taken out of a row's weights.
  __device__ float maximum(int row) const { return maxima_[row]; }

  /// Called by the whole warp.
  __device__ float total_weight(int row) const { return warp_sum<4>(totals_[row]); }

  /// Calls `function(channel, pair)` for the lane's weighted sums, which are not yet divided by the total
  /// weight.
  template <class Function>
  __device__ void for_each_pair(int row, Function function) const {
#pragma unroll
    for (int block = 0; block < kHeadSize / 8; ++block) {
      function(block * 8 + lane_index() % 4 * 2,
               make_float2(outputs_[block][2 * row], outputs_[block][2 * row + 1]));
    }
  }

 private:
  __device__ void weigh(const float (&scores)[kKeys / 8][4], int row, float log2_scale) {
    float largest = -INFINITY;
#pragma unroll
    for (const auto& block : scores) largest = fmaxf(largest, fmaxf(block[2 * row], block[2 * row + 1]));
    const float maximum = fmaxf(maxima_[row], warp_max<4>(largest) * log2_scale);
    const float decay = ptx::ex2(maxima_[row] - maximum);
    maxima_[row] = maximum;
    totals_[row] *= decay;
#pragma unroll
    for (auto& block : outputs_) {
      block[2 * row] *= decay;
      block[2 * row + 1] *= decay;
    }
#pragma unroll
    for (int block = 0; block < kKeys / 8; ++block) {
      const float first = ptx::ex2(fmaf(scores[block][2 * row], log2_scale, -maximum));
      const float second = ptx::ex2(fmaf(scores[block][2 * row + 1], log2_scale, -maximum));
      totals_[row] += first + second;
      weights_[block / 2][block % 2 * 2 + row] = pack_pair<T>(first, second);
    }
  }

  float outputs_[kHeadSize / 8][4] = {};
  float maxima_[2] = {kNoScore, kNoScore};
  float totals_[2] = {};
  std::uint32_t weights_[kKeys / 16][4];
};

}  // namespace halfbyte::cuda
