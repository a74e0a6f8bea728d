// One tile of `quantized_matmul`, for every packing.
//
// A vector of words from a stored row gives a vector of codes by one shift and one mask. If a word spans
// several columns, the lanes of that vector are as many columns apart. Scales, zeros and sums are kept in
// this order too, so that nothing is shuffled until the tile is written.
#include "ops/vecquant/vecquant.h"

// What follows is compiled for one instruction set.
#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

inline constexpr int kTileRows = 4;
inline constexpr int kTileColumns = 128;

/// A part of `out` that one thread sums. The edges of the matrix may cut it short.
struct VecquantTile {
  std::int64_t matrix;
  std::int64_t first_row;
  std::int64_t first_column;
};

/// The scales and zeros of one group, for the columns of a tile.
struct TileParameters {
  float scales[kTileColumns];
  float zeros[kTileColumns];
};

class TileProduct {
 public:
  TileProduct(const VecquantCall& call, const VecquantTile& tile, TileParameters* groups)
      : call_(call),
        tile_(tile),
        groups_(groups),
        rows_(std::min<std::int64_t>(kTileRows, call.rows - tile.first_row)),
        columns_(std::min<std::int64_t>(kTileColumns, call.columns - tile.first_column)),
        column_bits_(call.layout.bits * call.layout.depth),
        word_columns_(32 / column_bits_) {
    for (int column = 0, chunk = 0; column < columns_; chunk += kLanes * word_columns_) {
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int i = 0; i < word_columns_; ++i) places_[column++] = chunk + i * kLanes + lane;
      }
    }
  }

  void run() {
    read_column_parameters();
    for (std::int64_t first = 0; first < call_.inputs; first += kBlockInputs) {
      const int count = std::min<std::int64_t>(kBlockInputs, call_.inputs - first);
      copy_codes(first, count);
      read_inputs(first, count);
      for (int chunk = 0; chunk < columns_; chunk += kLanes * word_columns_) {
        for (int i = 0; i < word_columns_; ++i) add_vector(chunk, i, count);
      }
    }
    write();
  }

 private:
  static constexpr int kBlockInputs = 64;
  static_assert(kTileColumns % (8 * kLanes) == 0, "a tile is whole vectors of words");

  /// What goes with one row of W.
  struct Input {
    const TileParameters* group;
    int first_byte;  ///< Of its stored row in `codes_`.
    int shift;
    float zero;
  };

  static float value_at(const ParameterTable& table, std::int64_t row, std::int64_t i) {
    const std::int64_t index = row * table.pitch + i;
    if (table.field_bits != 0) return field_at(table.data, table.field_bits, index);
    if (table.dtype == DType::int32) return static_cast<const std::int32_t*>(table.data)[index];
    return load_float(table.data, table.dtype, index);
  }

  std::int64_t batch_row(int row) const { return tile_.matrix * call_.rows + tile_.first_row + row; }
  int tile_row_bytes() const { return kTileColumns * column_bits_ / 8; }

  void read_column_parameters() {
    for (std::int64_t group = 0; group < call_.groups; ++group) {
      TileParameters& to = groups_[group];
      std::fill_n(to.scales, kTileColumns, 1.0F);
      std::fill_n(to.zeros, kTileColumns, 0.0F);
      if (call_.scales_per == ScalesPer::row) return;
      const std::int64_t row = tile_.matrix * call_.groups + group;
      for (int i = 0; i < columns_; ++i) {
        to.scales[places_[i]] = value_at(call_.scales, row, tile_.first_column + i);
        to.zeros[places_[i]] = value_at(call_.zeros, row, tile_.first_column + i) + call_.zero_offset;
      }
    }
  }

  /// The copy can be read in whole vectors, and its rows do not compete for the same sets of the cache.
  void copy_codes(std::int64_t first, int count) {
    const CodeLayout& layout = call_.layout;
    const std::int64_t first_row = tile_.matrix * layout.stored_rows + first / layout.depth;
    const std::uint8_t* from =
        call_.codes + first_row * layout.row_bytes + tile_.first_column * column_bits_ / 8;
    for (int row = 0; row * layout.depth < count; ++row) {
      std::memcpy(codes_ + row * tile_row_bytes(), from + row * layout.row_bytes,
                  ceil_div(columns_ * column_bits_, 8));
    }
  }

  void read_inputs(std::int64_t first, int count) {
    const TensorView x(call_.x, call_.x_dtype, {call_.batch * call_.rows, call_.inputs});
    for (int row = 0; row < rows_; ++row)
      read_row(x, batch_row(row) * call_.inputs + first, count, x_[row], 0);
    const int depth_shift = std::countr_zero(static_cast<unsigned>(call_.layout.depth));
    for (int k = 0; k < count; ++k) {
      inputs_[k] = {groups_ + (call_.g_idx != nullptr ? call_.g_idx[first + k] : 0),
                    (k >> depth_shift) * tile_row_bytes(), (k & (call_.layout.depth - 1)) * call_.layout.bits,
                    0};
      if (call_.scales_per != ScalesPer::row) continue;
      inputs_[k].zero = value_at(call_.zeros, tile_.matrix, first + k) + call_.zero_offset;
      const float scale = value_at(call_.scales, tile_.matrix, first + k);
      for (int row = 0; row < rows_; ++row) x_[row][k] *= scale;
    }
  }

  /// Sums a block for column `i` of each word in the vector of words that starts at column `chunk`.
  void add_vector(int chunk, int i, int count) {
    const std::uint8_t* codes = codes_ + chunk * column_bits_ / 8;
    const std::uint32_t mask = (1U << call_.layout.bits) - 1;
    const int place = chunk + i * kLanes;
    Floats sums[kTileRows]{};
    for (int k = 0; k < count; ++k) {
      const Input& input = inputs_[k];
      const Words fields = load<Words>(codes + input.first_byte) >> (i * column_bits_ + input.shift) & mask;
      const Floats weights =
          (as_floats(Ints(fields)) - input.zero - load<Floats>(input.group->zeros + place)) *
          load<Floats>(input.group->scales + place);
      HALFBYTE_UNROLL
      for (int row = 0; row < kTileRows; ++row) {
        sums[row] = multiply_add(broadcast(x_[row][k]), weights, sums[row]);
      }
    }
    HALFBYTE_UNROLL
    for (int row = 0; row < kTileRows; ++row) {
      store(sums_[row] + place, load<Floats>(sums_[row] + place) + sums[row]);
    }
  }

  void write() const {
    const TensorView out(call_.out, call_.out_dtype, {call_.batch * call_.rows, call_.columns});
    for (int row = 0; row < rows_; ++row) {
      const std::int64_t first = batch_row(row) * call_.columns + tile_.first_column;
      float values[kTileColumns];
      read_row(out, first, call_.accumulate ? columns_ : 0, values, kTileColumns);
      for (int i = 0; i < columns_; ++i) values[i] += sums_[row][places_[i]];
      write_row(out, first, columns_, values);
    }
  }

  const VecquantCall& call_;
  VecquantTile tile_;
  TileParameters* groups_;
  int rows_;
  int columns_;
  int column_bits_;  ///< What a column takes of a stored row.
  int word_columns_;
  int places_[kTileColumns]{};  ///< Where each column is in the order of the vectors.
  Input inputs_[kBlockInputs]{};
  float x_[kTileRows][kBlockInputs]{};
  alignas(kLineBytes) float sums_[kTileRows][kTileColumns]{};
  alignas(kLineBytes) std::uint8_t codes_[kBlockInputs * kTileColumns]{};
};

inline void multiply_tile(const VecquantCall& call, const VecquantTile& tile, TileParameters* scratch) {
  TileProduct(call, tile, scratch).run();
}

}  // namespace

void HALFBYTE_ISA::vecquant(const VecquantCall& call, Device /*device*/, Stream /*stream*/) {
  const std::int64_t row_tiles = ceil_div(call.rows, kTileRows);
  const std::int64_t tiles = row_tiles * ceil_div(call.columns, kTileColumns);
  parallel_for(call.batch * tiles, 64 * call.inputs + 2000, [&](std::int64_t begin, std::int64_t end) {
    thread_local Scratch memory;
    auto* scratch = memory.get<TileParameters>(call.groups);
    // Tiles that read the same codes follow each other.
    for (std::int64_t i = begin; i < end; ++i) {
      const VecquantTile tile{i / tiles, i % row_tiles * kTileRows, i % tiles / row_tiles * kTileColumns};
      multiply_tile(call, tile, scratch);
    }
  });
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
