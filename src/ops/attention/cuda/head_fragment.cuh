// One head of one token, spread over a warp in float32, and what happens to it before attention.
#pragma once

#include <numbers>

#include "device/cuda/numeric.cuh"
#include "ops/attention/cuda/arguments.h"

namespace halfbyte::cuda {

/// The cosine and sine of position * frequency. Taking out whole turns in two steps keeps the fast
/// instructions accurate to about 1e-6 at any position that a model reaches.
__device__ inline float2 rotation_at(int position, float frequency) {
  constexpr double kTurn = 2 * std::numbers::pi;
  constexpr auto kTurnHead = static_cast<float>(kTurn);
  constexpr auto kTurnTail = static_cast<float>(kTurn - kTurnHead);
  const float angle = __fmul_rn(static_cast<float>(position), frequency);
  const float turns = rintf(angle * static_cast<float>(1 / kTurn));
  const float rest = fmaf(turns, -kTurnTail, fmaf(turns, -kTurnHead, angle));
  return make_float2(__cosf(rest), __sinf(rest));
}

// Here and below, every rounding is spelled out: what is stored must not depend on which kernel stored it.
__device__ inline float2 turned(float2 pair, float2 turn) {
  return make_float2(fmaf(pair.x, turn.x, -__fmul_rn(pair.y, turn.y)),
                     fmaf(pair.y, turn.x, __fmul_rn(pair.x, turn.y)));
}

/// A lane holds two neighbouring rotary pairs out of every 64. Pair p is channels p and p + kHeadSize / 2.
/// Lanes beyond the head hold zeros.
template <int kHeadSize>
struct HeadFragment {
  static constexpr int kHalf = kHeadSize / 2;
  static constexpr int kPairs = 2 * ceil_div(kHalf, 2 * kWarpThreads);

  float2 pairs[kPairs] = {};

  static __device__ int pair_index(int i, int lane = lane_index()) {
    return i / 2 * 2 * kWarpThreads + 2 * lane + i % 2;
  }
  static __device__ bool exists(int i) { return pair_index(i) < kHalf; }
  static __device__ int channel(const NewHeads& heads, int i, bool high) {
    return given_channel(kHeadSize, heads.turned_pairs, pair_index(i / 2 * 2), high) + i % 2;
  }

  /// In the pages' order of channels.
  template <class T>
  static __device__ HeadFragment load(const NewHeads& heads, int token, int index) {
    const T* head = heads.at<T>(token, index);
    HeadFragment fragment;
#pragma unroll
    for (int i = 0; i < kPairs; i += 2) {
      if (!exists(i)) continue;
      const float2 low =
          unpack_pair<T>(*reinterpret_cast<const std::uint32_t*>(head + channel(heads, i, false)));
      const float2 high =
          unpack_pair<T>(*reinterpret_cast<const std::uint32_t*>(head + channel(heads, i, true)));
      fragment.pairs[i] = make_float2(low.x, high.x);
      fragment.pairs[i + 1] = make_float2(low.y, high.y);
    }
    return fragment;
  }

  /// Calls `function(channel, its value, the next channel's)` for the lane's even channels.
  template <class Function>
  __device__ void for_each_two(Function function) const {
#pragma unroll
    for (int i = 0; i < kPairs; i += 2) {
      if (!exists(i)) continue;
      function(pair_index(i), pairs[i].x, pairs[i + 1].x);
      function(pair_index(i) + kHalf, pairs[i].y, pairs[i + 1].y);
    }
  }

  template <class T>
  __device__ void store(T* head) const {
    for_each_two([&](int channel, float first, float second) {
      *reinterpret_cast<std::uint32_t*>(head + channel) = pack_pair<T>(first, second);
    });
  }

  /// If the heads that it came from ask for that.
  __device__ void normalize(const NewHeads& heads, float epsilon) {
    if (!heads.normalized) return;
    const float* weight = heads.norm_weight;
    float squares = 0;
#pragma unroll
    for (const float2 pair : pairs) squares = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares));
    const float factor = rsqrtf(fmaf(warp_sum(squares), 1.0F / kHeadSize, epsilon));
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (!exists(i)) continue;
      pairs[i].x = __fmul_rn(pairs[i].x * factor, weight != nullptr ? weight[channel(heads, i, false)] : 1);
      pairs[i].y = __fmul_rn(pairs[i].y * factor, weight != nullptr ? weight[channel(heads, i, true)] : 1);
    }
  }

  __device__ void turn(const HeadFragment& turns) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = turned(pairs[i], turns.pairs[i]);
  }

  /// Multiplies by the Hadamard matrix of ops/attention/kv_page.h.
  __device__ void spread() {
    constexpr int kBlock = hadamard_block(kHeadSize);
    const auto butterfly = [](float& a, float& b) {
      const float sum = a + b;
      b = a - b;
      a = sum;
    };
#pragma unroll
    for (int i = 0; i < kPairs; i += 2) {
      butterfly(pairs[i].x, pairs[i + 1].x);
      butterfly(pairs[i].y, pairs[i + 1].y);
    }
    const float factor = 1 / sqrtf(2 * kBlock);
#pragma unroll
    for (float2& pair : pairs) {
#pragma unroll
      for (int distance = 1; distance < kBlock / 2; distance *= 2) {
        const float sign = (lane_index() & distance) != 0 ? -1 : 1;
        pair.x = fmaf(sign, pair.x, __shfl_xor_sync(kAllLanes, pair.x, distance));
        pair.y = fmaf(sign, pair.y, __shfl_xor_sync(kAllLanes, pair.y, distance));
      }
      butterfly(pair.x, pair.y);
      pair = make_float2(__fmul_rn(pair.x, factor), __fmul_rn(pair.y, factor));
    }
  }
};

/// The rotary embedding of one sequence's heads. Pairs that do not turn have the frequency 0.
template <int kHeadSize>
class Rotary {
 public:
  using Fragment = HeadFragment<kHeadSize>;

  __device__ Rotary(const AttentionArguments& arguments, int sequence) {
    const int turned = arguments.keys.turned_pairs;
    const float* frequencies = arguments.rope_frequencies;
    if (arguments.rope_tables != nullptr) frequencies += arguments.rope_tables[sequence] * turned;
#pragma unroll
    for (int i = 0; i < Fragment::kPairs; ++i)
      frequencies_[i] = Fragment::pair_index(i) < turned ? frequencies[Fragment::pair_index(i)] : 0;
  }

  __device__ float frequency(int i) const { return frequencies_[i]; }

  /// Each pair's cosine and sine.
  __device__ Fragment key_turns(int position) const {
    Fragment turns;
#pragma unroll
    for (int i = 0; i < Fragment::kPairs; ++i) turns.pairs[i] = rotation_at(position, frequencies_[i]);
    return turns;
  }

  __device__ Fragment query_turns(const AttentionArguments& arguments, int position) const {
    Fragment turns = key_turns(position);
#pragma unroll
    for (int i = 0; i < Fragment::kPairs; ++i) {
      const float factor =
          Fragment::pair_index(i) < arguments.keys.turned_pairs ? arguments.turned_factor : 1;
      turns.pairs[i] = make_float2(turns.pairs[i].x * factor, turns.pairs[i].y * factor);
    }
    return turns;
  }

 private:
  float frequencies_[Fragment::kPairs];
};

}  // namespace halfbyte::cuda
