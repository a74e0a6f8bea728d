// The RWKV-7 kernels for the vector layer that the including file has defined.
#pragma once

#include "cpu/simd/rwkv_channel_mix.h"
#include "cpu/simd/rwkv_norms.h"
#include "cpu/simd/rwkv_products.h"
#include "cpu/simd/rwkv_state.h"

namespace halfbyte::cpu {
namespace {

inline constexpr RwkvKernels kRwkvKernels{
    .layer_norm = layer_norm_rows,
    .token_shift = token_shift_rows,
    .prepare_input = prepare_dense_input,
    .multiply = multiply_dense_tile,
    .update_head = update_head,
    .list_active = list_active,
    .add_active = add_active,
    .store_sums = store_mixed,
};

}  // namespace
}  // namespace halfbyte::cpu
