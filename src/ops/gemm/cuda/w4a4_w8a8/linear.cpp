// SVDQuant and W8A8 layers on a GPU: their memory.
#include <algorithm>

#include "ops/act_quant/cuda/launch.h"
#include "ops/gemm/cuda/w4a4_w8a8/launch.h"
#include "ops/gemm/cuda/w4a4_w8a8/pack.h"
#include "ops/gemm/scaled_backends.h"

namespace halfbyte::ops {
namespace {

using namespace cuda::act_quant;

template <class Element>
class DeviceArray {
 public:
  DeviceArray(const std::vector<Element>& values, Device device)
      : runtime_(Runtime::of(device)), size_(values.size()) {
    if (values.empty()) return;
    memory_ = runtime_.allocate(bytes());
    runtime_.copy_now(memory_.get(), values.data(), bytes());
  }

  const Element* data() const { return static_cast<const Element*>(memory_.get()); }
  std::size_t bytes() const { return size_ * sizeof(Element); }

  std::vector<Element> read() const {
    std::vector<Element> values(size_);
    if (size_ > 0) runtime_.copy_now(values.data(), data(), bytes());
    return values;
  }

 private:
  Runtime& runtime_;
  std::size_t size_;
  std::shared_ptr<void> memory_;
};

/// Everything but the low-rank branch.
struct Residual {
  DeviceArray<std::uint8_t> codes;
  DeviceArray<std::uint16_t> scales;
  DeviceArray<float> factors;
  DeviceArray<cuda::ChannelAffine> affine;
  DeviceArray<std::int32_t> zero_terms;
  DeviceArray<float> smooth;

  // What reading back needs beside those: the small vectors, and the scales if float16 does not hold them.
  std::vector<int> exponents;
  SvdqWeights rest;

  Residual(const SvdqWeights& weights, const PackedResidual& packed, Device device)
      : codes(packed.codes, device),
        scales(packed.scales, device),
        factors(packed.factors, device),
        affine(packed.affine, device),
        zero_terms(packed.zero_terms, device),
        smooth(weights.smooth, device),
        exponents(packed.exponents),
        rest{{weights.residual.out_features, weights.residual.in_features, weights.residual.bits,
              weights.residual.group_size},
             weights.e2m1,
             weights.channel_scales,
             weights.smooth,
             weights.bias,
             weights.shifted,
             {},
             weights.dtype} {
    rest.residual.int8_inputs = weights.residual.int8_inputs;
    if (packed.scales.empty() || !packed.exact_scales) rest.residual.scales = weights.residual.scales;
  }

  std::size_t bytes() const {
    return codes.bytes() + scales.bytes() + factors.bytes() + affine.bytes() + zero_terms.bytes() +
           smooth.bytes();
  }
};

class CudaScaledLayer final : public ScaledLayer {
 public:
  CudaScaledLayer(const ScaledFormat& format, const LinearOptions& options,
                  std::shared_ptr<const Residual> residual, const PackedLowRank& low_rank)
      : ScaledLayer(format, options),
        residual_(std::move(residual)),
        down_(low_rank.down, options.device),
        up_(low_rank.up, options.device),
        view_{format,
              options.device,
              residual_->codes.data(),
              residual_->scales.data(),
              residual_->factors.data(),
              residual_->affine.data(),
              residual_->zero_terms.data(),
              up_.data(),
              make_quantizer()} {
    choose(1, options.kernel);
  }

  ActivationQuantizer quantizer() const override { return view_.quantizer; }

  SvdqWeights weights() const override {
    SvdqWeights weights = residual_->rest;
    unpack_residual({residual_->codes.read(), residual_->scales.read(), residual_->exponents}, format(),
                    weights.residual);
    weights.low_rank = low_rank();
    return weights;
  }

  LowRank low_rank() const override { return unpack_low_rank({down_.read(), up_.read()}, format()); }

  std::size_t workspace_bytes(std::int64_t rows, const Epilogue& epilogue) const override {
    return call_workspace_bytes(view_, rows, epilogue);
  }

  std::string kernel(std::int64_t rows) const override { return kernel_name(choose(rows, options().kernel)); }

  std::vector<std::string> kernels(std::int64_t rows) const override {
    std::vector<std::string> names;
    std::ranges::transform(scaled_kernels(format(), rows, gpu_info(options().device)),
                           std::back_inserter(names),
                           [](ScaledKernel kernel) { return kernel_name(kernel); });
    return names;
  }

  std::size_t bytes() const override { return residual_->bytes() + down_.bytes() + up_.bytes(); }

 private:
  ScaledKernel choose(std::int64_t rows, const std::string& name) const {
    return choose_scaled_kernel(format(), rows, gpu_info(options().device), name);
  }

  ActivationQuantizer make_quantizer() const {
    const Device device = options().device;
    ActivationQuantizer quantizer = layer_quantizer(format(), residual_->rest.residual.int8_inputs);
    if (residual_->smooth.data() != nullptr) {
      quantizer.smooth = {residual_->smooth.data(), DType::float32, {format().in_features}, device};
    }
    if (format().rank > 0) {
      quantizer.down = TensorView(down_.data(), format().dtype,
                                  {format().rank, WeightLayout::of(format()).columns}, device)
                           .slice(1, 0, format().in_features);
    }
    return quantizer;
  }

  void run_checked(const ScaledCall& call, const std::string& kernel) const override {
    launch_call(view_, call, choose(call.rows(), kernel));
  }

  ScaledPtr with_low_rank_checked(const LowRank& low_rank) const override {
    ScaledFormat changed = format();
    changed.rank = low_rank.rank;
    return std::make_shared<CudaScaledLayer>(changed, options(), residual_, pack_low_rank(low_rank, changed));
  }

  std::shared_ptr<const Residual> residual_;
  DeviceArray<std::uint16_t> down_;
  DeviceArray<std::uint16_t> up_;
  CudaScaledWeights view_;
};

ScaledPtr pack(const SvdqWeights& weights, const ScaledFormat& format, const LinearOptions& options) {
  return std::make_shared<CudaScaledLayer>(
      format, options, std::make_shared<Residual>(weights, pack_residual(weights, format), options.device),
      pack_low_rank(weights.low_rank, format));
}

LinearPlan plan(const ScaledFormat& format, std::int64_t rows, const LinearOptions& options) {
  const WeightLayout layout = WeightLayout::of(format);
  return {static_cast<std::size_t>(layout.rows) * layout.row_bytes() +
              layout.channels() * sizeof(cuda::ChannelAffine),
          8, kernel_name(choose_scaled_kernel(format, rows, gpu_info(options.device), options.kernel))};
}

}  // namespace

const ScaledBackend& cuda_scaled_backend() {
  static constexpr ScaledBackend kBackend{pack, plan};
  return kBackend;
}

}  // namespace halfbyte::ops
