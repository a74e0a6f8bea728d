#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "core/tensor_checks.h"
#include "halfbyte/svdq.h"
#include "ops/gemm/checks.h"
#include "ops/gemm/linear.h"

namespace halfbyte {
namespace {

constexpr int kBlock = LowRank::kRanksPerScale;

/// `count` ranks of a branch, from `first`.
struct RankRun {
  const LowRank& source;
  std::int64_t first;
  std::int64_t count;
};

/// `head`, and then `tail` from the next multiple of 16.
LowRank join_ranks(const RankRun& head, const RankRun& tail, const LinearFormat& format) {
  const std::int64_t inputs = format.in_features;
  const std::int64_t seam = tail.count > 0 ? round_up(head.count, kBlock) : head.count;
  LowRank joined{seam + tail.count};
  joined.down.resize(joined.rank * inputs);
  joined.up.resize(format.out_features * joined.rank);
  const auto place = [&](const RankRun& run, std::int64_t to) {
    if (run.count == 0) return;
    std::copy_n(&run.source.down[run.first * inputs], run.count * inputs, &joined.down[to * inputs]);
    for (std::int64_t n = 0; n < format.out_features; ++n) {
      std::copy_n(&run.source.up[n * run.source.rank + run.first], run.count,
                  &joined.up[n * joined.rank + to]);
    }
  };
  place(head, 0);
  place(tail, seam);
  return joined;
}

std::int64_t index_of(const std::vector<LoraRanks>& loras, const std::string& name) {
  const auto found = std::ranges::find(loras, name, &LoraRanks::name);
  if (found != loras.end()) return found - loras.begin();
  std::string names;
  for (const LoraRanks& lora : loras) names += concat(names.empty() ? "'" : ", '", lora.name, "'");
  fail("name: expected one of the layer's LoRAs (", names.empty() ? "it has none" : names, "), found '", name,
       "'");
}

}  // namespace

SvdqLinear::SvdqLinear(const SvdqWeights& weights, const LinearOptions& options)
    : layer_(ops::pack_svdq(weights, options)),
      base_rank_(weights.low_rank.rank),
      rank_scales_(ceil_div(base_rank_, kBlock), 1) {}

void SvdqLinear::run(const TensorView& x, const TensorView& y, const Epilogue& epilogue, Stream stream,
                     Workspace workspace, const AdaptiveNorm& norm) const {
  layer_->run({.x = x,
               .y = y,
               .adaptive_norm = norm,
               .rank_scales = rank_scales_,
               .epilogue = epilogue,
               .stream = stream,
               .workspace = workspace});
}

void SvdqLinear::run(const ActivationCodes& x, const TensorView& y, const Epilogue& epilogue, Stream stream,
                     Workspace workspace) const {
  layer_->run({.y = y,
               .codes = x,
               .rank_scales = rank_scales_,
               .epilogue = epilogue,
               .stream = stream,
               .workspace = workspace});
}

std::optional<ActivationQuantizer> SvdqLinear::quantizer() const {
  if (!layer_->format().takes_codes()) return std::nullopt;
  return layer_->quantizer();
}

std::size_t SvdqLinear::workspace_bytes(std::int64_t rows, const Epilogue& epilogue,
                                        const AdaptiveNorm& norm) const {
  ops::check_epilogue_width(epilogue, out_features());
  return layer_->workspace_bytes(ops::checked_rows(rows), {.adaptive_norm = norm, .epilogue = epilogue});
}

std::int64_t SvdqLinear::output_width(const Epilogue& epilogue) const {
  ops::check_epilogue_width(epilogue, out_features());
  return output_columns(out_features(), epilogue);
}

SvdqLinear SvdqLinear::with_lora(const std::string& name, const LowRank& lora, float strength) const {
  if (std::ranges::find(loras_, name, &LoraRanks::name) != loras_.end()) {
    fail("name: expected one that no LoRA of the layer has, found '", name, "'");
  }
  ops::check_low_rank(lora, layer_->format());
  if (lora.rank == 0) fail("rank: expected a LoRA of at least 1, found 0");
  const LowRank joined = join_ranks({layer_->low_rank(), 0, rank()}, {lora, 0, lora.rank}, layer_->format());
  ops::check_low_rank(joined, layer_->format());
  SvdqLinear result = *this;
  result.layer_ = layer_->with_low_rank(joined);
  result.rank_scales_.resize(ceil_div(joined.rank, kBlock));
  result.loras_.push_back({name, joined.rank - lora.rank, lora.rank});
  return result.with_lora_strength(name, strength);
}

SvdqLinear SvdqLinear::without_lora(const std::string& name) const {
  const std::int64_t index = index_of(loras_, name);
  const std::int64_t first = loras_[index].first;
  const std::int64_t removed = round_up(loras_[index].count, kBlock);
  const std::int64_t kept = index > 0 ? loras_[index - 1].first + loras_[index - 1].count : base_rank_;
  const std::int64_t next = std::min(first + removed, rank());
  const LowRank all = layer_->low_rank();

  SvdqLinear result = *this;
  result.layer_ =
      layer_->with_low_rank(join_ranks({all, 0, kept}, {all, next, rank() - next}, layer_->format()));
  const auto scales = result.rank_scales_.begin() + first / kBlock;
  result.rank_scales_.erase(scales, scales + removed / kBlock);
  for (auto later = result.loras_.erase(result.loras_.begin() + index); later != result.loras_.end();
       ++later) {
    later->first -= removed;
  }
  return result;
}

SvdqLinear SvdqLinear::with_lora_strength(const std::string& name, float strength) const {
  const LoraRanks& lora = loras_[index_of(loras_, name)];
  if (!std::isfinite(strength)) fail("strength: expected a finite value, found ", strength);
  SvdqLinear result = *this;
  std::fill_n(&result.rank_scales_[lora.first / kBlock], ceil_div(lora.count, kBlock), strength);
  return result;
}

SvdqLinear SvdqLinear::with_rank_scales(std::vector<float> scales) const {
  ops::check_rank_scales(scales, rank());
  SvdqLinear result = *this;
  result.rank_scales_ = std::move(scales);
  return result;
}

void SvdqLinear::dequantize(const TensorView& weight, const TensorView& bias) const {
  const LinearFormat& format = layer_->format();
  ops::check_tensor("weight", weight, {format.out_features, format.in_features}, DType::float32,
                    Device::cpu());
  if (bias) ops::check_tensor("bias", bias, {format.out_features}, DType::float32, Device::cpu());
  layer_->dequantize_with(rank_scales_, static_cast<float*>(weight.data), static_cast<float*>(bias.data));
}

SvdqWeights SvdqLinear::weights() const { return layer_->weights(); }
std::string SvdqLinear::kernel(std::int64_t rows) const { return layer_->kernel(rows); }
std::int64_t SvdqLinear::in_features() const { return layer_->format().in_features; }
std::int64_t SvdqLinear::out_features() const { return layer_->format().out_features; }
std::int64_t SvdqLinear::rank() const { return layer_->format().rank; }
CodeType SvdqLinear::weight_type() const { return layer_->format().weight_type(); }
bool SvdqLinear::shifted() const { return layer_->format().shifted; }
DType SvdqLinear::dtype() const { return layer_->format().dtype; }
Activations SvdqLinear::activations() const { return layer_->format().compute; }
Device SvdqLinear::device() const { return layer_->options().device; }
std::size_t SvdqLinear::bytes() const { return layer_->bytes(); }

}  // namespace halfbyte
