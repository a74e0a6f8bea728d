#include "engine/sampler.h"

#include <algorithm>
#include <cmath>

#include "core/arena.h"

namespace halfbyte::engine {

static_assert(kMaxTopLogprobs == LogprobRow::kMaxTop);

struct Sampler::Lists {
  std::span<SamplingRow> rows;
  std::span<Adjustment> adjustments;
  std::span<std::int32_t> masked_rows;
  std::span<std::uint32_t> masks;
  std::span<LogprobRow> scores;
  std::size_t bytes = 0;
};

Sampler::Sampler(Device device, std::int64_t max_rows, Stream stream)
    : runtime_(&Runtime::of(device)),
      stream_(stream),
      finished_(runtime_->create_event()),
      tokens_(runtime_->allocate_staging(max_rows * sizeof(std::int32_t))),
      lists_(*runtime_, &Runtime::allocate_staging),
      unchanged_(*runtime_) {}

Sampler::Lists Sampler::lay_out(void* memory, std::span<const Draw> draws) {
  Arena arena(memory, Device::cpu());
  const auto take = [&]<class T>(std::span<T>& list, auto count_of) {
    std::size_t count = 0;
    for (const Draw& draw : draws) count += count_of(draw);
    if (void* data = arena.take(count * sizeof(T))) list = {static_cast<T*>(data), count};
  };
  Lists lists;
  take(lists.rows, [](const Draw&) { return 1; });
  take(lists.adjustments, [](const Draw& draw) { return draw.adjustments.size(); });
  take(lists.masked_rows, [](const Draw& draw) { return draw.mask.empty() ? 0 : 1; });
  take(lists.masks, [](const Draw& draw) { return draw.mask.size(); });
  take(lists.scores, [](const Draw& draw) { return draw.logprobs ? 1 : 0; });
  lists.bytes = arena.used_bytes();
  return lists;
}

void Sampler::start(const TensorView& logits, std::span<const Draw> draws) {
  lists_.fit(rounded_size(lay_out(nullptr, draws).bytes));
  const Lists lists = lay_out(lists_.data(), draws);
  auto adjustment = lists.adjustments.begin();
  auto masked_row = lists.masked_rows.begin();
  auto mask = lists.masks.begin();
  auto score = lists.scores.begin();
  bool scores_a_changed_row = false;
  scores_.assign(draws.size(), nullptr);
  for (std::int32_t row = 0; row < std::ssize(draws); ++row) {
    const Draw& draw = draws[row];
    lists.rows[row] = draw.sampling;
    for (const Adjustment& given : draw.adjustments) (*adjustment++ = given).row = row;
    if (!draw.mask.empty()) *masked_row++ = row;
    mask = std::ranges::copy(draw.mask, mask).out;
    if (!draw.logprobs) continue;
    const auto top = static_cast<std::int32_t>(std::min<std::int64_t>(*draw.logprobs, logits.shape[1]));
    scores_[row] = &(*score++ = {.row = row, .top = top});
    scores_a_changed_row |= !draw.adjustments.empty() || !draw.mask.empty();
  }

  TensorView scored = logits;
  if (scores_a_changed_row) {
    unchanged_.fit(rounded_size(logits.shape[0]) * logits.shape[1] * sizeof(float));
    scored.data = unchanged_.data();
    runtime_->copy(scored.data, logits.data, logits.elements() * sizeof(float), stream_);
  }
  const TensorView tokens(tokens_.get(), DType::int32, {logits.shape[0]}, logits.device);
  ops::adjust_logits({logits, lists.adjustments, lists.masked_rows, lists.masks.data(), stream_});
  ops::sample({logits, lists.rows.data(), tokens, stream_});
  ops::logprobs({scored, tokens, lists.scores, stream_});
  finished_->record(stream_);
}

std::optional<Logprobs> Sampler::logprobs(std::size_t row) const {
  const LogprobRow& score = *scores_[row];
  if (std::isnan(score.logprob)) return std::nullopt;
  Logprobs result{score.logprob};
  for (int i = 0; i < score.top; ++i) result.top.push_back({score.top_tokens[i], score.top_logprobs[i]});
  return result;
}

}  // namespace halfbyte::engine
