// RWKV-7's state update in chunks.
//
// Let G be the running product of the decays, and G' the same one token earlier. By channel, A = n G', R = r
// G, B = -n a / G and K = k / G. With tokens as rows, `low` the lower triangle and `strict` that without its
// diagonal:
//
//     U = inverse(I - strict(A B^T)) (A S + strict(A K^T) V)
//     y = R S + low(R B^T) U + low(R K^T) V
//     S = S + B^T U + K^T V
//
// G is measured from the chunk's middle, so it stays within 2^7 on either side. S is taken there first, and
// to the chunk's end afterwards.
#include <numbers>

#include "device/cuda/ptx/approximate.cuh"
#include "ops/recurrence/cuda/chunks.cuh"
#include "ops/recurrence/cuda/state_rows.cuh"

namespace halfbyte::cuda {
namespace {

using rwkv::kHeadSize;

/// A helper's lane has eight channels of four neighbouring tokens.
template <class T>
class RwkvRule {
 public:
  static constexpr int kWalkers = kHeadSize / 16;
  static constexpr int kMostHelpers = 11;
  using Arguments = StateUpdate;

  struct alignas(16) Constants {
    float parameters[kHeadParameters][kHeadSize];
  };

  struct Chunk {
    ChunkMatrix<T, kHeadSize> a, r, b, k, v;
    ChunkMatrix<T, kChunkRows> inverse;
    KeptOperand ak, rb, rk;
    ChunkOutputs<kHeadSize> y;
    float decays[2][kHeadSize];  ///< Over each half.
    float2 factors[kChunkRows];  ///< Of y, and of v for the bonus.
  };

  struct State {
    Square<T> parts[kHeadSize / 16];
  };

  __device__ RwkvRule(const StateUpdate& arguments, Constants& constants)
      : a_(arguments),
        constants_(constants),
        head_(blockIdx.x % a_.heads),
        sequence_(blockIdx.x / a_.heads),
        begin_(a_.sequences.first_row(sequence_)),
        tokens_(a_.sequences.end_row(sequence_) - begin_) {
#pragma unroll
    for (int i = 0; i < kHeadParameters; ++i) {
      if (threadIdx.x < kHeadSize)
        constants.parameters[i][threadIdx.x] = a_.parameters[i][head_ * kHeadSize + threadIdx.x];
    }
  }

  __device__ int tokens() const { return tokens_; }

  __device__ void prefetch(int first) const {
    const int row = begin_ + min(first + lane_index() % kChunkRows, tokens_ - 1);
#pragma unroll
    for (int i = 0; i < kHeadInputs; i += 2) {
      ptx::prefetch_l2(lane_index() < kChunkRows ? a_.inputs[i].vector<T>(row, head_ * kHeadSize)
                                                 : a_.inputs[i + 1].vector<T>(row, head_ * kHeadSize));
    }
  }

  __device__ void prepare(Chunk& chunk, int first) const {
    Inputs next = fetch_inputs(first + own_token(0));
    const Octet start = add_up_decays(chunk, first);
    Octet decay;
#pragma unroll
    for (int j = 0; j < 8; ++j) decay.at[j] = ptx::ex2(start.at[j]);
#pragma unroll 1
    for (int i = 0; i < kOwnTokens; ++i) {
      const Inputs inputs = next;
      if (i + 1 < kOwnTokens) next = fetch_inputs(first + own_token(i + 1));
      Octet log = load_octet(&chunk.y.rows[own_token(i)][own_channel()]);
#pragma unroll
      for (int j = 0; j < 8; ++j) log.at[j] += start.at[j];
      prepare_token(chunk, own_token(i), inputs, log, decay);
    }
    __syncwarp();
    multiply_tokens(chunk);
  }

  __device__ void finish(const Chunk& chunk, int first) const {
    const Octet weight = parameter(kNormWeight);
    const Octet bias = parameter(kNormBias);
#pragma unroll 2
    for (int i = 0; i < kOwnTokens; ++i) {
      const int token = own_token(i);
      const uint4 gate = fetch(kGate, first + token);
      Octet y = load_octet(&chunk.y.rows[token][own_channel()]);
      const float2 factors = chunk.factors[token];
#pragma unroll
      for (float& value : y.at) value *= factors.x;
      const uint4 value = *reinterpret_cast<const uint4*>(&chunk.v.rows[token][own_channel()]);
      const uint4 out = finish_token(y, to_octet(value, kDtypeOf<T>), to_octet(gate, kDtypeOf<T>), factors.y,
                                     weight, bias, a_.epsilon, kDtypeOf<T>);
      if (first + token < tokens_)
        *a_.out.vector<uint4>(begin_ + first + token, head_ * kHeadSize + own_channel()) = out;
    }
  }

