// Runs steps on the device: one upload, the network and the sampler, one download.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <utility>

#include "cache/page_pool.h"
#include "core/arena.h"
#include "core/runtime.h"
#include "models/network.h"
#include "ops/sample/sample.h"

namespace halfbyte::engine {

using cache::PagePool;

/// One sequence's part of a step.
struct Chunk {
  std::span<const std::int32_t> tokens;  ///< At least one.
  std::int64_t length = 0;               ///< Of the sequence, these tokens included.
  std::span<const std::int32_t> pages;
  std::optional<SamplingRow> sampling;  ///< Given if a token is to follow the last of these.
  std::span<const Penalty> penalties;   ///< For that token. The runner fills in their row.
};

/// Its buffers grow to the largest step so far. Each call has finished on the device when it returns.
class Runner {
 public:
  explicit Runner(std::shared_ptr<const models::Network> network);

  /// Returns a token for each chunk with `sampling`, valid until the next call. A step of one token from
  /// each sequence is captured as a graph, and replayed whenever its shape comes again.
  std::span<const std::int32_t> sample(std::span<const Chunk> chunks, const PagePool& cache);

  /// Writes the logits of every token of the chunk to host memory.
  void logits(const Chunk& chunk, const PagePool& cache, float* logits);

  /// Frees the buffers and the graphs.
  void release();

  std::size_t bytes() const { return device_bytes_; }

 private:
  struct Shape {
    models::StepSize size;
    std::int64_t table_width = 0;
    std::int64_t penalties = 0;  ///< With their padding.
  };
  struct Layout;

  Shape shape_of(std::span<const Chunk> chunks, bool every_token) const;
  void reserve(const Shape& shape);
  static Layout lay_out_transfers(const Shape& shape, Arena& arena);
  Layout staging_layout(const Shape& shape) const;
  Layout device_layout(const Shape& shape) const;
  Layout upload(std::span<const Chunk> chunks, const Shape& shape, const PagePool& cache);
  void replay(const Shape& shape, const PagePool& cache, const std::function<void()>& work);

  std::shared_ptr<const models::Network> network_;
  Runtime* runtime_;
  std::shared_ptr<void> stream_;

  Shape capacity_;
  std::shared_ptr<void> staging_;
  std::shared_ptr<void> device_memory_;
  std::size_t device_bytes_ = 0;

  /// By sequences, table width and penalties. They hold the addresses of the buffers and of
  /// `captured_cache_`.
  std::map<std::tuple<std::int64_t, std::int64_t, std::int64_t>, std::function<void()>> graphs_;
  std::pair<void*, std::int64_t> captured_cache_;
};

}  // namespace halfbyte::engine
