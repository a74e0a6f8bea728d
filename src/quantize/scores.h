// What quantizing cost a language model.
#pragma once

#include <cstdint>
#include <span>

#include "halfbyte/tensor.h"

namespace halfbyte::quantize {

/// Sums over the tokens. Losses and the divergence are in nats.
struct Scores {
  double loss = 0;  ///< Minus the logarithm of the probability of each target.

  // Only with a reference.
  double reference_loss = 0;
  double divergence = 0;        ///< KL(reference || model)
  std::int64_t agreements = 0;  ///< Tokens at which both have the same likeliest one.
};

/// `logits` and the optional `reference` are contiguous float32 host tensors [targets, vocabulary].
Scores score_logits(const TensorView& logits, const TensorView& reference,
                    std::span<const std::int32_t> targets);

}  // namespace halfbyte::quantize