  __device__ void load(State& state, int warp) const {
    const bool fresh = a_.sequences.fresh(sequence_);
    const std::byte* slot = a_.state.address(a_.sequences.slot(sequence_), 0);
    const float* floats = fresh ? a_.initial_state : reinterpret_cast<const float*>(slot);
    if (floats == nullptr) return;
    for_each_element(state, warp, [&](float& value, int index) {
      value = fresh || a_.state.wide() ? floats[index] : float(reinterpret_cast<const half*>(slot)[index]);
    });
  }

  __device__ void store(State& state, int warp) const {
    std::byte* slot = a_.state.address(a_.sequences.slot(sequence_), 0);
    for_each_element(state, warp, [&](float value, int index) {
      if (a_.state.wide()) {
        reinterpret_cast<float*>(slot)[index] = value;
      } else {
        reinterpret_cast<half*>(slot)[index] = value;
      }
    });
  }

  __device__ void walk(State& state, Chunk& chunk, int warp) const {
    const Left v = chunk.v.transposed_left(16 * warp);
    Square<T> removed;
    Square<T> y;
    removed.add(v, chunk.ak.get());
    y.add(v, chunk.rk.get());
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
      state.parts[i].scale_columns(chunk.decays[0] + 16 * i);
      const Left s = state.parts[i].rounded();
      removed.add(s, chunk.a.right(16 * i));
      y.add(s, chunk.r.right(16 * i));
      state.parts[i].add(v, chunk.k.transposed_right(16 * i));
    }
    Square<T> solved;
    solved.add(removed.rounded(), chunk.inverse.right(0));
    const Left u = solved.rounded();
    y.add(u, chunk.rb.get());
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) state.parts[i].add(u, chunk.b.transposed_right(16 * i));
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) state.parts[i].scale_columns(chunk.decays[1] + 16 * i);
    chunk.y.set(16 * warp, y);
  }

 private:
  static constexpr int kOwnTokens = kChunkRows * kTokenLanes / kWarpThreads;

  static __device__ int own_token(int i) { return lane_index() / kTokenLanes * kOwnTokens + i; }
  static __device__ int own_channel() { return lane_index() % kTokenLanes * 8; }
  __device__ Octet parameter(int which) const {
    return load_octet(&constants_.parameters[which][own_channel()]);
  }

  /// Zeros past the last token, which then changes nothing.
  __device__ uint4 fetch(int which, int token) const {
    return token < tokens_
               ? *a_.inputs[which].vector<uint4>(begin_ + token, head_ * kHeadSize + own_channel())
               : uint4{};
  }

  template <class Function>
  __device__ void for_each_element(State& state, int warp, Function function) const {
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
      state.parts[i].for_each([&](float& value, int row, int column) {
        function(value, head_ * rwkv::kHeadStateSize + (16 * warp + row) * kHeadSize + 16 * i + column);
      });
    }
  }

  struct Inputs {
    uint4 r, k, v, rate;
  };
  __device__ Inputs fetch_inputs(int token) const {
    return {fetch(kReceptance, token), fetch(kKey, token), fetch(kValue, token), fetch(kRate, token)};
  }

  /// Leaves in y's place the base-2 logarithms of the decays since the lane's first token, and returns that
  /// of G before it.
  __device__ Octet add_up_decays(Chunk& chunk, int first) const {
    uint4 inputs[kOwnTokens];
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) inputs[i] = fetch(kDecay, first + own_token(i));
    Octet log{};
    const Octet w0 = parameter(kW0);
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const float limit =
          first + own_token(i) < tokens_ ? -rwkv::kDecayLimit * std::numbers::log2e_v<float> : 0;
      const Octet w = to_octet(inputs[i], kDtypeOf<T>);
