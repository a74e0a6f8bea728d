#include "engine/job.h"

#include <utility>

#include "core/check.h"

namespace halfbyte::engine {

Job::Job(std::vector<Task> given)
    : tasks(std::move(given)), progress_(tasks.size()), unfinished_(tasks.size()) {
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    Task& task = tasks[i];
    task.job = this;
    task.index = i;
    if (task.request.state) task.initial_state = &*task.request.state;
    set_lacks_mask(progress_[i], task.request.masked && task.max_length > task.prompt_tokens);
    if (task.ended) finish(progress_[i]);
  }
  live_tasks = unfinished_;
}

void Job::set_lacks_mask(Progress& progress, bool lacks) {
  if (progress.finished || progress.lacks_mask == lacks) return;
  progress.lacks_mask = lacks;
  lacks ? ++lacking_masks_ : --lacking_masks_;
}

void Job::finish(Progress& progress) {
  set_lacks_mask(progress, false);
  if (!std::exchange(progress.finished, true)) --unfinished_;
}

void Job::announce() {
  if (!is_ready()) return;
  ready_.notify_all();
  if (notify_) std::exchange(notify_, nullptr)();
}

bool Job::deliver() {
  News brought = std::exchange(news, {});
  const std::scoped_lock lock(mutex_);
  const std::size_t before = events_.size();
  for (TokenEvent& event : brought.events) {
    Progress& progress = progress_[event.request];
    if (progress.finished) continue;
    progress.read_prompt = true;
    set_lacks_mask(progress, tasks[event.request].request.masked);
    events_.push_back(std::move(event));
  }
  if (brought.error && unfinished_ > 0) error_ = brought.error;
  for (const std::size_t request : brought.ended) {
    progress_[request].read_prompt |= !progress_[request].finished && !brought.error;
    finish(progress_[request]);
  }
  announce();
  return events_.size() > before && ++unread_steps_ == kMaxUnreadSteps;
}

void Job::write_output(const std::function<void()>& write) {
  const std::scoped_lock lock(mutex_);
  if (unfinished_ > 0) write();
}

std::vector<TokenEvent> Job::take(std::optional<std::chrono::milliseconds> patience, bool& caught_up) {
  std::unique_lock lock(mutex_);
  const auto ready = [&] { return is_ready(); };
  if (!patience) {
    ready_.wait(lock, ready);
  } else if (patience->count() > 0) {
    ready_.wait_for(lock, *patience, ready);
  }
  if (events_.empty() && error_) std::rethrow_exception(std::exchange(error_, nullptr));
  if (events_.empty() && unfinished_ > 0 && unfinished_ == lacking_masks_) {
    fail("step: every request is waiting for a mask from allow");
  }
  caught_up = is_behind();
  unread_steps_ = 0;
  return std::exchange(events_, {});
}

void Job::when_ready(std::function<void()> notify) {
  const std::scoped_lock lock(mutex_);
  notify_ = std::move(notify);
  announce();
}

void Job::note_mask(std::size_t request) {
  const std::scoped_lock lock(mutex_);
  if (!progress_[request].lacks_mask && !progress_[request].finished) {
    fail("request: expected one that is waiting for a mask, found ", request);
  }
  set_lacks_mask(progress_[request], false);
}

bool Job::cancel(std::optional<std::size_t> request) {
  const std::scoped_lock lock(mutex_);
  const std::size_t before = unfinished_;
  if (request) {
    finish(progress_[*request]);
    std::erase_if(events_, [&](const TokenEvent& event) { return event.request == *request; });
  } else {
    for (Progress& progress : progress_) finish(progress);
    events_.clear();
    error_ = nullptr;
  }
  announce();
  return unfinished_ < before;
}

bool Job::done() const {
  const std::scoped_lock lock(mutex_);
  return unfinished_ == 0 && events_.empty() && !error_;
}

bool Job::has_read_prompt(std::size_t request) const {
  const std::scoped_lock lock(mutex_);
  return progress_[request].read_prompt;
}

}  // namespace halfbyte::engine
