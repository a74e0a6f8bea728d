#include "ops/penalties.h"

#include <span>

#include "core/check.h"
#include "core/runtime.h"
#include "cuda/sampling/penalize.h"
#include "ops/tensor_checks.h"

namespace halfbyte::ops {

void penalize(const PenaltyCall& call) {
  const Device device = call.logits.device;
  Runtime::of(device);  // Throws for a GPU that cannot be used.
  check_tensor("logits", call.logits, {kAnySize, kAnySize}, DType::float32, device);
  if (call.count <= 0) return;
  if (call.penalties == nullptr) fail("penalties: expected data, found a null pointer");
  if (device.kind == DeviceKind::cpu) {
    auto* logits = static_cast<float*>(call.logits.data);
    for (const Penalty& penalty : std::span(call.penalties, call.count)) {
      if (penalty.row >= 0) logits[penalty.row * call.logits.shape[1] + penalty.token] -= penalty.amount;
    }
#if HALFBYTE_CUDA
  } else {
    cuda::penalize(call);
#endif
  }
}

}  // namespace halfbyte::ops
