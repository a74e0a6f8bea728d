// Turns named weights into a decoder's layers: checks, rounds, joins and packs one group at a time.
#include "models/decoder_weights.h"

#include <algorithm>

#include "core/check.h"
#include "core/floats.h"
#include "models/plan.h"
#include "models/weight_checks.h"
#include "ops/gemm/packing.h"
#include "quantize/float_matrix.h"
#include "quantize/rounding.h"
#include "weights/join.h"
#include "weights/matrix.h"
#include "weights/slice.h"

namespace halfbyte::models {
namespace {

struct Part {
  Weight matrix;
  WeightFormat format;
  std::vector<float> bias;
  layouts::CodeReader codes;
};

/// The upper rows, or with `index` 1 the lower.
Part half_of(const Part& part, int index) {
  Part half{.format = part.format};
  const std::int64_t rows = half.format.out_features /= 2;
  if (const auto* dense = std::get_if<DenseWeight>(&part.matrix)) {
    DenseWeight own = *dense;
    own.tensor = own.tensor.slice(0, index * rows, rows);
    half.matrix = own;
  } else {
    half.matrix = layouts::slice_outputs(std::get<QuantizedMatrix>(part.matrix), index * rows, rows);
    if (part.codes) half.codes = layouts::sliced_codes(part.codes, index * rows);
  }
  if (!part.bias.empty())
    half.bias.assign(part.bias.begin() + index * rows, part.bias.begin() + (index + 1) * rows);
  return half;
}

/// A run of rows at a time, as all of an embedding in float32 can take gigabytes.
Part densified(const Part& part, DType dtype) {
  constexpr std::int64_t kRunRows = 4096;
  const auto* codes = std::get_if<QuantizedMatrix>(&part.matrix);
  if (codes == nullptr) return part;
  const std::int64_t columns = codes->in_features;
  const auto memory = std::make_shared<std::vector<std::uint16_t>>(codes->out_features * columns);
  for (std::int64_t first = 0; first < codes->out_features; first += kRunRows) {
    const quantize::FloatMatrix run = quantize::dequantize(
        layouts::read_outputs(*codes, part.codes, {first, std::min(kRunRows, codes->out_features - first)}));
    for (std::int64_t row = 0; row < run.rows(); ++row)
      std::ranges::transform(run[row], memory->data() + (first + row) * columns,
                             [&](float value) { return to_16_bits(value, dtype); });
  }
  return {DenseWeight{{memory->data(), dtype, {codes->out_features, columns}}, memory}};
}

/// Leaves the parts without codes.
layouts::CodeReader join_codes(const ProjectionGroup& group, std::vector<Part>& parts) {
  layouts::CodeReader joined;
  std::int64_t rows = 0;
  for (Part& part : parts) {
    if (!part.codes) part.codes = layouts::take_codes(std::get<QuantizedMatrix>(part.matrix));
    joined = !joined             ? std::move(part.codes)
             : group.interleaved ? layouts::interleaved_codes(std::move(joined), std::move(part.codes))
                                 : layouts::stacked_codes(std::move(joined), rows, std::move(part.codes));
    rows += part.format.out_features;
  }
  return joined;
}

/// Nothing if the parts must stay apart. Otherwise they are used up.
std::optional<Part> join(const ProjectionGroup& group, std::vector<Part>& parts) {
  std::vector<WeightFormat> formats;
  std::vector<const QuantizedMatrix*> matrices;
  std::vector<TensorView> dense;
  std::vector<TensorView> biases;
  for (const Part& part : parts) {
    formats.push_back(part.format);
    matrices.push_back(std::get_if<QuantizedMatrix>(&part.matrix));
    if (const auto* weight = std::get_if<DenseWeight>(&part.matrix)) dense.push_back(weight->tensor);
    if (!part.bias.empty()) biases.push_back({part.bias.data(), DType::float32, {std::ssize(part.bias), 1}});
  }
  const std::optional<WeightFormat> format = joined_format(formats);
  if (!format) return std::nullopt;

  Part joined{.format = *format};
  if (format->dense()) {
    joined.matrix = layouts::join_dense(dense, group.interleaved);
  } else {
    const auto fits = [&](const QuantizedMatrix* other) { return layouts::can_join(*matrices[0], *other); };
    if (!std::ranges::all_of(matrices, fits)) return std::nullopt;
    joined.codes = join_codes(group, parts);
    joined.matrix = group.interleaved ? layouts::interleave_rows(*matrices[0], *matrices[1])
                                      : layouts::stack_rows(matrices);
  }
  if (!biases.empty()) joined.bias = to_floats(layouts::join_dense(biases, group.interleaved).tensor);
  return joined;
}

class NamedLayers final : public LayerSource {
 public:
  NamedLayers(const ModelOptions& options, const StoredReader& reader) : options_(options), reader_(reader) {}

