#pragma once

#include "ops/reference.h"
#include "ops/sample/sample.h"

namespace halfbyte::reference {

std::vector<std::int32_t> sample(const SampleCall& call);

/// Of one row.
std::vector<double> log_softmax(const TensorView& logits);

}  // namespace halfbyte::reference
