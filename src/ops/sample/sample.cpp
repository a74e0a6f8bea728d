#include "ops/sample/sample.h"
#include <algorithm>
#include <cmath>
#include "core/check_number.h"
#include "core/tensor_checks.h"

namespace halfbyte::ops {
namespace {

void check_sampling(const SamplingRow& row) {
  check_not_negative("temperature", row.temperature);
  if (std::isnan(row.top_p) || row.top_p < 0 || row.top_p > 1) {
    fail("top_p: expected 0 to 1, found ", row.top_p);
  }
  if (row.top_k < 0) fail("top_k: expected at least 0, found ", row.top_k);
  if (!(row.min_p >= 0 && row.min_p <= 1)) fail("min_p: expected 0 to 1, found ", row.min_p);
}

/// Returns the number of rows.
std::int64_t check_logits(const TensorView& logits) {
  check_tensor("logits", logits, {kAnySize, kAnySize}, DType::float32, logits.device);
  if (logits.shape[0] > 0 && logits.shape[1] == 0) fail("logits: expected at least one column, found 0");
  return logits.shape[0];
}

}  // namespace

void sample(const SampleCall& call) {
  const Device device = call.logits.device;
  const std::int64_t rows = check_logits(call.logits);
  check_tensor("tokens", call.tokens, {rows}, DType::int32, device);
  if (rows == 0) return;
  if (call.rows == nullptr) fail("rows: expected data, found a null pointer");
  if (device.kind == DeviceKind::cpu) std::for_each_n(call.rows, rows, check_sampling);
  HALFBYTE_ON_DEVICE(device, sample(call));
}

void adjust_logits(const AdjustCall& call) {
  check_logits(call.logits);
  if (!call.masked_rows.empty() && call.masks == nullptr) fail("masks: expected data, found a null pointer");
  HALFBYTE_ON_DEVICE(call.logits.device, adjust_logits(call));
}

void logprobs(const LogprobCall& call) {
  check_tensor("tokens", call.tokens, {check_logits(call.logits)}, DType::int32, call.logits.device);
  if (!call.rows.empty()) HALFBYTE_ON_DEVICE(call.logits.device, logprobs(call));
}

void feed_tokens(const FeedCall& call) {
  check_tensor("tokens", call.tokens, {kAnySize}, DType::int32, call.tokens.device);
  if (call.tokens.shape[0] > 0) HALFBYTE_ON_DEVICE(call.tokens.device, feed_tokens(call));
}

}  // namespace halfbyte::ops
