#include "halfbyte/generation.h"

#include <utility>

#include "core/check.h"
#include "engine/engine.h"
#include "engine/requests.h"

namespace halfbyte {

using engine::Command;

/// What the copies of a Generation share. It keeps the engine alive, which the loop's own references to the
/// job do not.
class Generation::Handle {
 public:
  Handle(std::shared_ptr<engine::Engine> owner, std::shared_ptr<engine::Job> requests)
      : engine(std::move(owner)), job(std::move(requests)) {}
  ~Handle() { cancel({}); }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  void cancel(std::optional<std::size_t> request) const {
    if (job->cancel(request)) engine->send({Command::Kind::cancel, job, request});
  }

  std::size_t checked(std::size_t request) const {
    if (request >= job->tasks.size())
      fail("request: expected an index below ", job->tasks.size(), ", found ", request);
    return request;
  }

  std::shared_ptr<engine::Engine> engine;
  std::shared_ptr<engine::Job> job;
};

Generation::Generation(std::shared_ptr<engine::Engine> engine, std::shared_ptr<engine::Job> job)
    : handle_(std::make_shared<Handle>(std::move(engine), std::move(job))) {}

std::vector<TokenEvent> Generation::step(std::optional<std::chrono::milliseconds> patience) {
  handle_->engine->worker_.resume();
  bool caught_up = false;
  std::vector<TokenEvent> events = handle_->job->take(patience, caught_up);
  if (caught_up) handle_->engine->send({Command::Kind::caught_up, handle_->job});
  return events;
}

void Generation::when_ready(std::function<void()> notify) {
  handle_->engine->worker_.resume();
  handle_->job->when_ready(std::move(notify));
}

void Generation::allow(std::size_t request, std::span<const std::uint32_t> mask) {
  engine::check_mask(mask, handle_->job->tasks[handle_->checked(request)].request,
                     handle_->engine->info().vocabulary_size);
  handle_->job->note_mask(request);
  handle_->engine->send({Command::Kind::mask, handle_->job, request, {mask.begin(), mask.end()}});
}

void Generation::cancel(std::size_t request) { handle_->cancel(handle_->checked(request)); }
void Generation::cancel_all() { handle_->cancel({}); }
bool Generation::done() const { return handle_->job->done(); }

std::int64_t Generation::cached_tokens(std::size_t request) const {
  const engine::Job& job = *handle_->job;
  return job.has_read_prompt(handle_->checked(request)) ? job.tasks[request].cached_tokens : 0;
}

std::vector<Logprobs> Generation::prompt_logprobs(std::size_t request) const {
  const engine::Job& job = *handle_->job;
  return job.has_read_prompt(handle_->checked(request)) ? job.tasks[request].prompt_logprobs
                                                        : std::vector<Logprobs>();
}

}  // namespace halfbyte
