#pragma once

#include "halfbyte/rwkv_ops.h"
#include "ops/reference.h"

namespace halfbyte::reference {

std::vector<double> product(const rwkv::Product& product, rwkv::WeightOrder order);

}  // namespace halfbyte::reference
