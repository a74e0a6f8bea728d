// Gated DeltaNet, token by token. Lanes are value channels, so no sum of the delta rule crosses them. The
// state is [vectors of values][key channels], and a vector's column stays in the L1 cache for both of its
// passes.
#include "ops/recurrence/delta_net.h"

// What follows is compiled for one instruction set.
#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

constexpr std::int64_t kTaps = DeltaNetSizes::kTaps;
constexpr int kMaxSize = DeltaNetSizes::kMaxHeadSize;

/// The queries, keys or values of one head.
class Convolution {
 public:
  /// `history` has room for the last inputs, each padded.
  Convolution(const DeltaNetCall& call, int part, int head, float* history)
      : x_(call.x),
        first_(call.sizes.column(part, head)),
        size_(part < 2 ? call.sizes.key_size : call.sizes.value_size),
        padded_(round_up(size_, kRowPadding)),
        history_(history) {
    const float* taps = static_cast<const float*>(call.convolution.data) + first_ * kTaps;
    for (std::int64_t i = 0; i < padded_ * kTaps; ++i)
      taps_[i % kTaps][i / kTaps] = i < size_ * kTaps ? taps[i] : 0;
  }

  float* history_end() const { return history_ + (kTaps - 1) * padded_; }

  /// Returns 1 / sqrt(sum of squares + epsilon) of what it writes.
  float advance(std::int64_t row, float* out) const {
    read_row(x_, row * x_.strides[0] + first_, size_, out, padded_);
    Floats squares{};
    for (std::int64_t i = 0; i < padded_; i += kLanes) {
      auto later = load<Floats>(out + i);
      Floats sum = later * load<Floats>(taps_[kTaps - 1] + i);
      for (std::int64_t tap = kTaps - 2; tap >= 0; --tap) {
        const auto input = load<Floats>(history_ + tap * padded_ + i);
        sum = multiply_add(input, load<Floats>(taps_[tap] + i), sum);
        store(history_ + tap * padded_ + i, later);
        later = input;
      }
      sum = silu(sum);
      squares = multiply_add(sum, sum, squares);
      store(out + i, sum);
    }
    return 1 / std::sqrt(sum_of_lanes(squares) + DeltaNetSizes::kKeyEpsilon);
  }

 private:
  const TensorView& x_;
  std::int64_t first_;
  std::int64_t size_;
  std::int64_t padded_;
  float* history_;
  float taps_[kTaps][kMaxSize];
};

/// The sum over j of weights[j] * term(j), in four chains.
template <class Term>
HALFBYTE_INLINE Floats weighted_sum(const float* weights, std::int64_t count, const Term& term) {
  Floats sums[4] = {};
  std::int64_t j = 0;
  for (; j + 4 <= count; j += 4) {
    HALFBYTE_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = multiply_add(broadcast(weights[j + i]), term(j + i), sums[i]);
  }
  for (; j < count; ++j) sums[0] = multiply_add(broadcast(weights[j]), term(j), sums[0]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

struct Column {
  HALFBYTE_INLINE Floats operator()(std::int64_t j) const { return load<Floats>(state + j * kLanes); }

  float* state;
};

struct UpdatedColumn {
  HALFBYTE_INLINE Floats operator()(std::int64_t j) const {
    const Floats updated = multiply_add(broadcast(k[j]), change, load<Floats>(state + j * kLanes) * decay);
    store(state + j * kLanes, updated);
    return updated;
  }

  Floats change;
  float* state;
  const float* k;
  float decay;
};

void run_head(const DeltaNetCall& call, int sequence, int head) {
  const DeltaNetSizes& sizes = call.sizes;
  const rwkv::Sequences sequences(call.batch, call.x.shape[0]);
  float* state = static_cast<float*>(call.state.data) + sequences.slot(sequence) * call.state.strides[0] +
                 std::int64_t{head} * sizes.head_floats();
  if (sequences.fresh(sequence)) std::fill_n(state, sizes.head_floats(), 0.0F);
  const Convolution queries(call, 0, head, state + sizes.matrix_floats());
  const Convolution keys(call, 1, head, queries.history_end());
  const Convolution values(call, 2, head, keys.history_end());
  const float speed = std::exp(static_cast<const float*>(call.decay_logs.data)[head]);
  const float bias = static_cast<const float*>(call.decay_biases.data)[head];

  for (std::int64_t row = sequences.first_row(sequence); row < sequences.end_row(sequence); ++row) {
    float q[kMaxSize];
    float k[kMaxSize];
    float y[kMaxSize];
    const float query_factor = queries.advance(row, q) / std::sqrt(static_cast<float>(sizes.key_size));
    const float key_factor = keys.advance(row, k);
    values.advance(row, y);
    const std::int64_t rates = row * call.rates.strides[0] + head;
    const float step = load_float(call.rates.data, call.rates.dtype, rates) + bias;
    const float decay = std::exp(-speed * (std::max(step, 0.0F) + std::log1p(std::exp(-std::abs(step)))));
    const float rate =
        1 / (1 + std::exp(-load_float(call.rates.data, call.rates.dtype, rates + sizes.value_heads)));
    for (std::int64_t i = 0; i < sizes.value_size; i += kLanes) {
      float* column = state + i * sizes.key_size;
      const Floats held = weighted_sum(k, sizes.key_size, Column{column}) * (decay * key_factor);
      const Floats change = (load<Floats>(y + i) - held) * (rate * key_factor);
      store(y + i, weighted_sum(q, sizes.key_size, UpdatedColumn{change, column, k, decay}) * query_factor);
    }
    rms_norm(y, sizes.value_size, static_cast<const float*>(call.norm_weight.data), call.norm_epsilon);
    const std::int64_t gates = row * call.x.strides[0] + sizes.column(3, head);
    for (std::int64_t i = 0; i < sizes.value_size; i += kLanes)
      store(y + i, load<Floats>(y + i) * silu(load_some(call.x, gates + i, sizes.value_size - i)));
    write_row(call.out, row * call.out.strides[0] + std::int64_t{head} * sizes.value_size, sizes.value_size,
              y);
  }
}

}  // namespace

void HALFBYTE_ISA::delta_net(const DeltaNetCall& call) {
  const int sequences = call.batch.sequences;
  const std::int64_t cycles = call.sizes.matrix_floats() / 2 * (call.x.shape[0] / sequences + 1);
  // Neighbouring items are of different sequences, so that a long one is spread over the threads.
  parallel_for(std::int64_t{sequences} * call.sizes.value_heads, cycles,
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t i = begin; i < end; ++i)
                   run_head(call, static_cast<int>(i % sequences), static_cast<int>(i / sequences));
               });
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
