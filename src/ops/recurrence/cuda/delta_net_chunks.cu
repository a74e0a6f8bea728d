// Gated DeltaNet in chunks.
//
// Its decay is one number for a head, and has no lower bound. So nothing is divided by the running product g.
// With tokens as rows, the rates b, and M[t, s] = g[t] / g[s] for s up to t, found from logarithms:
//
//     U = inverse(I + b strict(M * K K^T)) b (V - g K S)
//     y = g Q S + (M * Q K^T) U
//     S = g[last] S + K^T M[last] U
#include "device/cuda/ptx/approximate.cuh"
#include "device/cuda/ptx/cp_async.cuh"
#include "ops/recurrence/cuda/chunks.cuh"
#include "ops/recurrence/cuda/delta_head.cuh"

namespace halfbyte::cuda {
namespace {

/// A helper's lane has four channels of every token.
template <class T>
class DeltaNetRule {
 public:
  static constexpr int kWalkers = kDeltaSize / 16;
  static constexpr int kMostHelpers = 8;
  using Arguments = DeltaNetArguments;

  struct alignas(16) Constants {
    float history[kTaps - 1][kDeltaInputs];
  };

  struct Chunk {
    ChunkMatrix<T, kDeltaSize> parts[3];  ///< Q, K and V.
    ChunkMatrix<T, kChunkRows> inverse;
    KeptOperand qk;
    ChunkOutputs<kDeltaSize> y;
    float from_start[kChunkRows];
    float to_end[kChunkRows];
  };

  struct State {
    Square<T> parts[kDeltaSize / 16];
  };

  __device__ DeltaNetRule(const DeltaNetArguments& arguments, Constants& constants)
      : a_(arguments),
        constants_(constants),
        stored_(a_.head_state(a_.sequences.slot(a_.sequence()))),
        fresh_(a_.sequences.fresh(a_.sequence())),
        begin_(a_.sequences.first_row(a_.sequence())),
        tokens_(a_.sequences.end_row(a_.sequence()) - begin_) {
    for (int i = threadIdx.x; i < (kTaps - 1) * kDeltaInputs; i += blockDim.x)
      constants.history[i / kDeltaInputs][i % kDeltaInputs] =
          fresh_ ? 0 : stored_[kDeltaSize * kDeltaSize + i];
  }

  __device__ int tokens() const { return tokens_; }

  __device__ void prefetch(int first) const {
#pragma unroll
    for (int part = 0; part < 4; ++part)
      ptx::prefetch_l2(a_.x.vector<T>(row_of(first + lane_index() / 2),
                                      a_.sizes.column(part, a_.head()) + lane_index() % 2 * 64));
  }

  /// Tokens past the last repeat it, with no decay and the rate 0.
  __device__ void prepare(Chunk& chunk, int first) const {
    // A steeper decay gives 0 all the same, and would cost the differences between logarithms their
    // precision.
    constexpr float kSteepest = -128;
    const int own = lane_index() % kChunkRows;
    const float2 given = first + own < tokens_ ? a_.decay_and_rate<T>(begin_ + first + own) : float2{};
#pragma unroll 1
    for (int part = 0; part < 3; ++part) convolve(chunk.parts[part], part, first);

    float log = given.x < kSteepest ? kSteepest : given.x;
#pragma unroll
    for (int distance = 1; distance < kChunkRows; distance *= 2) {
      const float earlier = __shfl_sync(kAllLanes, log, max(own - distance, 0));
      if (own >= distance) log += earlier;
    }
    const float last = __shfl_sync(kAllLanes, log, kChunkRows - 1);
    if (lane_index() < kChunkRows) {
      chunk.from_start[own] = ptx::ex2(log);
      chunk.to_end[own] = ptx::ex2(last - log);
    }
    __syncwarp();

    Square<T> kk, qk, mask;
#pragma unroll
    for (int column = 0; column < kDeltaSize; column += 16) {
      const Right k = chunk.parts[1].right(column);
      kk.add(chunk.parts[1].left(column), k);
      qk.add(chunk.parts[0].left(column), k);
    }
    mask.for_each([&](float& value, int row, int column) {
      const float between = __shfl_sync(kAllLanes, log, row) - __shfl_sync(kAllLanes, log, column);
      value = column <= row ? ptx::ex2(between) : 0;
    });
    kk.for_each([&](float& value, int row, int) { value *= -__shfl_sync(kAllLanes, given.y, row); });
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      kk.at[i] *= mask.at[i];
      qk.at[i] *= mask.at[i];
    }
    chunk.qk.set(qk.rounded());
    invert(kk, given.y, chunk.y, chunk.inverse);
  }

  __device__ void finish(const Chunk& chunk, int first) const {
    const Vec4 weights = a_.fetch_norm_weights();
    const int count = min(tokens_ - first, kChunkRows);
    // Without a branch, so that a batch's shuffles overlap. The last token may be written several times.
#pragma unroll 1
    for (int done = 0; done < count; done += kBatch) {
      uint2 gates[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) gates[i] = a_.fetch_gates(row_of(first + done + i));
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        a_.write_outputs<T>(row_of(first + done + i), chunk.y.rows[min(done + i, count - 1)], gates[i],
                            weights);
    }
  }

