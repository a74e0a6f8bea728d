#include "quantize/scores.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/tensor_checks.h"
#include "quantize/float_matrix.h"

namespace halfbyte::quantize {
namespace {

struct Softmax {
  std::int64_t likeliest = 0;
  double log_sum = 0;   ///< A logit less this is a log-probability.
  double mean_gap = 0;  ///< The expectation of the logits less `others`.
};

Softmax softmax(const float* logits, const float* others, std::int64_t count) {
  const float* largest = std::max_element(logits, logits + count);
  double sum = 0;
  double gaps = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const double share = std::exp(logits[i] - *largest);
    sum += share;
    gaps += share * (double{logits[i]} - others[i]);
  }
  return {largest - logits, *largest + std::log(sum), gaps / sum};
}

}  // namespace

Scores score_logits(const TensorView& logits, const TensorView& reference,
                    std::span<const std::int32_t> targets) {
  const std::int64_t tokens = std::ssize(targets);
  ops::check_tensor("logits", logits, {tokens, kAnySize}, DType::float32, Device::cpu());
  const std::int64_t vocabulary = logits.shape[1];
  if (reference)
    ops::check_tensor("reference", reference, {tokens, vocabulary}, DType::float32, Device::cpu());
  ops::check_indices({targets.data(), DType::int32, {tokens}}, vocabulary, Device::cpu());

  std::vector<Scores> rows(tokens);
  for_each_row(tokens, 16 * vocabulary, [&](std::int64_t t) {
    const float* found = static_cast<const float*>(logits.data) + t * vocabulary;
    const Softmax model = softmax(found, found, vocabulary);
    rows[t].loss = model.log_sum - found[targets[t]];
    if (!reference) return;
    const float* wanted = static_cast<const float*>(reference.data) + t * vocabulary;
    const Softmax exact = softmax(wanted, found, vocabulary);
    rows[t].reference_loss = exact.log_sum - wanted[targets[t]];
    rows[t].divergence = std::max(exact.mean_gap + (model.log_sum - exact.log_sum), 0.0);
    rows[t].agreements = exact.likeliest == model.likeliest ? 1 : 0;
  });

  Scores total;
  for (const Scores& row : rows) {
    total.loss += row.loss;
    total.reference_loss += row.reference_loss;
    total.divergence += row.divergence;
    total.agreements += row.agreements;
  }
  return total;
}

}  // namespace halfbyte::quantize
