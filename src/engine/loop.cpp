#include "engine/loop.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "core/arithmetic.h"
#include "core/check.h"
#include "engine/limits.h"

namespace halfbyte::engine {
namespace {

using Clock = std::chrono::steady_clock;

/// A request whose mask is later than this rests, and so gives way to others.
constexpr std::chrono::milliseconds kMaskPatience(500);

Task& task_of(Sequence* sequence) { return static_cast<Task&>(*sequence); }

bool is_finite(const TensorView& floats) {
  return std::ranges::all_of(std::span(static_cast<const float*>(floats.data), floats.elements()),
                             [](float value) { return std::isfinite(value); });
}

/// Whether a token is drawn from the logits at this position.
bool draws_at(const Task& task, std::int64_t position) {
  return position + 1 >= task.prompt_tokens && task.max_length > task.prompt_tokens;
}

}  // namespace

Loop::Loop(std::shared_ptr<const models::Network> network, const ModelOptions& options)
    : network_(std::move(network)),
      runtime_(&Runtime::of(network_->info().device)),
      overlaps_(uses_gpu(network_->info().device)),
      stream_(runtime_->create_stream()),
      cache_(network_->info().device, network_->info().cache, cache_limits(*network_, options),
             {stream_.get()}),
      scheduler_(cache_, scheduler_options(*network_, options)),
      sampler_(network_->info().device, most_logit_rows(*network_, options), {stream_.get()}),
      runner_(network_, sampler_.tokens(), {stream_.get()}),
      forwarded_(runtime_->create_event()),
      held_logits_(network_->info().device, network_->info().vocabulary_size * sizeof(float)),
      memory_use_{network_->info().weight_bytes} {}

void Loop::send(Command command) {
  const std::scoped_lock lock(mutex_);
  commands_.push_back(std::move(command));
  commanded_.notify_one();
}

ModelStats Loop::stats() const {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

MemoryUse Loop::memory_use() const {
  const std::scoped_lock lock(mutex_);
  return memory_use_;
}

bool Loop::turn() {
  retired_[1] = std::exchange(retired_[0], {});
  bool again = true;
  try {
    again = step();
  } catch (...) {
    // Requests that had no tokens in the step are unharmed, unless the fault came before there was one.
    cache_.forget_all();
    for (const Row& row : std::exchange(rows_, {})) in_step_.push_back(row.task->job);
    if (in_step_.empty()) {
      for (const std::shared_ptr<Job>& job : jobs_) in_step_.push_back(job.get());
    }
    for (Job* job : in_step_) fail_job(*job, std::current_exception());
  }
  in_step_.clear();
  deliver();
  return again || !retired_[0].empty() || !retired_[1].empty();
}

bool Loop::step() {
  obey();
  for (Task* task : holding_) update_rest(*task);
  const bool was_drawing = !rows_.empty();
  Batch batch = scheduler_.next();
  const bool changed =
      was_drawing || !batch.chunks.empty() || !batch.preempted.empty() || batch.starved != nullptr;
  queue(batch);
  collect();
  write_outputs(batch);
  if (overlaps_) deliver();
  await_masks(batch);
  draw(batch);
  const bool drew = !rows_.empty();
  if (!overlaps_) collect();
  return changed || drew || awaits_late_mask();
}

/// Whether others wait for a request that does not yet rest, though it lacks a mask. It then lets some time
/// pass.
bool Loop::awaits_late_mask() {
  if (scheduler_.stats().waiting == 0 || std::ranges::all_of(holding_, &Task::resting)) return false;
  await_command(kMaskPatience / 20);
  return true;
}

void Loop::await_command(std::chrono::microseconds patience) {
  std::unique_lock lock(mutex_);
  commanded_.wait_for(lock, patience, [&] { return !commands_.empty(); });
}

void Loop::obey() {
  std::vector<Command> commands;
  {
    const std::scoped_lock lock(mutex_);
    commands.swap(commands_);
  }
  for (Command& command : commands) obey(command);
}

void Loop::obey(Command& command) {
  Job& job = *command.job;
  if (command.kind == Command::Kind::start) jobs_.insert(command.job);
  if (command.kind == Command::Kind::caught_up) job.unread = false;
  for (Task& task : command.request ? std::span(&job.tasks[*command.request], 1) : std::span(job.tasks)) {
    if (task.ended) continue;
    if (command.kind == Command::Kind::start) {
      scheduler_.add(task);
    } else if (command.kind == Command::Kind::cancel) {
      end(task);
    } else {
      if (command.kind == Command::Kind::mask) task.mask.swap(command.mask);
      update_rest(task);
    }
  }
}

/// Leaves the batch without chunks if it did not fit.
void Loop::queue(Batch& batch) {
  for (const Chunk& chunk : batch.chunks) in_step_.push_back(task_of(chunk.sequence).job);
  for (Sequence* sequence : batch.preempted) drop_logits(task_of(sequence));
  std::vector<std::pair<Job*, std::exception_ptr>> failures;
  if (batch.starved != nullptr) {
    failures.emplace_back(
        task_of(batch.starved).job,
        std::make_exception_ptr(cache_too_small(network_->info(), std::ssize(batch.starved->tokens))));
  }
  if (batch.chunks.empty() && batch.copies == cache::Copies{} && holding_.empty() && failures.empty()) return;
  try {
    runner_.prepare(batch, cache_, std::ssize(holding_));
  } catch (const OutOfMemoryError&) {
    if (batch.chunks.empty()) throw;
    if (batch.tokens() == 1) failures.emplace_back(in_step_.front(), std::current_exception());
    scheduler_.retract(batch);
    batch = {};
  }
  runner_.forward(batch, cache_);
  steps_ += batch.chunks.empty() ? 0 : 1;
  for (const auto& [job, error] : failures) fail_job(*job, error);
}

/// For `Model::logits` and `Model::prefill`, which wait for the step.
void Loop::write_outputs(const Batch& batch) {
  const Stream stream{stream_.get()};
  const std::int64_t vocabulary = network_->info().vocabulary_size;
  std::int64_t end_row = 0;
  for (const Chunk& chunk : batch.chunks) {
    Task& task = task_of(chunk.sequence);
    end_row += chunk.logit_rows;
    const char* fault = nullptr;
    if (task.ended) continue;
    if (task.logits != nullptr) {
      const TensorView made = runner_.logits(end_row).slice(0, end_row - chunk.logit_rows, chunk.logit_rows);
      const TensorView out(task.logits + (chunk.end() - chunk.logit_rows) * vocabulary, DType::float32,
                           {made.elements()});
      runtime_->synchronize(stream);
      task.job->write_output([&] {
        runtime_->copy(out.data, made.data, made.elements() * sizeof(float), stream);
        runtime_->synchronize(stream);
        if (!is_finite(out)) fault = "logits are";
      });
    } else if (task.final_state != nullptr && chunk.end() == task.prompt_tokens) {
      const RwkvState state = dynamic_cast<const models::RecurrentNetwork&>(*network_).read_state(
          cache_.pool(cache::kState).address(task.held.pages[cache::kState][0]), stream);
      if (!std::ranges::all_of(std::array{state.wkv(), state.att_shift(), state.ffn_shift()}, is_finite))
        fault = "state is";
      task.job->write_output([&] { *task.final_state = state; });
      if (fault == nullptr) end(task);
    }
    if (fault != nullptr) fail_not_finite(*task.job, fault);
  }
}

/// Readers make their masks while the device runs the step. Those that are not done by its end are passed
/// over.
void Loop::await_masks(const Batch& batch) {
  constexpr std::chrono::microseconds kPollingTime(100);
  const auto lacks_mask = [](const Chunk& chunk) {
    const Task& task = task_of(chunk.sequence);
    return !task.ended && task.request.masked && task.mask.empty() && chunk.logit_rows > 0 &&
           draws_at(task, chunk.end() - 1);
  };
  if (std::ranges::none_of(batch.chunks, lacks_mask)) return;
  forwarded_->record({stream_.get()});
  for (obey(); std::ranges::any_of(batch.chunks, lacks_mask) && !forwarded_->reached(); obey()) {
    await_command(kPollingTime);
  }
}

void Loop::draw(const Batch& batch) {
  const std::vector<Task*> late = holding_;
  std::vector<Draw> draws;
  for (const Chunk& chunk : batch.chunks) {
    for (std::int64_t position = chunk.end() - chunk.logit_rows; position < chunk.end(); ++position)
      draws.push_back(draw_for(task_of(chunk.sequence), position));
  }
  for (Task* task : late) {
    const auto row = std::ssize(draws);
    if (task->mask.empty() || row == runner_.logit_capacity()) continue;
    runtime_->copy(runner_.logits(row + 1).slice(0, row, 1).data, held_logits_.address(task->held_logits),
                   held_logits_.page_bytes(), {stream_.get()});
    drop_logits(*task);
    draws.push_back(draw_for(*task, std::ssize(task->tokens) - 1));
  }
  // Even without draws, a step is waited for before the next but one is queued.
  if (draws.empty() && !batch.chunks.empty()) rows_.push_back({&task_of(batch.chunks[0].sequence)});
  if (!rows_.empty()) sampler_.start(runner_.logits(std::ssize(draws)), draws);
}

/// Adds the next row.
Draw Loop::draw_for(Task& task, std::int64_t position) {
  const auto index = static_cast<std::int32_t>(rows_.size());
  Row& row = rows_.emplace_back(Row{&task});
  const Request& request = task.request;
  if (task.ended) return {};
  if (!draws_at(task, position)) {
    if (position + 1 == task.prompt_tokens) row.kind = Row::Kind::last_of_prompt;
    if (position + 1 == task.prompt_tokens || !request.prompt_logprobs) return {};
    row.kind = Row::Kind::scored;
    return {.sampling = {.given = task.tokens[position + 1]}, .logprobs = request.prompt_logprobs};
  }
  if (request.masked && task.mask.empty()) {
    hold_logits(task, runner_.logits(index + 1).slice(0, index, 1));
    return {};
  }
  row.kind = Row::Kind::drawn;
  task.drawing = index;
  const std::uint64_t seed = random_bits(request.seed, position + 1 - task.prompt_tokens);
  return {{seed, request.temperature, request.top_p, request.top_k, request.min_p},
          task.adjustments.list(),
          std::exchange(task.mask, {}),
          request.logprobs};
}

void Loop::hold_logits(Task& task, const TensorView& row) {
  if (held_logits_.free_pages() == 0) held_logits_.grow(2 * held_logits_.pages() + 1, {stream_.get()});
  task.held_logits = held_logits_.take();
  holding_.push_back(&task);
  runtime_->copy(held_logits_.address(task.held_logits), row.data, held_logits_.page_bytes(),
                 {stream_.get()});
  task.held_since = Clock::now();
}

void Loop::drop_logits(Task& task) {
  if (task.held_logits == cache::kNoPage) return;
  held_logits_.release(std::exchange(task.held_logits, cache::kNoPage));
  std::erase(holding_, &task);
}

void Loop::collect() {
  if (rows_.empty()) return;
  sampler_.wait();
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    Task& task = *rows_[i].task;
    if (task.ended) continue;
    if (rows_[i].kind == Row::Kind::drawn) {
      accept(task, i);
    } else if (rows_[i].kind == Row::Kind::last_of_prompt) {
      end(task);
    } else if (rows_[i].kind == Row::Kind::scored) {
      std::optional<Logprobs> logprobs = sampler_.logprobs(i);
      logprobs ? task.prompt_logprobs.push_back(std::move(*logprobs))
               : fail_not_finite(*task.job, "logits are");
    }
  }
  rows_.clear();
}

void Loop::accept(Task& task, std::size_t row) {
  const Request& request = task.request;
  TokenEvent event{.request = task.index, .token = sampler_.tokens()[row]};
  if (request.logprobs) event.logprobs = sampler_.logprobs(row);
  if (event.token == SamplingRow::kNotFinite || (request.logprobs && !event.logprobs)) {
    return fail_not_finite(*task.job, "logits are");
  }
  scheduler_.commit(task, event.token);
  task.adjustments.add(event.token, request);
  if (std::ssize(task.tokens) == task.max_length) event.finish = Finish::length;
  if (std::ranges::find(request.stop_tokens, event.token) != request.stop_tokens.end())
    event.finish = Finish::stop;
  if (news(*task.job).events.emplace_back(std::move(event)).finish != Finish::none) end(task);
}

void Loop::update_rest(Task& task) {
  if (task.ended) return;
  const bool lacks_mask = task.held_logits != cache::kNoPage && task.mask.empty();
  scheduler_.set_resting(task,
                         task.job->unread || (lacks_mask && Clock::now() - task.held_since > kMaskPatience));
}

void Loop::end(Task& task) {
  scheduler_.remove(task);
  drop_logits(task);
  task.ended = true;
  task.tokens = std::vector<std::int32_t>();
  task.adjustments = {};
  news(*task.job).ended.push_back(task.index);
  if (--task.job->live_tasks > 0) return;
  retired_[0].push_back(task.job->shared_from_this());
  jobs_.erase(retired_[0].back());
}

void Loop::fail_job(Job& job, const std::exception_ptr& error) {
  if (job.live_tasks == 0) return;
  news(job).error = error;
  for (Task& task : job.tasks) {
    task.shares_prefixes = false;
    if (!task.ended) end(task);
  }
}

void Loop::fail_not_finite(Job& job, const char* what) {
  // A NaN can reach the keys of the tokens before it in its chunk, which another request might then reuse.
  cache_.forget_all();
  fail_job(job, std::make_exception_ptr(Error(
                    concat("the model's ", what,
                           " not finite: its weights are damaged, or its activations overflow (with dtype "
                           "float16, try bfloat16)"))));
}

Job::News& Loop::news(Job& job) {
  with_news_.insert(&job);
  return job.news;
}

void Loop::deliver() {
  {
    // First, so that whoever hears of an end finds its pages free.
    const std::scoped_lock lock(mutex_);
    stats_ = scheduler_.stats();
    stats_.steps = steps_;
    memory_use_.cache_bytes = cache_.counts().bytes;
    memory_use_.buffer_bytes = runner_.bytes() + sampler_.bytes() + held_logits_.bytes();
  }
  for (Job* job : std::exchange(with_news_, {})) {
    if (!job->deliver()) continue;
    job->unread = true;
    for (Task& task : job->tasks) update_rest(task);
  }
}

}  // namespace halfbyte::engine
