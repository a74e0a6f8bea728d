// Layer norm, alone and with RWKV's token shift. halfbyte/rwkv_ops.h has the arguments.
#pragma once

#include "device/dispatch.h"
#include "ops/sequences.h"

namespace halfbyte {

HALFBYTE_DECLARE_KERNELS(void layer_norm(const rwkv::LayerNormCall& call);
                         void token_shift(const rwkv::TokenShiftCall& call);)

}  // namespace halfbyte
