// The reference for the GPU's packing kernel: it puts staged codes in their places one by one, by `code_bit`.
#pragma once

#include <cstring>

#include "ops/gemm/cuda/weight_only/float_codes.h"
#include "ops/gemm/cuda/weight_only/pack.h"
#include "weights/matrix.h"

namespace halfbyte::cuda {

inline void pack_tile_on_host(const TileLayout& layout, const std::byte* staged, std::byte* tile) {
  const int bits = layout.bits;
  const std::size_t staged_bytes = staged_layout(layout).bits / 8;
  std::vector<std::uint32_t> words(code_bytes(bits) / 4);
  for (int i = 0; i < kTileChannels * kTileColumns; ++i) {
    std::uint32_t code = 0;
    std::memcpy(&code, staged + i * staged_bytes, staged_bytes);
    const int bit = code_bit(bits, i / kTileColumns, i % kTileColumns);
    words[bit / 32] |= layout.float_codes
                           ? placed_float_pair(bits, float_half(bits, code) << i % 2 * 16, bit % 16 / bits)
                           : code << bit % 32;
  }
  std::memcpy(tile, words.data(), code_bytes(bits));
  std::memcpy(tile + code_bytes(bits), staged + code_bytes(staged_layout(layout).bits),
              layout.tile_bytes() - code_bytes(bits));
}

/// Dense weights become `dtype`.
inline PackedImage pack_on_host(const ops::HostMatrix& matrix, ExactParameters& exact,
                                DType dtype = DType::float16) {
  const WeightStorage storage(
      {matrix.codes != nullptr ? layouts::format_of(*matrix.codes) : dense_format(matrix.dense, dtype)});
  const TileLayout& layout = storage.layout;
  const layouts::CodeReader own_codes;
  TileStager stager(storage, matrix, own_codes);
  std::vector<std::byte> staged(staged_layout(layout).bytes(), std::byte{0xA5});
  stager.stage(0, layout.channel_tiles, staged.data());
  exact = stager.exact_parameters();

  PackedImage image{stager.tables(), std::vector<std::byte>(layout.bytes())};
  for (std::int64_t i = 0; i < std::int64_t{layout.channel_tiles} * layout.k_blocks; ++i)
    pack_tile_on_host(layout, &staged[i * staged_layout(layout).tile_bytes()],
                      &image.tiles[i * layout.tile_bytes()]);
  return image;
}

}  // namespace halfbyte::cuda
