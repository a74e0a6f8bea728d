#include <utility>

#include "core/blame.h"
#include "halfbyte/experts.h"
#include "ops/moe/experts.h"

namespace halfbyte {

Experts::Experts(const ExpertsConfig& config, ExpertsWeights weights, const LinearOptions& options) {
  if (!weights.expert) fail("expert: expected a function, found none");
  const auto pack = [&](const char* name, const std::optional<LinearWeights>& projection) {
    return projection ? blame<ArgumentError>(
                            concat(name, ": "),
                            [&] { return ops::pack_projection(*projection, config.dtype, options); })
                      : nullptr;
  };
  ops::ExpertsLayers layers{.router = pack("router", weights.router),
                            .shared_gate = pack("shared_gate", weights.shared_gate)};
  if (weights.shared) {
    ExpertWeights& shared = *weights.shared;
    layers.shared = blame<ArgumentError>(
        "shared: ", [&] { return ops::pack_shared_expert(std::move(shared), config.dtype, options); });
  }
  layers.expert = [&](int number) {
    ExpertWeights expert = weights.expert(number);
    return blame<ArgumentError>(concat("expert ", number, ": "),
                                [&] { return ops::pack_expert(std::move(expert), config.dtype, options); });
  };
  packed_ = std::make_shared<ops::Experts>(config, layers);
}

void Experts::run(const TensorView& x, const TensorView& y, Stream stream, Workspace workspace) const {
  packed_->run({.x = x, .y = y, .stream = stream, .workspace = workspace});
}

void Experts::run(const TensorView& x, const Routing& routing, const TensorView& y, Stream stream,
                  Workspace workspace) const {
  packed_->run({.x = x, .y = y, .routing = routing, .stream = stream, .workspace = workspace});
}

std::size_t Experts::workspace_bytes(std::int64_t rows) const { return packed_->workspace_bytes(rows); }
const ExpertsConfig& Experts::config() const { return packed_->config(); }
std::int64_t Experts::hidden_size() const { return packed_->hidden_size(); }
Device Experts::device() const { return packed_->device(); }
std::size_t Experts::bytes() const { return packed_->bytes(); }

}  // namespace halfbyte
