#include "ops/scale/scale.h"

// What follows is compiled for one instruction set.
#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

void scale_row(const ScaleCall& call, std::int64_t row) {
  const std::int64_t width = call.x.shape[1];
  thread_local Scratch memory;
  auto* values = memory.get<float>(round_up(width, kRowPadding));
  read_row(call.x, row * width, width, values, round_up(width, kRowPadding));
  if (call.norm_weight)
    rms_norm(values, width, static_cast<const float*>(call.norm_weight.data), call.norm_epsilon);
  for (std::int64_t i = 0; i < width; i += kLanes) {
    const Floats earlier = call.adds ? load_some(call.y, row * width + i, width - i) : Floats{};
    const Floats sum = (load<Floats>(values + i) + earlier) * call.factor;
    store(values + i, call.soft_cap != 0 ? soft_capped(sum, call.soft_cap) : sum);
  }
  write_row(call.y, row * width, width, values);
}

}  // namespace

void HALFBYTE_ISA::scale(const ScaleCall& call) {
  for_each_row(call.x.shape[0], call.x.shape[1], [&](std::int64_t row) { scale_row(call, row); });
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
