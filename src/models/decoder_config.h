// What follows from a decoder's configuration alone: its checks, its rotary frequencies and the names and
// shapes of its matrices.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "halfbyte/model.h"
#include "models/options.h"

namespace halfbyte::models {

/// Throws unless the sizes make sense and, in the second form, the device can run them with these options.
void validate(const DecoderConfig& config);
void validate(const DecoderConfig& config, const ModelOptions& options);

/// [head_size / 2]
std::vector<float> rope_frequencies(const RopeConfig& rope, int head_size);

/// One matrix of a checkpoint.
struct Projection {
  std::string name;  ///< Without ".weight".
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  bool has_bias = false;
};

/// Matrices that read the same input, and run as one layer if their formats allow it.
struct ProjectionGroup {
  enum class Role { block, embedding, head };

  std::vector<Projection> parts;
  bool interleaved = false;  ///< Joined row by row, rather than one below the other.
  Role role = Role::block;
  bool tied = false;  ///< An embedding that is the head too.
};

struct BlockModules {
  ProjectionGroup qkv;
  ProjectionGroup output;
  ProjectionGroup gate_up;
  ProjectionGroup down;

  std::string attention_norm;
  std::string mlp_norm;
  std::string query_norm;  ///< This and `key_norm` exist only with `qk_norm`.
  std::string key_norm;

  std::array<const ProjectionGroup*, 4> groups() const { return {&qkv, &output, &gate_up, &down}; }
};

inline constexpr const char* kFinalNorm = "model.norm";

BlockModules block_modules(const DecoderConfig& config, int layer);
ProjectionGroup embedding_projection(const DecoderConfig& config);
ProjectionGroup head_projection(const DecoderConfig& config);

/// All that the decoder reads from a checkpoint, without ".weight".
struct ModuleNames {
  std::vector<std::string> matrices;
  std::vector<std::string> norms;
};
ModuleNames module_names(const DecoderConfig& config);

/// The rows of all its parts.
std::int64_t out_features(const ProjectionGroup& group);

}  // namespace halfbyte::models
