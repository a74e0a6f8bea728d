// Turns named weights into a decoder's layers: checks, rounds, joins and packs one group at a time.
#include <algorithm>
#include <cstring>

#include "core/check.h"
#include "core/floats.h"
#include "layouts/join.h"
#include "layouts/matrix.h"
#include "models/decoder.h"
#include "models/decoder_plan.h"
#include "quantize/rounding.h"

namespace halfbyte::models {
namespace {

struct Part {
  Weight matrix;
  WeightFormat format;
  std::vector<float> bias;
};

/// What is wrong with a weight is the checkpoint's fault, and not the caller's.
template <class Work>
auto blame_checkpoint(const std::string& prefix, const Work& work) {
  try {
    return work();
  } catch (const ArgumentError& error) {
    fail<CheckpointError>(prefix, error.what());
  }
}

void check_dense(const std::string& name, const TensorView& tensor,
                 std::initializer_list<std::int64_t> shape) {
  blame_checkpoint("", [&] {
    check_shape(name, tensor, shape);
    check_dtype(name, tensor, {DType::float32, DType::float16, DType::bfloat16});
    check_device(name, tensor, Device::cpu());
    check_contiguous(name, tensor);
  });
}

WeightFormat checked_format(const std::string& name, const Weight& weight) {
  if (const auto* matrix = std::get_if<QuantizedMatrix>(&weight)) {
    blame_checkpoint(name + ": ", [&] { layouts::validate(*matrix); });
    return layouts::format_of(*matrix);
  }
  const TensorView& tensor = std::get<DenseWeight>(weight).tensor;
  check_dense(name, tensor, {kAnySize, kAnySize});
  return {.out_features = tensor.shape[0],
          .in_features = tensor.shape[1],
          .bits = 8 * size_of(tensor.dtype),
          .dense_dtype = tensor.dtype};
}

template <class Bits>
bool any_has_all(const TensorView& tensor, Bits mask) {
  const auto* values = static_cast<const Bits*>(tensor.data);
  const std::int64_t count = tensor.elements();
  Bits found = 0;
  for (std::int64_t i = 0; i < count; ++i) found |= (values[i] & mask) == mask;
  return found != 0;
}

/// Looks only at the exponents, which takes a fraction of the time that reading the file does.
void check_finite(const std::string& name, const TensorView& tensor) {
  if (tensor.dtype == DType::float32
          ? any_has_all<std::uint32_t>(tensor, 0x7F800000)
          : any_has_all<std::uint16_t>(tensor, tensor.dtype == DType::float16 ? 0x7C00 : 0x7F80)) {
    fail<CheckpointError>(name, ": expected finite values, found an infinity or a NaN");
  }
}

std::vector<float> checked_vector(const std::string& name, const Weight& weight, std::int64_t size) {
  const auto* dense = std::get_if<DenseWeight>(&weight);
  if (dense == nullptr) fail<CheckpointError>(name, ": expected a float vector, found a quantized matrix");
  check_dense(name, dense->tensor, {size});
  check_finite(name, dense->tensor);
  return to_floats(dense->tensor);
}

/// Copies the rows of each part, as `rows_of` finds them, to their places in the joined layer.
template <class Rows>
void join_rows(const ProjectionGroup& group, std::size_t row_bytes, const Rows& rows_of, void* joined) {
  const std::size_t stride = group.interleaved ? group.parts.size() : 1;
  std::size_t first = 0;
  for (std::size_t i = 0; i < group.parts.size(); ++i) {
    const auto* rows = reinterpret_cast<const char*>(rows_of(i));
    for (std::int64_t row = 0; row < group.parts[i].out_features; ++row) {
      std::memcpy(static_cast<char*>(joined) + (first + row * stride) * row_bytes, rows + row * row_bytes,
                  row_bytes);
    }
    first += group.interleaved ? 1 : group.parts[i].out_features;
  }
}

/// Nothing if the parts must stay apart.
std::optional<Part> join(const ProjectionGroup& group, const std::vector<Part>& parts) {
  std::vector<WeightFormat> formats;
  std::vector<const QuantizedMatrix*> matrices;
  for (const Part& part : parts) {
    formats.push_back(part.format);
    matrices.push_back(std::get_if<QuantizedMatrix>(&part.matrix));
  }
  const std::optional<WeightFormat> format = joined_format(formats);
  if (!format) return std::nullopt;

  Part joined{.format = *format};
  if (format->dense()) {
    const std::size_t row_bytes = format->in_features * size_of(format->dense_dtype);
    const auto memory = std::make_shared<std::vector<std::byte>>(format->out_features * row_bytes);
    const auto rows_of = [&](std::size_t i) { return std::get<DenseWeight>(parts[i].matrix).tensor.data; };
    join_rows(group, row_bytes, rows_of, memory->data());
    joined.matrix = DenseWeight{
        {memory->data(), format->dense_dtype, {format->out_features, format->in_features}}, memory};
  } else {
    const auto fits = [&](const QuantizedMatrix* other) { return layouts::can_join(*matrices[0], *other); };
    if (!std::ranges::all_of(matrices, fits)) return std::nullopt;
    joined.matrix = group.interleaved ? layouts::interleave_rows(*matrices[0], *matrices[1])
                                      : layouts::stack_rows(matrices);
  }
  if (!parts.front().bias.empty()) {
    joined.bias.resize(format->out_features);
    join_rows(
        group, sizeof(float), [&](std::size_t i) { return parts[i].bias.data(); }, joined.bias.data());
  }
  return joined;
}

class NamedLayers final : public LayerSource {
 public:
  NamedLayers(const ModelOptions& options, const WeightReader& reader) : options_(options), reader_(reader) {}

