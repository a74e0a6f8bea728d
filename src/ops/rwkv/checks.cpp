#include "ops/rwkv/checks.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "core/runtime.h"
#include "core/rwkv_operands.h"
#include "layouts/matrix.h"
#include "ops/tensor_checks.h"

namespace halfbyte::rwkv {
namespace {

using ops::check_matrix;
using ops::check_tensor;
using ops::Shape;

/// The tensors of one call. It checks each as it is added, and at the end that no output meets another.
class Operands {
 public:
  explicit Operands(Device device) : device_(device) { entries_.reserve(32); }

  Device device() const { return device_; }
  bool on_gpu() const { return device_.kind == DeviceKind::cuda; }

  /// A float vector or matrix.
  void input(std::string_view name, const TensorView& tensor, Shape shape) {
    ops::check_float(name, tensor);
    if (shape.size() == 1) {
      check_tensor(name, tensor, shape, tensor.dtype, device_);
      entries_.push_back({name, {tensor.data, tensor.dtype, {1, tensor.shape[0]}}});
    } else {
      check_matrix(name, tensor, shape, tensor.dtype, device_);
      entries_.push_back({name, tensor});
    }
  }

  void output(std::string_view name, const TensorView& tensor, Shape shape) {
    input(name, tensor, shape);
    entries_.back().written = true;
  }

  /// An input that may be the output `twin` itself.
  void input_or_same(std::string_view name, const TensorView& tensor, Shape shape, const TensorView& twin) {
    input(name, tensor, shape);
    if (tensor.data == twin.data && tensor.dtype == twin.dtype && tensor.strides[0] == twin.strides[0]) {
      entries_.pop_back();
    }
  }

  void check_apart() const {
    for (const Entry& output : entries_) {
      if (!output.written) continue;
      for (const Entry& other : entries_) {
        if (&other != &output) ops::check_disjoint(output.name, output.matrix, other.name, other.matrix);
      }
    }
  }

 private:
  struct Entry {
    std::string_view name;
    TensorView matrix;
    bool written = false;
  };

