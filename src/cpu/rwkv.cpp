// Cuts the RWKV-7 operators into work for the threads. No cut changes the order of a sum.
#include "cpu/rwkv.h"

#include <algorithm>

#include "cpu/threads.h"

namespace halfbyte::cpu {
namespace {

/// Rows that are prepared together, and then share each fetch of the weights.
constexpr std::int64_t kSlabRows = 16 * kDenseTileRows;

template <class Call, class Kernel>
void for_norm_rows(const Call& call, std::int64_t rows, int cycles_per_channel, Kernel kernel) {
  const std::int64_t width = call.norm.x.shape[1];
  parallel_for(rows, width * cycles_per_channel, [&](std::int64_t begin, std::int64_t end) {
    thread_local Scratch memory;
    kernel(call, begin, end, memory.get<float>(4 * round_up(width, kRowPadding)));
  });
}

void multiply_slab(const rwkv::ProductsCall& call, std::int64_t first_row, std::int64_t rows,
                   const RwkvKernels& kernels) {
  // Where each product starts, among the floats of a prepared row and among the blocks of channels.
  std::array<std::int64_t, rwkv::kMaxProducts + 1> inputs{};
  std::array<std::int64_t, rwkv::kMaxProducts + 1> blocks{};
  for (int i = 0; i < call.count; ++i) {
    inputs[i + 1] = inputs[i] + round_up(call.products[i].x.shape[1], kRowPadding);
    blocks[i + 1] = blocks[i] + ceil_div(call.products[i].y.shape[1], kDenseTileChannels);
  }
  thread_local Scratch memory;
  auto* slab = memory.get<float>(rows * inputs[call.count]);
  const auto input_row = [&](int i, std::int64_t row) {
    return slab + inputs[i] * rows + row * (inputs[i + 1] - inputs[i]);
  };
  parallel_for(rows, inputs[call.count] / 2, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      for (int i = 0; i < call.count; ++i) {
        kernels.prepare_input(call.products[i], first_row + row, input_row(i, row));
      }
    }
  });

  const std::int64_t tiles = ceil_div(rows, kDenseTileRows);
  const std::int64_t cycles = 16 * inputs[call.count] / call.count + 500;
  parallel_for(blocks[call.count] * tiles, cycles, [&](std::int64_t begin, std::int64_t end) {
    int i = 0;
    for (std::int64_t item = begin; item < end; ++item) {
      while (item / tiles >= blocks[i + 1]) ++i;
      const std::int64_t row = item % tiles * kDenseTileRows;
      kernels.multiply(call.products[i], call.order,
                       {input_row(i, row), first_row + row,
                        static_cast<int>(std::min<std::int64_t>(rows - row, kDenseTileRows)),
                        (item / tiles - blocks[i]) * kDenseTileChannels});
    }
  });
}

void mix_slab(const rwkv::InputRows& weights, const rwkv::ChannelMixCall& call, std::int64_t first_row,
              std::int64_t rows, const RwkvKernels& kernels) {
  constexpr int kPanel = rwkv::InputRows::kPanelColumns;
  const std::int64_t list_size = weights.inputs + kActiveLookAhead;
  const int groups = weights.groups();
  thread_local Scratch list_memory;
  thread_local Scratch start_memory;
  auto* lists = list_memory.get<ActiveInput>(rows * list_size);
  auto* all_starts = start_memory.get<std::int32_t>(rows * (groups + 1));
  parallel_for(rows, 2 * list_size, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      kernels.list_active(weights, call.hidden, first_row + row, lists + row * list_size,
                          all_starts + row * (groups + 1));
    }
  });

  // One row streams long runs of weights. Many rows take short ones, which stay in the cache for all of them.
  const std::int64_t run_panels = std::max<std::int64_t>(64 / rows, 2);
  parallel_for(weights.padded_columns() / kPanel, 3 * rows * list_size,
               [&](std::int64_t begin, std::int64_t end) {
                 thread_local Scratch sum_memory;
                 for (std::int64_t first = begin; first < end; first += run_panels) {
                   const auto panels = static_cast<int>(std::min(run_panels, end - first));
                   const int width = panels * kPanel;
                   auto* sums = sum_memory.get<float>(rows * width);
                   std::fill_n(sums, rows * width, 0.0F);
                   for (int group = 0; group < groups; ++group) {
                     for (std::int64_t row = 0; row < rows; ++row) {
                       const std::int32_t* starts = all_starts + row * (groups + 1) + group;
                       if (starts[0] == starts[1]) continue;
                       kernels.add_active(weights, lists + row * list_size + starts[0], starts[1] - starts[0],
                                          static_cast<int>(first), panels, sums + row * width);
                     }
                   }
                   const auto column = static_cast<int>(first * kPanel);
                   for (std::int64_t row = 0; row < rows; ++row) {
                     kernels.store_sums(call, first_row + row, column,
                                        std::min(width, weights.columns - column), sums + row * width);
                   }
                 }
               });
}

}  // namespace

void layer_norm(const rwkv::LayerNormCall& call, const RwkvKernels& kernels) {
  for_norm_rows(call, call.out.shape[0], 1, kernels.layer_norm);
}

void token_shift(const rwkv::TokenShiftCall& call, const RwkvKernels& kernels) {
  for_norm_rows(call, call.norm.x.shape[0], 1 + call.count / 2, kernels.token_shift);
}

void products(const rwkv::ProductsCall& call, const RwkvKernels& kernels) {
  const std::int64_t rows = call.products[0].x.shape[0];
  for (std::int64_t first = 0; first < rows; first += kSlabRows) {
    multiply_slab(call, first, std::min(kSlabRows, rows - first), kernels);
  }
}

void update_state(const rwkv::StateUpdateCall& call, const RwkvKernels& kernels) {
  const int sequences = call.batch.sequences;
  const std::int64_t cycles = 2000 * (call.key.shape[0] / sequences + 1);
  // Neighbouring items are of different sequences, so that a long one is spread over the threads.
  parallel_for(sequences * call.state.shape[1], cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      kernels.update_head(call, static_cast<int>(i % sequences), i / sequences);
    }
  });
}

void channel_mix(const rwkv::InputRows& weights, const rwkv::ChannelMixCall& call,
                 const RwkvKernels& kernels) {
  const std::int64_t rows = call.hidden.shape[0];
  for (std::int64_t first = 0; first < rows; first += kSlabRows) {
    mix_slab(weights, call, first, std::min(kSlabRows, rows - first), kernels);
  }
}

}  // namespace halfbyte::cpu
