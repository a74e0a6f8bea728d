#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/floats.h"
#include "ops/attention/reference.h"
#include "ops/reference.h"

namespace halfbyte::reference {
namespace {

using Head = std::vector<double>;

/// One head's page of one sequence.
struct Page {
  Page(const AttentionCall& call, bool keys, std::int64_t sequence, int kv_head, int position)
      : layout{call.head_size, (keys ? call.key_pages : call.value_pages).bits, keys},
        row(position % kPageTokens) {
    const TensorView& memory = (keys ? call.key_pages : call.value_pages).memory;
    const auto* table = static_cast<const std::int32_t*>(call.page_table.data);
    const std::int64_t page = table[sequence * call.page_table.shape[1] + position / kPageTokens];
    bytes = static_cast<std::uint8_t*>(memory.data) + page * memory.strides[0] + kv_head * memory.strides[1];
  }

  std::uint8_t* codes() const { return bytes + std::int64_t{row} * layout.row_bytes(); }
  float& scale() const { return reinterpret_cast<float*>(bytes + layout.scales_byte())[row]; }
  std::span<KeyOffset> offsets() const {
    return {reinterpret_cast<KeyOffset*>(bytes + layout.offsets_byte()), kKeyOffsets};
  }

  PageLayout layout;
  int row;
  std::uint8_t* bytes = nullptr;
};

/// For each pair of a head, 0 where it does not turn.
std::vector<float> frequencies_of(const AttentionCall& call, std::int64_t sequence) {
  const std::int64_t table =
      call.rope_tables ? static_cast<const std::int32_t*>(call.rope_tables.data)[sequence] : 0;
  std::vector<float> frequencies(call.head_size / 2);
  std::copy_n(static_cast<const float*>(call.rope_frequencies.data) + table * call.turned_pairs(),
              call.turned_pairs(), frequencies.begin());
  return frequencies;
}

void turn(double& low, double& high, int position, float frequency) {
  const double angle = static_cast<float>(position) * frequency;
  const double first = low;
  low = first * std::cos(angle) - high * std::sin(angle);
  high = high * std::cos(angle) + first * std::sin(angle);
}

void rotate(std::span<const float> frequencies, Head& head, int position) {
  const std::size_t half = frequencies.size();
  for (std::size_t i = 0; i < half; ++i) turn(head[i], head[i + half], position, frequencies[i]);
}

/// From the caller's order of channels to that of the pages, or back.
Head reordered(const AttentionCall& call, const Head& head, bool to_pages) {
  const int half = call.head_size / 2;
  Head moved(head.size());
  for (int stored = 0; stored < 2 * half; ++stored) {
    const int given = given_channel(call.head_size, call.turned_pairs(), stored % half, stored >= half);
    moved[to_pages ? stored : given] = head[to_pages ? given : stored];
  }
  return moved;
}

/// The matrix is its own inverse.
void hadamard(Head& head) {
  const auto half = static_cast<int>(head.size() / 2);
  const int block = hadamard_block(2 * half);
  const auto butterfly = [](double& a, double& b) { b = std::exchange(a, a + b) - b; };
  for (int distance = 1; distance < block; distance *= 2) {
    for (int i = 0; i < 2 * half; ++i) {
      if ((i & distance) == 0) butterfly(head[i], head[i + distance]);
    }
  }
  for (int i = 0; i < half; ++i) butterfly(head[i], head[i + half]);
  for (double& value : head) value /= std::sqrt(2 * block);
}

void choose_offsets(std::span<const float> frequencies, const Head& key, std::span<KeyOffset> offsets) {
  const auto half = static_cast<int>(frequencies.size());
  std::vector<double> sizes(half);
  for (int i = 0; i < half; ++i) sizes[i] = std::fmax(key[i] * key[i] + key[i + half] * key[i + half], 0);
  std::vector<int> order(half);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return sizes[a] > sizes[b]; });
  const double threshold = kOutlierRatio * sizes[order[half - 1 - half / 2]];
  std::ranges::fill(offsets, KeyOffset{});
  for (int i = 0; i < std::min(half, kKeyOffsets) && sizes[order[i]] > threshold; ++i) {
    const int pair = order[i];
    offsets[i] = {pair, frequencies[pair], static_cast<float>(key[pair]),
                  static_cast<float>(key[pair + half])};
  }
}

void write(const Page& page, DType dtype, const Head& head) {
  const auto size = static_cast<int>(head.size());
  if (!page.layout.quantized()) {
    for (int i = 0; i < size; ++i) store_float(page.codes(), dtype, i, static_cast<float>(head[i]));
    return;
  }
  const int bits = page.layout.bits;
  const double middle = 1 << (bits - 1);
  const auto [smallest, largest] = std::ranges::minmax(head);
  const bool finite = std::ranges::all_of(head, [](double value) { return std::isfinite(value); });
  const float scale =
      finite ? static_cast<float>(-(largest >= -smallest ? largest : smallest) / middle) : NAN;
  page.scale() = scale;
  std::fill_n(page.codes(), page.layout.row_bytes(), 0);
  for (int i = 0; i < size; ++i) {
    const double steps = finite && scale != 0 ? std::nearbyint(head[i] / scale) : 0;
    const auto code = static_cast<int>(std::clamp(steps + middle, 0.0, 2 * middle - 1));
    page.codes()[i * bits / 8] |= code << (i * bits % 8);
  }
}

Head read_row(const Page& page, DType dtype) {
  const int bits = page.layout.bits;
  Head head(page.layout.head_size);
  for (int i = 0; i < page.layout.head_size; ++i) {
    if (page.layout.quantized()) {
      const int code = (page.codes()[i * bits / 8] >> (i * bits % 8)) & ((1 << bits) - 1);
      head[i] = (code - (1 << (bits - 1))) * double{page.scale()};
    } else {
      head[i] = load_float(page.codes(), dtype, i);
    }
  }
  return head;
}

