// SVDQuant and W8A8 layers on the CPU, and the choice of their kernel.
#include "core/check.h"
#include "ops/gemm/cpu/w4a4_w8a8/weights.h"
#include "ops/gemm/scaled_backends.h"
#include "ops/kernel_choice.h"

namespace halfbyte::ops {
namespace {

/// One for each of `cpu::available_isas`.
std::vector<std::string> kernel_names(const ScaledFormat& format) {
  const char* route = format.weights == CodeType::int8 ? "_w8a8" : "_int8";
  if (format.route == Activations::floating) route = "_float";
  if (format.route == Activations::fp8) route = "_fp8";
  if (format.route == Activations::int4) route = "_int4";
  std::vector<std::string> names;
  for (const cpu::Isa isa : cpu::available_isas()) names.push_back(concat(name_of(isa), route));
  return names;
}

class CpuScaled final : public ScaledLayer {
 public:
  CpuScaled(cpu::ScaledPanels panels, const LinearOptions& options)
      : ScaledLayer(panels.format, options), panels_(std::move(panels)), names_(kernel_names(format())) {
    kernel_index(names_, options.kernel);
  }

  ActivationQuantizer quantizer() const override { return panels_.quantizer(); }
  LowRank low_rank() const override { return panels_.low_rank.unpack(format()); }

  SvdqWeights weights() const override {
    SvdqWeights plain = panels_.residual->unpack();
    plain.low_rank = low_rank();
    return plain;
  }

  std::size_t workspace_bytes(std::int64_t /*rows*/, const Epilogue& /*epilogue*/) const override {
    return 0;
  }
  std::string kernel(std::int64_t /*rows*/) const override {
    return names_[kernel_index(names_, options().kernel)];
  }
  std::vector<std::string> kernels(std::int64_t /*rows*/) const override { return names_; }
  std::size_t bytes() const override { return panels_.residual->bytes() + panels_.low_rank.bytes(); }

 private:
  void run_checked(const ScaledCall& call, const std::string& kernel) const override {
    const cpu::Isa isa = cpu::available_isas()[kernel_index(names_, kernel)];
    HALFBYTE_ON_ISA(isa, scaled_linear(panels_, call));
  }

  ScaledPtr with_low_rank_checked(const LowRank& low_rank) const override {
    ScaledFormat changed = format();
    changed.rank = low_rank.rank;
    return std::make_shared<CpuScaled>(cpu::ScaledPanels{changed, panels_.residual, {low_rank, changed}},
                                       options());
  }

  cpu::ScaledPanels panels_;
  std::vector<std::string> names_;
};

ScaledPtr pack(const SvdqWeights& weights, const ScaledFormat& format, const LinearOptions& options) {
  return std::make_shared<CpuScaled>(
      cpu::ScaledPanels{
          format, std::make_shared<cpu::ResidualPanels>(weights, format), {weights.low_rank, format}},
      options);
}

LinearPlan plan(const ScaledFormat& format, std::int64_t /*rows*/, const LinearOptions& options) {
  const std::vector<std::string> names = kernel_names(format);
  return {cpu::ResidualPanels(format).bytes(), bits_of(format.weights),
          names[kernel_index(names, options.kernel)]};
}

}  // namespace

const ScaledBackend& cpu_scaled_backend() {
  static constexpr ScaledBackend kBackend{pack, plan};
  return kBackend;
}

}  // namespace halfbyte::ops
