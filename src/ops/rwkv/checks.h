// The argument checks of the RWKV-7 operators. Each throws an ArgumentError.
#pragma once

#include <cstdint>
#include <memory>

#include "halfbyte/rwkv_ops.h"

namespace halfbyte::rwkv {

void check_call(const LayerNormCall& call);
void check_call(const TokenShiftCall& call);
void check_call(const ProductsCall& call);
void check_call(const StateUpdateCall& call);
void check_call(const ChannelMixCall& call, std::int64_t inputs, std::int64_t outputs, Device device);
void check_addition(const TensorView& x, const TensorView& y, const TensorView& out);

}  // namespace halfbyte::rwkv