#pragma unroll
      for (int j = 0; j < 8; ++j) log.at[j] = fmaf(limit, sigmoid(w0.at[j] + w.at[j]), log.at[j]);
      store_octet(&chunk.y.rows[own_token(i)][own_channel()], log);
    }
    const int quarter = lane_index() / kTokenLanes;
    Octet half_decay;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float other = __shfl_xor_sync(kAllLanes, log.at[j], kTokenLanes);
      const float half = log.at[j] + other;
      half_decay.at[j] = ptx::ex2(half);
      log.at[j] = (quarter % 2 == 1 ? other : 0) - (quarter < 2 ? half : 0);
    }
    if (quarter % 2 == 0) store_octet(&chunk.decays[quarter / 2][own_channel()], half_decay);
    return log;
  }

  /// `log` is that of the token's G. `decay` comes as its G', and becomes its G.
  __device__ void prepare_token(Chunk& chunk, int token, const Inputs& inputs, const Octet& log,
                                Octet& decay) const {
    const auto write = [&](ChunkMatrix<T, kHeadSize>& matrix, auto element) {
      *reinterpret_cast<uint4*>(&matrix.rows[token][own_channel()]) =
          make_uint4(pack_pair<T>(element(0), element(1)), pack_pair<T>(element(2), element(3)),
                     pack_pair<T>(element(4), element(5)), pack_pair<T>(element(6), element(7)));
    };
    Octet r = to_octet(inputs.r, kDtypeOf<T>);
    MixedKeys keys = mix_keys(r, to_octet(inputs.k, kDtypeOf<T>), to_octet(inputs.rate, kDtypeOf<T>),
                              [&](int which) { return parameter(which); });
    *reinterpret_cast<uint4*>(&chunk.v.rows[token][own_channel()]) = inputs.v;

    // With G, a large r or k would leave float16's range. Such a token's are made smaller, and its v and y
    // larger.
    constexpr float kLargest = 256;
    float largest = kLargest;
#pragma unroll
    for (int j = 0; j < 8; ++j) largest = fmaxf(largest, fmaxf(fabsf(r.at[j]), fabsf(keys.k.at[j])));
    float2 factors{1, keys.bonus};
    if (std::is_same_v<T, half> && __any_sync(kAllLanes, largest > kLargest)) {
      factors.x = warp_max<kTokenLanes>(largest) / kLargest;
      const float share = ptx::rcp(factors.x);
      factors.y *= share;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        r.at[j] *= share;
        keys.k.at[j] *= share;
      }
      write(chunk.v, [&](int j) { return to_octet(inputs.v, kDtypeOf<T>).at[j] * factors.x; });
    }
    if (own_channel() == 0) chunk.factors[token] = factors;

    write(chunk.a, [&](int j) { return keys.n.at[j] * decay.at[j]; });
    Octet inverse;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      decay.at[j] = ptx::ex2(log.at[j]);
      inverse.at[j] = ptx::ex2(-log.at[j]);
    }
    write(chunk.r, [&](int j) { return r.at[j] * decay.at[j]; });
    write(chunk.b, [&](int j) { return keys.minus_na.at[j] * inverse.at[j]; });
    write(chunk.k, [&](int j) { return keys.k.at[j] * inverse.at[j]; });
  }

  static __device__ void multiply_tokens(Chunk& chunk) {
    Square<T> ab, ak, rb, rk;
#pragma unroll
    for (int column = 0; column < kHeadSize; column += 16) {
      const Left a = chunk.a.left(column);
      const Left r = chunk.r.left(column);
      const Right b = chunk.b.right(column);
      const Right k = chunk.k.right(column);
      ab.add(a, b);
      ak.add(a, k);
      rb.add(r, b);
      rk.add(r, k);
    }
    const auto keep = [](KeptOperand& kept, Square<T>& product, int diagonals) {
      product.for_each(
          [&](float& value, int row, int column) { value = column < row + diagonals ? value : 0; });
      kept.set(product.rounded());
    };
    keep(chunk.ak, ak, 0);
    keep(chunk.rb, rb, 1);
    keep(chunk.rk, rk, 1);
    invert(ab, 1, chunk.y, chunk.inverse);
  }

  const StateUpdate& a_;
  const Constants& constants_;
  int head_;
  int sequence_;
  int begin_;
  int tokens_;
};

}  // namespace

void update_chunks(const rwkv::StateUpdateCall& call) {
  const StateUpdate arguments(call);
  with_type(call.out.dtype, [&]<class T>() {
    launch_chunks<RwkvRule<T>>({call.out.device, call.stream}, call.batch.sequences * arguments.heads,
                               arguments);
  });
}

}  // namespace halfbyte::cuda
