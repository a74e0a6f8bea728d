#include "models/sequence_attention.h"

#include <numeric>

#include "models/decoder_config.h"

namespace halfbyte::models {

SequenceAttention::SequenceAttention(const DecoderConfig& config, std::int64_t tokens,
                                     std::span<const float> query_norm, std::span<const float> key_norm,
                                     Device device) {
  const DType dtype = quantize::working_dtype(device);
  const std::int64_t query_columns = std::int64_t{config.query_heads} * config.head_size;
  const std::int64_t kv_columns = std::int64_t{config.kv_heads} * config.head_size;
  qkv_ = {{tokens, query_columns + 2 * kv_columns}, dtype, device};
  heads_ = {{tokens, query_columns}, dtype, device};

  const auto allocate = [&](std::initializer_list<std::int64_t> shape, DType type) {
    return arrays_.emplace_back(shape, type, device).view;
  };
  const auto upload = [&](const void* values, DType type, std::initializer_list<std::int64_t> shape) {
    const TensorView view = allocate(shape, type);
    arrays_.back().upload({values, type, shape});
    return view;
  };
  const auto floats = [&](std::span<const float> values) {
    return values.empty() ? TensorView{} : upload(values.data(), DType::float32, {std::ssize(values)});
  };
  std::vector<std::int32_t> pages(ceil_div(tokens, kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  const auto cache_pages = [&](bool keys) {
    const PageLayout layout{config.head_size, 8 * size_of(dtype), keys};
    return CachePages{allocate({std::ssize(pages), config.kv_heads, layout.bytes()}, DType::uint8),
                      layout.bits};
  };
  const std::array<std::int32_t, 2> starts{0, static_cast<std::int32_t>(tokens)};
  const std::size_t workspace_bytes =
      ops::attention_workspace_bytes(device, config.query_heads, config.head_size, 1);

  call_ = {.query_heads = config.query_heads,
           .kv_heads = config.kv_heads,
           .head_size = config.head_size,
           .queries = qkv_.view.slice(1, 0, query_columns),
           .keys = qkv_.view.slice(1, query_columns, kv_columns),
           .values = qkv_.view.slice(1, query_columns + kv_columns, kv_columns),
           .out = heads_.view,
           .rope_frequencies = floats(rope_frequencies(config.rope, config.head_size)),
           .query_norm_weight = floats(query_norm),
           .key_norm_weight = floats(key_norm),
           .norm_epsilon = config.norm_epsilon,
           .key_pages = cache_pages(true),
           .value_pages = cache_pages(false),
           .page_table = upload(pages.data(), DType::int32, {1, std::ssize(pages)}),
           .token_starts = upload(starts.data(), DType::int32, {2}),
           .lengths = upload(&starts[1], DType::int32, {1}),
           .max_new_tokens = starts[1]};
  if (workspace_bytes > 0) {
    call_.workspace = {allocate({static_cast<std::int64_t>(workspace_bytes)}, DType::uint8).data,
                       workspace_bytes};
  }
}

void SequenceAttention::run(const TensorView& qkv, const TensorView& heads) const {
  qkv_.upload(qkv);
  ops::attention(call_);
  heads_.download(heads);
}

}  // namespace halfbyte::models
