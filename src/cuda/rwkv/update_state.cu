// The state update. A block keeps one head of one sequence in registers, and takes its tokens in chunks: it
// prepares a chunk's vectors in shared memory, all tokens at once, and then runs the recurrence over them
// with no barrier, while the next chunk's inputs are on their way.
//
// The rows of a state never meet before the norm. So where heads are too few to fill the card, two or four
// blocks divide a head's rows, and a second kernel does the norm. The arithmetic, and so every bit, is the
// same.
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/rwkv/head_token.cuh"
#include "cuda/rwkv/kernels.h"

namespace halfbyte::cuda {
namespace {

using rwkv::kHeadSize;

constexpr int kThreads = 128;
constexpr int kChunkTokens = kThreads / kTokenLanes;
constexpr int kWholeHeadRows = 4;  ///< For each thread, in a block that has all rows.

struct Arguments {
  FloatRows inputs[kHeadInputs];
  const float* parameters[kHeadParameters];
  FloatRows out;
  FloatRows state;  ///< A slot is a row.
  std::int64_t slots;
  const float* initial_state;
  rwkv::Sequences sequences;
  float epsilon;
  int heads;
  int rows;
  float* y;        ///< [rows, channels], if heads are divided.
  float* bonuses;  ///< [rows, heads], likewise.
};

/// A thread's part of the state: `kRows` rows, and the four columns from 4c and from 32 + 4c, with c = lane
/// / 4. Neighbouring lanes thus read the same vectors, which halves the passes through shared memory.
template <int kRows>
class StateRows {
 public:
  __device__ StateRows(int first_block_row, int head)
      : row_(first_block_row + (threadIdx.x / kWarpThreads * 4 + threadIdx.x % 4) * kRows),
        column_(lane_index() / 4 * 4),
        offset_(head * rwkv::kHeadStateSize + row_ * kHeadSize + column_) {}

  __device__ void prefetch(const FloatRows& state, std::int64_t slot) const {
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) ptx::prefetch_l2(state.address(slot, offset_ + i * kGap));
  }

  __device__ void load(const FloatRows& state, std::int64_t slot) {
    uint4 bits[2 * kRows];
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) bits[i] = state.fetch<true>(slot, offset_ + i * kGap);
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      s_[i] = join(to_quad(bits[2 * i], state.dtype), to_quad(bits[2 * i + 1], state.dtype));
  }

  __device__ void start_from(const float* initial) {
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) {
      s_[i / 8].at[i % 8] = initial == nullptr ? 0 : initial[offset_ + i / 4 * kGap + i % 4];
    }
  }

  __device__ void store(const FloatRows& state, std::int64_t slot) const {
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i)
      state.store<true>(slot, offset_ + i * kGap, half_of(s_[i / 2], i % 2));
  }

  /// All that a step reads, so that it can be fetched during the step before.
  struct Operands {
    Octet r, w, k, n, minus_na;
    float v[kRows];
  };

  __device__ Operands read(const HeadToken& token) const {
    const auto part = [&](const float* vector) { return load_octet(vector + column_, kGap); };
    Operands operands{part(token.r), part(token.w), part(token.k), part(token.n), part(token.minus_na)};
#pragma unroll
    for (int i = 0; i < kRows; ++i) operands.v[i] = token.v[row_ + i];
    return operands;
  }

  __device__ void step(const Operands& o, HeadToken& token) {
    float sums[kRows];
    multiply(o.n, sums);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        s_[i].at[j] = fmaf(sums[i], o.minus_na.at[j], fmaf(s_[i].at[j], o.w.at[j], o.v[i] * o.k.at[j]));
      }
    }
    multiply(o.r, sums);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (column_ == 0) token.y[row_ + i] = sums[i];
    }
  }

 private:
  static constexpr int kGap = kHeadSize / 2;

  __device__ void multiply(const Octet& vector, float (&sums)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      sums[i] = s_[i].at[0] * vector.at[0];
#pragma unroll
      for (int j = 1; j < 8; ++j) sums[i] = fmaf(s_[i].at[j], vector.at[j], sums[i]);
    }
