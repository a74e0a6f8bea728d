// Several GEMMs with dense weights in the caller's layout. halfbyte/rwkv_ops.h has the arguments.
#pragma once

#include "device/dispatch.h"
#include "halfbyte/rwkv_ops.h"

namespace halfbyte {

HALFBYTE_DECLARE_KERNELS(void products(const rwkv::ProductsCall& call);)

}  // namespace halfbyte
