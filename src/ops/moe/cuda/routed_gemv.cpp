#include "ops/moe/cuda/routed_gemv.h"

namespace halfbyte::cuda {

bool multiply_unsorted([[maybe_unused]] const DispatchCall& call,
                       [[maybe_unused]] const ops::LayerCall& gate_up,
                       [[maybe_unused]] const ops::LayerCall& down) {
#ifdef HALFBYTE_HOPPER
  const std::optional<Gemv> first = as_gemv(*gate_up.layer, gate_up.call, call.pair_rows.elements());
  const std::optional<Gemv> second = as_gemv(*down.layer, down.call, call.pair_rows.elements());
  if (first && second) {
    launch_routed_gemv(call, *first, /*reads_tokens=*/true);
    launch_routed_gemv(call, *second, /*reads_tokens=*/false);
    return true;
  }
#endif
  return false;
}

}  // namespace halfbyte::cuda
