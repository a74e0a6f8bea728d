#pragma once

#include "halfbyte/rwkv_ops.h"

namespace halfbyte::rwkv {

/// Runs a checked call of at least one row with the GPU kernel that suits it.
void launch_products(const ProductsCall& call);

}  // namespace halfbyte::rwkv
