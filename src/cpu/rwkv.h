// The RWKV-7 operators on the CPU. Calls are checked and have at least one row.
#pragma once

#include <cstdint>

#include "core/rwkv_operands.h"

namespace halfbyte::cpu {

/// Rows of floats in scratch memory are padded to this, the widest vector.
inline constexpr int kRowPadding = 16;

inline constexpr int kDenseTileRows = 3;
inline constexpr int kDenseTileChannels = 64;

/// A part of a `rwkv::Product`. The edge of the matrix may cut its channels short.
struct DenseTile {
  const float* x;  ///< The tile's rows after `before`, each padded with zeros.
  std::int64_t first_row;
  int rows;
  std::int64_t first_channel;
};

/// An input of the channel mix that is not zero.
struct ActiveInput {
  std::int32_t index;
  float value;
};

/// A list of them ends with this many entries of value 0, which only steer prefetches.
inline constexpr int kActiveLookAhead = 16;

/// Single-threaded pieces, from simd/.
struct RwkvKernels {
  /// Rows `begin` up to `end` of the outputs. `scratch` holds four padded rows.
  void (*layer_norm)(const rwkv::LayerNormCall&, std::int64_t begin, std::int64_t end, float* scratch);
  void (*token_shift)(const rwkv::TokenShiftCall&, std::int64_t begin, std::int64_t end, float* scratch);

  /// Writes a row of before(x), padded with zeros.
  void (*prepare_input)(const rwkv::Product&, std::int64_t row, float* to);
  void (*multiply)(const rwkv::Product&, rwkv::WeightOrder, const DenseTile&);

  /// All tokens of one head of one sequence.
  void (*update_head)(const rwkv::StateUpdateCall&, int sequence, std::int64_t head);

  /// Lists a row's active inputs, and sets starts[g] to the first entry of each group and of the end.
  void (*list_active)(const rwkv::InputRows&, const TensorView& hidden, std::int64_t row, ActiveInput* list,
                      std::int32_t* starts);

  /// Adds `count` inputs of one group to the sums of some panels.
  void (*add_active)(const rwkv::InputRows&, const ActiveInput* list, int count, int first_panel, int panels,
                     float* sums);

  /// Writes residual + sums to some columns of a row of y.
  void (*store_sums)(const rwkv::ChannelMixCall&, std::int64_t row, int first_column, int columns,
                     float* sums);
};

void layer_norm(const rwkv::LayerNormCall& call, const RwkvKernels& kernels);
void token_shift(const rwkv::TokenShiftCall& call, const RwkvKernels& kernels);
void products(const rwkv::ProductsCall& call, const RwkvKernels& kernels);
void update_state(const rwkv::StateUpdateCall& call, const RwkvKernels& kernels);
void channel_mix(const rwkv::InputRows& weights, const rwkv::ChannelMixCall& call,
                 const RwkvKernels& kernels);

}  // namespace halfbyte::cpu
