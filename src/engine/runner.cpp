#include "engine/runner.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/arithmetic.h"

namespace halfbyte::engine {
namespace {

constexpr std::size_t kMaxGraphs = 64;
constexpr std::uint64_t kMinTableWidth = 16;
constexpr std::uint64_t kMinPenalties = 256;

std::int32_t* integers(const TensorView& tensor) { return static_cast<std::int32_t*>(tensor.data); }

}  // namespace

/// The device memory of a step. The staging memory has the same layout, up to the logits.
struct Runner::Layout {
  models::Step step;
  SamplingRow* sampling = nullptr;
  Penalty* penalties = nullptr;
  TensorView sampled;

  std::size_t input_bytes = 0;
  std::size_t staging_bytes = 0;
  std::size_t bytes_before_scratch = 0;
};

Runner::Runner(std::shared_ptr<const models::Network> network)
    : network_(std::move(network)),
      runtime_(&Runtime::of(network_->info().device)),
      stream_(runtime_->create_stream()) {}

Runner::Shape Runner::shape_of(std::span<const Chunk> chunks, bool every_token) const {
  models::StepSize size{.sequences = std::ssize(chunks)};
  std::int64_t longest = 0;
  std::uint64_t penalties = 0;
  for (const Chunk& chunk : chunks) {
    size.tokens += std::ssize(chunk.tokens);
    size.logit_rows += chunk.sampling ? 1 : 0;
    longest = std::max(longest, chunk.length);
    penalties += chunk.penalties.size();
  }
  if (every_token) size.logit_rows = size.tokens;
  // A graph holds the table's width, so the width changes only when the longest sequence has doubled.
  const auto pages = static_cast<std::uint64_t>(ceil_div(longest, network_->info().page.tokens));
  if (penalties > 0) penalties = std::bit_ceil(std::max(penalties, kMinPenalties));  // Likewise.
  return {size, static_cast<std::int64_t>(std::bit_ceil(std::max(pages, kMinTableWidth))),
          static_cast<std::int64_t>(penalties)};
}

Runner::Layout Runner::lay_out_transfers(const Shape& shape, Arena& arena) {
  const auto [tokens, sequences, logit_rows] = shape.size;
  Layout layout;
  layout.step.tokens = arena.take(DType::int32, {tokens});
  layout.step.token_starts = arena.take(DType::int32, {sequences + 1});
  layout.step.lengths = arena.take(DType::int32, {sequences});
  layout.step.page_table = arena.take(DType::int32, {sequences, shape.table_width});
  layout.step.logit_rows = arena.take(DType::int32, {logit_rows});
  layout.sampling = static_cast<SamplingRow*>(arena.take(sequences * sizeof(SamplingRow)));
  layout.penalties = static_cast<Penalty*>(arena.take(shape.penalties * sizeof(Penalty)));
  layout.input_bytes = arena.used_bytes();
  layout.sampled = arena.take(DType::int32, {logit_rows});
  layout.staging_bytes = arena.used_bytes();
  return layout;
}

Runner::Layout Runner::staging_layout(const Shape& shape) const {
  Arena arena(staging_.get(), Device::cpu());
  return lay_out_transfers(shape, arena);
}

Runner::Layout Runner::device_layout(const Shape& shape) const {
  Arena arena(device_memory_.get(), network_->info().device);
  Layout layout = lay_out_transfers(shape, arena);
  layout.step.logits = arena.take(DType::float32, {shape.size.logit_rows, network_->info().vocabulary_size});
  layout.step.scratch.data = arena.take(0);
  layout.bytes_before_scratch = arena.used_bytes();
  return layout;
}

void Runner::reserve(const Shape& shape) {
  const models::StepSize& size = shape.size;
  const models::StepSize& held = capacity_.size;
  if (size.tokens <= held.tokens && size.sequences <= held.sequences && size.logit_rows <= held.logit_rows &&
      shape.table_width <= capacity_.table_width && shape.penalties <= capacity_.penalties) {
    return;
  }
  // Doubling keeps the reallocations, each of which drops the graphs, few.
  const auto fit = [](std::int64_t wanted, std::int64_t old) {
    return std::max(old, static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(wanted))));
  };
  const Shape capacity{{fit(size.tokens, held.tokens), fit(size.sequences, held.sequences),
                        fit(size.logit_rows, held.logit_rows)},
                       fit(shape.table_width, capacity_.table_width),
                       std::max(shape.penalties, capacity_.penalties)};
  release();
  const Layout layout = device_layout(capacity);  // Without memory, it gives the sizes.
  const std::size_t bytes = layout.bytes_before_scratch + network_->scratch_bytes(capacity.size);
  staging_ = runtime_->allocate_staging(layout.staging_bytes);
  device_memory_ = runtime_->allocate(bytes);
  device_bytes_ = bytes;
  capacity_ = capacity;
}

