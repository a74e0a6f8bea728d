// Packs staged tiles into the tile layout. A warp takes one tile, and each lane builds its own fragments.
//
// The staged tiles are in host memory. A warp reads each of their bytes once, in runs of 512, so the kernel
// is also the copy to the device. The host refills a buffer between launches, so no load may use a cached
// line.
#include "device/cuda/launch.h"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/with_bits.h"
#include "ops/gemm/cuda/weight_only/float_codes.h"
#include "ops/gemm/cuda/weight_only/staged_tiles.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 32;
constexpr int kVectorBytes = sizeof(uint4);

struct Arguments {
  TileLayout layout;
  const std::byte* staged;
  std::byte* tiles;
};

/// The inverse of `code_bit`: word number `index` of a lane's fragments.
template <int kBits, class Code>
__device__ std::uint32_t fragment_word(const Code* codes, int lane, int index, bool float_codes) {
  constexpr int kRegisters = 16 / kBits;
  std::uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    const int step = (index * kRegisters + i) / 4;
    const int fragment_register = (index * kRegisters + i) % 4;
    const int channel = lane / 4 * 2 + fragment_register % 2;
    const int column = step * kStepColumns + fragment_register / 2 * 8 + lane % 4 * 2;
    const std::uint32_t low = codes[channel * kTileColumns + column];
    const std::uint32_t high = codes[channel * kTileColumns + column + 1];
    word |= kBits < 16 && float_codes
                ? placed_float_pair(kBits, float_half(kBits, low) | float_half(kBits, high) << 16, i)
                : (low | high << 16) << i * kBits;
  }
  return word;
}

template <int kBits>
__global__ void __launch_bounds__(kThreads) pack_tiles_kernel(const __grid_constant__ Arguments arguments) {
  using Code = std::conditional_t<kBits == 16, std::uint16_t, std::uint8_t>;
  constexpr int kStagedVectors = code_bytes(8 * sizeof(Code)) / kVectorBytes;
  constexpr int kPackedVectors = code_bytes(kBits) / kVectorBytes;
  __shared__ uint4 staged_codes[kStagedVectors];
  const TileLayout& layout = arguments.layout;
  const int lane = threadIdx.x;
  const std::int64_t tile = blockIdx.x;
  const auto* from =
      reinterpret_cast<const uint4*>(arguments.staged + tile * staged_layout(layout).tile_bytes());
  auto* to = reinterpret_cast<uint4*>(arguments.tiles + tile * layout.tile_bytes());

  ptx::griddepcontrol_wait();
#pragma unroll
  for (int i = 0; i < kStagedVectors; i += kThreads) staged_codes[i + lane] = __ldcv(from + i + lane);
  for (int i = lane; i < layout.groups * layout.group_bytes() / kVectorBytes; i += kThreads)
    to[kPackedVectors + i] = __ldcv(from + kStagedVectors + i);
  __syncthreads();

  const auto word = [&](int index) {
    return fragment_word<kBits>(reinterpret_cast<const Code*>(staged_codes), lane, index, layout.float_codes);
  };
#pragma unroll
  for (int i = 0; i < kPackedVectors / kThreads; ++i)
    to[i * kThreads + lane] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
}

}  // namespace

void pack_tiles(Device device, Stream stream, const TileLayout& layout, const std::byte* staged,
                std::int64_t count, std::byte* tiles) {
  with_bits(layout.bits, [&]<int kBits>() {
    launch<pack_tiles_kernel<kBits>>({device, stream}, {dim3(count), kThreads},
                                     Arguments{layout, staged, tiles});
  });
}

}  // namespace halfbyte::cuda
