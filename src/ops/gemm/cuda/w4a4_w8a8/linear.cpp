// SVDQuant and W8A8 layers on a GPU: their memory.
#include "ops/act_quant/cuda/launch.h"
#include "ops/gemm/backends.h"
#include "ops/gemm/cuda/w4a4_w8a8/launch.h"
#include "ops/gemm/cuda/w4a4_w8a8/pack.h"

namespace halfbyte::cuda {
namespace {

using namespace act_quant;
using namespace ops;

template <class Element>
class DeviceArray {
 public:
  DeviceArray(const std::vector<Element>& values, const LinearOptions& options)
      : runtime_(Runtime::of(options.device)), size_(values.size()) {
    if (values.empty()) return;
    memory_ = allocate_weights(bytes(), options);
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
  DeviceArray<ChannelAffine> affine;
  DeviceArray<std::int32_t> zero_terms;
  DeviceArray<float> smooth;

  // What reading back needs beside those: the small vectors, and the scales if float16 does not hold them.
  std::vector<int> exponents;
  SvdqWeights rest;

  Residual(const SvdqWeights& weights, const PackedResidual& packed, const LinearOptions& options)
      : codes(packed.codes, options),
        scales(packed.scales, options),
        factors(packed.factors, options),
        affine(packed.affine, options),
        zero_terms(packed.zero_terms, options),
        smooth(weights.smooth, options),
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

class CudaSvdq final : public SvdqLayer {
 public:
  CudaSvdq(const LinearFormat& format, const LinearOptions& options, std::shared_ptr<const Residual> residual,
           const PackedLowRank& low_rank)
      : SvdqLayer(format, options),
        residual_(std::move(residual)),
        down_(low_rank.down, options),
        up_(low_rank.up, options),
        view_{format,
              options.device,
              residual_->codes.data(),
              residual_->scales.data(),
              residual_->factors.data(),
              residual_->affine.data(),
              residual_->zero_terms.data(),
              up_.data(),
              make_quantizer()} {}

  ActivationQuantizer quantizer() const override { return view_.quantizer; }

  SvdqWeights weights() const override {
    SvdqWeights weights = residual_->rest;
    unpack_residual({residual_->codes.read(), residual_->scales.read(), residual_->exponents}, format(),
                    weights.residual);
    weights.low_rank = low_rank();
    return weights;
  }

  LowRank low_rank() const override { return unpack_low_rank({down_.read(), up_.read()}, format()); }

  std::size_t workspace_bytes(std::int64_t rows, const GemmCall& like) const override {
    return call_workspace_bytes(view_, rows, like);
  }

  SvdqPtr with_low_rank(const LowRank& low_rank) const override {
    LinearFormat changed = format();
    changed.rank = low_rank.rank;
    return std::make_shared<CudaSvdq>(changed, options(), residual_, pack_low_rank(low_rank, changed));
  }

  std::size_t bytes() const override { return residual_->bytes() + down_.bytes() + up_.bytes(); }

 private:
  std::vector<Candidate> candidates(const CallShape& shape) const override {
    return svdq_kernels(format(), shape, gpu_info(options().device));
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

  void run_checked(const GemmCall& call, int kernel) const override {
    launch_call(view_, call, static_cast<SvdqKernel>(kernel));
  }

  std::shared_ptr<const Residual> residual_;
  DeviceArray<std::uint16_t> down_;
  DeviceArray<std::uint16_t> up_;
  CudaSvdqWeights view_;
};

}  // namespace

SvdqPtr pack_svdq(const SvdqWeights& weights, const LinearFormat& format, const LinearOptions& options) {
  return std::make_shared<CudaSvdq>(
      format, options, std::make_shared<Residual>(weights, pack_residual(weights, format), options),
      pack_low_rank(weights.low_rank, format));
}

LinearPlan plan_w8a8(const LinearFormat& format, std::int64_t rows, const LinearOptions& options) {
  const WeightLayout layout = WeightLayout::of(format);
  return {
      static_cast<std::size_t>(layout.rows) * layout.row_bytes() + layout.channels() * sizeof(ChannelAffine),
      8,
      std::string(
          choose_kernel(svdq_kernels(format, {rows}, gpu_info(options.device)), options.kernel).name)};
}

}  // namespace halfbyte::cuda
