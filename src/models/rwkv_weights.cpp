#include "models/rwkv_weights.h"

#include <algorithm>
#include <string>
#include <utility>

#include "core/check.h"
#include "core/check_number.h"
#include "core/floats.h"
#include "models/options.h"
#include "models/weight_checks.h"
#include "ops/gemm/packing.h"
#include "quantize/rounding.h"

namespace halfbyte::models {
namespace {

using rwkv::kHeadSize;

/// In the order of `Branch` and of `TimeMixWeights::mixes`.
constexpr std::array kBranchNames{"w", "a", "g", "v"};
constexpr std::array kMixNames{"x_r", "x_k", "x_w", "x_a", "x_g", "x_v"};

class Loader {
 public:
  Loader(const RwkvConfig& config, const ModelOptions& options, const WeightReader& reader)
      : config_(config), options_(options), reader_(reader), width_(config.hidden_size) {}

  RwkvWeights load(const RwkvPart& part, int layers) && {
    if (part.embedding) {
      // An embedding may have unused rows, so it need not be finite.
      weights_.embedding = upload(dense("emb.weight", {config_.vocabulary_size, width_}).tensor);
      weights_.first_norm = norm("blocks.0.ln0");
    }
    for (int layer = part.layer; layer < part.layer + layers; ++layer) {
      const std::string block = concat("blocks.", layer, '.');
      if (part.time_mix) weights_.time_mixes.push_back(time_mix(block, layer == 0));
      if (part.channel_mix) weights_.channel_mixes.push_back(channel_mix(block));
    }
    if (part.head) {
      weights_.last_norm = norm("ln_out");
      weights_.head = pack(matrix("head", config_.vocabulary_size, width_, options_.head_bits));
    }
    return std::move(weights_);
  }

 private:
  TimeMixWeights time_mix(const std::string& block, bool first) {
    const std::string att = block + "att.";
    TimeMixWeights mix{.norm = norm(block + "ln1"),
                       .receptance = linear(att + "receptance", width_),
                       .key = linear(att + "key", width_),
                       .value = linear(att + "value", width_),
                       .output = linear(att + "output", width_),
                       .branches = first ? kValue : kBranches,
                       .w0 = vector(att + "w0"),
                       .a0 = vector(att + "a0"),
                       .v0 = first ? TensorView{} : vector(att + "v0"),
                       .k_k = vector(att + "k_k"),
                       .k_a = vector(att + "k_a"),
                       .r_k = floats(finite(att + "r_k", {width_ / kHeadSize, kHeadSize}).tensor),
                       .head_norm = norm(att + "ln_x"),
                       .initial_state = tuned_state(att + "time_state")};
    for (int i = 0; i < rwkv::kMaxMixes; ++i) mix.mixes[i] = vector(att + kMixNames[i]);
    load_branches(att, mix);
    return mix;
  }

  ChannelMixWeights channel_mix(const std::string& block) {
    return {
        .norm = norm(block + "ln2"),
        .mix = vector(block + "ffn.x_k"),
        .key = linear(block + "ffn.key", config_.intermediate_size),
        .value = pack_sparse(block + "ffn.value", matrix(block + "ffn.value", width_,
                                                         config_.intermediate_size, options_.weight_bits))};
  }

  /// The products of one launch need weights of one type.
  void load_branches(const std::string& att, TimeMixWeights& mix) {
    const std::array ranks = branch_ranks(config_);
    std::vector<DenseWeight> stored;
    for (int i = 0; i < mix.branches; ++i) {
      stored.push_back(finite(att + kBranchNames[i] + '1', {width_, ranks[i]}));
      stored.push_back(finite(att + kBranchNames[i] + '2', {ranks[i], width_}));
    }
    DType dtype = stored.front().tensor.dtype;
    if (std::ranges::any_of(stored, [&](const DenseWeight& other) { return other.tensor.dtype != dtype; })) {
      dtype = DType::float32;
    }
    const bool on_gpu = options_.device.kind == DeviceKind::cuda;
    if (on_gpu) dtype = activation_dtype(options_);
    mix.up_order = on_gpu ? rwkv::WeightOrder::out_in : rwkv::WeightOrder::in_out;
    for (std::size_t i = 0; i < stored.size(); i += 2) {
      mix.down[i / 2] = converted(stored[i].tensor, dtype, /*transpose=*/true);
      mix.up[i / 2] = converted(stored[i + 1].tensor, dtype, /*transpose=*/on_gpu);
    }
  }

  TensorView tuned_state(const std::string& name) {
    const std::optional<Weight> weight = reader_(name);
    if (!weight) return {};
    const TensorView& stored = as_dense(name, *weight).tensor;
    check_dense(name, stored, {width_ / kHeadSize, kHeadSize, kHeadSize});
    check_finite(name, stored);
    return {floats(stored).data, DType::float32, {width_ / kHeadSize, kHeadSize, kHeadSize}, options_.device};
  }

  NormWeights norm(const std::string& name) { return {vector(name + ".weight"), vector(name + ".bias")}; }

  /// Stored as [C] or [1, 1, C].
  TensorView vector(const std::string& name) {
    const Weight weight = required_weight(reader_, name);
    const TensorView& stored = as_dense(name, weight).tensor;
    if (stored.rank == 3) {
      check_dense(name, stored, {1, 1, width_});
    } else {
      check_dense(name, stored, {width_});
    }
    check_finite(name, stored);
    return floats(stored);
  }

  ops::LinearPtr linear(const std::string& module, std::int64_t rows) {
    return pack(matrix(module, rows, width_, options_.weight_bits));
  }