  std::vector<ops::LinearPtr> linears(const ProjectionGroup& group) override {
    std::vector<ops::LinearPtr> layers;
    std::vector<Part> parts;
    for (const Projection& projection : group.parts) {
      Part& part = parts.emplace_back(read_part(projection));
      if (has_dense_copy(group, part.format, options_)) {
        layers.push_back(pack(densified(part, activation_dtype(options_))));
        if (!group.tied) return layers;
      }
      round_or_check(group, projection, part);
    }
    if (group.interleaved && parts.size() == 1) parts = {half_of(parts[0], 0), half_of(parts[0], 1)};
    if (std::optional<Part> joined = parts.size() > 1 ? join(group, parts) : std::nullopt) {
      parts.clear();
      parts.push_back(std::move(*joined));
    }
    layers.reserve(layers.size() + parts.size());
    for (Part& part : parts) layers.push_back(pack(std::move(part)));
    return layers;
  }

  ops::PackedExpert expert(const ExpertsStep& step, int number) override {
    const auto read = [&](const ProjectionGroup& group, std::size_t index) {
      Part part = read_part(group.parts[index]);
      round_or_check(group, group.parts[index], part);
      if (part.codes) layouts::read_codes(std::get<QuantizedMatrix>(part.matrix), part.codes);
      return LinearWeights{std::move(part.matrix), std::move(part.bias)};
    };
    const auto [gate_up, down] = step.expert(number);
    return ops::pack_expert({read(gate_up, 0), read(gate_up, 1), read(down, 0)}, activation_dtype(options_),
                            linear_options(options_));
  }

  std::vector<float> vector(const std::string& name, std::initializer_list<std::int64_t> shape) override {
    return checked_floats(name, required_weight(reader_, name).weight, shape);
  }

 private:
  Part read_part(const Projection& projection) const {
    const std::string name = projection.name + ".weight";
    StoredWeight stored = required_weight(reader_, name);
    Part part{.matrix = std::move(stored.weight), .codes = std::move(stored.codes)};
    if (part.codes) {
      const auto& matrix = std::get<QuantizedMatrix>(part.matrix);
      blame<CheckpointError>(name + ": ", [&] { layouts::validate_tables(matrix); });
      part.format = layouts::format_of(matrix);
    } else {
      part.format = checked_format(name, part.matrix);
    }
    check_format(projection, part.format);
    part.bias = read_bias(projection);
    return part;
  }

  void round_or_check(const ProjectionGroup& group, const Projection& projection, Part& part) const {
    if (const int bits = rounded_bits(group, part.format, options_)) {
      part.matrix = blame<CheckpointError>(projection.name + '.', [&] {
        return quantize::round_to_nearest(std::get<DenseWeight>(part.matrix).tensor, bits);
      });
      part.format = layouts::format_of(std::get<QuantizedMatrix>(part.matrix));
    } else if (part.format.dense() && group.role != ProjectionGroup::Role::embedding) {
      // An embedding may have unused rows.
      check_finite(projection.name + ".weight", std::get<DenseWeight>(part.matrix).tensor);
    }
  }

  std::vector<float> read_bias(const Projection& projection) const {
    const std::string name = projection.name + ".bias";
    if (projection.has_bias)
      return checked_vector(name, required_weight(reader_, name).weight, projection.out_features);

    // Older GPTQ writers give every layer a bias of zeros.
    if (const std::optional<StoredWeight> stray = reader_(name)) {
      const std::vector<float> values = checked_vector(name, stray->weight, projection.out_features);
      if (std::ranges::count(values, 0.0F) != std::ssize(values)) {
        fail<CheckpointError>(name, ": the config gives this layer no bias, but the checkpoint has one");
      }
    }
    return {};
  }

  ops::LinearPtr pack(Part part) const {
    if (const auto* dense = std::get_if<DenseWeight>(&part.matrix)) {
      return ops::pack_dense_linear(dense->tensor, part.bias, activation_dtype(options_),
                                    linear_options(options_));
    }
    return ops::pack_linear(std::get<QuantizedMatrix>(std::move(part.matrix)), part.codes, part.bias,
                            linear_options(options_));
  }

  const ModelOptions& options_;
  const StoredReader& reader_;
};

}  // namespace

std::shared_ptr<const Network> load_decoder(const DecoderConfig& config, const ModelOptions& options,
                                            const WeightReader& weights, const DecoderPart* part) {
  if (!weights) fail("weights: expected a function, found none");
  return load_stored_decoder(
      config, options,
      [&](const std::string& name) -> std::optional<StoredWeight> {
        if (std::optional<Weight> weight = weights(name)) return StoredWeight{std::move(*weight)};
        return std::nullopt;
      },
      part);
}

std::shared_ptr<const Network> load_stored_decoder(const DecoderConfig& config, const ModelOptions& options,
                                                   const StoredReader& weights, const DecoderPart* part) {
  NamedLayers source(options, weights);
  return make_decoder(config, options, source, part);
}

}  // namespace halfbyte::models
