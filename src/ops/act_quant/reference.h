#pragma once

#include "halfbyte/activation_codes.h"
#include "ops/reference.h"

namespace halfbyte::reference {

/// The contents of `ActivationCodes`. Codes and scales are exact, as their float32 steps are prescribed.
struct Codes {
  ActivationCodes view() const;

  CodeType type = CodeType::int4;
  std::int64_t rows = 0;
  std::vector<std::uint8_t> codes;
  std::vector<float> scales;
  std::vector<float> low_rank;
};

Codes quantize(const TensorView& x, const ActivationQuantizer& quantizer);

}  // namespace halfbyte::reference
