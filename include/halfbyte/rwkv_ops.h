// The operators of RWKV-7. Each checks its arguments and runs on their device; see docs/rwkv.md.
//
// Unless a field says otherwise, a tensor may have any float type, whatever the others have. Matrices have
// contiguous rows and any row stride, and vectors are contiguous. Arithmetic is float32, and each output is
// rounded once. An output shares no memory with another tensor, unless it says that it may.
#pragma once

#include <array>
#include <cstddef>
#include <memory>

#include "halfbyte/epilogue.h"
#include "halfbyte/linear.h"
#include "halfbyte/quantized_matrix.h"
#include "halfbyte/tensor.h"

namespace halfbyte::rwkv {

inline constexpr int kHeadSize = 64;
inline constexpr int kMaxMixes = 6;
inline constexpr int kMaxProducts = 4;

/// Which rows belong to which sequence, and where its state lies. All of it is read on the device, so a
/// captured call can be replayed. Only the CPU checks the values: a GPU would have to be waited for.
struct Batch {
  int sequences = 1;

  /// int32 [sequences + 1], from 0 to the number of rows: sequence s owns the rows from token_starts[s] up to
  /// the next start, at least one. Without it the rows are divided equally.
  TensorView token_starts;

  /// int32 [sequences] with any stride, all different: each sequence's index along the first axis of the
  /// state. Without it sequence s has slot s.
  TensorView slots;

  /// Optional int32 [sequences]: each sequence's tokens so far, these included. One that has no earlier
  /// tokens starts afresh, whatever its slot holds.
  TensorView lengths;
};

/// LN(s) = (s - mean) / sqrt(variance + epsilon) * weight + bias, over each row of s = x + residual.
struct Norm {
  TensorView x;         ///< [rows, C]
  TensorView residual;  ///< Optional, of x's shape.
  TensorView weight;    ///< [C]
  TensorView bias;      ///< [C]
  float epsilon = 1e-5F;
  TensorView sum;  ///< Optional output: s, for the rows that are normalized.
};

struct LayerNormCall {
  Norm norm;

  /// Optional int32 [any]: the rows of x to take, such as tokens of an embedding or each sequence's last row.
  TensorView indices;

  TensorView out;  ///< Output: [rows or indices, C]
  Stream stream;
};
void layer_norm(const LayerNormCall& call);

/// With u = LN(s), rounded to `shift`'s type, and p the u of the token before:
/// outs[i] = u + (p - u) * mixes[i]. Before a sequence's first row p is its slot of `shift`, or 0 afresh.
struct TokenShiftCall {
  Norm norm;
  Batch batch;
  TensorView shift;  ///< [slots, C]. Each sequence's slot is replaced by its last u.

  int count = 1;                            ///< Of mixes and outs.
  std::array<TensorView, kMaxMixes> mixes;  ///< [C]
  std::array<TensorView, kMaxMixes> outs;   ///< Outputs: [rows, C]
  Stream stream;
};
void token_shift(const TokenShiftCall& call);

enum class WeightOrder {
  out_in,  ///< [N, K]. The faster one.
  in_out,  ///< [K, N]
};

/// p = after(before(x) * W), from weights that are read where they lie. Without `value`, y = p. With it,
/// y = value + (first_value - value) * sigmoid(gate_bias + p).
struct Product {
  TensorView x;       ///< [rows, K]. On a GPU it has the weight's type, and before(x) is rounded to that.
  TensorView weight;  ///< 16 bits on a GPU, and of one type in all products of a call.
  TensorView y;       ///< Output: [rows, N]
  Nonlinearity before = Nonlinearity::none;  ///< Both are none, tanh or sigmoid.
  Nonlinearity after = Nonlinearity::none;

  TensorView value;        ///< [rows, N]. May be y itself.
  TensorView first_value;  ///< [rows, N]
  TensorView gate_bias;    ///< [N]
};

/// Independent products with the same number of rows, in one launch.
struct ProductsCall {
  int count = 1;
  std::array<Product, kMaxProducts> products;
  WeightOrder order = WeightOrder::out_in;