  /// A dense one is rounded, unless `bits` is 0.
  Weight matrix(const std::string& module, std::int64_t rows, std::int64_t columns, int bits) const {
    const std::string name = module + ".weight";
    Weight weight = required_weight(reader_, name);
    const WeightFormat format = checked_format(name, weight);
    if (format.out_features != rows || format.in_features != columns) {
      fail<CheckpointError>(name, ": expected shape [", rows, ", ", columns, "], found [",
                            format.out_features, ", ", format.in_features, "]");
    }
    if (!format.dense()) return weight;
    const TensorView& tensor = std::get<DenseWeight>(weight).tensor;
    if (bits != 0) {
      return blame<CheckpointError>(module + '.', [&] { return quantize::round_to_nearest(tensor, bits); });
    }
    check_finite(name, tensor);
    return weight;
  }

  ops::LinearPtr pack(const Weight& weight) {
    ops::LinearPtr layer = ops::pack_weight(weight, {}, activation_dtype(options_), linear_options(options_));
    weights_.bytes += layer->bytes();
    return layer;
  }

  rwkv::ChannelMix pack_sparse(const std::string& module, const Weight& weight) {
    const auto* stored = std::get_if<DenseWeight>(&weight);
    const LinearOptions options = linear_options(options_);
    rwkv::ChannelMix layer = blame<CheckpointError>(module + '.', [&] {
      return stored != nullptr ? rwkv::ChannelMix(stored->tensor, activation_dtype(options_), options)
                               : rwkv::ChannelMix(std::get<QuantizedMatrix>(weight), options);
    });
    weights_.bytes += layer.bytes();
    return layer;
  }

  static const DenseWeight& as_dense(const std::string& name, const Weight& weight) {
    const auto* stored = std::get_if<DenseWeight>(&weight);
    if (stored == nullptr) fail<UnsupportedError>(name, ": expected floats, found a quantized matrix");
    return *stored;
  }

  DenseWeight dense(const std::string& name, std::initializer_list<std::int64_t> shape) const {
    const Weight weight = required_weight(reader_, name);
    check_dense(name, as_dense(name, weight).tensor, shape);
    return std::get<DenseWeight>(weight);
  }

  DenseWeight finite(const std::string& name, std::initializer_list<std::int64_t> shape) const {
    DenseWeight weight = dense(name, shape);
    check_finite(name, weight.tensor);
    return weight;
  }

  /// All its values, as one float32 vector on the device.
  TensorView floats(const TensorView& tensor) { return weights_.upload(to_floats(tensor), options_.device); }

  TensorView converted(const TensorView& tensor, DType dtype, bool transpose) {
    const std::int64_t rows = tensor.shape[0];
    const std::int64_t columns = tensor.shape[1];
    std::vector<std::byte> values(rows * columns * size_of(dtype));
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = 0; column < columns; ++column) {
        store_float(values.data(), dtype, transpose ? column * rows + row : row * columns + column,
                    load_float(tensor.data, tensor.dtype, row * columns + column));
      }
    }
    return upload({values.data(), dtype, {transpose ? columns : rows, transpose ? rows : columns}});
  }

  TensorView upload(const TensorView& tensor) { return weights_.upload(tensor, options_.device); }

  const RwkvConfig& config_;
  const ModelOptions& options_;
  const WeightReader& reader_;
  std::int64_t width_;
  RwkvWeights weights_;
};

}  // namespace

void validate(const RwkvConfig& config) {
  check_range("vocabulary_size", config.vocabulary_size, 1, kMaxWidth);
  check_range("hidden_size", config.hidden_size, 1, kMaxWidth);
  check_range("intermediate_size", config.intermediate_size, 1, kMaxWidth);
  check_range("layers", config.layers, 1, kMaxCount);
  check_range("decay_rank", config.decay_rank, 1, kMaxCount);
  check_range("rate_rank", config.rate_rank, 1, kMaxCount);
  check_range("gate_rank", config.gate_rank, 1, kMaxCount);
  if (config.layers > 1) check_range("value_rank", config.value_rank, 1, kMaxCount);
  check_range("max_context", config.max_context, 1, RwkvConfig{}.max_context);
  if (config.hidden_size % kHeadSize != 0) {
    fail("hidden_size: expected a multiple of ", kHeadSize, ", found ", config.hidden_size);
  }
}

void validate(const RwkvConfig& config, const ModelOptions& options) {
  validate(config);
  validate(options);
  const DType state = options.state_dtype.value_or(DType::float32);
  if (state != DType::float32 && state != DType::float16) {
    fail("state_dtype: expected float32 or float16, found ", to_string(state));
  }
  if (options.kv_cache_bits != 0) fail("kv_cache: an RWKV-7 model has none; state_dtype shrinks its state");
  if (options.max_cache_tokens != 0) {
    fail("max_cache_tokens: an RWKV-7 model has no cache of tokens; max_batch limits its states");
  }
}

std::array<std::int64_t, kBranches> branch_ranks(const RwkvConfig& config) {
  return {config.decay_rank, config.rate_rank, config.gate_rank, config.layers > 1 ? config.value_rank : 0};
}

RwkvWeights load_rwkv_weights(const RwkvConfig& config, const ModelOptions& options,
                              const WeightReader& reader, const RwkvPart* part) {
  if (!reader) fail("weights: expected a function, found none");
  validate(config, options);
  constexpr RwkvPart kWhole{.embedding = true, .time_mix = true, .channel_mix = true, .head = true};
  return Loader(config, options, reader)
      .load(part != nullptr ? *part : kWhole, part != nullptr ? 1 : config.layers);
}

}  // namespace halfbyte::models
