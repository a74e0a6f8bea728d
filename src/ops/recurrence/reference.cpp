#include "ops/recurrence/reference.h"

#include <algorithm>
#include <cmath>

#include "ops/recurrence/recurrence.h"
#include "ops/reference.h"

namespace halfbyte::reference {
namespace {

using rwkv::kHeadSize;
/// One token of one head. Returns its part of `out`.
Values step_head(const rwkv::StateUpdateCall& call, std::int64_t row, std::int64_t head,
                 std::span<double> state) {
  const auto part = [&](const TensorView& tensor) {
    return read(tensor, (tensor.rank == 2 ? row * tensor.strides[0] : 0) + head * kHeadSize, kHeadSize);
  };
  const Values r = part(call.receptance);
  const Values v = part(call.value);
  const Values w0 = part(call.w0);
  const Values a0 = part(call.a0);
  const Values k_a = part(call.k_a);
  const Values r_k = part(call.r_k);
  Values w = part(call.decay);
  Values a = part(call.rate);
  Values k = part(call.key);
  Values n = part(call.k_k);
  double bonus = 0;
  for (int j = 0; j < kHeadSize; ++j) {
    w[j] = std::exp(-std::exp(-0.5) * sigmoid(w0[j] + w[j]));
    a[j] = sigmoid(a0[j] + a[j]);
    n[j] *= k[j];
    k[j] *= 1 + (a[j] - 1) * k_a[j];
    bonus += r[j] * k[j] * r_k[j];
  }
  const double length = std::max(std::sqrt(dot(n, n)), 1e-12);
  for (double& value : n) value /= length;

  Values y(kHeadSize);
  for (int i = 0; i < kHeadSize; ++i) {
    const std::span<double> s = state.subspan(i * kHeadSize, kHeadSize);
    const double removed = dot(n, s);
    for (int j = 0; j < kHeadSize; ++j) s[j] = s[j] * w[j] - removed * n[j] * a[j] + v[i] * k[j];
    y[i] = dot(r, s);
  }
  y = normalize(y, part(call.norm_weight), part(call.norm_bias), call.epsilon);
  const Values gate = part(call.gate);
  for (int i = 0; i < kHeadSize; ++i) y[i] = (y[i] + bonus * v[i]) * gate[i];
  return y;
}

/// One part of a value head's inputs, after the convolution.
Values convolved(const DeltaNetCall& call, std::int64_t row, int part, int head) {
  constexpr std::int64_t kTaps = DeltaNetSizes::kTaps;
  const std::int64_t size = part < 2 ? call.sizes.key_size : call.sizes.value_size;
  const std::int64_t first = call.sizes.column(part, head);
  const Values taps = read(call.convolution, first * kTaps, size * kTaps);
  Values sums(size);
  for (std::int64_t age = 0; age < kTaps && age <= row; ++age) {
    const Values inputs = read(call.x, (row - age) * call.x.strides[0] + first, size);
    for (std::int64_t i = 0; i < size; ++i) sums[i] += inputs[i] * taps[(i + 1) * kTaps - 1 - age];
  }
  for (double& sum : sums) sum = silu(sum);
  const double length =
      std::sqrt((dot(sums, sums) + DeltaNetSizes::kKeyEpsilon) * static_cast<double>(part == 0 ? size : 1));
  for (double& sum : sums) sum /= part < 2 ? length : 1;
  return sums;
}

}  // namespace

Values delta_net(const DeltaNetCall& call) {
  const DeltaNetSizes& sizes = call.sizes;
  const Values logs = all_of(call.decay_logs);
  const Values biases = all_of(call.decay_biases);
  std::vector states(sizes.value_heads, std::vector(sizes.value_size, Values(sizes.key_size)));
  Values out;
  for (std::int64_t row = 0; row < call.x.shape[0]; ++row) {
    const Values rates = row_of(call.rates, row);
    for (int head = 0; head < sizes.value_heads; ++head) {
      const Values q = convolved(call, row, 0, head);
      const Values k = convolved(call, row, 1, head);
      Values y = convolved(call, row, 2, head);
      const double decay = std::pow(sigmoid(-rates[head] - biases[head]), std::exp(logs[head]));
      for (int i = 0; i < sizes.value_size; ++i) {
        Values& s = states[head][i];
        const double change = sigmoid(rates[sizes.value_heads + head]) * (y[i] - decay * dot(s, k));
        for (int j = 0; j < sizes.key_size; ++j) s[j] = decay * s[j] + change * k[j];
        y[i] = dot(s, q);
      }
      rms_norm(y, call.norm_weight, call.norm_epsilon);
      const Values gates = read(call.x, row * call.x.strides[0] + sizes.column(3, head), sizes.value_size);
      for (int i = 0; i < sizes.value_size; ++i) out.push_back(y[i] * silu(gates[i]));
    }
  }
  return out;
}

Updated update_state(const rwkv::StateUpdateCall& call) {
  const std::int64_t heads = call.state.shape[1];
  const rwkv::Sequences sequences(call.batch, call.key.shape[0]);
  const std::int64_t slot_size = heads * rwkv::kHeadStateSize;
  Updated all{{}, slots_of(call.state)};
  for (int s = 0; s < sequences.count; ++s) {
    const auto slot = std::span(all.state).subspan(sequences.slot(s) * slot_size, slot_size);
    if (sequences.fresh(s)) {
      std::ranges::copy(call.initial_state ? all_of(call.initial_state) : Values(slot_size), slot.begin());
    }
    for (int row = sequences.first_row(s); row < sequences.end_row(s); ++row) {
      for (std::int64_t head = 0; head < heads; ++head) {
        append(all.out, step_head(call, row, head, slot.subspan(head * rwkv::kHeadStateSize)));
      }
    }
  }
  return all;
}

}  // namespace halfbyte::reference
