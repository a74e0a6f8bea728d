#include "engine/scheduler.h"

#include <span>
#include <utility>

#include "core/arithmetic.h"

namespace halfbyte::engine {
namespace {

/// About where a token's attention costs as much as its GEMMs. While others decode, a prompt's chunks shrink
/// with their depth, so that their tokens come at an even pace.
constexpr std::int64_t kDoublingDepth = 16384;

/// A decoder's chat template may end a prompt with some tokens, such as "<think>", that the next turn drops.
constexpr std::int64_t kReplyOpening = 8;

/// The size of the graph that runs a decode step. GEMMs take rows in eights anyway.
std::int64_t bucket(std::int64_t sequences) {
  return sequences <= 4 ? sequences : round_up(sequences, sequences <= 128 ? 8 : 16);
}

/// The tokens that a prefix may stand in for: the last must run, and so must any whose logits are wanted.
cache::Tokens reusable(const Sequence& sequence) {
  return std::span(sequence.tokens).first(std::min(sequence.next_logits, std::ssize(sequence.tokens) - 1));
}

void add_chunk(Sequence& sequence, std::int64_t count, Batch& batch) {
  const std::int64_t end = sequence.computed + count;
  batch.chunks.push_back(
      {&sequence, sequence.computed, count, std::max<std::int64_t>(end - sequence.next_logits, 0)});
  sequence.computed = end;
  sequence.next_logits = std::max(sequence.next_logits, end);
}

}  // namespace

std::int64_t Batch::tokens() const {
  std::int64_t tokens = padding;
  for (const Chunk& chunk : chunks) tokens += chunk.count;
  return tokens;
}

std::int64_t Batch::logit_rows() const {
  std::int64_t rows = 0;
  for (const Chunk& chunk : chunks) rows += chunk.logit_rows;
  return rows;
}

void Scheduler::add(Sequence& sequence) {
  sequence.arrival = arrivals_++;
  waiting_.emplace_hint(waiting_.end(), sequence.arrival, &sequence);
  ++sequences_;
}

void Scheduler::remove(Sequence& sequence) {
  if (!sequence.held.empty()) vacate(sequence);
  waiting_.erase(sequence.arrival);
  --sequences_;
}

void Scheduler::set_resting(Sequence& sequence, bool resting) {
  sequence.resting = resting;
  if (resting) {
    waiting_.erase(sequence.arrival);
  } else if (sequence.held.empty()) {
    waiting_.emplace(sequence.arrival, &sequence);
  }
}

void Scheduler::commit(Sequence& sequence, std::int32_t token) {
  sequence.tokens.push_back(token);
  sequence.drawing = -1;
  ++counts_.generated_tokens;
}

void Scheduler::retract(const Batch& batch) {
  most_tokens_ = std::max<std::int64_t>((batch.tokens() - batch.padding) / 2, 1);
  steps_until_retry_ = kShortSteps;
  for (const Chunk& chunk : batch.chunks) {
    chunk.sequence->computed = chunk.first;
    chunk.sequence->next_logits -= chunk.logit_rows;
  }
}

ModelStats Scheduler::stats() const {
  ModelStats stats = counts_;
  stats.running = std::ssize(running_);
  stats.waiting = sequences_ - stats.running;
  const cache::ModelCache::Counts counts = cache_.counts();
  stats.pages = counts.pages;
  stats.held_pages = counts.held;
  stats.idle_pages = counts.idle;
  return stats;
}

Batch Scheduler::next() {
  if (--steps_until_retry_ == 0) most_tokens_ = std::numeric_limits<std::int64_t>::max();
  Batch batch;
  for (Sequence* sequence : running_) {
    publish(*sequence, batch);
    cache_.slide(sequence->held, sequence->computed);
    // A prompt keeps the room that its window has just left.
    if (sequence->unread() > 1)
      cache_.extend(sequence->held, sequence->computed + std::min(sequence->unread(), options_.step_tokens));
  }
  schedule_decoding(batch);
  schedule_prompts(batch);
  std::ranges::stable_sort(batch.chunks, {},
                           [](const Chunk& chunk) { return chunk.count == 1 ? -chunk.end() : 0; });
  if (options_.pads) pad(batch);
  return batch;
}

/// Lets others find what the earlier steps have read.
void Scheduler::publish(Sequence& sequence, Batch& batch) {
  if (!sequence.shares_prefixes || sequence.computed < kLeastReuse) return;
  const std::int64_t page_tokens = cache_.format().page_tokens;
  const cache::Tokens read = std::span(sequence.tokens).first(sequence.computed);
  if (sequence.snapshots.erase(sequence.computed) > 0) cache_.snapshot(read, sequence.held, batch.copies);
  if (page_tokens > 0 && (sequence.published < std::min(sequence.computed, sequence.prompt_tokens) ||
                          sequence.published / page_tokens < sequence.computed / page_tokens)) {
    cache_.publish(read, sequence.held, std::exchange(sequence.published, sequence.computed));
  }
}

void Scheduler::schedule_decoding(Batch& batch) {
  for (const std::vector<Sequence*> all = running_; Sequence * sequence : all) {
    if (sequence->resting || sequence->held.empty() || sequence->unread() < 1 ||
        std::ssize(batch.chunks) >= most_tokens_)
      continue;
    if (cache_.format().is_long(sequence->computed + 1) && !sequence->held.is_long) {
      preempt(*sequence, batch);  // All of its keys must be made again.
    } else if (extend(*sequence, batch) && sequence->unread() == 1) {
      add_chunk(*sequence, 1, batch);
    }
  }
}

/// Finds a page for the next token. Only sequences that rest or came later lose theirs, so none that is in
/// the batch.
bool Scheduler::extend(Sequence& sequence, Batch& batch) {
  while (!cache_.extend(sequence.held, sequence.computed + 1, /*alone=*/running_.size() == 1)) {
    if (preempt_resting(batch)) continue;
    if (running_.size() == 1 && !cache_.has_rival_pools()) {
      batch.starved = &sequence;
      return false;
    }
    preempt(*running_.back(), batch);
    if (sequence.held.empty()) return false;
  }
  return true;
}

void Scheduler::schedule_prompts(Batch& batch) {
  const std::int64_t decoding = std::ssize(batch.chunks);
  std::int64_t budget = std::min(std::max(options_.step_tokens - decoding, ceil_div(options_.step_tokens, 4)),
                                 most_tokens_ - decoding);
  std::vector<Sequence*> readers;
  for (Sequence* sequence : running_) {
    if (!sequence->resting && sequence->unread() > 1) readers.push_back(sequence);
  }
  if (batch.preempted.empty() && batch.starved == nullptr) admit(budget, readers, batch);

  // At first none gets more than half, so that a short prompt does not wait for the whole of a long one.
  std::vector<std::int64_t> counts(readers.size());
  std::int64_t scored_rows = kMaxScoredRows;
  for (const std::int64_t share : {ceil_div(budget, 2), budget}) {
    for (std::size_t i = 0; i < readers.size() && budget > 0; ++i) {
      const Sequence& sequence = *readers[i];
      const std::int64_t end = sequence.computed + counts[i];
      const std::int64_t depth = decoding > 0 && cache_.format().has(cache::kWhole) ? sequence.computed : 0;
      const std::int64_t affordable =
          ceil_div(std::min(share, budget) * kDoublingDepth, kDoublingDepth + depth);
      std::int64_t count =
          std::min({sequence.unread() - counts[i], affordable, cache_.capacity(sequence.held) - end});
      if (!sequence.snapshots.empty()) count = std::min(count, *sequence.snapshots.begin() - end);
      if (sequence.next_logits + 1 < sequence.prompt_tokens) {
        const std::int64_t unscored = std::max<std::int64_t>(sequence.next_logits - end, 0);
        count = std::min(count, unscored + scored_rows);
        scored_rows -= std::max<std::int64_t>(count - unscored, 0);
      }
      counts[i] += count;
      budget -= count + count * depth / kDoublingDepth;
    }
  }
  for (std::size_t i = 0; i < readers.size(); ++i) {
    if (counts[i] > 0) add_chunk(*readers[i], counts[i], batch);
  }
}

/// Admits sequences for as long as the step has room for a start of their prompts.
void Scheduler::admit(std::int64_t budget, std::vector<Sequence*>& readers, Batch& batch) {
  const auto claim = [half = ceil_div(budget, 2)](const Sequence* reader) {
    return std::min(reader->unread(), half);
  };
  for (const Sequence* reader : readers) budget -= claim(reader);
  std::int64_t passed = 0;
  for (auto next = waiting_.begin(); next != waiting_.end() && budget > 0 && passed < options_.max_batch;) {
    Sequence& sequence = *next->second;
    const bool full = std::ssize(running_) >= options_.max_batch;
    if (full && std::ranges::none_of(running_, &Sequence::resting)) return;
    if (follows_reader(sequence, find_prefix(sequence).tokens, readers)) {
      ++next;
      ++passed;
      continue;
    }
    if (full) preempt_resting(batch);
    for (bool cleared = false; !begin(sequence, batch);) {
      if (preempt_resting(batch)) continue;
      if (running_.empty() && cache_.has_rival_pools() && !std::exchange(cleared, true)) {
        cache_.clear();
        batch.copies = {};
        continue;
      }
      if (running_.empty()) batch.starved = &sequence;
      return;
    }
    next = waiting_.erase(next);
    readers.push_back(&sequence);
    budget -= claim(&sequence);
  }
}

cache::ModelCache::Hit Scheduler::find_prefix(const Sequence& sequence) const {
  const bool is_long = cache_.format().is_long(std::ssize(sequence.tokens));
  if (!sequence.shares_prefixes) return {.is_long = is_long};
  const cache::ModelCache::Hit hit = cache_.find(reusable(sequence), is_long);
  return hit.tokens >= kLeastReuse ? hit : cache::ModelCache::Hit{.common = hit.common, .is_long = is_long};
}

/// Whether another sequence is about to read much more of this one's prompt than the `found` tokens. It then
/// waits for that, as do the further samples of one prompt.
bool Scheduler::follows_reader(const Sequence& sequence, std::int64_t found,
                               const std::vector<Sequence*>& readers) const {
  if (!sequence.shares_prefixes) return false;
  return std::ranges::any_of(readers, [&](Sequence* reader) {
    if (!reader->shares_prefixes) return false;
    const std::int64_t common = cache::common_tokens(reader->tokens, reusable(sequence));
    if (common < found + kLeastReuse || common <= reader->computed) return false;
    if (cache_.format().has(cache::kState)) reader->snapshots.insert(common);
    return true;
  });
}

bool Scheduler::begin(Sequence& sequence, Batch& batch) {
  const cache::ModelCache::Hit hit = find_prefix(sequence);
  if (!cache_.begin(hit, std::ssize(sequence.tokens), hit.tokens + options_.step_tokens, sequence.held,
                    batch.copies))
    return false;
  running_.insert(std::ranges::upper_bound(running_, sequence.arrival, {}, &Sequence::arrival), &sequence);
  sequence.computed = sequence.published = hit.tokens;
  if (std::exchange(sequence.was_admitted, true)) return true;

  sequence.cached_tokens = hit.tokens;
  counts_.prompt_tokens += sequence.prompt_tokens;
  counts_.cached_tokens += hit.tokens;
  if (cache_.format().has(cache::kState) && sequence.shares_prefixes) {
    // Where it leaves an earlier prompt, as after a system message; and all that the next turn is sure to
    // repeat.
    const std::int64_t opening = cache_.format().is_hybrid() ? kReplyOpening : 1;
    for (const std::int64_t length : {hit.common, sequence.prompt_tokens - opening}) {
      if (length >= hit.tokens + kLeastReuse) sequence.snapshots.insert(length);
    }
  }
  return true;
}

bool Scheduler::preempt_resting(Batch& batch) {
  const auto resting = std::ranges::find_if(running_, &Sequence::resting);
  if (resting == running_.end()) return false;
  preempt(**resting, batch);
  return true;
}

void Scheduler::preempt(Sequence& sequence, Batch& batch) {
  vacate(sequence);
  // Logits that no token was drawn from are made again.
  if (sequence.drawing < 0 && sequence.max_length > sequence.prompt_tokens)
    sequence.next_logits = std::min(sequence.next_logits, std::ssize(sequence.tokens) - 1);
  if (!sequence.resting) waiting_.emplace(sequence.arrival, &sequence);
  batch.preempted.push_back(&sequence);
  ++counts_.preemptions;
}

/// Its pages stay in the cache for as long as nobody needs the room.
void Scheduler::vacate(Sequence& sequence) {
  const bool kept = sequence.shares_prefixes && sequence.computed >= kLeastReuse &&
                    sequence.computed <= std::ssize(sequence.tokens);
  cache_.release(std::span(sequence.tokens).first(kept ? sequence.computed : 0), sequence.held,
                 sequence.published);
  sequence.computed = sequence.published = 0;
  sequence.snapshots.clear();
  std::erase(running_, &sequence);
}

void Scheduler::pad(Batch& batch) {
  const std::int64_t sequences = std::ssize(batch.chunks);
  if (sequences == 0 || batch.tokens() != sequences || batch.logit_rows() != sequences) return;
  const std::int64_t missing = bucket(sequences) - sequences;
  if (sequences + missing > most_tokens_ || !cache_.make_room(missing)) return;
  batch.padding = missing;
  batch.replayable = true;
}

}  // namespace halfbyte::engine
