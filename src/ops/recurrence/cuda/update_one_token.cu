// The state update of a decode step, which takes as long as the states take to read and write. A block has
// one head of one sequence. Four warps fetch its state while a fifth prepares the token, and afterwards
// finishes it.
#include "device/cuda/ptx/barrier.cuh"
#include "device/cuda/ptx/cp_async_bulk_prefetch.cuh"
#include "ops/recurrence/cuda/state_rows.cuh"

namespace halfbyte::cuda {
namespace {

using rwkv::kHeadSize;

constexpr int kThreads = kStateThreads + kWarpThreads;

/// Each block asks L2 for the state of the block this far on, which is about two rounds of the card.
constexpr int kBlocksAhead = 1024;

__device__ inline void prefetch_state(const StateUpdate& a, int block) {
  const std::int64_t slot = likely_slot(a.sequences, block / a.heads, a.slots);
  ptx::cp_async_bulk_prefetch_l2(a.state.address(slot, block % a.heads * rwkv::kHeadStateSize),
                                 rwkv::kHeadStateSize * (a.state.wide() ? 4 : 2));
}

template <DType kDtype, DType kStateDtype>
__global__ void __launch_bounds__(kThreads, 5) one_token_kernel(const __grid_constant__ StateUpdate a) {
  __shared__ HeadToken token;
  __shared__ alignas(16) float y[kHeadSize];
  ptx::griddepcontrol_launch_dependents();
  const int head = blockIdx.x % a.heads;
  const int sequence = blockIdx.x / a.heads;
  if (sequence == 0) a.prefetch_parameters(head);
  if (blockIdx.x < kBlocksAhead && threadIdx.x == 0) prefetch_state(a, blockIdx.x);
  ptx::griddepcontrol_wait();

  if (warp_index() < kStateThreads / kWarpThreads) {
    FloatRows states = a.state;
    states.dtype = kStateDtype;
    StateRows<kWholeHeadRows> state(0, head);
    const std::int64_t slot = a.sequences.slot(sequence);
    const bool fresh = a.sequences.lengths != nullptr && a.sequences.lengths[sequence] == 1;
    if (threadIdx.x == 0 && blockIdx.x + kBlocksAhead < gridDim.x)
      prefetch_state(a, blockIdx.x + kBlocksAhead);
    fresh ? state.start_from(a.initial_state) : state.load(states, slot);
    ptx::bar_sync<1, kThreads>();
    state.step(token, y);
    ptx::bar_sync<2, kThreads>();
    state.store(states, slot);
    return;
  }

  // Every eight lanes do the same.
  const int channel = threadIdx.x % kTokenLanes * 8;
  const int column = head * kHeadSize + channel;
  const auto fetch = [&](int which) { return load_octet(a.parameters[which] + column); };
  uint4 inputs[kHeadInputs];
  Octet parameters[kNormWeight];
#pragma unroll
  for (int i = 0; i < kHeadInputs; ++i) inputs[i] = *a.inputs[i].vector<uint4>(sequence, column);
#pragma unroll
  for (int i = 0; i < kNormWeight; ++i) parameters[i] = fetch(i);
  const bool writes = lane_index() < kTokenLanes;
  const float bonus = prepare_token(
      inputs, kDtype, [&](int which) { return parameters[which]; }, channel, token, writes);
  const Octet weight = fetch(kNormWeight);
  const Octet bias = fetch(kNormBias);
  ptx::bar_sync<1, kThreads>();
  ptx::bar_sync<2, kThreads>();
  const uint4 out = finish_token(load_octet(y + channel), to_octet(inputs[kValue], kDtype),
                                 to_octet(inputs[kGate], kDtype), bonus, weight, bias, a.epsilon, kDtype);
  if (writes) *a.out.vector<uint4>(sequence, column) = out;
}

}  // namespace

void update_one_token(const rwkv::StateUpdateCall& call) {
  const StateUpdate arguments(call);
  const Queue queue{call.out.device, call.stream};
  const Grid grid{dim3(call.batch.sequences * arguments.heads), kThreads};
  with_type(call.out.dtype, [&]<class T>() {
    if (call.state.dtype == DType::float32)
      return launch<one_token_kernel<kDtypeOf<T>, DType::float32>>(queue, grid, arguments);
    launch<one_token_kernel<kDtypeOf<T>, DType::float16>>(queue, grid, arguments);
  });
}

}  // namespace halfbyte::cuda
