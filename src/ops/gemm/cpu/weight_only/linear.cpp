// Weight-only layers on the CPU.
#include "ops/gemm/backends.h"
#include "ops/gemm/cpu/candidates.h"
#include "ops/gemm/cpu/weight_only/gemm.h"

namespace halfbyte::cpu {
namespace {

/// Dense and E4M3 weights always take float activations.
std::vector<ops::Candidate> candidates_for(const WeightFormat& format, Activations activations) {
  std::vector<ops::Candidate> candidates;
  const bool integers = !format.dense() && format.element != Element::e4m3;
  if (integers && activations != Activations::floating) add_candidates(Compute::int8, candidates);
  if (!integers || activations != Activations::int8) add_candidates(Compute::floating, candidates);
  return candidates;
}

class WeightOnlyLinear final : public ops::Linear {
 public:
  WeightOnlyLinear(std::span<const ops::HostMatrix> matrices, const LinearFormat& format,
                   const LinearOptions& options)
      : Linear(format, options), matrices_(pack_panels(matrices, format, options)) {}

  std::size_t workspace_bytes(std::int64_t /*rows*/, const GemmCall& /*like*/) const override { return 0; }
  std::size_t bytes() const override { return matrices_.size() * matrices_[0].layout.bytes(); }

 private:
  std::vector<ops::Candidate> candidates(const ops::CallShape& /*shape*/) const override {
    return candidates_for(format(), options().activations);
  }

  void run_checked(const GemmCall& call, int kernel) const override {
    const bool int8 = compute_of(kernel) == Compute::int8;
    if (!call.row_starts) return HALFBYTE_ON_ISA(isa_of(kernel), weight_only_gemm(matrices_[0], call, int8));
    const auto* starts = static_cast<const std::int32_t*>(call.row_starts.data);
    for (std::size_t i = 0; i < matrices_.size(); ++i) {
      if (starts[i] == starts[i + 1]) continue;
      const GemmCall part = call.slice(starts[i], starts[i + 1] - starts[i]);
      HALFBYTE_ON_ISA(isa_of(kernel), weight_only_gemm(matrices_[i], part, int8));
    }
  }

  void gather_rows_checked(const GatherCall& call) const override { cpu::gather_rows(matrices_[0], call); }

  void dequantize_checked(float* weight) const override {
    for (const PackedWeights& matrix : matrices_) {
      cpu::dequantize(matrix, weight);
      weight += format().out_features * format().in_features;
    }
  }

  std::vector<PackedWeights> matrices_;
};

}  // namespace

ops::LinearPtr pack_weight_only(std::span<const ops::HostMatrix> matrices, const LinearFormat& format,
                                const LinearOptions& options) {
  return std::make_shared<WeightOnlyLinear>(matrices, format, options);
}

/// A format does not say whether its scales fit 16 bits; those of checkpoints nearly always do.
ops::LinearPlan plan_weight_only(const LinearFormat& format, std::int64_t /*rows*/,
                                 const LinearOptions& options) {
  const PanelLayout layout(format, DType::float16);
  return {layout.bytes(), layout.format.bits(),
          std::string(choose_kernel(candidates_for(format, options.activations), options.kernel).name)};
}

}  // namespace halfbyte::cpu
