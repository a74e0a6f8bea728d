// Random layers for benchmarks, made where they are used.
#include "bench/native/random_weights.h"
#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/gemm/backends.h"
#include "ops/gemm/cuda/weight_only/float_codes.h"
#include "ops/gemm/cuda/weight_only/kernels.h"
#include "ops/gemm/cuda/weight_only/pack.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 128;

struct Arguments {
  std::byte* tiles;
  TileLayout layout;
  ChannelAffine* affine;
  float deviation;
  std::uint64_t seed;
};

/// Codes whose mean is the middle one. A constant bias in the weights would swamp a deep model's activations.
__device__ std::uint32_t centred_codes(int bits, std::uint64_t random) {
  std::uint32_t word = 0;
  for (int shift = 0; shift < 32; shift += bits) {
    const auto code = static_cast<std::uint32_t>(random >> shift) % (1U << bits);
    word |= (code == 0 ? 1U << (bits - 1) : code) << shift;
  }
  return word;
}

/// A word of a tile of float codes. Scales are in their top binade.
__device__ std::uint32_t float_tile_word(int bits, bool scales, std::uint32_t random) {
  // No E4M3 code with an even mantissa is NaN.
  if (!scales) return bits == 4 ? random : random & ~0x00110011U;
  return bits == 4 ? 0xF0F0F0F0U | (random & 0x07070707U) : (0x5C00U | (random & 0x03FFU)) * 0x10001U;
}

/// One block takes one tile.
template <class T>
__global__ void randomize_weights_kernel(const __grid_constant__ Arguments arguments) {
  ptx::griddepcontrol_wait();
  const TileLayout& layout = arguments.layout;
  const int bits = layout.bits;
  const std::int64_t first_word = std::int64_t{blockIdx.x} * layout.tile_bytes() / 4;
  const int fp8_block =
      blockIdx.x / layout.k_blocks * kTileChannels / reference::kFp8BlockChannels * layout.k_blocks +
      blockIdx.x % layout.k_blocks;
  for (int i = threadIdx.x; i < layout.tile_bytes() / 4; i += kThreads) {
    const std::uint64_t counter = 2 * (first_word + i);
    const float first = random_unit(arguments.seed, counter);
    const float second = random_unit(arguments.seed, counter + 1);
    std::uint32_t word = 0;
    if (bits == 16) {
      const float width = sqrtf(12) * arguments.deviation;
      word = pack_pair<T>((first - 0.5F) * width, (second - 0.5F) * width);
    } else if (layout.float_codes) {
      const bool scales = 4 * i >= code_bytes(bits);
      word = float_tile_word(bits, scales,
                             scales && bits == 8 ? random_bits(~arguments.seed, fp8_block)
                                                 : random_bits(arguments.seed, counter));
    } else if (4 * i < code_bytes(bits)) {
      word = centred_codes(bits, random_bits(arguments.seed, counter));
    } else if (const auto plane = Plane((4 * i - code_bytes(bits)) / kPlaneBytes % layout.planes);
               plane == Plane::scales) {
      word = pack_pair<half>((first + 0.5F) * 0x1p15F, (second + 0.5F) * 0x1p15F);
    } else if (plane == Plane::zeros) {
      const auto near_middle = [&](float unit) { return (1 << (bits - 1)) - 1 + static_cast<int>(3 * unit); };
      word = near_middle(first) | near_middle(second) * code_unit(bits, 1) << 16;
    }
    reinterpret_cast<std::uint32_t*>(arguments.tiles)[first_word + i] = word;
  }
  if (blockIdx.x % layout.k_blocks != 0 || threadIdx.x >= kTileChannels) return;
  // The scales of integers average 2^15, and a code counts 2^-24.
  const float unscaled_deviation =
      layout.float_codes ? 1.5F * reference::random_code_deviation(bits) *
                               exp2f(top_scale_exponent(bits) + float_code_exponent(bits))
                         : 0x1p-9F * static_cast<float>(code_unit(bits, threadIdx.x) << bits) / sqrtf(12);
  arguments.affine[blockIdx.x / layout.k_blocks * kTileChannels + threadIdx.x] = {
      bits == 16 ? 1 : exp2f(rintf(log2f(arguments.deviation / unscaled_deviation))), 0};
}

}  // namespace

ops::LinearPtr random_weight_only(const WeightFormat& format, std::uint64_t seed,
                                  const LinearOptions& options) {
  const WeightStorage storage(LinearFormat{format});
  const std::shared_ptr<void> memory = ops::allocate_weights(storage.bytes, options);
  auto* start = static_cast<std::byte*>(memory.get());
  const Arguments arguments{start, storage.layout,
                            reinterpret_cast<ChannelAffine*>(start + storage.affine_offset),
                            static_cast<float>(1 / std::sqrt(format.in_features)), seed};
  const Grid grid{dim3(storage.layout.channel_tiles * storage.layout.k_blocks), kThreads};
  with_type(format.dense_dtype(), [&]<class T>() {
    launch<randomize_weights_kernel<T>>({options.device, {}}, grid, arguments);
  });
  Runtime& runtime = Runtime::of(options.device);
  runtime.synchronize({});

  std::vector<std::int32_t> inputs(storage.format.ordered_columns);
  for (std::int32_t i = 0; i < std::ssize(inputs); ++i) {
    inputs[i] = i < format.in_features ? i : -1;
    std::swap(inputs[i], inputs[random_bits(~seed, i) % (i + 1)]);
  }
  if (!inputs.empty()) {
    runtime.copy_now(start + storage.order_offset, pack_order(storage.format, inputs).data(),
                     storage.bytes - storage.order_offset);
  }
  return adopt_weight_only(memory, {format}, options);
}

}  // namespace halfbyte::cuda
