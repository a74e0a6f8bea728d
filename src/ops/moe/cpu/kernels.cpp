#include "ops/moe/kernels.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "core/floats.h"
#include "device/cpu/threads.h"

// What follows is compiled for one instruction set.
#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

template <class T>
T* row_of(const TensorView& matrix, std::int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.strides[0];
}

/// A NaN counts as the lowest logit, so the experts are valid whatever the logits are.
void choose_experts(const float* logits, const ExpertsConfig& config, std::int32_t* experts, float* weights) {
  float keys[ExpertsConfig::kMaxTopK] = {};
  for (int expert = 0; expert < config.experts; ++expert) {
    const float key = std::isnan(logits[expert]) ? -kInfinity : logits[expert];
    int slot = std::min(expert, config.top_k);
    for (; slot > 0 && keys[slot - 1] < key; --slot) {
      if (slot == config.top_k) continue;
      keys[slot] = keys[slot - 1];
      experts[slot] = experts[slot - 1];
    }
    if (slot == config.top_k) continue;
    keys[slot] = key;
    experts[slot] = expert;
  }
  float total = 0;
  for (int i = 0; i < (config.normalize ? config.top_k : config.experts); ++i)
    total += std::exp(logits[config.normalize ? experts[i] : i] - keys[0]);
  for (int slot = 0; slot < config.top_k; ++slot) weights[slot] = std::exp(keys[slot] - keys[0]) / total;
}

/// Leaves each pair's expert, or -1, where its row will be.
void route_token(const DispatchCall& call, std::int64_t token) {
  auto* experts = row_of<std::int32_t>(call.pair_rows, token);
  auto* weights = row_of<float>(call.pair_weights, token);
  if (call.logits) {
    choose_experts(row_of<float>(call.logits, token), call.config, experts, weights);
    for (int slot = 0; call.expert_scales && slot < call.config.top_k; ++slot)
      weights[slot] *= static_cast<const float*>(call.expert_scales.data)[experts[slot]];
    return;
  }
  const auto& [numbers, given] = call.routing;
  for (int slot = 0; slot < call.config.top_k; ++slot) {
    const std::int64_t number = expert_number(numbers.data, numbers.dtype, token * numbers.strides[0] + slot);
    experts[slot] = static_cast<std::int32_t>(std::max<std::int64_t>(number, -1));
    weights[slot] = load_float(given.data, given.dtype, token * given.strides[0] + slot);
  }
}

void sort_pairs(const DispatchCall& call) {
  const std::span pairs(static_cast<std::int32_t*>(call.pair_rows.data), call.pair_rows.elements());
  const auto* places = static_cast<const std::int32_t*>(call.places.data);
  std::int32_t next[ExpertsConfig::kMaxExperts + 1] = {};
  for (std::int32_t& pair : pairs) {
    if (pair < 0) continue;
    if (places != nullptr) pair = places[pair];
    ++next[pair + 1];
  }
  for (int place = 0; place < call.config.experts; ++place) next[place + 1] += next[place];
  std::copy_n(next, call.config.experts + 1, static_cast<std::int32_t*>(call.row_starts.data));
  for (std::int32_t& pair : pairs) {
    if (pair >= 0) pair = next[pair]++;
  }
}

float* row_scratch(std::int64_t floats) {
  thread_local Scratch memory;
  return memory.get<float>(floats);
}

void scatter_token(const DispatchCall& call, std::int64_t token) {
  const std::int64_t width = call.x.shape[1];
  const std::int64_t padded = round_up(width, kRowPadding);
  float* values = row_scratch(padded);
  read_row(call.x, token * call.x.strides[0], width, values, padded);
  if (call.norm_weight)
    rms_norm(values, width, static_cast<const float*>(call.norm_weight.data), call.norm_epsilon);
  for (const std::int32_t row : std::span(row_of<std::int32_t>(call.pair_rows, token), call.config.top_k)) {
    if (row >= 0) std::copy_n(values, width, row_of<float>(call.sorted, row));
  }
}

void add_row(float* sums, float weight, const TensorView& matrix, std::int64_t row) {
  const std::int64_t width = matrix.shape[1];
  for (std::int64_t i = 0; i < width; i += kLanes) {
    const Floats values = load_some(matrix, row * matrix.strides[0] + i, width - i);
    store(sums + i, multiply_add(broadcast(weight), values, load<Floats>(sums + i)));
  }
}

void combine_token(const CombineCall& call, std::int64_t token) {
  const std::int64_t width = call.y.shape[1];
  float* sums = row_scratch(round_up(width, kRowPadding));
  std::fill_n(sums, round_up(width, kRowPadding), 0.0F);
  for (std::int64_t slot = 0; slot < call.pair_rows.shape[1]; ++slot) {
    const std::int32_t row = row_of<std::int32_t>(call.pair_rows, token)[slot];
    if (row >= 0) add_row(sums, row_of<float>(call.pair_weights, token)[slot], call.sorted, row);
  }
  if (call.shared) {
    const float gate =
        call.shared_logits ? 1 / (1 + std::exp(-*row_of<float>(call.shared_logits, token))) : 1;
    add_row(sums, gate, call.shared, token);
  }
  if (call.residual) add_row(sums, 1, call.residual, token);
  write_row(call.y, token * call.y.strides[0], width, sums);
}

}  // namespace

void HALFBYTE_ISA::dispatch_tokens(const DispatchCall& call) {
  const std::int64_t tokens = call.x.shape[0];
  for_each_row(tokens, 8 * call.config.experts, [&](std::int64_t token) { route_token(call, token); });
  sort_pairs(call);
  for_each_row(tokens, call.x.shape[1] * call.config.top_k / 4,
               [&](std::int64_t token) { scatter_token(call, token); });
}

void HALFBYTE_ISA::reorder_inputs(const ReorderCall& call) {
  const std::span starts(static_cast<const std::int32_t*>(call.row_starts.data), call.row_starts.shape[0]);
  const std::int64_t columns = call.orders.shape[1];
  for_each_row(starts.back() - starts.front(), columns, [&](std::int64_t index) {
    const std::int64_t row = starts.front() + index;
    const auto* order =
        row_of<std::int32_t>(call.orders, std::ranges::upper_bound(starts, row) - starts.begin() - 1);
    const auto* from = row_of<float>(call.x, row);
    auto* to = row_of<float>(call.out, row);
    for (std::int64_t c = 0; c < columns; ++c) to[c] = order[c] < 0 ? 0 : from[order[c]];
  });
}

void HALFBYTE_ISA::combine_experts(const CombineCall& call) {
  for_each_row(call.y.shape[0], call.y.shape[1] * call.pair_rows.shape[1] / 4,
               [&](std::int64_t token) { combine_token(call, token); });
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
