#include "core/workspace.h"
#include "ops/recurrence/cuda/kernels.h"

namespace halfbyte::cuda {

void update_state(const rwkv::StateUpdateCall& call) {
  if (takes_one_token_kernel(call)) return update_one_token(call);
  const std::int64_t rows = call.out.shape[0];
  if (call.chunked && has_long_runs(rows, call.batch.sequences)) return update_chunks(call);
  const Device device = call.out.device;
  const int blocks = blocks_per_head(rows, call.batch.sequences, call.state.shape[1], gpu_info(device));
  if (blocks == 1) return update_whole_heads(call);
  const std::size_t bytes = split_update_bytes(rows, call.out.shape[1]);
  update_divided_heads(call, blocks, ops::borrow_workspace(call.workspace, bytes, device, call.stream).get());
}

void delta_net(const DeltaNetCall& call) {
  if (call.stepped > 0) delta_net_steps(call);
  if (call.stepped < call.batch.sequences) delta_net_chunks(call);
}

std::size_t state_update_workspace_bytes(Device device, std::int64_t rows, std::int64_t channels) {
  const bool divided = blocks_per_head(rows, 1, channels / rwkv::kHeadSize, gpu_info(device)) > 1;
  return divided ? split_update_bytes(rows, channels) : 0;
}

}  // namespace halfbyte::cuda
