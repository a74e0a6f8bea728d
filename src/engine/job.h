// The requests of one Generation: what the loop keeps for each, and what passes from the loop to their
// reader.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/adjustments.h"
#include "engine/scheduler.h"

namespace halfbyte::engine {

class Job;

/// One request. From its start on, only the loop changes it.
struct Task : Sequence {
  Job* job = nullptr;
  std::size_t index = 0;
  Request request;  ///< Its prompt has become `tokens`.

  // A task that generates nothing may have one of these outputs, which belong to the caller.
  float* logits = nullptr;
  std::optional<RwkvState>* final_state = nullptr;

  Adjustments adjustments;
  std::vector<Logprobs> prompt_logprobs;
  std::vector<std::uint32_t> mask;  ///< For its next token.

  /// Where its logits wait for their mask.
  std::int32_t held_logits = cache::kNoPage;
  std::chrono::steady_clock::time_point held_since;

  bool ended = false;
};

class Job : public std::enable_shared_from_this<Job> {
 public:
  static constexpr int kMaxUnreadSteps = 64;

  /// What one step has brought.
  struct News {
    std::vector<TokenEvent> events;
    std::vector<std::size_t> ended;
    std::exception_ptr error;
  };

  /// Tasks that have ended already are never run.
  explicit Job(std::vector<Task> given);

  // For the loop.

  std::vector<Task> tasks;
  std::size_t live_tasks = 0;
  News news;
  bool unread = false;  ///< Its tasks rest.

  /// Hands over `news`. Returns whether the reader is now too far behind, and will say when it has caught up.
  bool deliver();

  /// Runs `write`, which fills an output of the caller's, unless the job has been cancelled.
  void write_output(const std::function<void()>& write);

  // For the reader, as in Generation.

  /// Sets `caught_up` if the loop is waiting to hear of this.
  std::vector<TokenEvent> take(std::optional<std::chrono::milliseconds> patience, bool& caught_up);
  void when_ready(std::function<void()> notify);
  void note_mask(std::size_t request);

  /// By default all requests. Returns whether any was unfinished.
  bool cancel(std::optional<std::size_t> request);
  bool done() const;

  /// Whether its `cached_tokens` and `prompt_logprobs` are final.
  bool has_read_prompt(std::size_t request) const;

 private:
  struct Progress {
    bool read_prompt = false;
    bool lacks_mask = false;
    bool finished = false;
  };

  // These need the lock.
  bool is_ready() const { return !events_.empty() || error_ || unfinished_ == lacking_masks_ || is_behind(); }
  bool is_behind() const { return unread_steps_ >= kMaxUnreadSteps; }
  void set_lacks_mask(Progress& progress, bool lacks);
  void finish(Progress& progress);
  void announce();

  mutable std::mutex mutex_;
  std::condition_variable ready_;
  std::function<void()> notify_;
  std::vector<Progress> progress_;
  std::size_t unfinished_ = 0;
  std::size_t lacking_masks_ = 0;
  std::vector<TokenEvent> events_;
  std::exception_ptr error_;
  int unread_steps_ = 0;
};

}  // namespace halfbyte::engine