  Device device_;
  std::vector<Entry> entries_;
};

/// Kernels count rows and channels in 32 bits.
void check_extent(std::string_view name, const TensorView& matrix) {
  check_shape(name, matrix, {kAnySize, kAnySize});
  constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;
  if (matrix.shape[0] > kMaxRows || matrix.shape[1] < 1 || matrix.shape[1] > layouts::kMaxSize) {
    fail(name, ": expected at most ", kMaxRows, " rows of 1 to ", layouts::kMaxSize, " values, found shape ",
         shape_text(matrix));
  }
}

void check_count(int count, int most) {
  if (count < 1 || count > most) fail("count: expected 1 to ", most, ", found ", count);
}

void check_epsilon(float epsilon) {
  if (!std::isfinite(epsilon) || epsilon < 0)
    fail("epsilon: expected a number of at least 0, found ", epsilon);
}

void check_aligned(std::string_view name, const TensorView& matrix) {
  const auto address = reinterpret_cast<std::uintptr_t>(matrix.data);
  const std::int64_t pitch = matrix.shape[0] > 1 ? matrix.strides[0] * size_of(matrix.dtype) : 0;
  if (address % 16 != 0 || pitch % 16 != 0) {
    fail(name, ": expected an address and a row stride that are multiples of 16 bytes, found remainders of ",
         address % 16, " and ", pitch % 16);
  }
}

void check_norm(const Norm& norm, std::int64_t out_rows, Operands& operands) {
  const std::int64_t width = norm.x.shape[1];
  operands.input("x", norm.x, {kAnySize, width});
  if (norm.residual) operands.input("residual", norm.residual, {norm.x.shape[0], width});
  operands.input("weight", norm.weight, {width});
  operands.input("bias", norm.bias, {width});
  if (norm.sum) operands.output("sum", norm.sum, {out_rows, width});
  check_epsilon(norm.epsilon);
}

void check_batch_values(const Batch& batch, std::int64_t rows, std::int64_t slots) {
  const Sequences sequences(batch, rows);
  if (const std::int32_t* starts = sequences.starts) {
    const std::span all(starts, batch.sequences + 1);
    if (all.front() != 0 || all.back() != rows) {
      fail("token_starts: expected to run from 0 to ", rows, ", found ", all.front(), " to ", all.back());
    }
    const auto stall = std::ranges::adjacent_find(all, std::greater_equal());
    if (stall != all.end())
      fail("token_starts: expected rising values, found ", stall[0], " before ", stall[1]);
  }
  std::vector<std::int64_t> taken;
  for (int s = 0; s < batch.sequences; ++s) {
    taken.push_back(sequences.slot(s));
    if (taken[s] < 0 || taken[s] >= slots) fail("slots: expected 0 to ", slots - 1, ", found ", taken[s]);
    const int count = sequences.end_row(s) - sequences.first_row(s);
    if (batch.lengths && sequences.lengths[s] < count) {
      fail("lengths: expected at least the sequence's ", count, " new tokens, found ", sequences.lengths[s]);
    }
  }
  std::ranges::sort(taken);
  const auto twice = std::ranges::adjacent_find(taken);
  if (twice != taken.end()) fail("slots: expected each at most once, found ", *twice, " twice");
}

void check_batch(const Batch& batch, std::int64_t rows, std::int64_t slots, Device device) {
  if (rows == 0) return;
  if (batch.sequences < 1 || batch.sequences > std::min(rows, slots)) {
    fail("sequences: expected at least 1, and no more than the ", rows, " rows or the ", slots,
         " slots, found ", batch.sequences);
  }
  if (batch.token_starts) {
    check_tensor("token_starts", batch.token_starts, {batch.sequences + 1}, DType::int32, device);
  } else if (rows % batch.sequences != 0) {
    fail("sequences: expected a divisor of the ", rows, " rows, or token_starts, found ", batch.sequences);
  }
  if (batch.slots) {
    check_shape("slots", batch.slots, {batch.sequences});
    check_tensor("slots", {batch.slots.data, batch.slots.dtype, {1}, batch.slots.device}, {1}, DType::int32,
                 device);
  }
  if (batch.lengths) check_tensor("lengths", batch.lengths, {batch.sequences}, DType::int32, device);
  if (device.kind == DeviceKind::cpu) check_batch_values(batch, rows, slots);
}

void check_product(const Product& product, const ProductsCall& call, Operands& operands) {
  check_extent("x", product.x);
  const std::int64_t rows = call.products[0].x.shape[0];
  const std::int64_t inputs = product.x.shape[1];
  const bool out_in = call.order == WeightOrder::out_in;
  operands.input("x", product.x, {rows, inputs});
  operands.input("weight", product.weight, {out_in ? kAnySize : inputs, out_in ? inputs : kAnySize});
  if (operands.on_gpu()) {
    ops::check_activation_dtype("weight", product.weight, operands.device());
    check_dtype("weight", product.weight, {call.products[0].weight.dtype});
    check_dtype("x", product.x, {product.weight.dtype});
  }
  const std::int64_t outputs = product.weight.shape[out_in ? 0 : 1];
  operands.output("y", product.y, {rows, outputs});
  check_extent("y", product.y);
  if (!product.value && !product.first_value && !product.gate_bias) return;
  operands.input_or_same("value", product.value, {rows, outputs}, product.y);
  operands.input("first_value", product.first_value, {rows, outputs});
  operands.input("gate_bias", product.gate_bias, {outputs});
}

void check_state(const StateUpdateCall& call, std::int64_t heads, Operands& operands) {
  check_shape("state", call.state, {kAnySize, heads, kHeadSize, kHeadSize});
  check_dtype("state", call.state, {DType::float32, DType::float16});
  const std::int64_t slots = call.state.shape[0];
  if (slots > 0) check_contiguous("state", call.state.slice(0, 0, 1));
  TensorView flat(call.state.data, call.state.dtype, {slots, heads * kHeadStateSize}, call.state.device);
  flat.strides[0] = call.state.strides[0];
  operands.output("state", flat, {slots, kAnySize});
  if (operands.on_gpu()) check_aligned("state", flat);
  if (!call.initial_state) return;
  check_tensor("initial_state", call.initial_state, {heads, kHeadSize, kHeadSize}, DType::float32,
               operands.device());
  operands.input("initial_state",
                 {call.initial_state.data, DType::float32, {heads * kHeadStateSize}, operands.device()},
                 {kAnySize});
}

}  // namespace

void check_call(const LayerNormCall& call) {
  const TensorView& x = call.norm.x;
  check_extent("x", x);
  Operands operands(x.device);
  if (call.indices) ops::check_indices(call.indices, x.shape[0], x.device);
  const std::int64_t rows = (call.indices ? call.indices : x).shape[0];
  check_norm(call.norm, rows, operands);
  operands.output("out", call.out, {rows, x.shape[1]});
  check_extent("out", call.out);
  operands.check_apart();
}

void check_call(const TokenShiftCall& call) {
  const TensorView& x = call.norm.x;
  check_extent("x", x);
  check_count(call.count, kMaxMixes);
  Operands operands(x.device);
  check_norm(call.norm, x.shape[0], operands);
  operands.output("shift", call.shift, {kAnySize, x.shape[1]});
  for (int i = 0; i < call.count; ++i) {
    operands.input("mixes", call.mixes[i], {x.shape[1]});
    operands.output("outs", call.outs[i], {x.shape[0], x.shape[1]});
  }
  check_batch(call.batch, x.shape[0], call.shift.shape[0], x.device);
  operands.check_apart();
}

void check_call(const ProductsCall& call) {
  check_count(call.count, kMaxProducts);
  Operands operands(call.products[0].x.device);
  for (int i = 0; i < call.count; ++i) check_product(call.products[i], call, operands);
  operands.check_apart();
}

void check_call(const StateUpdateCall& call) {
  check_extent("receptance", call.receptance);
  const std::int64_t rows = call.receptance.shape[0];
  const std::int64_t width = call.receptance.shape[1];
  if (width % kHeadSize != 0)
    fail("receptance: expected whole heads of ", kHeadSize, ", found ", width, " channels");
  Operands operands(call.receptance.device);
  ops::check_activation_dtype("receptance", call.receptance, operands.device());
  using Named = std::pair<std::string_view, const TensorView&>;
  for (const auto& [name, tensor] :
       {Named{"receptance", call.receptance}, Named{"decay", call.decay}, Named{"key", call.key},
        Named{"value", call.value}, Named{"rate", call.rate}, Named{"gate", call.gate},
        Named{"out", call.out}}) {
    if (&tensor == &call.out) {
      operands.output(name, tensor, {rows, width});
    } else {
      operands.input(name, tensor, {rows, width});
    }
    if (!operands.on_gpu()) continue;
    check_dtype(name, tensor, {call.receptance.dtype});
    check_aligned(name, tensor);
  }
  for (const auto& [name, tensor] :
       {Named{"w0", call.w0}, Named{"a0", call.a0}, Named{"k_k", call.k_k}, Named{"k_a", call.k_a},
        Named{"r_k", call.r_k}, Named{"norm_weight", call.norm_weight}, Named{"norm_bias", call.norm_bias}}) {
    operands.input(name, tensor, {width});
    check_dtype(name, tensor, {DType::float32});
  }
  check_epsilon(call.epsilon);
  check_state(call, width / kHeadSize, operands);
  check_batch(call.batch, rows, call.state.shape[0], operands.device());
  ops::check_workspace(call.workspace);
  operands.check_apart();
}

void check_call(const ChannelMixCall& call, std::int64_t inputs, std::int64_t outputs, Device device) {
  Operands operands(device);
  operands.output("hidden", call.hidden, {kAnySize, inputs});
  check_extent("hidden", call.hidden);
  ops::check_activation_dtype("hidden", call.hidden, device);
  const Shape shape{call.hidden.shape[0], outputs};
  operands.output("y", call.y, shape);
  if (call.y.dtype != DType::float32) check_dtype("y", call.y, {call.hidden.dtype});
  if (call.residual) {
    operands.input_or_same("residual", call.residual, shape, call.y);
    check_dtype("residual", call.residual, {call.y.dtype});
  }
  ops::check_workspace(call.workspace);
  operands.check_apart();
}

void check_addition(const TensorView& x, const TensorView& y, const TensorView& out) {
  check_extent("x", x);
  Operands operands(x.device);
  const Shape shape{x.shape[0], x.shape[1]};
  operands.input("x", x, shape);
  operands.input("y", y, shape);
  operands.output("out", out, shape);
  operands.check_apart();
}

}  // namespace halfbyte::rwkv
