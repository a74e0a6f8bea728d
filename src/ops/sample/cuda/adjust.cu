// The small kernels around the draw. In each, a thread has one logit or one token.
#include "core/arithmetic.h"
#include "device/cuda/launch.h"
#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/sample/sample.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;

/// Waits for the kernel before, and returns the thread's index along x.
__device__ std::int64_t begin_thread() {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  return std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

Grid grid_for(std::int64_t threads, std::int64_t rows = 1) {
  return {dim3(ceil_div(threads, kThreads), rows), kThreads};
}

struct AdjustArguments {
  float* logits;
  std::int64_t vocabulary;
  const Adjustment* adjustments;
  std::int64_t count;
};

__global__ void adjust_kernel(const __grid_constant__ AdjustArguments arguments) {
  const std::int64_t index = begin_thread();
  if (index >= arguments.count) return;
  const Adjustment adjust = arguments.adjustments[index];
  float& logit = arguments.logits[adjust.row * arguments.vocabulary + adjust.token];
  logit = adjust(logit);
}

struct MaskArguments {
  float* logits;
  std::int64_t vocabulary;
  const std::int32_t* rows;
  const std::uint32_t* masks;
};

/// Here a thread reads one word, since the masks may be in host memory, and its warp writes that word's
/// logits.
__global__ void mask_kernel(const __grid_constant__ MaskArguments arguments) {
  const std::int64_t word = begin_thread();
  const std::int64_t words = mask_words(arguments.vocabulary);
  const std::uint32_t own = word < words ? arguments.masks[blockIdx.y * words + word] : ~0U;
  float* logits = arguments.logits + arguments.rows[blockIdx.y] * arguments.vocabulary;
  for (int lane = 0; lane < kWarpThreads; ++lane) {
    const std::uint32_t bits = __shfl_sync(kAllLanes, own, lane);
    const std::int64_t token = (word - lane_index() + lane) * 32 + lane_index();
    if ((bits >> lane_index() & 1) == 0 && token < arguments.vocabulary) logits[token] = -INFINITY;
  }
}

struct FeedArguments {
  std::int32_t* tokens;
  std::int64_t count;
  const std::int32_t* drawn;
};

__global__ void feed_kernel(const __grid_constant__ FeedArguments arguments) {
  const std::int64_t index = begin_thread();
  if (index >= arguments.count) return;
  const std::int32_t token = arguments.tokens[index];
  if (token < 0) arguments.tokens[index] = max(arguments.drawn[FeedCall::placeholder(token)], 0);
}

}  // namespace

void adjust_logits(const AdjustCall& call) {
  const Queue queue{call.logits.device, call.stream};
  auto* logits = static_cast<float*>(call.logits.data);
  const std::int64_t vocabulary = call.logits.shape[1];
  if (const std::int64_t count = std::ssize(call.adjustments); count > 0) {
    launch<adjust_kernel>(queue, grid_for(count),
                          AdjustArguments{logits, vocabulary, call.adjustments.data(), count});
  }
  if (!call.masked_rows.empty()) {
    launch<mask_kernel>(queue, grid_for(mask_words(vocabulary), std::ssize(call.masked_rows)),
                        MaskArguments{logits, vocabulary, call.masked_rows.data(), call.masks});
  }
}

void feed_tokens(const FeedCall& call) {
  const std::int64_t count = call.tokens.shape[0];
  launch<feed_kernel>({call.tokens.device, call.stream}, grid_for(count),
                      FeedArguments{static_cast<std::int32_t*>(call.tokens.data), count, call.drawn});
}

}  // namespace halfbyte::cuda
