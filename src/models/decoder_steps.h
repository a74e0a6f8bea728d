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
  enum class Role { block, router, embedding, head };

  std::vector<Projection> parts;
  bool interleaved = false;  ///< Joined row by row, rather than one below the other.
  Role role = Role::block;
  bool tied = false;                       ///< An embedding that is the head too.
  std::optional<ExpertsConfig> mixture{};  ///< If it belongs to an expert.

  /// The rows of all its parts.
  std::int64_t out_features() const;
};

/// The activations that steps pass on, with a row for each token.
enum Buffer : std::uint8_t { kHidden, kQkv, kHeads, kInner, kBuffers };

/// y = group(norm(x)). An interleaved group is a gate and an up projection, with SwiGLU after them.
struct GemmStep {
  ProjectionGroup group;
  Buffer x;
  Buffer y;
  std::string norm;       ///< Empty for none.
  bool residual = false;  ///< Adds to y.

  std::int64_t y_columns() const { return group.out_features() / (group.interleaved ? 2 : 1); }
};

/// x is [queries | keys | values].
struct AttentionStep {
  AttentionSpec spec;
  Buffer x;
  Buffer y;

  std::int64_t x_columns() const {
    return std::int64_t{spec.query_heads + 2 * spec.kv_heads} * spec.head_size;
  }
  std::int64_t y_columns() const { return std::int64_t{spec.query_heads} * spec.head_size; }

  /// As yet without its weights and its cache.
  AttentionCall call(const TensorView& qkv, const TensorView& heads) const;
};

/// y += experts(norm(y))
struct ExpertsStep {
  ExpertsConfig config;
  ProjectionGroup router;
  std::array<ProjectionGroup, 2> patterns;  ///< Their names have `kExpertNumber`.
  Buffer y;
  std::string norm;

  /// The gate and the up projection, and then the down projection.
  std::array<ProjectionGroup, 2> expert(int number) const;
  std::int64_t y_columns() const { return router.parts[0].in_features; }
};

using BlockStep = std::variant<GemmStep, AttentionStep, ExpertsStep>;

/// They begin and end with `kHidden`.
std::vector<BlockStep> block_steps(const DecoderConfig& config, int layer);

ProjectionGroup embedding_projection(const DecoderConfig& config);
ProjectionGroup head_projection(const DecoderConfig& config);

/// All that the decoder reads from a checkpoint, in the order in which it does.
struct Modules {
  std::vector<ProjectionGroup> groups;
  std::vector<std::string> norms;
};
Modules decoder_modules(const DecoderConfig& config);

}  // namespace halfbyte::models
