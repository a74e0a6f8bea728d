// The epilogue of both tile kernels: from a tile's accumulators to memory. Stages are chosen at run time.
#pragma once

#include "ops/gemm/cuda/epilogue.cuh"
#include "ops/gemm/cuda/w4a4_w8a8/held_output.cuh"
#include "ops/gemm/cuda/w4a4_w8a8/tile_constants.cuh"

namespace halfbyte::cuda::act_quant {

template <class T>
class Finisher {
 public:
  __device__ Finisher(const Gemm& gemm, const Tile& tile, StageMemory& memory)
      : finish_(gemm.finish), tiling_(gemm.tiling), tile_(tile), memory_(memory), warp_(warp_index()) {}

  /// Called by all eight warps. Uses up `accumulators`. The caller stores what is left in `held`, and drains
  /// the memory.
  __device__ __forceinline__ void run(float (&accumulators)[kTileAccumulators], HeldOutput<T>& held) const {
    if (finish_.nonlinearity == Nonlinearity::gelu) apply(accumulators, [](float z) { return gelu(z); });
    if (finish_.nonlinearity == Nonlinearity::silu) apply(accumulators, [](float z) { return silu(z); });
    const bool keys = finish_.stage == Stage::linear_attention && tile_.first_channel >= tiling_.seam;
    const bool holds = !gated() && !keys && HeldOutput<T>::can_hold(finish_.outputs[0], tile_);
    const bool stores = finish_.outputs[holds ? 1 : 0].data != nullptr || finish_.outputs[1].data != nullptr;
    if (stores || finish_.combine != Combine::none ||
        (finish_.stage != Stage::none && finish_.stage != Stage::requantize)) {
      finish_subtiles(accumulators, held, holds);
    } else {
      held.pack_accumulators(accumulators);
    }
    if (finish_.stage == Stage::requantize) requantize(held.fragments);
    if (holds) held.address(finish_.outputs[0], position(tile_.first_channel), tile_.end_channel);
  }

 private:
  using Stage = Finish::Stage;
  using Staged = StagedSubtile<T>;

  __device__ Position position(int channel) const {
    return Position::of(tile_.first_token + warp_ * kFragmentRows, tile_.end_token, channel);
  }

  __device__ bool gated() const {
    return finish_.nonlinearity == Nonlinearity::glu || finish_.combine == Combine::swiglu;
  }

  template <class Function>
  static __device__ void apply(float (&accumulators)[kTileAccumulators], Function function) {
#pragma unroll
    for (float& sum : accumulators) sum = function(sum);
  }

  /// A loop halves the code. Registers cannot be indexed, so the second subtile moves into the first one's,
  /// and a finished subtile's words into the second one's.
  __device__ void finish_subtiles(float (&accumulators)[kTileAccumulators], HeldOutput<T>& held,
                                  bool holds) const {
    constexpr int kSubtileAccumulators = kTileAccumulators / 2;
#pragma unroll 1
    for (int offset = 0; offset < kTileChannels; offset += kSubtileChannels) {
      const int channel = tile_.first_channel + offset;
      Subtile subtile{{}, position(channel), channel};
      subtile.for_each([&](Eight& v, int run, int half) {
        v.update([&](float, int i) { return accumulators[sum_index(run, half, i)]; });
      });
      if (channel < tile_.end_channel && tile_.first_token < tile_.end_token) finish_subtile(subtile, holds);
#pragma unroll
      for (int i = 0; i < kSubtileAccumulators; ++i) accumulators[i] = accumulators[i + kSubtileAccumulators];
      subtile.for_each([&](const Eight& v, int run, int half) {
        const uint4 words = pack<T>(v);
        memcpy(accumulators + kSubtileAccumulators + 4 * (2 * run + half), &words, sizeof(words));
      });
    }
    memcpy(held.fragments, accumulators, 2 * sizeof(FragmentWords));
    memcpy(held.fragments + 2, accumulators + kSubtileAccumulators, 2 * sizeof(FragmentWords));
  }

  __device__ void finish_subtile(Subtile& subtile, bool holds) const {
    if (gated()) return store_gated(subtile);
    if (finish_.combine != Combine::none) combine_with_operand(subtile);

    const bool rotated =
        finish_.stage == Stage::rotate_heads && subtile.first_channel < tiling_.channels / 3 * 2;
    if (rotated) rotate_head(subtile);
    if (finish_.stage == Stage::linear_attention) {
      const bool queries = subtile.first_channel < tiling_.seam;
      subtile.for_each([&](Eight& v, int run, int) {
        if (queries || run % 2 == 0) v.update([](float z, int) { return z < 0 ? 0 : z; });
      });
      if (!queries) return sum_keys_and_values(subtile);
    }

#pragma unroll 1
    for (int i = holds ? 1 : 0; i < 2; ++i) {
      if (finish_.outputs[i].data != nullptr) store_subtile(subtile, finish_.outputs[i]);
    }
    if (rotated && finish_.pool != nullptr) pool(subtile);
  }

