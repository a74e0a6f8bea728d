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
  WeightOnlyLinear(std::vector<PackedWeights> matrices, const LinearFormat& format,
                   const LinearOptions& options)
      : Linear(format, options), matrices_(std::move(matrices)) {}

  std::size_t workspace_bytes(std::int64_t /*rows*/, const GemmCall& /*like*/) const override { return 0; }

  std::size_t bytes() const override {
    std::size_t bytes = 0;
    for (const PackedWeights& matrix : matrices_) bytes += matrix.layout.bytes();
    return bytes;
  }

  /// A stack shares the memory of its matrices.
  std::shared_ptr<Linear> blank_stack(int matrices) const override {
    return std::make_shared<WeightOnlyLinear>(std::vector(matrices, matrices_[0]), stacked_format(matrices),
                                              options());
  }

  void copy_matrix(int index, const Linear& layer, int source) override {
    matrices_[index] = dynamic_cast<const WeightOnlyLinear&>(layer).matrices_[source];
  }

 private:
  std::vector<ops::Candidate> candidates(const ops::CallShape& /*shape*/) const override {
    return candidates_for(format(), options().activations);
  }

  void run_checked(const GemmCall& call, int kernel) const override {
    const bool int8 = compute_of(kernel) == Compute::int8;
    HALFBYTE_ON_ISA(isa_of(kernel), weight_only_gemm(matrices_, call, int8));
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
  return std::make_shared<WeightOnlyLinear>(pack_panels(matrices, format, options), format, options);
}

/// A format does not say whether its scales fit 16 bits; those of checkpoints nearly always do.
ops::LinearPlan plan_weight_only(const LinearFormat& format, std::int64_t /*rows*/,
                                 const LinearOptions& options) {
  const PanelLayout layout(format, DType::float16);
  return {layout.bytes(), layout.format.bits(),
          std::string(choose_kernel(candidates_for(format, options.activations), options.kernel).name)};
}

}  // namespace halfbyte::cpu
