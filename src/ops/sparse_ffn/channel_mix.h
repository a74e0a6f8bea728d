// RWKV-7's channel mix, which skips inputs of zero. halfbyte/rwkv_ops.h has the arguments.
#pragma once

#include <cstdint>
#include "device/dispatch.h"
#include "halfbyte/rwkv_ops.h"
#include "ops/gemm/linear.h"
#include "ops/sparse_ffn/input_rows.h"

namespace halfbyte {

namespace ops {

/// What a `rwkv::ChannelMix` of this format would take and run, without making it.
LinearPlan plan_channel_mix(const WeightFormat& format, std::int64_t rows, const LinearOptions& options);

}  // namespace ops

/// `call.workspace` holds `sparse_mix_bytes`.
HALFBYTE_DECLARE_KERNELS(void sparse_channel_mix(const rwkv::InputRows& weights,
                                                 const rwkv::ChannelMixCall& call);
                         std::size_t sparse_mix_bytes(const rwkv::InputRows& weights, std::int64_t rows);)

namespace cuda {
/// x = max(x, 0)^2 / row_scales[row], with scales of 1 unless a square would overflow.
void square_positive(const TensorView& x, float* row_scales, Stream stream);
}  // namespace cuda

}  // namespace halfbyte
