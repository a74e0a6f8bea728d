#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/floats.h"
#include "reference/reference.h"

namespace halfbyte::reference {
namespace {

using Head = std::vector<double>;

Head rotated(const AttentionCall& call, Head head, const TensorView& norm_weight, int position) {
  rms_norm(head, norm_weight, call.norm_epsilon);
  const int half = call.head_size / 2;
  for (int i = 0; i < half; ++i) {
    const float turn =
        static_cast<float>(position) * static_cast<const float*>(call.rope_frequencies.data)[i];
    const double cosine = std::cos(double{turn});
    const double sine = std::sin(double{turn});
    const double first = head[i];
    head[i] = first * cosine - head[i + half] * sine;
    head[i + half] = head[i + half] * cosine + first * sine;
  }
  return head;
}

/// The first element of a token's key or value in the cache.
std::int64_t slot(const AttentionCall& call, std::int64_t sequence, int kv_head, int position) {
  const std::int32_t* pages =
      static_cast<const std::int32_t*>(call.page_table.data) + sequence * call.page_table.shape[1];
  const std::int64_t page = pages[position / kPageTokens];
  return ((page * call.kv_heads + kv_head) * kPageTokens + position % kPageTokens) * call.head_size;
}

void write(const TensorView& pages, std::int64_t first, const Head& head) {
  for (const double value : head) store_float(pages.data, pages.dtype, first++, static_cast<float>(value));
}

Head attend(const AttentionCall& call, const Head& query, std::int64_t sequence, int kv_head, int length) {
  std::vector<double> scores(length);
  for (int t = 0; t < length; ++t) {
    const Head key = read(call.key_pages, slot(call, sequence, kv_head, t), call.head_size);
    scores[t] = std::transform_reduce(key.begin(), key.end(), query.begin(), 0.0) / std::sqrt(call.head_size);
  }
  const double largest = std::ranges::max(scores);
  for (double& score : scores) score = std::exp(score - largest);
  const double total = std::reduce(scores.begin(), scores.end());

  Head out(call.head_size);
  for (int t = 0; t < length; ++t) {
    const Head value = read(call.value_pages, slot(call, sequence, kv_head, t), call.head_size);
    for (int i = 0; i < call.head_size; ++i) out[i] += scores[t] / total * value[i];
  }
  return out;
}

}  // namespace

std::vector<double> attention(const AttentionCall& call) {
  const auto* starts = static_cast<const std::int32_t*>(call.token_starts.data);
  const auto* lengths = static_cast<const std::int32_t*>(call.lengths.data);
  std::vector<double> out;
  for (std::int64_t s = 0; s < call.lengths.shape[0]; ++s) {
    for (int token = starts[s]; token < starts[s + 1]; ++token) {
      const int position = lengths[s] - (starts[s + 1] - token);
      const auto head = [&](std::int64_t index) {
        return read(call.qkv, token * call.qkv.shape[1] + index * call.head_size, call.head_size);
      };
      for (int h = 0; h < call.kv_heads; ++h) {
        const Head key = rotated(call, head(call.query_heads + h), call.key_norm_weight, position);
        write(call.key_pages, slot(call, s, h, position), key);
        write(call.value_pages, slot(call, s, h, position), head(call.query_heads + call.kv_heads + h));
      }
      for (int h = 0; h < call.query_heads; ++h) {
        const Head query = rotated(call, head(h), call.query_norm_weight, position);
        const Head result = attend(call, query, s, h / (call.query_heads / call.kv_heads), position + 1);
        out.insert(out.end(), result.begin(), result.end());
      }
    }
  }
  return out;
}

}  // namespace halfbyte::reference
