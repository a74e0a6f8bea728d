// The sparse channel mix. Each active input adds its row of weights to eight vectors of sums. Codes are
// summed as they are, and a group's zero and scale are applied once, to its sums.
#include "ops/sparse_ffn/channel_mix.h"

// What follows is compiled for one instruction set.
#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

/// An input of the channel mix that is not zero.
struct ActiveInput {
  std::int32_t index;
  float value;
};

/// A list of them ends with this many entries of value 0, which only steer prefetches.
inline constexpr int kActiveLookAhead = 16;

/// Lists a row's active inputs, and sets starts[g] to the first entry of each group and of the end.
inline void list_active(const rwkv::InputRows& weights, const TensorView& hidden, std::int64_t row,
                        ActiveInput* list, std::int32_t* starts) {
  constexpr int kPiece = 128;
  std::int32_t count = 0;
  for (int group = 0; group < weights.groups(); ++group) {
    starts[group] = count;
    const int end = std::min(weights.inputs, (group + 1) * weights.group_size);
    for (int first = group * weights.group_size; first < end; first += kPiece) {
      float values[kPiece];
      const int size = std::min(kPiece, end - first);
      read_row(hidden, row * hidden.strides[0] + first, size, values, size);
      // No branch, which would be mispredicted. A NaN is active, and reaches the output.
      for (int i = 0; i < size; ++i) {
        list[count] = {first + i, values[i] * values[i]};
        count += values[i] <= 0 ? 0 : 1;
      }
    }
  }
  starts[weights.groups()] = count;
  for (int i = 0; i < kActiveLookAhead; ++i) list[count + i] = {0, 0};
}

/// How a panel is covered in passes of eight vectors.
template <int kBits, DType kDType>
struct PanelPass {
  static constexpr int kVectors = 8;
  static constexpr int kPasses = rwkv::InputRows::kPanelColumns / (kVectors * kLanes);
  static constexpr int kPanelBytes = rwkv::InputRows::kPanelColumns * kBits / 8;
  static constexpr bool kCodes = kBits <= 8;

  static constexpr int column(int pass, int vector) {
    return kCodes ? vector * rwkv::InputRows::kLineWords + pass * kLanes
                  : (pass * kVectors + vector) * kLanes;
  }

  HALFBYTE_INLINE static Floats read(const std::byte* panel, int pass, int vector) {
    if constexpr (kCodes) {
      constexpr int kFields = 32 / kBits;
      const auto words = load<Words>(panel + vector / kFields * kLineBytes + pass * sizeof(Words));
      return as_floats(Ints(words >> (vector % kFields * kBits) & ((1U << kBits) - 1)));
    } else {
      return load_floats(panel, kDType, column(pass, vector));
    }
  }
};

HALFBYTE_INLINE Floats load_zeros(const std::uint8_t* zeros) {
  using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
  return as_floats(Ints(widen(__builtin_convertvector(load<Bytes>(zeros), Halves))));
}

