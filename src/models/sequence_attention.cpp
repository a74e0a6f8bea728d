#include "models/sequence_attention.h"

#include <numeric>

namespace halfbyte::models {

SequenceAttention::SequenceAttention(const AttentionStep& step, std::int64_t tokens,
                                     std::span<const float> query_norm, std::span<const float> key_norm,
                                     float norm_epsilon, Device device) {
  const AttentionSpec& spec = step.spec;
  const DType dtype = quantize::working_dtype(device);
  qkv_ = {{tokens, step.x_columns()}, dtype, device};
  heads_ = {{tokens, step.y_columns()}, dtype, device};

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
    const PageLayout layout{spec.head_size, 8 * size_of(dtype), keys};
    return CachePages{allocate({std::ssize(pages), spec.kv_heads, layout.bytes()}, DType::uint8),
                      layout.bits};
  };
  const std::array<std::int32_t, 2> starts{0, static_cast<std::int32_t>(tokens)};
  call_ = step.call(qkv_.view, heads_.view);
  call_.rope_frequencies = floats(rope_frequencies(spec.rope, spec.head_size));
  call_.query_norm_weight = floats(query_norm);
  call_.key_norm_weight = floats(key_norm);
  call_.norm_epsilon = norm_epsilon;
  call_.key_pages = cache_pages(true);
  call_.value_pages = cache_pages(false);
  call_.page_table = upload(pages.data(), DType::int32, {1, std::ssize(pages)});
  call_.token_starts = upload(starts.data(), DType::int32, {2});
  call_.lengths = upload(&starts[1], DType::int32, {1});
  call_.max_new_tokens = starts[1];
}

void SequenceAttention::run(const TensorView& qkv, const TensorView& heads) const {
  qkv_.upload(qkv);
  ops::attention(call_);
  heads_.download(heads);
}

}  // namespace halfbyte::models
