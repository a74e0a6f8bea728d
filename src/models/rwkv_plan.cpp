#include "models/rwkv_plan.h"

#include "ops/sparse_ffn/channel_mix.h"

namespace halfbyte::models {

PlannedLayer plan_rwkv_matrix(const std::string& module, WeightFormat format, const ModelOptions& options,
                              std::int64_t prefill_rows) {
  const bool head = module == "head";
  format = loaded_format(format, head ? options.head_bits : options.weight_bits, options);
  const auto plan = module.ends_with("ffn.value") ? ops::plan_channel_mix : ops::plan_linear;
  const LinearOptions linear = linear_options(options);
  return {{module}, format, plan(format, 1, linear), head ? "" : plan(format, prefill_rows, linear).kernel};
}

}  // namespace halfbyte::models