void Runner::release() {
  graphs_.clear();
  staging_.reset();
  device_memory_.reset();
  device_bytes_ = 0;
  capacity_ = {};
}

Runner::Layout Runner::upload(std::span<const Chunk> chunks, const Shape& shape, const PagePool& cache) {
  reserve(shape);
  const Layout host = staging_layout(shape);
  Layout device = device_layout(shape);

  std::int32_t start = 0;
  std::int32_t sampled = 0;
  Penalty* penalty = host.penalties;
  for (std::int64_t s = 0; s < std::ssize(chunks); ++s) {
    const Chunk& chunk = chunks[s];
    const auto count = static_cast<std::int32_t>(chunk.tokens.size());
    std::ranges::copy(chunk.tokens, integers(host.step.tokens) + start);
    integers(host.step.token_starts)[s] = start;
    integers(host.step.lengths)[s] = static_cast<std::int32_t>(chunk.length);
    start += count;

    std::int32_t* row = integers(host.step.page_table) + s * shape.table_width;
    const std::int64_t pages = cache.pages_for(chunk.length);
    std::fill(std::copy_n(chunk.pages.begin(), pages, row), row + shape.table_width, 0);
    if (chunk.sampling) {
      integers(host.step.logit_rows)[sampled] = start - 1;
      for (const Penalty& given : chunk.penalties) *penalty++ = {sampled, given.token, given.amount};
      host.sampling[sampled++] = *chunk.sampling;
    }
    device.step.max_new_tokens = std::max(device.step.max_new_tokens, count);
  }
  integers(host.step.token_starts)[chunks.size()] = start;
  std::fill(penalty, host.penalties + shape.penalties, Penalty{});
  if (shape.size.logit_rows == start) {
    std::iota(integers(host.step.logit_rows), integers(host.step.logit_rows) + start, 0);
  }

  device.step.cache = cache.data();
  device.step.cache_pages = cache.pages();
  device.step.scratch.bytes = device_bytes_ - device.bytes_before_scratch;
  device.step.stream = {stream_.get()};
  runtime_->copy(device_memory_.get(), staging_.get(), host.input_bytes, device.step.stream);
  return device;
}

void Runner::replay(const Shape& shape, const PagePool& cache, const std::function<void()>& work) {
  const std::pair cache_now(cache.data(), cache.pages());
  if (std::exchange(captured_cache_, cache_now) != cache_now) graphs_.clear();
  const std::tuple key(shape.size.sequences, shape.table_width, shape.penalties);
  if (const auto graph = graphs_.find(key); graph != graphs_.end()) {
    graph->second();
    return;
  }
  // The first run is direct, as whatever an operator sets up on first use may not be allowed in a capture.
  work();
  if (graphs_.size() == kMaxGraphs) graphs_.clear();
  graphs_.emplace(key, runtime_->capture({stream_.get()}, work));
}

std::span<const std::int32_t> Runner::sample(std::span<const Chunk> chunks, const PagePool& cache) {
  const Shape shape = shape_of(chunks, false);
  const Layout device = upload(chunks, shape, cache);
  const std::int64_t rows = shape.size.logit_rows;
  const auto work = [network = network_.get(), device, rows, penalties = shape.penalties] {
    network->forward(device.step);
    if (penalties > 0) ops::penalize({device.step.logits, device.penalties, penalties, device.step.stream});
    if (rows > 0) ops::sample({device.step.logits, device.sampling, device.sampled, device.step.stream});
  };
  if (rows == shape.size.tokens) {
    replay(shape, cache, work);
  } else {
    work();
  }
  std::int32_t* tokens = integers(staging_layout(shape).sampled);
  if (rows > 0) runtime_->copy(tokens, device.sampled.data, rows * sizeof(std::int32_t), device.step.stream);
  runtime_->synchronize(device.step.stream);
  return {tokens, static_cast<std::size_t>(rows)};
}

void Runner::logits(const Chunk& chunk, const PagePool& cache, float* logits) {
  const std::span chunks(&chunk, 1);
  const models::Step step = upload(chunks, shape_of(chunks, true), cache).step;
  network_->forward(step);
  runtime_->copy(logits, step.logits.data, step.logits.elements() * sizeof(float), step.stream);
  runtime_->synchronize(step.stream);
}

}  // namespace halfbyte::engine
