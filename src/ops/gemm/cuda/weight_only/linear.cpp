// A linear layer on a GPU: owns the packed weights, and turns a call into launches.
#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>

#include "core/check.h"
#include "ops/gemm/backends.h"
#include "ops/gemm/cuda/weight_only/choice.h"
#include "ops/gemm/cuda/weight_only/kernels.h"
#include "ops/gemm/cuda/weight_only/pack.h"
#include "weights/matrix.h"

namespace halfbyte::ops {
namespace {

using cuda::Family;
using cuda::KernelConfig;

/// Longer calls run in pieces, which bounds the workspace and the grids.
constexpr std::int64_t kMaxTokensPerLaunch = 16384;

/// A layer's format as the kernels see it, and where its parts lie in one allocation.
struct Storage {
  WeightFormat format;
  cuda::TileLayout layout;
  std::size_t affine_offset;
  std::size_t order_offset;
  std::size_t bytes;

  explicit Storage(const WeightFormat& source)
      : format(layouts::kernel_format(source, cuda::kStepColumns, cuda::kTileColumns)),
        layout(cuda::TileLayout::of(format)),
        affine_offset(layout.bytes()),
        order_offset(affine_offset +
                     sizeof(cuda::ChannelAffine) * layout.channel_tiles * cuda::kTileChannels),
        bytes(order_offset + sizeof(std::uint16_t) * cuda::InputOrder::size(format)) {}

  bool reordered() const { return format.ordered_columns > 0; }

  CudaProblem problem(std::int64_t rows, const LinearOptions& options) const {
    return {layout, static_cast<int>(std::clamp<std::int64_t>(rows, 1, kMaxTokensPerLaunch)), reordered(),
            options.batch_invariant};
  }

  KernelConfig kernel(std::int64_t rows, const LinearOptions& options, const std::string& name) const {
    const GpuInfo& gpu = gpu_info(options.device);
    if (name.empty()) return choose_kernel(problem(rows, options), gpu);
    const KernelConfig config = parse_kernel_name(name);
    if (!can_run(config, problem(rows, options), gpu)) {
      fail("kernel: expected one that can run ", rows, " rows of this layer on ", gpu.name, ", such as ",
           kernel_name(choose_kernel(problem(rows, options), gpu)), ", found ", name);
    }
    return config;
  }
};

void launch_gemm(const cuda::Queue& queue, const cuda::Gemm& gemm, const KernelConfig& config) {
#ifdef HALFBYTE_HOPPER
  if (config.family == Family::gemv) return cuda::launch_gemv(queue, {&gemm, 1}, config);
  if (config.family == Family::wgmma) {
    return cuda::with_bits(gemm.layout.bits,
                           [&]<int kBits>() { cuda::launch_wgmma<kBits>(queue, gemm, config); });
  }
#endif
  cuda::launch_mma(queue, gemm, config);
}

class CudaLinear final : public PackedLinear {
 public:
  CudaLinear(const WeightFormat& format, const LinearOptions& options)
      : PackedLinear(format, options), runtime_(Runtime::of(options.device)), storage_(format) {
    if (!options.kernel.empty()) parse_kernel_name(options.kernel);
    memory_ = runtime_.allocate(storage_.bytes);
  }

  void upload(const cuda::PackedImage& image, cuda::ExactParameters exact) {
    exact_ = std::move(exact);
    for_each_part(image, [&](std::byte* device, const void* host, std::size_t bytes) {
      runtime_.copy_now(device, host, bytes);
    });
  }

  void randomize(std::uint64_t seed) {
    const auto deviation = static_cast<float>(1 / std::sqrt(format().in_features));
    cuda::randomize_weights({options().device, {}}, part(0), storage_.layout, affine(), format().dense_dtype,
                            deviation, seed);
    runtime_.synchronize({});
    if (!storage_.reordered()) return;
    std::vector<std::int32_t> inputs(storage_.format.ordered_columns);
    for (std::int32_t i = 0; i < std::ssize(inputs); ++i) {
      inputs[i] = i < format().in_features ? i : -1;
      std::swap(inputs[i], inputs[random_bits(~seed, i) % (i + 1)]);
    }
    runtime_.copy_now(part(storage_.order_offset), cuda::pack_order(storage_.format, inputs).data(),
                      storage_.bytes - storage_.order_offset);
  }

