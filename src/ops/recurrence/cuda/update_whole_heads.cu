// The state update for any batch. A block keeps one head of one sequence in registers, and takes its tokens
// in chunks: it prepares a chunk's vectors in shared memory, all tokens at once, and then runs the recurrence
// over them with no barrier, while the next chunk's inputs are on their way.
#include "ops/recurrence/cuda/state_rows.cuh"

namespace halfbyte::cuda {
namespace {

using rwkv::kHeadSize;

struct alignas(16) Shared {
  float parameters[kHeadParameters][kHeadSize];
  HeadToken tokens[kChunkTokens];
  float y[kChunkTokens][kHeadSize];
};

__global__ void __launch_bounds__(kStateThreads, 3)
    whole_heads_kernel(const __grid_constant__ StateUpdate a) {
  __shared__ Shared shared;
  ptx::griddepcontrol_launch_dependents();
  const int head = blockIdx.x % a.heads;
  const int sequence = blockIdx.x / a.heads;
  StateRows<kWholeHeadRows> state(0, head);
  a.prefetch_parameters(head);
  state.prefetch(a.state, likely_slot(a.sequences, sequence, a.slots));
  ptx::griddepcontrol_wait();

  const int own_token = threadIdx.x / kTokenLanes;
  const int channel = threadIdx.x % kTokenLanes * 8;
  const int column = head * kHeadSize + channel;
  const int warp_token = warp_index() * (kWarpThreads / kTokenLanes);
  const int begin = a.sequences.first_row(sequence);
  const int end = a.sequences.end_row(sequence);
  const DType dtype = a.out.dtype;
  HeadToken& token = shared.tokens[own_token];
  const auto parameter = [&](int which) { return load_octet(&shared.parameters[which][channel]); };

  // Lanes past the last token repeat it, as they must take part in their warp's shuffles.
  uint4 inputs[kHeadInputs] = {};
  const auto fetch_inputs = [&](int first) {
    if (first + warp_token >= end) return;
#pragma unroll
    for (int i = 0; i < kHeadInputs; ++i)
      inputs[i] = *a.inputs[i].vector<uint4>(min(first + own_token, end - 1), column);
  };
  fetch_inputs(begin);
  float own_parameters[kHeadParameters];
#pragma unroll
  for (int i = 0; i < kHeadParameters; ++i)
    own_parameters[i] = a.parameters[i][head * kHeadSize + threadIdx.x % kHeadSize];
  const std::int64_t slot = a.sequences.slot(sequence);
  a.sequences.fresh(sequence) ? state.start_from(a.initial_state) : state.load(a.state, slot);
#pragma unroll
  for (int i = 0; i < kHeadParameters && threadIdx.x < kHeadSize; ++i)
    shared.parameters[i][threadIdx.x] = own_parameters[i];
  __syncthreads();

#pragma unroll 1
  for (int first = begin; first < end; first += kChunkTokens) {
    const bool warp_has_tokens = first + warp_token < end;
    const float bonus = warp_has_tokens ? prepare_token(inputs, dtype, parameter, channel, token) : 0;
    const uint4 gate = inputs[kGate];
    fetch_inputs(first + kChunkTokens);
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < min(kChunkTokens, end - first); ++i) state.step(shared.tokens[i], shared.y[i]);
    __syncthreads();
    if (!warp_has_tokens) continue;
    const uint4 out = finish_token(load_octet(shared.y[own_token] + channel), load_octet(token.v + channel),
                                   to_octet(gate, dtype), bonus, parameter(kNormWeight), parameter(kNormBias),
                                   a.epsilon, dtype);
    if (first + own_token < end) *a.out.vector<uint4>(first + own_token, column) = out;
  }
  state.store(a.state, slot);
}

}  // namespace

void update_whole_heads(const rwkv::StateUpdateCall& call) {
  const StateUpdate arguments(call);
  launch<whole_heads_kernel>({call.out.device, call.stream},
                             {dim3(call.batch.sequences * arguments.heads), kStateThreads}, arguments);
}

}  // namespace halfbyte::cuda