void append_key(const AttentionCall& call, std::span<const float> frequencies, const Page& page, Head key,
                int position) {
  rms_norm(key, call.key_norm_weight, call.norm_epsilon);
  key = reordered(call, key, true);
  if (page.layout.quantized()) {
    if (page.row == 0) choose_offsets(frequencies, key, page.offsets());
    for (const KeyOffset& offset : page.offsets()) {
      key[offset.pair] -= offset.low;
      key[offset.pair + call.head_size / 2] -= offset.high;
    }
  }
  rotate(frequencies, key, position);
  if (page.layout.quantized()) hadamard(key);
  write(page, call.dtype(), key);
}

Head read_key(const Page& page, DType dtype, int position) {
  Head key = read_row(page, dtype);
  if (!page.layout.quantized()) return key;
  hadamard(key);
  for (const KeyOffset& offset : page.offsets()) {
    double low = offset.low;
    double high = offset.high;
    turn(low, high, position, offset.frequency);
    key[offset.pair] += low;
    key[offset.pair + key.size() / 2] += high;
  }
  return key;
}

/// `query` is at position `length - 1`.
Head attend(const AttentionCall& call, const Head& query, int head, const StoredHead& stored, int length) {
  const auto size = std::ssize(query);
  const int first = call.window == 0 ? 0 : std::max(length - call.window, 0);
  std::vector<double> scores;
  for (int t = first; t < length; ++t) {
    const double score =
        std::transform_reduce(query.begin(), query.end(), &stored.keys[(t - stored.first) * size], 0.0) *
        call.score_scale();
    scores.push_back(call.soft_cap == 0 ? score : call.soft_cap * std::tanh(score / call.soft_cap));
  }
  if (call.sinks) scores.push_back(static_cast<const float*>(call.sinks.data)[head]);
  const double largest = std::ranges::max(scores);
  for (double& score : scores) score = std::exp(score - largest);
  const double total = std::reduce(scores.begin(), scores.end());

  Head out(size);
  for (int t = first; t < length; ++t) {
    const double weight = scores[t - first] / total;
    for (int i = 0; i < size; ++i) out[i] += weight * stored.values[(t - stored.first) * size + i];
  }
  return out;
}

Head rotated_query(const AttentionCall& call, std::span<const float> frequencies, Head query, int position) {
  rms_norm(query, call.query_norm_weight, call.norm_epsilon);
  for (int i = 0; i < 2 * call.turned_pairs(); ++i) query[i] *= call.turned_factor;
  rotate(frequencies.first(call.turned_pairs()), query, position);
  return query;
}

Head stored_value(const AttentionCall& call, Head value) {
  if (!call.normalize_values) return value;
  const double root = std::sqrt(dot(value, value) / call.head_size + call.norm_epsilon);
  for (double& channel : value) channel /= root;
  return value;
}

}  // namespace

StoredHead stored_head(const AttentionCall& call, DType dtype, std::int64_t sequence, int kv_head,
                       int first) {
  StoredHead stored{.first = first};
  for (int t = first; t < static_cast<const std::int32_t*>(call.lengths.data)[sequence]; ++t) {
    append(stored.keys, reordered(call, read_key({call, true, sequence, kv_head, t}, dtype, t), false));
    append(stored.values, read_row({call, false, sequence, kv_head, t}, dtype));
  }
  return stored;
}

std::vector<double> attention(const AttentionCall& call) {
  const auto* starts = static_cast<const std::int32_t*>(call.token_starts.data);
  const auto* lengths = static_cast<const std::int32_t*>(call.lengths.data);
  const std::int64_t size = call.head_size;
  const int ratio = call.query_heads / call.kv_heads;
  const auto head = [&](const TensorView& matrix, std::int64_t token, int index) {
    return read(matrix, token * matrix.strides[0] + index * size, size);
  };
  std::vector<double> out(call.queries ? call.queries.shape[0] * call.query_heads * size : 0);
  for (std::int64_t s = 0; s < call.lengths.shape[0]; ++s) {
    const int shift = lengths[s] - starts[s + 1];
    const std::vector<float> frequencies = frequencies_of(call, s);
    for (int kv_head = 0; kv_head < call.kv_heads; ++kv_head) {
      for (int token = starts[s]; call.keys && token < starts[s + 1]; ++token) {
        append_key(call, frequencies, {call, true, s, kv_head, token + shift},
                   head(call.keys, token, kv_head), token + shift);
        write({call, false, s, kv_head, token + shift}, call.dtype(),
              stored_value(call, head(call.values, token, kv_head)));
      }
      if (!call.queries) continue;
      const StoredHead stored = stored_head(call, call.dtype(), s, kv_head,
                                            first_seen_page(starts[s] + shift, call.window) * kPageTokens);
      for (int token = starts[s]; token < starts[s + 1]; ++token) {
        for (int h = kv_head * ratio; h < (kv_head + 1) * ratio; ++h) {
          const Head query = head(call.queries, token, call.gated ? 2 * h : h);
          Head found = attend(call, rotated_query(call, frequencies, query, token + shift), h, stored,
                              token + shift + 1);
          if (call.gated) {
            std::ranges::transform(found, head(call.queries, token, 2 * h + 1), found.begin(),
                                   [](double value, double gate) { return value * sigmoid(gate); });
          }
          std::ranges::copy(found, &out[(std::int64_t{token} * call.query_heads + h) * size]);
        }
      }
    }
  }
  return out;
}

}  // namespace halfbyte::reference
