#include "core/arithmetic.h"
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/sample/sample.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  float* logits;
  const Penalty* penalties;
  std::int64_t count;
  std::int64_t vocabulary;
};

/// One thread applies one penalty.
__global__ void penalize_kernel(const __grid_constant__ Arguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= arguments.count) return;
  const Penalty penalty = arguments.penalties[index];
  if (penalty.row >= 0)
    arguments.logits[penalty.row * arguments.vocabulary + penalty.token] -= penalty.amount;
}

}  // namespace

void penalize(const PenaltyCall& call) {
  launch<penalize_kernel>(
      {call.logits.device, call.stream}, {dim3(ceil_div(call.count, kThreads)), kThreads},
      Arguments{static_cast<float*>(call.logits.data), call.penalties, call.count, call.logits.shape[1]});
}

}  // namespace halfbyte::cuda
