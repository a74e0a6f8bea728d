// Joins the scheduler, the runner and the sampler. One thread takes its turns; others only send commands.
//
// On a GPU a turn queues step N + 1, waits for the tokens of step N, and queues the draws of step N + 1. So
// the device always has a step to run while the host hands out tokens and prepares the next. A request that
// stops at step N has one token too many in step N + 1, which is dropped. The CPU has nothing to gain from
// that, and ends each step in its turn.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_set>
#include <vector>

#include "engine/job.h"
#include "engine/runner.h"
#include "engine/sampler.h"
#include "engine/scheduler.h"

namespace halfbyte::engine {

struct MemoryUse {
  std::size_t weight_bytes = 0;
  std::size_t cache_bytes = 0;
  std::size_t buffer_bytes = 0;
};

struct Command {
  enum class Kind { start, cancel, mask, caught_up };

  Kind kind = Kind::start;
  std::shared_ptr<Job> job;
  std::optional<std::size_t> request;  ///< A cancellation without one is for all.
  std::vector<std::uint32_t> mask;
};

class Loop {
 public:
  /// Of the options it reads `max_batch`, `prefill_chunk`, `max_cache_tokens` and `reuse_prefixes`.
  Loop(std::shared_ptr<const models::Network> network, const ModelOptions& options);

  // These are safe from any thread, and never wait for a step.
  void send(Command command);
  ModelStats stats() const;
  MemoryUse memory_use() const;

  /// Returns false if it has nothing to do until the next command. A fault in a step ends the requests that
  /// were in it.
  bool turn();

 private:
  /// One row of logits that is with the sampler.
  struct Row {
    enum class Kind { unused, scored, last_of_prompt, drawn };

    Task* task = nullptr;
    Kind kind = Kind::unused;
  };

  bool step();
  void obey();
  void obey(Command& command);
  void queue(Batch& batch);
  void await_masks(const Batch& batch);
  bool awaits_late_mask();
  void await_command(std::chrono::microseconds patience);
  void write_outputs(const Batch& batch);
  void draw(const Batch& batch);
  Draw draw_for(Task& task, std::int64_t position);
  void hold_logits(Task& task, const TensorView& row);
  void drop_logits(Task& task);
  void collect();
  void accept(Task& task, std::size_t row);

  void update_rest(Task& task);
  void end(Task& task);
  void fail_job(Job& job, const std::exception_ptr& error);
  void fail_not_finite(Job& job, const char* what);
  Job::News& news(Job& job);
  void deliver();

  std::shared_ptr<const models::Network> network_;
  Runtime* runtime_;
  bool overlaps_;
  std::shared_ptr<void> stream_;
  cache::ModelCache cache_;
  Scheduler scheduler_;
  Sampler sampler_;
  Runner runner_;
  std::unique_ptr<Event> forwarded_;
  std::int64_t steps_ = 0;

  std::unordered_set<std::shared_ptr<Job>> jobs_;  ///< With tasks that have not ended.

  /// Jobs that ended in this turn and in the last. A batch or a row may still name their tasks.
  std::array<std::vector<std::shared_ptr<Job>>, 2> retired_;

  std::vector<Job*> in_step_;  ///< Those that a fault in this turn would leave half written.
  std::vector<Row> rows_;
  std::unordered_set<Job*> with_news_;

  cache::PagePool held_logits_;
  std::vector<Task*> holding_;

  mutable std::mutex mutex_;  ///< Guards all that follows.
  std::condition_variable commanded_;
  std::vector<Command> commands_;
  ModelStats stats_;
  MemoryUse memory_use_;
};

}  // namespace halfbyte::engine