  std::size_t workspace_bytes(std::int64_t rows, bool normed) const override {
    const bool prepared = normed || storage_.reordered() || format().in_features % 8 != 0;
    return prepared ? prepared_bytes(rows) : 0;
  }

  std::string kernel(std::int64_t rows) const override {
    return kernel_name(storage_.kernel(rows, options(), options().kernel));
  }

  std::vector<std::string> kernels(std::int64_t rows) const override {
    std::vector<std::string> names;
    std::ranges::transform(candidate_kernels(storage_.problem(rows, options()), gpu_info(options().device)),
                           std::back_inserter(names), kernel_name);
    return names;
  }

  std::size_t bytes() const override { return storage_.bytes; }

 private:
  std::byte* part(std::size_t offset) const { return static_cast<std::byte*>(memory_.get()) + offset; }
  cuda::ChannelAffine* affine() const {
    return reinterpret_cast<cuda::ChannelAffine*>(part(storage_.affine_offset));
  }

  template <class Image, class Function>
  void for_each_part(Image& image, Function function) const {
    function(part(0), image.tiles.data(), storage_.affine_offset);
    function(part(storage_.affine_offset), image.affine.data(),
             storage_.order_offset - storage_.affine_offset);
    if (storage_.reordered())
      function(part(storage_.order_offset), image.order.data(), storage_.bytes - storage_.order_offset);
  }

  int prepared_columns() const { return static_cast<int>(round_up(storage_.format.columns(), 8)); }
  std::size_t prepared_bytes(std::int64_t rows) const {
    return std::min(rows, kMaxTokensPerLaunch) * prepared_columns() * 2;
  }

  void run_checked(const LinearCall& call, const std::string& kernel) const override {
    const std::int64_t rows = call.x.shape[0];
    const std::size_t promised = workspace_bytes(rows, static_cast<bool>(call.norm_weight));
    if (call.workspace.data != nullptr && call.workspace.bytes < promised) {
      fail("workspace: expected at least ", promised, " bytes, found ", call.workspace.bytes);
    }
    for (std::int64_t first = 0; first < rows; first += kMaxTokensPerLaunch) {
      const std::int64_t count = std::min(rows - first, kMaxTokensPerLaunch);
      LinearCall piece = call;
      piece.x = call.x.slice(0, first, count);
      piece.y = call.y.slice(0, first, count);
      if (call.row_scales) piece.row_scales = call.row_scales.slice(0, first, count);
      if (call.other) piece.other = call.other.slice(0, first, count);
      run_piece(piece, kernel.empty() ? chosen_kernel(count) : storage_.kernel(count, options(), kernel));
    }
  }

  /// Choosing takes microseconds, and a layer is mostly called with as many rows as the last time.
  KernelConfig chosen_kernel(std::int64_t rows) const {
    const std::scoped_lock lock(last_choice_.mutex);
    if (last_choice_.rows != rows) {
      last_choice_.kernel = storage_.kernel(rows, options(), {});
      last_choice_.rows = rows;
    }
    return last_choice_.kernel;
  }

  cuda::Gemm gemm_of(const LinearCall& call) const {
    const auto tokens = static_cast<int>(call.x.shape[0]);
    const bool aligned =
        reinterpret_cast<std::uintptr_t>(call.x.data) % 16 == 0 &&
        (tokens == 1 || (call.x.strides[0] % 8 == 0 && call.x.strides[0] >= call.x.shape[1]));
    const auto* order = reinterpret_cast<const std::uint16_t*>(part(storage_.order_offset));
    return {{call.x.data, call.x.strides[0], tokens, static_cast<int>(format().in_features), aligned,
             cuda::InputOrder::at(order, storage_.format), static_cast<const float*>(call.norm_weight.data),
             call.norm_epsilon},
            part(0),
            storage_.layout,
            cuda::make_output(call, format().out_features, affine()),
            call.x.dtype};
  }

#ifdef HALFBYTE_HOPPER
  bool run_as_one(std::span<const LayerCall> calls) const override {
    const LinearCall& first = calls.front().call;
    const std::int64_t rows = first.x.shape[0];
    if (calls.size() > cuda::kMaxGroupedGemms || rows < 1 || rows > cuda::GemvMemory::kMaxTokens)
      return false;
    std::array<cuda::Gemm, cuda::kMaxGroupedGemms> gemms{};
    std::size_t count = 0;
    for (const auto& [packed, call] : calls) {
      const auto* layer = dynamic_cast<const CudaLinear*>(packed);
      if (layer == nullptr || layer->storage_.layout != storage_.layout || call.x.shape[0] != rows ||
          call.x.dtype != first.x.dtype || !layer->options().kernel.empty() ||
          layer->chosen_kernel(rows).family != Family::gemv) {
        return false;
      }
      gemms.at(count++) = layer->gemm_of(call);
    }
    cuda::launch_gemv({options().device, first.stream}, std::span(gemms).first(count),
                      {.family = Family::gemv, .blocks_per_sm = 1});
    return true;
  }
#endif