#pragma unroll
    for (int distance = 4; distance < kWarpThreads; distance *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
  }

  Octet s_[kRows];
  int row_;
  int column_;
  int offset_;
};

template <int kRows>
__device__ void run_chunk(StateRows<kRows>& state, HeadToken* tokens, int count) {
  if (kRows < kWholeHeadRows && count == kChunkTokens) {
    // A scheduler has only this warp, so the steps must overlap within it.
    auto operands = state.read(tokens[0]);
#pragma unroll
    for (int i = 0; i < kChunkTokens; ++i) {
      const auto next = state.read(tokens[min(i + 1, kChunkTokens - 1)]);
      state.step(operands, tokens[i]);
      operands = next;
    }
  } else {
#pragma unroll 1
    for (int i = 0; i < count; ++i) state.step(state.read(tokens[i]), tokens[i]);
  }
}

template <int kRows>
__global__ void __launch_bounds__(kThreads, kRows == kWholeHeadRows ? 3 : 2)
    update_state_kernel(const __grid_constant__ Arguments a) {
  constexpr int kParts = kWholeHeadRows / kRows;
  constexpr int kPartRows = kHeadSize / kParts;
  __shared__ HeadParameters parameters;
  __shared__ HeadToken tokens[kChunkTokens];
  ptx::griddepcontrol_launch_dependents();
  const int part = blockIdx.x % kParts;
  const int head = blockIdx.x / kParts % a.heads;
  const int sequence = blockIdx.x / kParts / a.heads;
  StateRows<kRows> state(part * kPartRows, head);
  if (threadIdx.x < 2 * kHeadParameters) {
    ptx::prefetch_l2(a.parameters[threadIdx.x / 2] + head * kHeadSize + threadIdx.x % 2 * kHeadSize / 2);
  }
  state.prefetch(a.state, likely_slot(a.sequences, sequence, a.slots));
  ptx::griddepcontrol_wait();

  const int own_token = threadIdx.x / kTokenLanes;
  const int channel = threadIdx.x % kTokenLanes * 8;
  const int column = head * kHeadSize + channel;
  const int warp_token = warp_index() * (kWarpThreads / kTokenLanes);
  const int begin = a.sequences.first_row(sequence);
  const int end = a.sequences.end_row(sequence);
  const DType dtype = a.out.dtype;
  HeadToken& token = tokens[own_token];

  // Lanes past the last token repeat it, as they must take part in their warp's shuffles.
  uint4 inputs[kHeadInputs] = {};
  const auto fetch_inputs = [&](int first) {
    if (first + warp_token >= end) return;
#pragma unroll
    for (int i = 0; i < (kParts == 1 ? kHeadInputs : kGate); ++i) {
      inputs[i] = *a.inputs[i].vector<uint4>(min(first + own_token, end - 1), column);
    }
  };
  fetch_inputs(begin);
  float own_parameters[kHeadParameters];
#pragma unroll
  for (int i = 0; i < kHeadParameters; ++i)
    own_parameters[i] = a.parameters[i][head * kHeadSize + threadIdx.x % kHeadSize];
  const std::int64_t slot = a.sequences.slot(sequence);
  if (a.sequences.fresh(sequence)) {
    state.start_from(a.initial_state);
  } else {
    state.load(a.state, slot);
  }
#pragma unroll
  for (int i = 0; i < kHeadParameters && threadIdx.x < kHeadSize; ++i)
    parameters.of[i][threadIdx.x] = own_parameters[i];
  __syncthreads();

#pragma unroll 1
  for (int first = begin; first < end; first += kChunkTokens) {
    const bool warp_has_tokens = first + warp_token < end;
    const float bonus = warp_has_tokens ? prepare_token(inputs, dtype, parameters, channel, token) : 0;
    const uint4 gate = inputs[kGate];
    fetch_inputs(first + kChunkTokens);
    __syncthreads();
    run_chunk(state, tokens, min(kChunkTokens, end - first));
    __syncthreads();
    const std::int64_t row = first + own_token;
    if constexpr (kParts == 1) {
      if (!warp_has_tokens) continue;
      const uint4 out =
          finish_token(load_octet(token.y + channel), load_octet(token.v + channel), to_octet(gate, dtype),
                       bonus, load_octet(&parameters.of[kNormWeight][channel]),
                       load_octet(&parameters.of[kNormBias][channel]), a.epsilon, dtype);
      if (row < end) *a.out.vector<uint4>(row, column) = out;
    } else if (row < end && channel / kPartRows == part) {
      store_octet(a.y + row * a.out.width + column, load_octet(token.y + channel));
      if (channel == 0) a.bonuses[row * a.heads + head] = bonus;
    }
  }
  state.store(a.state, slot);
}

