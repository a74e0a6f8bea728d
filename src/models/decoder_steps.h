// The decoder's forward pass, as data. Running a model, sizing its scratch, listing its weights, planning its
// layers and calibrating it all go through these steps.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "halfbyte/experts.h"
#include "models/decoder_config.h"
#include "ops/attention/attention.h"

namespace halfbyte::models {

/// One matrix of a checkpoint.
struct Projection {
  std::string name;  ///< Without ".weight".
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  bool has_bias = false;
};

/// Matrices that read the same input, and run as one layer if their formats allow it.
struct ProjectionGroup {
  /// A router is small and its errors weigh much, so it is never rounded.
  enum class Role { block, router, embedding, head };

  std::vector<Projection> parts;
  bool interleaved =
      false;  ///< Joined row by row, rather than one below the other. So are a single part's halves.
  Role role = Role::block;
  bool tied = false;                       ///< An embedding that is the head too.
  std::optional<ExpertsConfig> mixture{};  ///< If it belongs to an expert.

  /// The rows of all its parts.
  std::int64_t out_features() const;
};

/// The activations that steps pass on, with a row for each token.
enum Buffer : std::uint8_t { kHidden, kQkv, kHeads, kInner, kBranch, kSide, kBuffers };

/// y = group(norm(x)). An interleaved group is a gate and an up projection, with `gating` after them.
struct GemmStep {
  ProjectionGroup group;
  Buffer x;
  Buffer y;
  std::string norm;       ///< Empty for none.
  bool residual = false;  ///< Adds to y.
  Gating gating{};

  std::int64_t y_columns() const { return group.out_features() / (group.interleaved ? 2 : 1); }
};

/// x is [queries | keys | values], of which the last may be missing.
struct AttentionStep {
  AttentionSpec spec;
  Buffer x;
  Buffer y;

  std::int64_t query_columns() const { return y_columns() * (spec.gated ? 2 : 1); }
  std::int64_t key_columns() const { return std::int64_t{spec.kv_heads} * spec.head_size; }
  bool keys_are_values() const { return !spec.key.name.empty() && spec.value.name.empty(); }
  std::int64_t x_columns() const { return query_columns() + key_columns() * (keys_are_values() ? 1 : 2); }
  std::int64_t y_columns() const { return std::int64_t{spec.query_heads} * spec.head_size; }

  /// As yet without its weights and its cache.
  AttentionCall call(const TensorView& qkv, const TensorView& heads) const;
};

/// The buffers are those of a DeltaNetCall.
struct DeltaNetStep {
  DeltaNetSpec spec;
  Buffer x;
  Buffer rates;
  Buffer y;

  std::int64_t y_columns() const { return sizes_of(spec).value_columns(); }
};

/// y = experts(norm(x)), which is added to y if that is x.
struct ExpertsStep {
  ExpertsConfig config;
  ProjectionGroup router;
  std::array<ProjectionGroup, 2> patterns;  ///< Their names have `kExpertNumber`.
  std::vector<ProjectionGroup> shared;      ///< Nothing, or a shared expert's two and perhaps its router.
  Buffer x;
  Buffer y;
  std::string norm;
  std::string router_scale, expert_scales;  ///< As in MlpSpec.

  /// The gate and the up projection, and then the down projection.
  std::array<ProjectionGroup, 2> expert(int number) const;
  std::int64_t y_columns() const { return router.parts[0].in_features; }
};

/// y = norm(x), which is added to y if that is not x, and then multiplied by any `scale`.
struct NormStep {
  std::int64_t columns;
  Buffer x;
  Buffer y;
  std::string norm;
  std::string scale;

  std::int64_t y_columns() const { return columns; }
};

using BlockStep = std::variant<GemmStep, AttentionStep, DeltaNetStep, ExpertsStep, NormStep>;

/// The whole name of a norm's weight, which is empty if the norm's is.
inline std::string weight_of(const std::string& norm) { return norm.empty() ? "" : norm + ".weight"; }

/// They begin and end with `kHidden`.
std::vector<BlockStep> block_steps(const DecoderConfig& config, int layer);

ProjectionGroup embedding_projection(const DecoderConfig& config);
ProjectionGroup head_projection(const DecoderConfig& config);

/// All that the decoder reads from a checkpoint, in the order in which it does.
struct Modules {
  std::vector<ProjectionGroup> groups;
  std::vector<std::string> vectors;  ///< The other tensors, by their whole names.
};
Modules decoder_modules(const DecoderConfig& config);

}  // namespace halfbyte::models