  void run_piece(const LinearCall& call, const KernelConfig& config) const {
    const cuda::Queue queue{options().device, call.stream};
    cuda::Gemm gemm = gemm_of(call);
    cuda::Input& input = gemm.input;
    const int tokens = input.tokens;
    std::shared_ptr<void> borrowed;
    if (config.family != Family::gemv && !input.plain()) {
      if (call.workspace.bytes < prepared_bytes(tokens))
        borrowed = runtime_.allocate_on(call.stream, prepared_bytes(tokens));
      void* prepared = borrowed ? borrowed.get() : call.workspace.data;
      cuda::prepare_input(queue, input, call.x.dtype, prepared_columns(), prepared);
      input = {prepared, prepared_columns(), tokens, prepared_columns(), true};
    }
    launch_gemm(queue, gemm, config);
  }

  void gather_rows_checked(const GatherCall& call) const override {
    cuda::gather_weight_rows(call, part(0), storage_.layout, format().dense_dtype);
  }

  void dequantize_checked(float* weight) const override {
    cuda::PackedImage image = cuda::blank_image(storage_.format);
    for_each_part(image, [&](const std::byte* device, void* host, std::size_t bytes) {
      runtime_.copy_now(host, device, bytes);
    });
    cuda::unpack_weights(storage_.format, image, exact_, weight);
  }

  Runtime& runtime_;
  Storage storage_;
  std::shared_ptr<void> memory_;
  cuda::ExactParameters exact_;

  mutable struct {
    std::mutex mutex;
    std::int64_t rows = 0;
    KernelConfig kernel;
  } last_choice_;
};

LinearPtr pack(const QuantizedMatrix& weight, std::span<const float> bias, const LinearOptions& options) {
  auto layer = std::make_shared<CudaLinear>(layouts::format_of(weight), options);
  cuda::ExactParameters exact;
  const cuda::PackedImage image =
      layouts::is_kernel_format(weight, cuda::kStepColumns, cuda::kTileColumns)
          ? cuda::pack_quantized(weight, bias, exact)
          : cuda::pack_quantized(layouts::to_kernel_format(weight, cuda::kStepColumns, cuda::kTileColumns),
                                 bias, exact);
  layer->upload(image, std::move(exact));
  return layer;
}

LinearPtr pack_dense(const TensorView& weight, std::span<const float> bias, DType dtype,
                     const LinearOptions& options) {
  auto layer = std::make_shared<CudaLinear>(
      WeightFormat{
          .out_features = weight.shape[0], .in_features = weight.shape[1], .bits = 16, .dense_dtype = dtype},
      options);
  layer->upload(cuda::pack_dense(weight, bias, dtype), {});
  return layer;
}

LinearPtr random(const WeightFormat& format, std::uint64_t seed, const LinearOptions& options) {
  if (format.bits > 16) fail("weight: expected at most 16 bits on a GPU, found ", format.bits);
  auto layer = std::make_shared<CudaLinear>(format, options);
  layer->randomize(seed);
  return layer;
}

LinearPlan plan(const WeightFormat& format, std::int64_t rows, const LinearOptions& options) {
  const Storage storage(format);
  return {storage.bytes, storage.layout.bits, kernel_name(storage.kernel(rows, options, options.kernel))};
}

}  // namespace

const LinearBackend& cuda_linear_backend() {
  static constexpr LinearBackend kBackend{pack, pack_dense, random, plan};
  return kBackend;
}

}  // namespace halfbyte::ops