__global__ void __launch_bounds__(kThreads) finish_heads_kernel(const __grid_constant__ Arguments a) {
  ptx::griddepcontrol_launch_dependents();
  const std::int64_t items = std::int64_t{a.rows} * a.heads;
  const std::int64_t wanted = std::int64_t{blockIdx.x} * kChunkTokens + threadIdx.x / kTokenLanes;
  const std::int64_t item = wanted < items ? wanted : items - 1;
  const int row = static_cast<int>(item / a.heads);
  const int column = static_cast<int>(item % a.heads) * kHeadSize + threadIdx.x % kTokenLanes * 8;
  ptx::griddepcontrol_wait();
  Octet weight;
  Octet bias;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    weight.at[i] = a.parameters[kNormWeight][column + i];
    bias.at[i] = a.parameters[kNormBias][column + i];
  }
  const uint4 value = *a.inputs[kValue].vector<uint4>(row, column);
  const uint4 gate = *a.inputs[kGate].vector<uint4>(row, column);
  const Octet y = load_octet(a.y + std::int64_t{row} * a.out.width + column);
  const float bonus = a.bonuses[item];
  const DType dtype = a.out.dtype;
  const uint4 out =
      finish_token(y, to_octet(value, dtype), to_octet(gate, dtype), bonus, weight, bias, a.epsilon, dtype);
  if (wanted < items) *a.out.vector<uint4>(row, column) = out;
}

}  // namespace

void update_state(const rwkv::StateUpdateCall& call, int blocks_per_head, void* workspace) {
  const auto floats = [](const TensorView& tensor) { return static_cast<const float*>(tensor.data); };
  const auto rows = static_cast<int>(call.out.shape[0]);
  const auto heads = static_cast<int>(call.state.shape[1]);
  Arguments arguments{{FloatRows(call.receptance), FloatRows(call.decay), FloatRows(call.key),
                       FloatRows(call.value), FloatRows(call.rate), FloatRows(call.gate)},
                      {floats(call.w0), floats(call.a0), floats(call.k_k), floats(call.k_a), floats(call.r_k),
                       floats(call.norm_weight), floats(call.norm_bias)},
                      FloatRows(call.out),
                      FloatRows(call.state),
                      call.state.shape[0],
                      floats(call.initial_state),
                      rwkv::Sequences(call.batch, rows),
                      call.epsilon,
                      heads,
                      rows};
  const Queue queue{call.out.device, call.stream};
  const Grid grid{dim3(call.batch.sequences * heads * blocks_per_head), kThreads};
  if (blocks_per_head == 1) return launch<update_state_kernel<kWholeHeadRows>>(queue, grid, arguments);

  arguments.y = static_cast<float*>(workspace);
  arguments.bonuses = arguments.y + call.out.elements();
  if (blocks_per_head == 2) {
    launch<update_state_kernel<2>>(queue, grid, arguments);
  } else {
    launch<update_state_kernel<1>>(queue, grid, arguments);
  }
  launch<finish_heads_kernel>(queue, {dim3(ceil_div(std::int64_t{rows} * heads, kChunkTokens)), kThreads},
                              arguments);
}

}  // namespace halfbyte::cuda
