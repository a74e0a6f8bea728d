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
}

}  // namespace

void sample(const SampleCall& call) {
  const Device device = call.logits.device;
  check_tensor("logits", call.logits, {kAnySize, kAnySize}, DType::float32, device);
  const std::int64_t rows = call.logits.shape[0];
  check_tensor("tokens", call.tokens, {rows}, DType::int32, device);
  if (rows == 0) return;
  if (call.logits.shape[1] == 0) fail("logits: expected at least one column, found 0");
  if (call.rows == nullptr) fail("rows: expected data, found a null pointer");
  if (device.kind == DeviceKind::cpu) std::for_each_n(call.rows, rows, check_sampling);
  HALFBYTE_ON_DEVICE(device, sample(call));
}

void penalize(const PenaltyCall& call) {
  check_tensor("logits", call.logits, {kAnySize, kAnySize}, DType::float32, call.logits.device);
  if (call.count <= 0) return;
  if (call.penalties == nullptr) fail("penalties: expected data, found a null pointer");
  HALFBYTE_ON_DEVICE(call.logits.device, penalize(call));
}

}  // namespace halfbyte::ops