template <int kBits, DType kDType = DType::float32>
void add_active_as(const rwkv::InputRows& weights, const ActiveInput* list, int count, int first_panel,
                   int panels, float* sums) {
  using Pass = PanelPass<kBits, kDType>;
  constexpr int kPanelColumns = rwkv::InputRows::kPanelColumns;
  const std::int64_t row_bytes = weights.row_bytes();
  float total = 0;
  for (int i = 0; Pass::kCodes && i < count; ++i) total += list[i].value;
  std::int64_t parameters = std::int64_t{list[0].index / weights.group_size} * weights.padded_columns() +
                            first_panel * kPanelColumns;

  for (int p = 0; p < panels; ++p, sums += kPanelColumns, parameters += kPanelColumns) {
    const std::byte* panel = weights.rows + std::int64_t{first_panel + p} * Pass::kPanelBytes;
    for (int pass = 0; pass < Pass::kPasses; ++pass) {
      Floats parts[Pass::kVectors] = {};
      for (int i = 0; i < count; ++i) {
        constexpr int kPassBytes = Pass::kPanelBytes / Pass::kPasses;
        const std::byte* later = panel + list[i + kActiveLookAhead].index * row_bytes + pass * kPassBytes;
        HALFBYTE_UNROLL
        for (int line = 0; line < kPassBytes; line += kLineBytes) __builtin_prefetch(later + line, 0, 2);
        const std::byte* row = panel + list[i].index * row_bytes;
        const Floats value = broadcast(list[i].value);
        HALFBYTE_UNROLL
        for (int v = 0; v < Pass::kVectors; ++v)
          parts[v] = multiply_add(Pass::read(row, pass, v), value, parts[v]);
      }
      HALFBYTE_UNROLL
      for (int v = 0; v < Pass::kVectors; ++v) {
        const int column = Pass::column(pass, v);
        if constexpr (Pass::kCodes) {
          const Floats zeros = weights.zeros == nullptr ? broadcast(1 << (kBits - 1))
                                                        : load_zeros(weights.zeros + parameters + column);
          parts[v] = multiply_add(zeros, broadcast(-total), parts[v]) *
                     load<Floats>(weights.scales + parameters + column);
        }
        store(sums + column, load<Floats>(sums + column) + parts[v]);
      }
    }
  }
}

/// Adds `count` inputs of one group to the sums of some panels.
inline void add_active(const rwkv::InputRows& weights, const ActiveInput* list, int count, int first_panel,
                       int panels, float* sums) {
  (weights.bits == 4    ? add_active_as<4>
   : weights.bits == 8  ? add_active_as<8>
   : weights.bits == 32 ? add_active_as<32>
   : weights.dtype == DType::float16
       ? add_active_as<16, DType::float16>
       : add_active_as<16, DType::bfloat16>)(weights, list, count, first_panel, panels, sums);
}

inline void store_mixed(const rwkv::ChannelMixCall& call, std::int64_t row, int first_column, int columns,
                        float* sums) {
  for (int c = 0; call.residual && c < columns; c += kLanes) {
    const std::int64_t index = row * call.residual.strides[0] + first_column + c;
    store(sums + c, load<Floats>(sums + c) + load_some(call.residual, index, columns - c));
  }
  write_row(call.y, row * call.y.strides[0] + first_column, columns, sums);
}

/// Rows that are prepared together, and then share each fetch of the weights.
constexpr std::int64_t kSlabRows = 48;

void mix_slab(const rwkv::InputRows& weights, const rwkv::ChannelMixCall& call, std::int64_t first_row,
              std::int64_t rows) {
  constexpr int kPanel = rwkv::InputRows::kPanelColumns;
  const std::int64_t list_size = weights.inputs + kActiveLookAhead;
  const int groups = weights.groups();
  thread_local Scratch list_memory;
  thread_local Scratch start_memory;
  auto* lists = list_memory.get<ActiveInput>(rows * list_size);
  auto* all_starts = start_memory.get<std::int32_t>(rows * (groups + 1));
  parallel_for(rows, 2 * list_size, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      list_active(weights, call.hidden, first_row + row, lists + row * list_size,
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
                       add_active(weights, lists + row * list_size + starts[0], starts[1] - starts[0],
                                  static_cast<int>(first), panels, sums + row * width);
                     }
                   }
                   const auto column = static_cast<int>(first * kPanel);
                   for (std::int64_t row = 0; row < rows; ++row) {
                     store_mixed(call, first_row + row, column, std::min(width, weights.columns - column),
                                 sums + row * width);
                   }
                 }
               });
}

}  // namespace

void HALFBYTE_ISA::sparse_channel_mix(const rwkv::InputRows& weights, const rwkv::ChannelMixCall& call) {
  const std::int64_t rows = call.hidden.shape[0];
  for (std::int64_t first = 0; first < rows; first += kSlabRows) {
    mix_slab(weights, call, first, std::min(kSlabRows, rows - first));
  }
}

std::size_t HALFBYTE_ISA::sparse_mix_bytes(const rwkv::InputRows& /*weights*/, std::int64_t /*rows*/) {
  return 0;
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
