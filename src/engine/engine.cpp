#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/tensor_checks.h"
#include "device/cpu/threads.h"
#include "engine/limits.h"
#include "engine/requests.h"

namespace halfbyte::engine {

Engine::Engine(const std::shared_ptr<const models::Network>& network, const ModelOptions& options)
    : network_(network),
      reuses_prefixes_(options.reuse_prefixes),
      longest_sequence_(longest_sequence(info(), options)),
      loop_(network, options),
      worker_(info().device, [this] { return turn(); }) {
  cpu::dismiss_team();
}

bool Engine::turn() {
  cpu::set_thread_count(cpu_threads_);
  return loop_.turn();
}

void Engine::send(Command command) {
  loop_.send(std::move(command));
  worker_.wake();
}

const models::RecurrentNetwork& Engine::recurrent_network() const {
  const auto* network = dynamic_cast<const models::RecurrentNetwork*>(network_.get());
  if (network == nullptr) fail<UnsupportedError>("state: only an RWKV-7 model has one");
  return *network;
}

Task Engine::task_for(Request request) const {
  check_request(request, info().vocabulary_size, info().max_context);
  if (request.state) recurrent_network().check_state(*request.state);
  const std::int64_t length = std::ssize(request.prompt);
  // Such a prompt would hold up all later ones until the others had ended.
  const std::size_t bytes = info().cache.bytes_for(length);
  const std::size_t owned = memory_use().cache_bytes;
  if (length > longest_sequence_ ||
      (bytes > owned && bytes > owned + Runtime::of(info().device).free_bytes())) {
    throw cache_too_small(info(), length);
  }

  Task task;
  task.adjustments = Adjustments(request);
  task.prompt_tokens = length;
  // The last token is never run, so it needs no place in the context.
  task.max_length = length + std::min(request.max_tokens, longest_sequence_ - length + 1);
  task.next_logits = request.prompt_logprobs ? 0 : length - 1;
  task.shares_prefixes = reuses_prefixes_ && !request.state;
  task.ended = request.max_tokens == 0 && !request.prompt_logprobs;
  task.tokens = std::exchange(request.prompt, {});
  task.request = std::move(request);
  return task;
}

Generation Engine::start(std::vector<Request> requests) {
  std::vector<Task> tasks;
  tasks.reserve(requests.size());
  for (Request& request : requests) tasks.push_back(task_for(std::move(request)));
  return enqueue(std::move(tasks));
}

Generation Engine::start_logits(std::span<const std::int32_t> tokens, const TensorView& logits,
                                const std::optional<RwkvState>& state) {
  Task task = task_for({.prompt = {tokens.begin(), tokens.end()}, .max_tokens = 0, .state = state});
  ops::check_tensor("logits", logits, {std::ssize(tokens), info().vocabulary_size}, DType::float32,
                    Device::cpu());
  task.logits = static_cast<float*>(logits.data);
  task.next_logits = 0;
  task.ended = task.shares_prefixes = false;
  return enqueue({std::move(task)});
}

Generation Engine::start_prefill(std::span<const std::int32_t> tokens, const std::optional<RwkvState>& state,
                                 std::optional<RwkvState>& result) {
  recurrent_network();
  Task task = task_for({.prompt = {tokens.begin(), tokens.end()}, .max_tokens = 0, .state = state});
  task.final_state = &result;
  task.next_logits = task.prompt_tokens;
  task.ended = task.shares_prefixes = false;
  return enqueue({std::move(task)});
}

Generation Engine::enqueue(std::vector<Task> tasks) {
  const auto job = std::make_shared<Job>(std::move(tasks));
  Generation generation(shared_from_this(), job);
  if (job->live_tasks == 0) return generation;
  if (!uses_gpu(info().device)) {
    cpu_threads_ = cpu::thread_count();
    cpu::dismiss_team();
  }
  send({Command::Kind::start, job});
  return generation;
}

}  // namespace halfbyte::engine
