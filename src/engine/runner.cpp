#include "engine/runner.h"

#include <algorithm>
#include <utility>

#include <tuple>
#include "core/arena.h"
#include "ops/sample/sample.h"

namespace halfbyte::engine {
namespace {

constexpr std::size_t kMaxGraphs = 256;
constexpr std::int64_t kMinTableWidth = 16;

std::int32_t* integers(const TensorView& tensor) { return static_cast<std::int32_t*>(tensor.data); }

void fill_table(const Batch& batch, const cache::ModelCache& cache, cache::PageKind kind,
                const TensorView& table) {
  std::int32_t* row = integers(table);
  const auto add = [&](std::span<const std::int32_t> pages) {
    std::fill(std::ranges::copy(pages, row).out, row + table.shape[1], 0);
    row += table.shape[1];
  };
  for (const Chunk& chunk : batch.chunks)
    add(std::span(chunk.sequence->held.pages[kind])
            .first(kind == cache::kState ? 1 : cache.format().pages_for(chunk.end())));
  for (const std::int32_t& page : cache.pool(kind).free().last(batch.padding)) add({&page, 1});
}

}  // namespace

/// What is uploaded. The staging memory and the device's have the same layout.
struct Runner::Inputs {
  models::Step step;
  TensorView plan_lists;
  std::size_t bytes = 0;
};

Runner::Runner(std::shared_ptr<const models::Network> network, const std::int32_t* drawn, Stream stream)
    : network_(std::move(network)),
      runtime_(&Runtime::of(network_->info().device)),
      drawn_(drawn),
      stream_(stream),
      staging_{Buffer(*runtime_, &Runtime::allocate_staging), Buffer(*runtime_, &Runtime::allocate_staging)},
      inputs_(*runtime_),
      logits_(*runtime_),
      scratch_(*runtime_) {}

Runner::Inputs Runner::lay_out(void* memory, Device device) const {
  Arena arena(memory, device);
  Inputs inputs;
  inputs.step.tokens = arena.take(DType::int32, {size_.tokens});
  inputs.step.token_starts = arena.take(DType::int32, {size_.sequences + 1});
  inputs.step.lengths = arena.take(DType::int32, {size_.sequences});
  const cache::CacheFormat& format = network_->info().cache;
  for (const cache::PageKind kind : cache::kPageKinds) {
    if (format.has(kind))
      inputs.step.pools[kind].table =
          arena.take(DType::int32, {size_.sequences, kind == cache::kState ? 1 : table_width_});
  }
  if (format.short_context != 0) inputs.step.long_sequences = arena.take(DType::int32, {size_.sequences});
  inputs.step.logit_rows = arena.take(DType::int32, {size_.logit_rows});
  inputs.plan_lists = arena.take(DType::int32, {std::ssize(plan_.lists)});
  inputs.bytes = arena.used_bytes();
  return inputs;
}

TensorView Runner::logits(std::int64_t rows) const {
  return {logits_.data(), DType::float32, {rows, network_->info().vocabulary_size}, network_->info().device};
}

void Runner::prepare(const Batch& batch, const cache::ModelCache& cache, std::int64_t spare_rows) {
  for (const cache::PageKind kind : cache::kPageKinds) {
    for (const cache::PageCopy& copy : batch.copies[kind]) cache.pool(kind).copy(copy, stream_);
  }
  const auto fit = [&](Buffer& buffer, std::size_t bytes) {
    if (buffer.fit(bytes)) graphs_.clear();
  };
  const std::int64_t padding = batch.padding;
  size_ = {batch.tokens(), std::ssize(batch.chunks) + padding, batch.logit_rows() + padding};
  fit(logits_, logits(rounded_size(size_.logit_rows + spare_rows)).elements() * sizeof(float));
  if (batch.chunks.empty()) return;

  token_starts_.assign(1, 0);
  lengths_.clear();
  const auto add = [&](std::int64_t count, std::int64_t length) {
    token_starts_.push_back(static_cast<std::int32_t>(token_starts_.back() + count));
    lengths_.push_back(static_cast<std::int32_t>(length));
  };
  // A given state counts as one earlier token, so that the sequence does not start afresh.
  for (const Chunk& chunk : batch.chunks)
    add(chunk.count, chunk.end() + (chunk.sequence->initial_state ? 1 : 0));
  for (std::int64_t i = 0; i < padding; ++i) add(1, 1);
  // A graph holds the table's width, so the width changes only when the longest sequence has doubled.
  table_width_ =
      rounded_size(std::max(network_->info().cache.pages_for(std::ranges::max(lengths_)), kMinTableWidth));
  plan_ = network_->plan(token_starts_, lengths_, batch.replayable ? static_cast<int>(table_width_) : 0);

  const std::size_t input_bytes = rounded_size(lay_out(nullptr, {}).bytes);
  staging_[0].fit(input_bytes);
  fit(inputs_, input_bytes);
  const models::StepSize held = scratch_capacity_;
  if (size_.tokens <= held.tokens && size_.sequences <= held.sequences && size_.logit_rows <= held.logit_rows)
    return;
  const models::StepSize capacity{std::max(rounded_size(size_.tokens), held.tokens),
                                  std::max(rounded_size(size_.sequences), held.sequences),
                                  std::max(rounded_size(size_.logit_rows), held.logit_rows)};
  fit(scratch_, network_->scratch_bytes(capacity));
  scratch_capacity_ = capacity;
}

void Runner::fill(const Batch& batch, const cache::ModelCache& cache, const Inputs& host) const {
  std::ranges::copy(token_starts_, integers(host.step.token_starts));
  std::ranges::copy(lengths_, integers(host.step.lengths));
  std::ranges::copy(plan_.lists, integers(host.plan_lists));
  std::int32_t* tokens = integers(host.step.tokens);
  std::int32_t* logit_rows = integers(host.step.logit_rows);
  std::int32_t row = 0;
  for (const Chunk& chunk : batch.chunks) {
    const Sequence& sequence = *chunk.sequence;
    for (std::int64_t position = chunk.first; position < chunk.end(); ++position, ++row) {
      tokens[row] = position < std::ssize(sequence.tokens) ? sequence.tokens[position]
                                                           : FeedCall::placeholder(sequence.drawing);
      if (position >= chunk.end() - chunk.logit_rows) *logit_rows++ = row;
    }
  }
  for (std::int64_t i = 0; i < batch.padding; ++i) {
    tokens[row] = 0;
    *logit_rows++ = row++;
  }
  for (const cache::PageKind kind : cache::kPageKinds) {
    if (host.step.pools[kind].table) fill_table(batch, cache, kind, host.step.pools[kind].table);
  }
  for (std::int64_t s = 0; host.step.long_sequences && s < size_.sequences; ++s)
    integers(host.step.long_sequences)[s] =
        s < std::ssize(batch.chunks) && batch.chunks[s].sequence->held.is_long ? 1 : 0;
}

void Runner::forward(const Batch& batch, const cache::ModelCache& cache) {
  if (batch.chunks.empty()) return;
  int max_new_tokens = 1;
  for (const Chunk& chunk : batch.chunks) {
    max_new_tokens = std::max(max_new_tokens, static_cast<int>(chunk.count));
    if (const RwkvState* state = chunk.sequence->initial_state; state != nullptr && chunk.first == 0) {
      dynamic_cast<const models::RecurrentNetwork&>(*network_).write_state(
          *state, cache.pool(cache::kState).address(chunk.sequence->held.pages[cache::kState][0]), stream_);
    }
  }
  const Inputs host = lay_out(staging_[0].data(), Device::cpu());
  fill(batch, cache, host);
  runtime_->copy(inputs_.data(), staging_[0].data(), host.bytes, stream_);
  std::swap(staging_[0], staging_[1]);

  const Inputs device = lay_out(inputs_.data(), network_->info().device);
  models::Step step = device.step;
  step.max_new_tokens = max_new_tokens;
  step.logits = logits(size_.logit_rows);
  step.plan_counts = plan_.counts;
  step.plan_lists = integers(device.plan_lists);
  for (const cache::PageKind kind : cache::kPageKinds) {
    if (!step.pools[kind].table) continue;
    const std::pair now(cache.pool(kind).data(), cache.pool(kind).addressable_pages());
    std::tie(step.pools[kind].data, step.pools[kind].pages) = now;
    if (std::exchange(recorded_pools_[kind], now) != now) graphs_.clear();
  }
  step.scratch = {scratch_.data(), scratch_.bytes()};
  step.stream = stream_;
  const auto work = [&] {
    ops::feed_tokens({step.tokens, drawn_, stream_});
    network_->forward(step);
  };
  batch.replayable ? replay(work) : work();
}

void Runner::replay(const std::function<void()>& work) {
  std::vector<std::int32_t> key = plan_.counts;
  key.insert(key.end(),
             {static_cast<std::int32_t>(size_.sequences), static_cast<std::int32_t>(table_width_)});
  if (graphs_.size() == kMaxGraphs && !graphs_.contains(key)) graphs_.clear();
  const auto [graph, is_new] = graphs_.try_emplace(key);
  try {
    if (is_new) graph->second = runtime_->record(stream_, work);
  } catch (const Error&) {
    graph->second = nullptr;  // Nothing has run. If the fault is the step's own, it comes again below.
  }
  graph->second ? graph->second() : work();
}

}  // namespace halfbyte::engine
