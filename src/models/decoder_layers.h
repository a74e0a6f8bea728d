// The steps of decoder_steps.h with their weights on a device, and their places in the cache's pages.
#pragma once

#include <array>
#include <variant>
#include <vector>

#include "models/decoder.h"
#include "models/weight_memory.h"
#include "ops/attention/plan.h"
#include "ops/moe/experts.h"

namespace halfbyte::models {

using Linears = std::vector<ops::LinearPtr>;

struct LoadedGemm {
  GemmStep step;
  TensorView norm;
  Linears layers;  ///< One for the whole group, or else one for each part.
};

struct LoadedAttention {
  AttentionStep step;
  LayerPages pages;
  cache::PageKind kind;
  std::size_t page_offset;  ///< Where its part of each such page begins.
  std::size_t plan;         ///< Layers of one shape share theirs.
  TensorView rope_frequencies;
  TensorView query_norm;
  TensorView key_norm;
  TensorView sinks;
};

struct LoadedDeltaNet {
  DeltaNetStep step;
  std::size_t page_offset;
  DeltaNetCall constants;
};

struct LoadedExperts {
  Buffer x;
  Buffer y;
  ExpertsCall constants;
  std::shared_ptr<const ops::Experts> layer;
};

struct LoadedNorm {
  NormStep step;
  TensorView norm;
  float factor;
};

struct DecoderLayers : WeightMemory {
  ops::LinearPtr embedding;
  std::vector<std::variant<LoadedGemm, LoadedAttention, LoadedDeltaNet, LoadedExperts, LoadedNorm>> steps;
  TensorView final_norm;
  ops::LinearPtr head;

  std::array<std::int64_t, kBuffers> columns{};  ///< Of the widest step that writes each buffer.
  std::vector<ops::AttentionShape> shapes;       ///< One for each `LoadedAttention::plan`.
  cache::ByKind<std::size_t> page_bytes{};       ///< What these steps take of each kind of page.
};

DecoderLayers load_layers(const DecoderConfig& config, const ModelOptions& options, LayerSource& source,
                          const DecoderPart& part);

}  // namespace halfbyte::models
