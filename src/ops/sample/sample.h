// From logits to tokens: penalties and masks, the draw, and log-probabilities.
//
// The lists that these calls point to are on the logits' device, or in its staging memory.
#pragma once

#include <cstdint>
#include <span>

#include "core/arithmetic.h"
#include "device/dispatch.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

/// How one row of logits becomes a token.
///
/// At temperature 0 it is the lowest index of the largest logit. Otherwise, with z = logits / temperature:
/// keep the `top_k` largest z; of those, keep the fewest largest whose share of the kept softmax reaches
/// `top_p`; of those, keep the ones that are at least `min_p` times as likely as the likeliest. All cuts keep
/// ties. The token is the kept i with the largest z[i] - log(-log(u)), where
/// u = random_unit(seed, i). That draws from the softmax, and gives the same token on every device.
/// A NaN counts as minus infinity.
struct SamplingRow {
  /// Stands for the token of a row whose largest logit is not finite.
  static constexpr std::int32_t kNotFinite = -1;

  std::uint64_t seed = 0;  ///< The caller changes it for every token.
  float temperature = 0;
  float top_p = 1;
  std::int32_t top_k = 0;  ///< 0 keeps all.
  float min_p = 0;
  std::int32_t given = -1;  ///< Unless negative, the token: nothing is drawn.
};

struct SampleCall {
  TensorView logits;                  ///< Contiguous float32 [rows, vocabulary]
  const SamplingRow* rows = nullptr;  ///< [rows]
  TensorView tokens;                  ///< Output: int32 [rows]
  Stream stream;
};

/// Changes one logit: it gets the bias, then is divided by `repetition` if positive and else multiplied by
/// it, and then loses the penalty.
struct Adjustment {
  std::int32_t row = 0;
  std::int32_t token = 0;
  float bias = 0;
  float repetition = 1;
  float penalty = 0;

  HALFBYTE_HOST_DEVICE float operator()(float logit) const {
    logit += bias;
    return (logit > 0 ? logit / repetition : logit * repetition) - penalty;
  }
};

/// The 32-bit words of a mask. Token t is allowed if bit t % 32 of word t / 32 is set.
HALFBYTE_HOST_DEVICE constexpr std::int64_t mask_words(std::int64_t vocabulary) {
  return (vocabulary + 31) / 32;
}

/// The caller keeps rows and tokens in range, and names each logit and each masked row at most once.
struct AdjustCall {
  TensorView logits;  ///< Contiguous float32 [rows, vocabulary], changed in place.
  std::span<const Adjustment> adjustments;

  /// In these rows, tokens that are not allowed get minus infinity.
  std::span<const std::int32_t> masked_rows;
  const std::uint32_t* masks = nullptr;  ///< [masked rows, mask_words]
  Stream stream;
};

/// Of the softmax of one row of logits, in which a NaN counts as minus infinity.
struct LogprobRow {
  static constexpr int kMaxTop = 20;

  std::int32_t row = 0;
  std::int32_t top = 0;  ///< How many of the likeliest tokens are wanted. At most the vocabulary's size.

  // Outputs. `logprob` is NaN, and the others are left, if the row's largest logit is not finite.
  float logprob = 0;                      ///< Of the row's token.
  std::int32_t top_tokens[kMaxTop] = {};  ///< The likeliest first, and the lower first among equals.
  float top_logprobs[kMaxTop] = {};
};

struct LogprobCall {
  TensorView logits;  ///< Contiguous float32 [rows, vocabulary]
  TensorView tokens;  ///< int32 [rows]. A negative one counts as 0.
  std::span<LogprobRow> rows;
  Stream stream;
};

/// Lets a step be queued before the host has seen the tokens of the step before it.
struct FeedCall {
  /// Stands in `tokens` for `drawn[row]`, or for token 0 if that is negative.
  static constexpr std::int32_t placeholder(std::int32_t row) { return -1 - row; }

  TensorView tokens;  ///< int32 [any], changed in place.
  const std::int32_t* drawn = nullptr;
  Stream stream;
};

namespace ops {
void adjust_logits(const AdjustCall& call);
void sample(const SampleCall& call);
void logprobs(const LogprobCall& call);
void feed_tokens(const FeedCall& call);
}  // namespace ops

HALFBYTE_DECLARE_KERNELS(void adjust_logits(const AdjustCall& call); void sample(const SampleCall& call);
                         void logprobs(const LogprobCall& call); void feed_tokens(const FeedCall& call);)

}  // namespace halfbyte
