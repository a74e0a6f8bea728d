// Lowering the logits of tokens that have come before.
#pragma once

#include <cstdint>

#include "halfbyte/tensor.h"

namespace halfbyte {

/// logits[row, token] -= amount. One whose row is negative does nothing, and pads a list to a fixed length.
struct Penalty {
  std::int32_t row = -1;
  std::int32_t token = 0;
  float amount = 0;
};

/// The caller keeps rows and tokens in range, and names each logit at most once.
struct PenaltyCall {
  TensorView logits;                   ///< Contiguous float32 [rows, vocabulary], changed in place.
  const Penalty* penalties = nullptr;  ///< [count], on the logits' device.
  std::int64_t count = 0;
  Stream stream;
};

}  // namespace halfbyte