  __device__ void load(State& state, int warp) const {
    if (!fresh_) for_each_element(state, warp, [](float& value, float stored) { value = stored; });
  }

  __device__ void store(State& state, int warp) const {
    for_each_element(state, warp, [](float value, float& stored) { stored = value; });
    for (int i = threadIdx.x; i < (kTaps - 1) * kDeltaInputs; i += kWalkers * kWarpThreads) {
      const int token = tokens_ - (kTaps - 1) + i / kDeltaInputs;
      stored_[kDeltaSize * kDeltaSize + i] =
          token >= 0 ? float(*a_.x.vector<T>(begin_ + token, a_.column(i % kDeltaInputs)))
                     : constants_.history[token + kTaps - 1][i % kDeltaInputs];
    }
  }

  __device__ void walk(State& state, Chunk& chunk, int warp) const {
    const float decay = chunk.from_start[kChunkRows - 1];
    Square<T> missing;
    Square<T> y;
#pragma unroll
    for (int i = 0; i < kDeltaSize / 16; ++i) {
      const Left s = state.parts[i].rounded();
      missing.add(s, chunk.parts[1].right(16 * i));
      y.add(s, chunk.parts[0].right(16 * i));
#pragma unroll
      for (float& value : state.parts[i].at) value *= decay;
    }
    missing.scale_columns(chunk.from_start);
    y.scale_columns(chunk.from_start);
    const Left v = chunk.parts[2].transposed_left(16 * warp);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = unpack_pair<T>(v.words[i]);
      missing.at[2 * i] = values.x - missing.at[2 * i];
      missing.at[2 * i + 1] = values.y - missing.at[2 * i + 1];
    }
    Square<T> solved;
    solved.add(missing.rounded(), chunk.inverse.right(0));
    y.add(solved.rounded(), chunk.qk.get());
    solved.scale_columns(chunk.to_end);
    const Left u = solved.rounded();
#pragma unroll
    for (int i = 0; i < kDeltaSize / 16; ++i) state.parts[i].add(u, chunk.parts[1].transposed_right(16 * i));
    chunk.y.set(16 * warp, y);
  }

 private:
  static constexpr int kBatch = 4;  ///< Tokens.

  __device__ int row_of(int token) const { return begin_ + min(token, tokens_ - 1); }

  template <class Function>
  __device__ void for_each_element(State& state, int warp, Function function) const {
#pragma unroll
    for (int i = 0; i < kDeltaSize / 16; ++i) {
      state.parts[i].for_each([&](float& value, int row, int column) {
        function(value, stored_[(16 * warp + row) * kDeltaSize + 16 * i + column]);
      });
    }
  }

  __device__ void convolve(ChunkMatrix<T, kDeltaSize>& to, int part, int first) const {
    const int input = part * kDeltaSize + 4 * lane_index();
    const int column = a_.column(input);
    const auto fetch = [&](int token) { return *a_.x.vector<uint2>(row_of(max(token, 0)), column); };
    const auto floats = [](uint2 bits) { return to_vec4(make_uint4(bits.x, bits.y, 0, 0), kDtypeOf<T>); };
    uint2 next[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) next[i] = fetch(first + i);
    Vec4 inputs[kTaps - 1 + kBatch];
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) {
      inputs[i] = floats(fetch(first + i - (kTaps - 1)));
      if (first == 0) inputs[i] = as_vec4(*reinterpret_cast<const float4*>(&constants_.history[i][input]));
    }
    float4 taps[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) taps[j] = a_.taps[column + j];

#pragma unroll 1
    for (int done = 0; done < kChunkRows; done += kBatch) {
      Vec4 values[kBatch];
      float factors[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        inputs[kTaps - 1 + i] = floats(next[i]);
        next[i] = fetch(first + done + kBatch + i);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          values[i].at[j] = a_.convolve(taps[j], inputs[i].at[j], inputs[i + 1].at[j], inputs[i + 2].at[j],
                                        inputs[i + 3].at[j]);
          factors[i] = fmaf(values[i].at[j], values[i].at[j], factors[i]);
        }
      }
      if (part < 2) {
#pragma unroll
        for (float& factor : factors) factor = a_.unit_factor(warp_sum(factor), part == 0);
#pragma unroll
        for (int i = 0; i < 4 * kBatch; ++i) values[i / 4].at[i % 4] *= factors[i / 4];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint4 bits = to_bits(values[i], kDtypeOf<T>);
        *reinterpret_cast<uint2*>(&to.rows[done + i][4 * lane_index()]) = make_uint2(bits.x, bits.y);
      }
#pragma unroll
      for (int i = 0; i < kTaps - 1; ++i) inputs[i] = inputs[i + kBatch];
    }
  }

  const DeltaNetArguments& a_;
  const Constants& constants_;
  float* stored_;
  bool fresh_;
  int begin_;
  int tokens_;
};

}  // namespace

void delta_net_chunks(const DeltaNetCall& call) {
  with_type(call.x.dtype, [&]<class T>() {
    launch_chunks<DeltaNetRule<T>>({call.x.device, call.stream},
                                   (call.batch.sequences - call.stepped) * call.sizes.value_heads,
                                   {call, call.stepped});
  });
}

}  // namespace halfbyte::cuda
