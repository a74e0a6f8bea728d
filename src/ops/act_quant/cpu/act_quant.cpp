#include "ops/act_quant/act_quant.h"
#include "weights/code_values.h"

// What follows is compiled for one instruction set.
#include "ops/act_quant/cpu/quantize.h"

namespace halfbyte::cpu {

void HALFBYTE_ISA::quantize_rows(const TensorView& x, const ActivationQuantizer& quantizer,
                                 const ActivationCodes& out, Stream /*stream*/, Workspace /*workspace*/) {
  for_each_batch(x.shape[0], x.shape[1], quantizer.down.shape[0],
                 [&](std::int64_t first, std::int64_t count, float* scratch) {
                   quantize_batch({quantizer, x.slice(0, first, count), rows_of(out, first, count)}, scratch);
                 });
}

std::size_t HALFBYTE_ISA::quantize_workspace_bytes(const ActivationQuantizer& /*quantizer*/,
                                                   std::int64_t /*rows*/) {
  return 0;
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
