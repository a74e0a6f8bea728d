// Linear layers on the CPU, and the choice of their kernel.
#include <algorithm>

#include "core/check.h"
#include "ops/gemm/backends.h"
#include "ops/gemm/cpu/weight_only/gemm.h"
#include "ops/kernel_choice.h"
#include "weights/matrix.h"
#include "weights/random_matrix.h"

namespace halfbyte::ops {
namespace {

struct Choice {
  std::string name;
  cpu::Isa isa;
  bool int8;
};

/// What a layer may run on this processor, fastest first. Dense weights always take float activations.
std::vector<Choice> choices_for(const WeightFormat& format, Activations activations) {
  std::vector<Choice> choices;
  const auto add = [&](bool int8) {
    for (const cpu::Isa isa : cpu::available_isas())
      choices.push_back({concat(name_of(isa), int8 ? "_int8" : "_float"), isa, int8});
  };
  if (!format.dense() && activations != Activations::floating) add(true);
  if (format.dense() || activations != Activations::int8) add(false);
  return choices;
}

const Choice& choose(const std::vector<Choice>& choices, const std::string& name) {
  return choices[kernel_index(choices, name, &Choice::name)];
}

class CpuLinear final : public PackedLinear {
 public:
  CpuLinear(const WeightFormat& format, cpu::PackedWeights weights, const LinearOptions& options)
      : PackedLinear(format, options),
        weights_(std::move(weights)),
        choices_(choices_for(format, options.activations)) {
    choose(choices_, options.kernel);
  }

  std::size_t workspace_bytes(std::int64_t /*rows*/, bool /*normed*/) const override { return 0; }
  std::string kernel(std::int64_t /*rows*/) const override { return choose(choices_, options().kernel).name; }
  std::size_t bytes() const override { return weights_.layout.bytes(); }

  std::vector<std::string> kernels(std::int64_t /*rows*/) const override {
    std::vector<std::string> names(choices_.size());
    std::ranges::transform(choices_, names.begin(), &Choice::name);
    return names;
  }

 private:
  void run_checked(const LinearCall& call, const std::string& kernel) const override {
    const Choice& choice = choose(choices_, kernel);
    HALFBYTE_ON_ISA(choice.isa, linear(weights_, call, choice.int8));
  }

  void gather_rows_checked(const GatherCall& call) const override { cpu::gather_rows(weights_, call); }
  void dequantize_checked(float* weight) const override { cpu::dequantize(weights_, weight); }

  cpu::PackedWeights weights_;
  std::vector<Choice> choices_;
};

LinearPtr pack(const QuantizedMatrix& weight, std::span<const float> bias, const LinearOptions& options) {
  return std::make_shared<CpuLinear>(layouts::format_of(weight), cpu::pack(weight, bias), options);
}

LinearPtr pack_dense(const TensorView& weight, std::span<const float> bias, DType /*gpu_dtype*/,
                     const LinearOptions& options) {
  cpu::PackedWeights packed = cpu::pack(weight, bias);
  const WeightFormat format = packed.layout.format;
  return std::make_shared<CpuLinear>(format, std::move(packed), options);
}

LinearPtr random(const WeightFormat& format, std::uint64_t seed, const LinearOptions& options) {
  if (!format.dense()) return pack(reference::random_matrix(format, seed), {}, options);
  const std::vector<std::byte> memory = reference::random_dense_matrix(format, seed);
  const TensorView weight(memory.data(), format.dense_dtype, {format.out_features, format.in_features});
  return pack_dense(weight, {}, format.dense_dtype, options);
}

/// A format does not say whether its scales fit 16 bits; those of checkpoints nearly always do.
LinearPlan plan(const WeightFormat& format, std::int64_t /*rows*/, const LinearOptions& options) {
  const cpu::PanelLayout layout(format, DType::float16);
  return {layout.bytes(), layout.format.bits,
          choose(choices_for(format, options.activations), options.kernel).name};
}

}  // namespace

const LinearBackend& cpu_linear_backend() {
  static constexpr LinearBackend kBackend{pack, pack_dense, random, plan};
  return kBackend;
}

}  // namespace halfbyte::ops
