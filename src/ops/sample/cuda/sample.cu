// Sampling without sorting. One block takes one row, and makes a few passes over it in L2.
//
// The draw is the largest Gumbel-perturbed logit above a floor. Top-k sets the floor by radix selection.
// Top-p raises it by rejection: if too much weight lies above the winner, it is outside the nucleus, and so
// is everything below it. The noise stays the same between rounds, so the result is the nucleus's own winner.
#include "core/arithmetic.h"
#include "device/cuda/launch.h"
#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/sample/sample.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = kWarpThreads * kWarpThreads;

/// Gumbel noise made from `random_unit` spans less than this, so a logit further below the largest cannot
/// win.
constexpr float kNoiseSpan = 20;

struct Arguments {
  const float* logits;
  const SamplingRow* rows;
  std::int32_t* tokens;
  int vocabulary;
};

struct Candidate {
  float score = -INFINITY;
  int index = 0;

  __device__ Candidate better(Candidate other) const {
    return other.score > score || (other.score == score && other.index < index) ? other : *this;
  }
};

__device__ float exchange(float value, int distance) { return __shfl_xor_sync(kAllLanes, value, distance); }
__device__ Candidate exchange(Candidate value, int distance) {
  return {exchange(value.score, distance), __shfl_xor_sync(kAllLanes, value.index, distance)};
}

/// In a fixed order. Every thread gets the result.
template <class Value, class Combine>
__device__ Value block_reduce(Value value, Combine combine) {
  __shared__ alignas(Value) std::byte memory[kWarpThreads * sizeof(Value)];
  auto* warp_results = reinterpret_cast<Value*>(memory);
  const auto across_warp = [&] {
#pragma unroll
    for (int distance = kWarpThreads / 2; distance > 0; distance /= 2)
      value = combine(value, exchange(value, distance));
  };
  across_warp();
  __syncthreads();
  if (lane_index() == 0) warp_results[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  value = warp_results[lane_index()];
  across_warp();
  return value;
}

/// An integer that sorts as the float does, and back.
__device__ std::uint32_t sort_key(float value) {
  const std::uint32_t bits = __float_as_uint(value + 0.0F);  // The sum turns -0 into 0.
  return bits >> 31 ? ~bits : bits | 0x80000000U;
}
__device__ float from_sort_key(std::uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFU : ~key);
}

class Row {
 public:
  __device__ Row(const float* logits, int size) : logits_(logits), size_(size) {}

  __device__ float operator[](int index) const { return logits_[index]; }

  /// `score(logit, index)` gives each entry's score.
  template <class Score>
  __device__ Candidate best(Score score) const {
    Candidate found;
    for_each([&](float logit, int index) { found = found.better({score(logit, index), index}); });
    return block_reduce(found, [](Candidate a, Candidate b) { return a.better(b); });
  }

  template <class Term>
  __device__ float sum(Term term) const {
    float total = 0;
    for_each([&](float logit, int) { total += term(logit); });
    return block_reduce(total, [](float a, float b) { return a + b; });
  }

  /// `rank` is from 1 to the size. Each pass settles eight more bits of the answer's key.
  __device__ float largest(int rank) const {
    constexpr int kBins = 256;
    __shared__ int counts[kBins];
    std::uint32_t prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      __syncthreads();
      if (threadIdx.x < kBins) counts[threadIdx.x] = 0;
      __syncthreads();
      for_each([&](float logit, int) {
        const std::uint32_t key = sort_key(logit) >> shift;
        if (key / kBins == prefix) atomicAdd(&counts[key % kBins], 1);
      });
      __syncthreads();
      // Each warp finds the bin for itself, 32 bins at a time from the top.
      for (int top = kBins - 1;; top -= kWarpThreads) {
        const int count = counts[top - lane_index()];
        int reached = count;
#pragma unroll
        for (int distance = 1; distance < kWarpThreads; distance *= 2) {
          const int above = __shfl_up_sync(kAllLanes, reached, distance);
          if (lane_index() >= distance) reached += above;
        }
        const int lane = __ffs(__ballot_sync(kAllLanes, reached >= rank)) - 1;
        rank -= lane < 0 ? __shfl_sync(kAllLanes, reached, kWarpThreads - 1)
                         : __shfl_sync(kAllLanes, reached - count, lane);
        if (lane >= 0) {
          prefix = prefix * kBins + top - lane;
          break;
        }
      }
    }
    return from_sort_key(prefix);
  }

 private:
  template <class Function>
  __device__ void for_each(Function function) const {
    const auto visit = [&](float logit, int index) {
      function(fmaxf(logit, -INFINITY), index);
    };  // Drops NaN.
    const int vectors = reinterpret_cast<std::uintptr_t>(logits_) % 16 == 0 ? size_ / 4 : 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += kThreads) {
      const float4 four = reinterpret_cast<const float4*>(logits_)[i];
      visit(four.x, 4 * i);
      visit(four.y, 4 * i + 1);
      visit(four.z, 4 * i + 2);
      visit(four.w, 4 * i + 3);
    }
#pragma unroll 4
    for (int i = 4 * vectors + threadIdx.x; i < size_; i += kThreads) visit(logits_[i], i);
  }

  const float* logits_;
  int size_;
};

__device__ int draw(const Row& row, int size, const SamplingRow& settings) {
  const Candidate top = row.best([](float logit, int) { return logit; });
  if (!isfinite(top.score)) return SamplingRow::kNotFinite;
  if (settings.temperature <= 0) return top.index;

  const auto relative = [&](float logit) { return (logit - top.score) / settings.temperature; };
  const auto weight_from = [&](float lowest) {
    return row.sum([&](float logit) { return logit >= lowest ? __expf(relative(logit)) : 0.0F; });
  };
  float floor = settings.top_k > 0 && settings.top_k < size ? row.largest(settings.top_k) : -INFINITY;
  const float nucleus = settings.top_p < 1 ? settings.top_p * weight_from(floor) : 0;
  const float hopeless = top.score - kNoiseSpan * settings.temperature;
  while (true) {
    floor = fmaxf(floor, hopeless);
    const int winner = row.best([&](float logit, int index) {
                            return logit >= floor
                                       ? relative(logit) - logf(-logf(random_unit(settings.seed, index)))
                                       : -INFINITY;
                          })
                           .index;
    if (!(settings.top_p < 1 && row[winner] < top.score)) return winner;
    floor = nextafterf(row[winner], INFINITY);
    if (weight_from(floor) < nucleus) return winner;
  }
}

__global__ void __launch_bounds__(kThreads) sample_kernel(const __grid_constant__ Arguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const Row row(arguments.logits + std::int64_t{blockIdx.x} * arguments.vocabulary, arguments.vocabulary);
  const SamplingRow settings = arguments.rows[blockIdx.x];
  const int token = draw(row, arguments.vocabulary, settings);
  if (threadIdx.x == 0) arguments.tokens[blockIdx.x] = token;
}

}  // namespace

void sample(const SampleCall& call) {
  launch<sample_kernel>(
      {call.logits.device, call.stream}, {dim3(call.logits.shape[0]), kThreads},
      Arguments{static_cast<const float*>(call.logits.data), call.rows,
                static_cast<std::int32_t*>(call.tokens.data), static_cast<int>(call.logits.shape[1])});
}

}  // namespace halfbyte::cuda