  /// Promises that no queued work writes the weights, so that they are fetched while that work ends.
  bool constant_weights = false;

  /// Makes a row's bits independent of the other rows, at some cost in speed.
  bool batch_invariant = false;
  Stream stream;
};
void products(const ProductsCall& call);

/// The recurrence of the time mix. For each token and head, with S[i, j] for value channel i and key channel
/// j:
///
///     w = exp(-exp(-1/2) * sigmoid(w0 + decay))        a = sigmoid(a0 + rate)
///     n = key * k_k / max(|key * k_k|, 1e-12)          k = key * (1 + (a - 1) * k_a)
///     S = S diag(w) - (S n) (n * a)^T + value k^T
///     out = (LN(S receptance) + sum(receptance * k * r_k) * value) * gate
///
/// LN is over the head, with `norm_weight`, `norm_bias` and `epsilon`. S is float32 until the call ends.
struct StateUpdateCall {
  // [rows, C], where C is a multiple of kHeadSize. On a GPU they and `out` have one 16-bit type, and
  // addresses and row strides that are multiples of 16 bytes.
  TensorView receptance;
  TensorView decay;
  TensorView key;
  TensorView value;
  TensorView rate;
  TensorView gate;

  // float32 [C]
  TensorView w0;
  TensorView a0;
  TensorView k_k;
  TensorView k_a;
  TensorView r_k;
  TensorView norm_weight;
  TensorView norm_bias;
  float epsilon = 64e-5F;

  Batch batch;

  /// float32 or float16 [slots, heads, 64, 64], updated in place. A slot is contiguous; on a GPU it starts on
  /// a multiple of 16 bytes.
  TensorView state;
  TensorView initial_state;  ///< Optional float32 [heads, 64, 64]: S of a fresh sequence, in place of 0.

  TensorView out;  ///< Output: [rows, C]
  Stream stream;
  Workspace workspace;  ///< Without one, a call that needs it allocates on the stream.

  /// Lets a GPU take long runs in chunks on the tensor cores, whose operands are rounded to the inputs' type.
  /// The bits then depend on how a sequence is cut into calls.
  bool chunked = false;
};
void update_state(const StateUpdateCall& call);

/// Enough for any call of up to `rows` rows.
std::size_t state_update_workspace_bytes(Device device, std::int64_t rows, std::int64_t channels);

/// y = residual + max(hidden, 0)^2 * W^T
struct ChannelMixCall {
  TensorView hidden;    ///< [rows, F]; 16 bits on a GPU. The call may overwrite it.
  TensorView residual;  ///< Optional, of y's shape and type. May be y itself.
  TensorView y;         ///< Output: [rows, C], of hidden's type or float32.
  Stream stream;
  Workspace workspace;  ///< Without one, a call that needs it allocates on the stream.
};

/// The second product of the channel mix, which reads only the weights whose activation is not zero. A GPU
/// holds them twice: for a few rows, and for a dense product of many. Immutable, and cheap to copy.
class ChannelMix {
 public:
  /// From a contiguous float host tensor [C, F]. The CPU keeps its type. A GPU converts it to `gpu_dtype`,
  /// which `hidden` must then have.
  ChannelMix(const TensorView& weight, DType gpu_dtype, const LinearOptions& options);

  /// From codes without an input order or float offsets.
  ChannelMix(const QuantizedMatrix& weight, const LinearOptions& options);

  void operator()(const ChannelMixCall& call) const;

  /// Enough for any call of up to `rows` rows.
  std::size_t workspace_bytes(std::int64_t rows) const;

  /// The kernel that runs this many rows.
  std::string kernel(std::int64_t rows) const;

  std::size_t bytes() const;
  std::int64_t in_features() const;
  std::int64_t out_features() const;

 private:
  struct Weights;
  std::shared_ptr<const Weights> weights_;
};

}  // namespace halfbyte::rwkv
