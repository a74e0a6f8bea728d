// Widens 4-bit weights for tensor cores that cannot read them.
#pragma once

#include "ops/act_quant/cuda/values.cuh"
#include "ops/gemm/cuda/w4a4_w8a8/kernels.h"

namespace halfbyte::cuda::act_quant {

/// A warp's 32 vectors of 16 bytes in each of `kChannels` neighbouring channels. `kWords` words of codes fill
/// a vector: two as E4M3, or one in 16 bits.
template <class T, int kWords, int kChannels>
class WeightPiece {
 public:
  __device__ WeightPiece(const Expansion& expansion, int first_channel, int slab)
      : expansion_(expansion), row_vectors_(expansion.layout.columns / (8 * kWords)) {
    const WeightLayout& layout = expansion.layout;
    // Lanes past the end of a row repeat its last vector.
    const int vector = min(slab * kWarpThreads + lane_index(), row_vectors_ - 1);
    first_ = std::int64_t{stored_row(first_channel)} * row_vectors_ + vector;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) words_[i] = reinterpret_cast<const Words*>(expansion.codes)[index(i)];
    const std::int64_t group = vector * 8 * kWords >> (layout.type == CodeType::e2m1 ? 4 : 6);
    scales_ = *reinterpret_cast<const Scales*>(expansion.scales + group * layout.channels() + first_channel);
    factors_ = *reinterpret_cast<const Vector<float, kChannels>*>(expansion.factors + first_channel);
  }

  __device__ void store() const {
    if (expansion_.layout.type == CodeType::e2m1) return store_as<CodeType::e2m1>();
    store_as<CodeType::int4>();
  }

 private:
  using Words = Vector<std::uint32_t, kWords>;
  using Scales = Vector<std::uint32_t, kChannels / 2>;

  __device__ std::int64_t index(int channel) const { return first_ + stored_row(channel) * row_vectors_; }

  template <CodeType kType>
  __device__ void store_as() const {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const float2 pair = unpack_pair<half>(scales_.at[i / 2]);
      const float scale = (i % 2 == 0 ? pair.x : pair.y) * factors_.at[i];
      const auto values = [&](int word) {
        Eight v = decode_nibbles(kType, words_[i].at[word]);
        v.update([&](float value, int) { return value * scale; });
        return v;
      };
      uint4& out = static_cast<uint4*>(expansion_.out)[index(i)];
      if constexpr (kWords == 2) {
        const uint2 low = pack_e4m3(values(0));
        const uint2 high = pack_e4m3(values(1));
        out = {low.x, low.y, high.x, high.y};
      } else {
        out = pack<T>(values(0));
      }
    }
  }

  const Expansion& expansion_;
  int row_vectors_;
  std::int64_t first_;
  Words words_[kChannels];
  Scales scales_;
  Vector<float, kChannels> factors_;
};

}  // namespace halfbyte::cuda::act_quant
