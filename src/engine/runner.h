// Queues steps on the device: the page copies, one upload and the network. It never waits, unless a buffer
// grows.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "engine/buffer.h"
#include "engine/scheduler.h"
#include "models/network.h"

namespace halfbyte::engine {

class Runner {
 public:
  /// `drawn` is where the device finds the tokens of sequences that are `drawing`.
  Runner(std::shared_ptr<const models::Network> network, const std::int32_t* drawn, Stream stream);

  /// Makes the batch's copies, and readies its step with room for `spare_rows` more logits. An
  /// OutOfMemoryError comes after the copies, and leaves all else as it was.
  void prepare(const Batch& batch, const cache::ModelCache& cache, std::int64_t spare_rows);

  /// Queues that step. The step before the last must have ended, since this one takes its staging memory. A
  /// replayable batch is recorded as a graph when its shape first comes.
  void forward(const Batch& batch, const cache::ModelCache& cache);

  /// float32 [rows, vocabulary]: each chunk's rows in turn, and then the spare ones.
  TensorView logits(std::int64_t rows) const;

  std::int64_t logit_capacity() const {
    return static_cast<std::int64_t>(logits_.bytes() / sizeof(float)) / network_->info().vocabulary_size;
  }

  std::size_t bytes() const { return inputs_.bytes() + logits_.bytes() + scratch_.bytes(); }

 private:
  struct Inputs;

  Inputs lay_out(void* memory, Device device) const;
  void fill(const Batch& batch, const cache::ModelCache& cache, const Inputs& host) const;
  void replay(const std::function<void()>& work);

  std::shared_ptr<const models::Network> network_;
  Runtime* runtime_;
  const std::int32_t* drawn_;
  Stream stream_;

  // The prepared step.
  models::StepSize size_;
  std::int64_t table_width_ = 0;
  std::vector<std::int32_t> token_starts_;
  std::vector<std::int32_t> lengths_;
  models::StepPlan plan_;

  std::array<Buffer, 2> staging_;  ///< They take turns.
  Buffer inputs_;
  Buffer logits_;
  Buffer scratch_;
  models::StepSize scratch_capacity_;

  /// By the sequences, the table's width and the plan's counts. One that could not be made is empty. They
  /// hold the addresses of the buffers and of the pools.
  std::map<std::vector<std::int32_t>, std::function<void()>> graphs_;
  cache::ByKind<std::pair<void*, std::int64_t>> recorded_pools_;
};

}  // namespace halfbyte::engine
