// SVDQuant and W8A8 layers on the CPU.
#include "ops/gemm/backends.h"
#include "ops/gemm/cpu/candidates.h"
#include "ops/gemm/cpu/w4a4_w8a8/weights.h"

namespace halfbyte::cpu {
namespace {

std::vector<ops::Candidate> candidates_for(const LinearFormat& format) {
  Compute compute = format.int8_inputs ? Compute::w8a8 : Compute::int8;
  if (format.compute == Activations::floating) compute = Compute::floating;
  if (format.compute == Activations::fp8) compute = Compute::fp8;
  if (format.compute == Activations::int4) compute = Compute::int4;
  std::vector<ops::Candidate> candidates;
  add_candidates(compute, candidates);
  return candidates;
}

class CpuSvdq final : public ops::SvdqLayer {
 public:
  CpuSvdq(SvdqPanels panels, const LinearOptions& options)
      : SvdqLayer(panels.format, options), panels_(std::move(panels)) {}

  ActivationQuantizer quantizer() const override { return panels_.quantizer(); }
  LowRank low_rank() const override { return panels_.low_rank.unpack(format()); }

  SvdqWeights weights() const override {
    SvdqWeights plain = panels_.residual->unpack();
    plain.low_rank = low_rank();
    return plain;
  }

  ops::SvdqPtr with_low_rank(const LowRank& low_rank) const override {
    LinearFormat changed = format();
    changed.rank = low_rank.rank;
    return std::make_shared<CpuSvdq>(SvdqPanels{changed, panels_.residual, {low_rank, changed}}, options());
  }

  std::size_t workspace_bytes(std::int64_t /*rows*/, const GemmCall& /*like*/) const override { return 0; }
  std::size_t bytes() const override { return panels_.residual->bytes() + panels_.low_rank.bytes(); }

 private:
  std::vector<ops::Candidate> candidates(const ops::CallShape& /*shape*/) const override {
    return candidates_for(format());
  }

  void run_checked(const GemmCall& call, int kernel) const override {
    HALFBYTE_ON_ISA(isa_of(kernel), svdq_gemm(panels_, call));
  }

  SvdqPanels panels_;
};

}  // namespace

ops::SvdqPtr pack_svdq(const SvdqWeights& weights, const LinearFormat& format, const LinearOptions& options) {
  return std::make_shared<CpuSvdq>(
      SvdqPanels{
          format, std::make_shared<ResidualPanels>(weights, format, options), {weights.low_rank, format}},
      options);
}

ops::LinearPlan plan_w8a8(const LinearFormat& format, std::int64_t /*rows*/, const LinearOptions& options) {
  return {ResidualPanels(format).bytes(), format.bits(),
          std::string(choose_kernel(candidates_for(format), options.kernel).name)};
}

}  // namespace halfbyte::cpu
