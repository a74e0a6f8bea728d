#include "models/plan.h"

#include <algorithm>

#include "core/check.h"
#include "ops/moe/packing.h"
#include "ops/sparse_ffn/channel_mix.h"
#include "quantize/rounding.h"

namespace halfbyte::models {
namespace {

using Role = ProjectionGroup::Role;

/// A GPU converts dense weights to the type of the activations.
WeightFormat device_format(WeightFormat format, const ModelOptions& options) {
  if (format.dense() && options.device.kind == DeviceKind::cuda)
    format.element = dense_element(activation_dtype(options));
  return format;
}

}  // namespace

void check_format(const Projection& part, const WeightFormat& format) {
  if (format.out_features != part.out_features || format.in_features != part.in_features) {
    fail<CheckpointError>(part.name, ".weight: expected shape [", part.out_features, ", ", part.in_features,
                          "] from the config, found [", format.out_features, ", ", format.in_features, "]");
  }
}

int rounded_bits(const ProjectionGroup& group, const WeightFormat& format, const ModelOptions& options) {
  if (!format.dense()) return 0;
  if (group.role == Role::block) return options.weight_bits;
  return group.role == Role::head || group.tied ? options.head_bits : 0;
}

bool has_dense_copy(const ProjectionGroup& group, const WeightFormat& format, const ModelOptions& options) {
  return group.role == Role::embedding && options.device.kind == DeviceKind::cuda &&
         (!format.dense() || rounded_bits(group, format, options) != 0);
}

std::optional<WeightFormat> joined_format(std::span<const WeightFormat> parts) {
  WeightFormat joined = parts.front();
  for (const WeightFormat& part : parts.subspan(1)) {
    const bool same_groups = part.group_size == joined.group_size &&
                             part.ordered_columns == joined.ordered_columns &&
                             part.int8_inputs == joined.int8_inputs && part.fp8_inputs == joined.fp8_inputs &&
                             (part.zero_kind == ZeroKind::offset) == (joined.zero_kind == ZeroKind::offset);
    if (part.element != joined.element || !(part.dense() || same_groups)) {
      return std::nullopt;
    }
    joined.out_features += part.out_features;
    if (part.zero_kind == ZeroKind::integer) joined.zero_kind = ZeroKind::integer;
  }
  return joined;
}

std::vector<PlannedLayer> plan_decoder(const DecoderConfig& config, const ModelOptions& options,
                                       const std::function<StoredFormat(const std::string&)>& formats,
                                       std::int64_t prefill_rows) {
  validate(config, options);
  std::vector<PlannedLayer> layers;

  const auto add_layer = [&](const ProjectionGroup& group, std::vector<std::string> names,
                             WeightFormat format) {
    format = device_format(format, options);
    const auto plan = [&](std::int64_t rows) {
      return group.mixture ? ops::plan_expert_matrix(format, *group.mixture, rows, linear_options(options))
                           : ops::plan_linear(format, rows, linear_options(options));
    };
    const bool in_block = group.role == Role::block || group.role == Role::router;
    layers.push_back({std::move(names), format, plan(1), in_block ? plan(prefill_rows).kernel : ""});
  };

  const auto add_group = [&](const ProjectionGroup& group) {
    std::vector<std::string> names;
    std::vector<WeightFormat> parts;
    std::vector<std::int64_t> inputs;
    for (const Projection& part : group.parts) {
      auto [format, inputs_id] = formats(part.name);
      check_format(part, format);
      if (has_dense_copy(group, format, options)) {
        add_layer(group, {part.name},
                  dense_format({nullptr, DType::float32, {format.out_features, format.in_features}},
                               DType::float32));
        if (!group.tied) return;
      }
      if (const int bits = rounded_bits(group, format, options)) {
        format = quantize::rounded_format(format.out_features, format.in_features, bits);
      }
      names.push_back(part.name);
      parts.push_back(format);
      inputs.push_back(inputs_id);
    }
    const std::optional<WeightFormat> joined = joined_format(parts);
    if (joined && std::ranges::count(inputs, inputs.front()) == std::ssize(inputs)) {
      add_layer(group, names, *joined);
    } else {
      for (std::size_t i = 0; i < parts.size(); ++i) add_layer(group, {names[i]}, parts[i]);
    }
  };

  for (const ProjectionGroup& group : decoder_modules(config).groups) add_group(group);
  return layers;
}

PlannedLayer plan_rwkv_matrix(const std::string& module, WeightFormat format, const ModelOptions& options,
                              std::int64_t prefill_rows) {
  const bool head = module == "head";
  const int bits = head ? options.head_bits : options.weight_bits;
  if (format.dense() && bits != 0)
    format = quantize::rounded_format(format.out_features, format.in_features, bits);
  format = device_format(format, options);
  const auto plan = module.ends_with("ffn.value") ? ops::plan_channel_mix : ops::plan_linear;
  const LinearOptions linear = linear_options(options);
  return {{module}, format, plan(format, 1, linear), head ? "" : plan(format, prefill_rows, linear).kernel};
}

}  // namespace halfbyte::models