  std::vector<ops::LinearPtr> linears(const ProjectionGroup& group) override {
    std::vector<ops::LinearPtr> layers;
    std::vector<Part> parts;
    for (const Projection& projection : group.parts) {
      Part& part = parts.emplace_back(read_part(group, projection));
      if (is_untied(group, options_)) layers.push_back(pack(part));
      round_or_check(group, projection, part);
    }
    if (std::optional<Part> joined = parts.size() > 1 ? join(group, parts) : std::nullopt) {
      parts.clear();
      parts.push_back(std::move(*joined));
    }
    layers.reserve(layers.size() + parts.size());
    for (const Part& part : parts) layers.push_back(pack(part));
    return layers;
  }

  std::vector<float> norm_weight(const std::string& name, std::int64_t size) override {
    return checked_vector(name + ".weight", require(name + ".weight"), size);
  }

 private:
  Weight require(const std::string& name) const {
    std::optional<Weight> weight = reader_(name);
    if (!weight) fail<CheckpointError>(name, ": this weight is missing");
    return std::move(*weight);
  }

  Part read_part(const ProjectionGroup& group, const Projection& projection) const {
    const std::string name = projection.name + ".weight";
    Part part{require(name)};
    part.format = checked_format(name, part.matrix);
    check_format(group, projection, part.format);
    part.bias = read_bias(projection);
    return part;
  }

  void round_or_check(const ProjectionGroup& group, const Projection& projection, Part& part) const {
    if (const int bits = rounded_bits(group, part.format, options_)) {
      part.matrix = blame_checkpoint(projection.name + '.', [&] {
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
    if (projection.has_bias) return checked_vector(name, require(name), projection.out_features);

    // Older GPTQ writers give every layer a bias of zeros.
    if (const std::optional<Weight> stray = reader_(name)) {
      const std::vector<float> values = checked_vector(name, *stray, projection.out_features);
      if (std::ranges::count(values, 0.0F) != std::ssize(values)) {
        fail<CheckpointError>(name, ": the config gives this layer no bias, but the checkpoint has one");
      }
    }
    return {};
  }

  ops::LinearPtr pack(const Part& part) const {
    if (const auto* dense = std::get_if<DenseWeight>(&part.matrix)) {
      return ops::pack_dense_linear(dense->tensor, part.bias, activation_dtype(options_),
                                    linear_options(options_));
    }
    return ops::pack_linear(std::get<QuantizedMatrix>(part.matrix), part.bias, linear_options(options_));
  }

  const ModelOptions& options_;
  const WeightReader& reader_;
};

}  // namespace

std::shared_ptr<const Network> load_decoder(const DecoderConfig& config, const ModelOptions& options,
                                            const WeightReader& weights) {
  if (!weights) fail("weights: expected a function, found none");
  NamedLayers source(options, weights);
  return make_decoder(config, options, source);
}

}  // namespace halfbyte::models
