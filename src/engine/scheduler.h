// Decides which tokens run in each step, and on which pages. It has no thread, and queues nothing on a
// device.
//
// A step has one token of every sequence that is past its prompt, and fills the rest of its budget from
// prompts. Sequences are admitted in the order in which they came, each with the pages for the tokens that it
// has, and take further pages as they grow. When there are none, the sequence that came last gives up its own
// and waits. Windowed pages are taken only a step ahead, and given back as the window moves on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>
#include <set>
#include <vector>

#include "cache/model_cache.h"
#include "halfbyte/model.h"

namespace halfbyte::engine {

struct Sequence {
  /// The prompt, and then the generated tokens that the host has seen.
  std::vector<std::int32_t> tokens;
  std::int64_t prompt_tokens = 0;
  std::int64_t max_length = 0;  ///< With its last generated token, which is never run.

  /// The first position whose logits are yet to be made.
  std::int64_t next_logits = 0;

  bool shares_prefixes = false;

  /// For a recurrent model: what its slot starts from. It then shares no prefixes.
  const RwkvState* initial_state = nullptr;

  /// While the device draws the token that follows `tokens`: its row among the draws. It can be run unseen.
  std::int32_t drawing = -1;

  // The scheduler sets the others.
  std::uint64_t arrival = 0;
  bool resting = false;
  bool was_admitted = false;
  cache::Holdings held;              ///< Empty unless it is running.
  std::int64_t computed = 0;         ///< Tokens that are in its pages, once the queued steps are done.
  std::int64_t published = 0;        ///< How many of those others can find.
  std::int64_t cached_tokens = 0;    ///< Of the prompt, what it did not have to read.
  std::set<std::int64_t> snapshots;  ///< For a recurrent model, the lengths at which its state is to be kept.

  /// The tokens that could run now.
  std::int64_t unread() const {
    const std::int64_t known = std::ssize(tokens) + (drawing >= 0 ? 1 : 0);
    return std::min(known, std::max(max_length - 1, prompt_tokens)) - computed;
  }
};

/// One sequence's part of a step.
struct Chunk {
  Sequence* sequence = nullptr;
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t logit_rows = 0;  ///< So many of its last tokens need logits.

  std::int64_t end() const { return first + count; }
};

struct Batch {
  /// To be made in this order, before the step, even if that has no chunks.
  cache::Copies copies;

  /// Those of one token come first, by falling length.
  std::vector<Chunk> chunks;

  /// A decode step whose size is a bucket's, with so many made-up sequences of one token. Those take the last
  /// free pages of each pool.
  bool replayable = false;
  std::int64_t padding = 0;

  std::vector<Sequence*> preempted;

  /// One that does not fit the memory even alone. The caller removes it.
  Sequence* starved = nullptr;

  std::int64_t tokens() const;
  std::int64_t logit_rows() const;
};

struct SchedulerOptions {
  std::int64_t max_batch = 256;
  std::int64_t step_tokens = 2048;
  bool pads = false;  ///< To buckets, for a device that replays graphs.
};

class Scheduler {
 public:
  /// A shorter prefix is not worth a copy, and a short prompt stays the same computation every time.
  static constexpr std::int64_t kLeastReuse = 16;

  /// Bounds the logits of a step, beside one row for each sequence.
  static constexpr std::int64_t kMaxScoredRows = 256;

  static constexpr std::int64_t kShortSteps = 256;

  Scheduler(cache::ModelCache& cache, const SchedulerOptions& options) : cache_(cache), options_(options) {}

  /// The sequence must stay where it is until it is removed.
  void add(Sequence& sequence);
  void remove(Sequence& sequence);

  /// A sequence that rests is not run, and is the first to give up its place and its pages.
  void set_resting(Sequence& sequence, bool resting);

  /// The next step, which counts as queued from now on. The batch before it must have been queued or
  /// retracted, and the tokens of the one before that committed.
  Batch next();

  /// Takes the token that was being drawn.
  void commit(Sequence& sequence, std::int32_t token);

  /// For a batch whose copies were made, but whose buffers did not fit. The next `kShortSteps` have at most
  /// half as many tokens.
  void retract(const Batch& batch);

  /// All but `steps`.
  ModelStats stats() const;

 private:
  void publish(Sequence& sequence, Batch& batch);
  void schedule_decoding(Batch& batch);
  bool extend(Sequence& sequence, Batch& batch);
  void schedule_prompts(Batch& batch);
  void admit(std::int64_t budget, std::vector<Sequence*>& readers, Batch& batch);
  cache::ModelCache::Hit find_prefix(const Sequence& sequence) const;
  bool follows_reader(const Sequence& sequence, std::int64_t found,
                      const std::vector<Sequence*>& readers) const;
  bool begin(Sequence& sequence, Batch& batch);
  bool preempt_resting(Batch& batch);
  void preempt(Sequence& sequence, Batch& batch);
  void vacate(Sequence& sequence);
  void pad(Batch& batch);

  cache::ModelCache& cache_;
  SchedulerOptions options_;
  std::int64_t most_tokens_ = std::numeric_limits<std::int64_t>::max();
  std::int64_t steps_until_retry_ = 0;

  std::uint64_t arrivals_ = 0;
  std::vector<Sequence*> running_;              ///< By arrival.
  std::map<std::uint64_t, Sequence*> waiting_;  ///< By arrival. Those that rest are in neither.
  std::int64_t sequences_ = 0;
  ModelStats counts_;
};

}  // namespace halfbyte::engine
