#pragma once

#include "ops/reference.h"
#include "ops/sample/sample.h"

namespace halfbyte::reference {

std::vector<std::int32_t> sample(const SampleCall& call);

}  // namespace halfbyte::reference
