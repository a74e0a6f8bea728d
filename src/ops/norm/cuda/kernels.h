#pragma once

#include "ops/norm/norm.h"

namespace halfbyte::cuda {

/// Whether the call is a decode step, with the types and alignment of a model's.
bool takes_one_token_kernel(const rwkv::TokenShiftCall& call);
void shift_one_token(const rwkv::TokenShiftCall& call);

}  // namespace halfbyte::cuda
