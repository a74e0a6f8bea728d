// From logits to tokens: repetition penalties, and the draw.
#pragma once

#include <cstdint>

#include "device/dispatch.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

/// How one row of logits becomes a token.
///
/// At temperature 0 it is the lowest index of the largest logit. Otherwise, with z = logits / temperature:
/// keep the `top_k` largest z; of those, keep the fewest largest whose share of the kept softmax reaches
/// `top_p`; both cuts keep all ties. The token is the kept i with the largest z[i] - log(-log(u)), where
/// u = random_unit(seed, i). That draws from the softmax, and gives the same token on every device.
/// A NaN counts as minus infinity.
struct SamplingRow {
  /// Stands for the token of a row whose largest logit is not finite.
  static constexpr std::int32_t kNotFinite = -1;

  std::uint64_t seed = 0;  ///< The caller changes it for every token.
  float temperature = 0;
  float top_p = 1;
  std::int32_t top_k = 0;  ///< 0 keeps all.
};

struct SampleCall {
  TensorView logits;                  ///< Contiguous float32 [rows, vocabulary]
  const SamplingRow* rows = nullptr;  ///< [rows], on the logits' device.
  TensorView tokens;                  ///< Output: int32 [rows]
  Stream stream;
};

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

namespace ops {
void sample(const SampleCall& call);
void penalize(const PenaltyCall& call);
}  // namespace ops

HALFBYTE_DECLARE_KERNELS(void sample(const SampleCall& call); void penalize(const PenaltyCall& call);)

}  // namespace halfbyte
