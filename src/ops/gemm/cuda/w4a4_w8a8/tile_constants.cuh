// What a tile's epilogue reads from shared memory, and how it gets there while the GEMM runs.
#pragma once

#include "ops/gemm/cuda/w4a4_w8a8/subtile.cuh"

namespace halfbyte::cuda::act_quant {

struct TileConstants {
  ChannelAffine
      affine[kTileChannels];  ///< In the order of `stored_row`, so that a warp's reads are neighbours.
  float row_scales[kTileTokens];
  Tile stored_tile;

  /// The shuffles tell the compiler that branches on it do not divide a warp.
  __device__ Tile tile() const {
    auto fields = bit_cast<std::array<int, sizeof(Tile) / sizeof(int)>>(stored_tile);
#pragma unroll
    for (int& field : fields) field = __shfl_sync(kAllLanes, field, 0);
    return bit_cast<Tile>(fields);
  }

  /// Called by `threads` threads, which then wait for their copies and for each other.
  __device__ void fill(const Gemm& gemm, const Tile& next, int thread, int threads) {
    if (thread == 0) stored_tile = next;
#pragma unroll 1
    for (int channel = 2 * thread; channel < kTileChannels; channel += 2 * threads) {
      // Zeros past the end, as the next layer's down projection multiplies those channels too.
      const bool inside = next.first_channel + channel < next.end_channel;
      ptx::cp_async(affine + stored_row(channel), gemm.affine + (inside ? next.first_channel + channel : 0),
                    inside ? 16 : 0);
    }
    const bool by_rows = gemm.kind == OperandKind::int8 || gemm.kind == OperandKind::e4m3;
#pragma unroll 1
    for (int row = thread; row < kTileTokens; row += threads) {
      const int token = next.first_token + row;
      row_scales[row] = by_rows && token < next.end_token ? gemm.activation_scales[token] : 1;
    }
  }
};

/// A requantization's memory. Its codes go through it, as a thread's own few bytes would be slow to store.
class NextLayer {
 public:
  SmoothSplit<kTileChannels> smooth;
  union {
    DownSplit<kTileChannels> down;
    uint2 codes[kTileTokens][kTileChannels / 16];  ///< Once all warps are done with `down`.
  };

  /// The same quantizer for the tile alone, as if that were the whole matrix.
  __device__ Quantizer local(Quantizer quantizer, const Tile& tile) {
    quantizer.out = {quantizer.out.type, reinterpret_cast<std::uint8_t*>(codes), sizeof(codes[0]), scales_,
                     tile.end_channel - tile.first_channel};
    return quantizer;
  }

  /// Copies what that has written.
  __device__ void drain(const Quantizer& quantizer, const Tile& tile, int thread, int threads) {
    const Codes& out = quantizer.out;
    const int groups = local(quantizer, tile).out.groups();
    const int part = thread % 16;
#pragma unroll 1
    for (int i = thread / 16; tile.first_token + i < tile.end_token; i += threads / 16) {
      const std::int64_t row = tile.first_token + i;
      if (16 * part < groups << out.group_shift())
        reinterpret_cast<uint2*>(out.data + row * out.stride + tile.first_channel / 2)[part] = codes[i][part];
      if (part < groups)
        out.scales[row * out.groups() + (tile.first_channel >> out.group_shift()) + part] =
            scales_[i * groups + part];
    }
  }

 private:
  float scales_[kTileTokens * kTileChannels / 16];
};

/// No epilogue needs two of these.
union alignas(16) StageMemory {
  std::byte subtile[StagedSubtile<half>::kBytes];
  NextLayer next_layer;
  Vector<float, 8> residual_gates[kTileChannels / 8];

  /// Called as `TileConstants::fill` is.
  template <class T>
  __device__ void fill(const Gemm& gemm, const Tile& tile, int thread, int threads) {
    const Finish& finish = gemm.finish;
    if (finish.residual_gate.data != nullptr && thread < kTileChannels / 8) {
      residual_gates[thread] = bit_cast<Vector<float, 8>>(load<T>(
          finish.residual_gate, tile.first_token / gemm.tiling.item_tokens, tile.first_channel + 8 * thread));
    }
    if (finish.stage != Finish::Stage::requantize) return;
    next_layer.down.fill(finish.projection, 0, tile.first_channel, thread, threads);
    next_layer.smooth.fill(finish.quantizer.smooth, tile.first_channel, thread, threads);
  }

  /// Called by `threads` threads once the epilogue is done.
  __device__ void drain(const Finish& finish, const Tile& tile, int thread, int threads) {
    if (finish.quantizer.out.data != nullptr) next_layer.drain(finish.quantizer, tile, thread, threads);
  }
};

/// Takes out what the inputs' zero has added, while the accumulators are still exact.
__device__ inline void integers_to_floats(int (&accumulators)[kTileAccumulators], const Gemm& gemm,
                                          const Tile& tile, float (&result)[kTileAccumulators]) {
  if (gemm.zero_terms != nullptr) {
    const std::int32_t* terms = gemm.zero_terms + Position::of(0, 0, tile.first_channel).first_column;
#pragma unroll
    for (int i = 0; i < kTileAccumulators / 2; ++i) {
      const int term = terms[i / 8 * kRunChannels + i % 8];
      accumulators[sum_index(i / 8, 0, i % 8)] -= term;
      accumulators[sum_index(i / 8, 1, i % 8)] -= term;
    }
  }
#pragma unroll
  for (int i = 0; i < kTileAccumulators; ++i) result[i] = static_cast<float>(accumulators[i]);
}

/// Applies scales and bias.
__device__ inline void scale_accumulators(float (&accumulators)[kTileAccumulators],
                                          const TileConstants& constants) {
  const float* rows = constants.row_scales + threadIdx.x / kWarpThreads * kFragmentRows + lane_index() / 4;
  const float row_scales[] = {rows[0], rows[8]};
  const auto* pairs = reinterpret_cast<const float4*>(constants.affine) + lane_index() % 4;
#pragma unroll
  for (int i = 0; i < kTileAccumulators / 4; ++i) {
    const float4 two = pairs[4 * i];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* pair = accumulators + sum_index(i / 4, half, i % 4 * 2);
      pair[0] = fmaf(pair[0] * two.x, row_scales[half], two.y);
      pair[1] = fmaf(pair[1] * two.z, row_scales[half], two.w);
    }
  }
}

/// Follows the low-rank branch, and does nothing without a gate.
__device__ inline void apply_residual_gate(float (&accumulators)[kTileAccumulators], const Finish& finish,
                                           const StageMemory& memory) {
  if (finish.residual_gate.data == nullptr) return;
#pragma unroll
  for (int run = 0; run < kTileChannels / kRunChannels; ++run) {
    const Vector<float, 8> gates = memory.residual_gates[4 * run + lane_index() % 4];
#pragma unroll
    for (int i = 0; i < 16; ++i) accumulators[sum_index(run, i / 8, i % 8)] *= gates.at[i % 8];
  }
}

}  // namespace halfbyte::cuda::act_quant
