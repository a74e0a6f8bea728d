#include "reference/rwkv.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/floats.h"
#include "core/rwkv_operands.h"
#include "reference/reference.h"

namespace halfbyte::reference {
namespace {

using rwkv::kHeadSize;
using Values = std::vector<double>;

Values row_of(const TensorView& matrix, std::int64_t row) {
  return read(matrix, row * matrix.strides[0], matrix.shape[1]);
}

Values all_of(const TensorView& vector) { return read(vector, 0, vector.elements()); }

void append(Values& to, const Values& values) { to.insert(to.end(), values.begin(), values.end()); }

/// The slots of a state, one after another.
Values slots_of(const TensorView& state) {
  Values values;
  for (std::int64_t slot = 0; slot < state.shape[0]; ++slot) {
    append(values, read(state, slot * state.strides[0], state.elements() / state.shape[0]));
  }
  return values;
}

double dot(const Values& a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

double activate(rwkv::Activation activation, double value) {
  if (activation == rwkv::Activation::none) return value;
  return activation == rwkv::Activation::tanh ? std::tanh(value) : sigmoid(value);
}

Values normalize(Values values, const Values& weight, const Values& bias, double epsilon) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  for (double& value : values) value -= mean;
  const double deviation = std::sqrt(dot(values, values) / count + epsilon);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = values[i] / deviation * weight[i] + bias[i];
  return values;
}

Normalized normalize_row(const rwkv::Norm& norm, std::int64_t row) {
  Values sum = row_of(norm.x, row);
  if (norm.residual) std::ranges::transform(sum, row_of(norm.residual, row), sum.begin(), std::plus());
  return {sum, normalize(sum, all_of(norm.weight), all_of(norm.bias), norm.epsilon)};
}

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

}  // namespace

Normalized layer_norm(const rwkv::LayerNormCall& call) {
  Normalized all;
  const auto* indices = static_cast<const std::int32_t*>(call.indices.data);
  for (std::int64_t i = 0; i < (call.indices ? call.indices : call.norm.x).shape[0]; ++i) {
    const Normalized row = normalize_row(call.norm, call.indices ? indices[i] : i);
    append(all.sum, row.sum);
    append(all.out, row.out);
  }
  return all;
}

Shifted token_shift(const rwkv::TokenShiftCall& call) {
  const std::int64_t width = call.norm.x.shape[1];
  const rwkv::Sequences sequences(call.batch, call.norm.x.shape[0]);
  Shifted all{{}, std::vector<Values>(call.count), slots_of(call.shift)};
  for (int s = 0; s < sequences.count; ++s) {
    const auto previous = std::span(all.shift).subspan(sequences.slot(s) * width, width);
    if (sequences.fresh(s)) std::ranges::fill(previous, 0);
    for (int row = sequences.first_row(s); row < sequences.end_row(s); ++row) {
      auto [sum, u] = normalize_row(call.norm, row);
      append(all.sum, sum);
      for (double& value : u) {
        const DType dtype = call.shift.dtype;
        if (dtype != DType::float32)
          value = from_16_bits(to_16_bits(static_cast<float>(value), dtype), dtype);
      }
      for (int i = 0; i < call.count; ++i) {
        const Values mix = all_of(call.mixes[i]);
        for (std::int64_t c = 0; c < width; ++c) all.outs[i].push_back(u[c] + (previous[c] - u[c]) * mix[c]);
      }
      std::ranges::copy(u, previous.begin());
    }
  }
  return all;
}

std::vector<double> product(const rwkv::Product& product, rwkv::WeightOrder order) {
  const TensorView& weight = product.weight;
  const int out_axis = order == rwkv::WeightOrder::out_in ? 0 : 1;
  Values y;
  for (std::int64_t row = 0; row < product.x.shape[0]; ++row) {
    Values x = row_of(product.x, row);
    for (double& value : x) value = activate(product.before, value);
    for (std::int64_t n = 0; n < weight.shape[out_axis]; ++n) {
      double sum = 0;
      for (std::int64_t k = 0; k < std::ssize(x); ++k) {
        sum += x[k] * load_float(weight.data, weight.dtype,
                                 n * weight.strides[out_axis] + k * weight.strides[1 - out_axis]);
      }
      sum = activate(product.after, sum);
      if (product.value) {
        const auto at = [&](const TensorView& tensor) -> double {
          return load_float(tensor.data, tensor.dtype, (tensor.rank == 2 ? row * tensor.strides[0] : 0) + n);
        };
        sum = std::lerp(at(product.value), at(product.first_value), sigmoid(at(product.gate_bias) + sum));
      }
      y.push_back(sum);
    }
  }
  return y;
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

std::vector<double> channel_mix(const rwkv::ChannelMixCall& call, std::span<const float> weight) {
  const std::int64_t inputs = call.hidden.shape[1];
  Values y;
  for (std::int64_t row = 0; row < call.hidden.shape[0]; ++row) {
    Values q = row_of(call.hidden, row);
    for (double& value : q) value = value <= 0 ? 0 : value * value;
    Values sums = call.residual ? row_of(call.residual, row) : Values(weight.size() / inputs);
    for (std::size_t n = 0; n < sums.size(); ++n) {
      sums[n] += std::inner_product(q.begin(), q.end(), &weight[n * inputs], 0.0);
    }
    append(y, sums);
  }
  return y;
}

}  // namespace halfbyte::reference