  __device__ void store_subtile(Subtile& subtile, const Matrix& output) const {
    const Position& at = subtile.at;
    if (takes_words(output, subtile.first_channel + kSubtileChannels)) {
      return subtile.for_each([&](const Eight& v, int run, int half) {
        if (at.has_row(half)) store_words<T>(output, at.row(half), at.column(run), v);
      });
    }
    subtile.for_each([&](const Eight& v, int run, int half) {
      if (at.has_row(half)) store<T>(output, at.row(half), at.column(run), v);
    });
  }

  __device__ void store_gated(Subtile& subtile) const {
    subtile.for_each([&](const Eight& z, int run, int half) {
      Values<4> v;
      if (finish_.combine == Combine::swiglu) {
        v.update([&](float, int i) { return cuda::gated(finish_.gating, z[2 * i], z[2 * i + 1]); });
      } else {
        v.update([&](float, int i) { return z[2 * i] * gelu(z[2 * i + 1]); });
      }
      if (subtile.at.has_row(half))
        store<T>(finish_.outputs[0], subtile.at.row(half), subtile.at.column(run) / 2, v);
    });
  }

  __device__ void combine_with_operand(Subtile& subtile) const {
    const auto combine = [&](Eight& v, const Eight& operand) {
      if (finish_.combine == Combine::residual)
        return v.update([&](float z, int i) { return z + operand[i]; });
      v.update([&](float z, int i) { return cuda::gated(finish_.gating, operand[i], z); });
    };
    const auto cell = [&](int run, int half) {
      return Cell{subtile.at.nearest_row(half), subtile.at.column(run)};
    };
    if (finish_.operand.float32) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Eight operand[kSubtileRuns];
        load_all(finish_.operand, operand, [&](int run) { return cell(run, half); });
#pragma unroll
        for (int run = 0; run < kSubtileRuns; ++run) combine(subtile.v[run][half], operand[run]);
      }
      return;
    }
    uint4 operand[2 * kSubtileRuns];
    load_all(finish_.operand, operand, [&](int i) { return cell(i / 2, i % 2); });
    subtile.for_each([&](Eight& v, int run, int half) { combine(v, unpack<T>(operand[2 * run + half])); });
  }

  /// A subtile is one head, and four lanes hold a row of it.
  __device__ void rotate_head(Subtile& subtile) const {
    static_assert(RotatedHeads::kHeadSize == kSubtileChannels);
    float factors[2] = {};
    subtile.for_each([&](const Eight& v, int, int half) {
#pragma unroll
      for (int i = 0; i < 8; ++i) factors[half] = fmaf(v[i], v[i], factors[half]);
    });
#pragma unroll
    for (float& factor : factors) factor = rsqrtf(warp_sum<4>(factor) / kSubtileChannels + finish_.epsilon);

    const Matrix& weights = finish_.head_weights[subtile.first_channel < tiling_.channels / 3 ? 0 : 1];
    Eight loaded[kSubtileRuns];
    const auto load_row = [&](const Matrix& matrix, int row) {
      load_all(matrix, loaded, [&](int run) {
        return Cell{row, subtile.at.column(run) - subtile.first_channel};
      });
    };
    load_row(weights, 0);
    subtile.for_each([&](Eight& v, int run, int half) {
      v.update([&](float z, int i) { return z * factors[half] * loaded[run][i]; });
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      load_row(finish_.rotary, subtile.at.row(half) % finish_.rotary_rows);
#pragma unroll
      for (int run = 0; run < kSubtileRuns; ++run) {
        const Eight v = subtile.v[run][half];
        subtile.v[run][half].update([&](float z, int i) {
          const float sine = loaded[run][i & ~1];
          return z * loaded[run][i | 1] + v[i ^ 1] * (i % 2 == 0 ? -sine : sine);
        });
      }
    }
  }

  /// A warp takes 16 channels.
  __device__ void pool(Subtile& subtile) const {
    static_assert(RotatedHeads::kPoolRows == kTileTokens);
    const Staged staged(subtile, memory_.subtile);
    float* means =
        finish_.pool + std::int64_t{tile_.token_tile} * (tiling_.channels / 3 * 2) + subtile.first_channel;
#pragma unroll 1
    for (int channel = 16 * warp_; channel < 16 * warp_ + 16; channel += 8) {
      float accumulators[4] = {};
#pragma unroll
      for (int token = 0; token < kTileTokens; token += Staged::kStepTokens) {
        Staged::add_tokens(accumulators, staged.load(token, channel));
      }
      if (lane_index() >= 4) continue;
      const float share = __frcp_rn(tile_.end_token - tile_.first_token);
      means[channel + 2 * lane_index()] = accumulators[0] * share;
      means[channel + 2 * lane_index() + 1] = accumulators[1] * share;
    }
  }

  /// A subtile is two heads. A warp takes eight channels of a head's K, and all of its V.
  __device__ void sum_keys_and_values(Subtile& subtile) const {
    constexpr int kHead = LinearAttention::kHeadSize;
    const Staged staged(subtile, memory_.subtile);
    const int keys = warp_ / 4 * 2 * kHead;
    const int first_key = warp_ % 4 * 8;
    if (subtile.first_channel + keys >= tile_.end_channel) return;
    float accumulators[3][4] = {};
#pragma unroll 1
    for (int token = 0; token < kTileTokens; token += Staged::kStepTokens) {
      const auto b = staged.load(token, keys + first_key);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int values = keys + kHead + 16 * i;
        Staged::multiply(accumulators[i], staged.load(token, values), staged.load(token, values + 8), b);
      }
      Staged::add_tokens(accumulators[2], b);
    }
    const int head = (subtile.first_channel + keys - tiling_.seam) / (2 * kHead);
    float* part = finish_.attention_parts + first_key + lane_index() % 4 * 2 +
                  (std::int64_t{tile_.token_tile} * (tiling_.seam / kHead) + head) * AttentionPass::kSums;
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      const int row = 8 * i + lane_index() / 4;
      const float* pair = accumulators[i / 2] + i % 2 * 2;
      if (row <= kHead) *reinterpret_cast<float2*>(part + row * kHead) = make_float2(pair[0], pair[1]);
    }
  }

  using Fragments = FragmentWords[HeldOutput<T>::kFragments];

  __device__ void requantize(Fragments& fragments) const {
    const Projection& projection = finish_.projection;
    if (projection.rank > 0) {
      project(0, [&](RankAccumulator<T>& accumulators, int i) {
        accumulators.add(memory_.next_layer.down, i * kFragmentColumns, fragments[i]);
      });
    }
#pragma unroll 1
    for (int rank = kSplitRanks; rank < projection.rank; rank += kSplitRanks) {
      project(rank, [&](RankAccumulator<T>& accumulators, int i) {
        accumulators.add(projection, rank, position(tile_.first_channel + i * kFragmentColumns),
                         fragments[i]);
      });
    }
    if (finish_.quantizer.out.data == nullptr) return;
    ptx::bar_sync<1, kTileThreads>();
    encode(fragments);
  }

  /// `add(accumulators, i)` adds fragment i. Past the end of a halved tile, that may add anything.
  template <class Add>
  __device__ void project(int first_rank, Add add) const {
    const bool fine = tile_.channel_tile >= tiling_.first_fine_tile();
    RankAccumulator<T> accumulators;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      add(accumulators, 2 * half);
      add(accumulators, 2 * half + 1);
      const int channel = tile_.first_channel + half * kTileChannels / 2;
      if ((half == 0 && !fine) || channel >= tile_.end_channel) continue;
      accumulators.store(finish_.projection, first_rank, position(channel),
                         tiling_.projection_split(channel));
      accumulators = {};
    }
  }

  __device__ void encode(Fragments& fragments) const {
    NextLayer& next = memory_.next_layer;
    const Quantizer quantizer = next.local(finish_.quantizer, tile_);
    const auto local = [&](int channel) { return Position::of(warp_ * kFragmentRows, kTileTokens, channel); };
    if (encodes_in_pairs<T>(quantizer) && quantizer.out.width % kFragmentColumns == 0) {
#pragma unroll
      for (int i = 0; i < HeldOutput<T>::kFragments; ++i) {
        if (i * kFragmentColumns < quantizer.out.width)
          encode_integer_fragment<T>(quantizer, next.smooth, local(i * kFragmentColumns), fragments[i], {});
      }
      return;
    }
    // Registers cannot be indexed, so the fragments go once round.
#pragma unroll 1
    for (int channel = 0; channel < kTileChannels; channel += kFragmentColumns) {
      const FragmentWords words = fragments[0];
      if (channel < quantizer.out.width)
        encode_fragment<T>(quantizer, next.smooth, local(channel), words, {});
#pragma unroll
      for (int i = 1; i < HeldOutput<T>::kFragments; ++i) fragments[i - 1] = fragments[i];
      fragments[HeldOutput<T>::kFragments - 1] = words;
    }
  }

  const Finish& finish_;
  const Tiling& tiling_;
  Tile tile_;
  StageMemory& memory_;
  int warp_;
};

}  // namespace halfbyte::cuda::act_quant
