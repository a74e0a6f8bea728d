#include "engine/engine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/check_number.h"
#include "core/tensor_checks.h"

namespace halfbyte {
namespace engine {

/// The requests of one Generation. The engine's lock guards it.
struct Job {
  explicit Job(std::shared_ptr<Engine> owner) : engine(std::move(owner)) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  ~Job() {
    const std::scoped_lock lock(engine->mutex_);
    engine->cancel(*this);
  }

  std::shared_ptr<Engine> engine;
  std::size_t requests = 0;
  std::size_t unfinished = 0;
  std::vector<TokenEvent> events;
  std::exception_ptr error;
};

namespace {

/// Bounds the buffer that all of a chunk's logits need.
constexpr std::int64_t kMaxLogitRows = 256;

bool is_finite(const TensorView& floats) {
  return std::ranges::all_of(std::span(static_cast<const float*>(floats.data), floats.elements()),
                             [](float value) { return std::isfinite(value); });
}

Error not_finite(const char* what) {
  return Error(concat("the model's ", what,
                      " not finite: its weights are damaged, or its activations overflow (with dtype "
                      "float16, try bfloat16)"));
}

void check_tokens(const char* name, std::span<const std::int32_t> tokens, const models::NetworkInfo& info) {
  for (const std::int32_t token : tokens) {
    if (token < 0 || token >= info.vocabulary_size) {
      fail(name, ": expected token ids from 0 to ", info.vocabulary_size - 1, ", found ", token);
    }
  }
}

void check_request(const Request& request, const models::NetworkInfo& info) {
  if (request.prompt.empty()) fail("prompt: expected at least one token, found none");
  if (std::ssize(request.prompt) > info.max_context) {
    fail("prompt: expected at most the context of ", info.max_context, " tokens, found ",
         request.prompt.size());
  }
  check_tokens("prompt", request.prompt, info);
  check_tokens("stop_tokens", request.stop_tokens, info);
  if (request.max_tokens < 0) fail("max_tokens: expected at least 0, found ", request.max_tokens);
  check_not_negative("temperature", request.temperature);
  if (request.top_k < 0) fail("top_k: expected at least 0, found ", request.top_k);
  if (std::isnan(request.top_p) || request.top_p <= 0 || request.top_p > 1) {
    fail("top_p: expected more than 0 and at most 1, found ", request.top_p);
  }
  check_penalties(request);
}

}  // namespace

void validate(const ModelOptions& options) {
  if (options.max_batch < 1) fail("max_batch: expected at least 1, found ", options.max_batch);
  if (options.prefill_chunk < 0) fail("prefill_chunk: expected at least 0, found ", options.prefill_chunk);
  if (options.max_cache_tokens < 0) {
    fail("max_cache_tokens: expected at least 0, found ", options.max_cache_tokens);
  }
}

std::int64_t prefill_chunk(const ModelOptions& options) {
  if (options.prefill_chunk > 0) return options.prefill_chunk;
  return options.device.kind == DeviceKind::cuda ? 2048 : 256;
}

Engine::Engine(std::shared_ptr<const models::Network> network, const ModelOptions& options)
    : network_(std::move(network)),
      max_batch_(options.max_batch),
      prefill_chunk_(prefill_chunk({.device = info().device, .prefill_chunk = options.prefill_chunk})),
      cache_(info().device, info().page, options.max_cache_tokens),
      runner_(network_) {
  validate(options);
}

void Engine::check(const Request& request) const {
  check_request(request, info());
  if (request.state) recurrent_network().check_state(*request.state);
}

const models::RecurrentNetwork& Engine::recurrent_network() const {
  const auto* network = dynamic_cast<const models::RecurrentNetwork*>(network_.get());
  if (network == nullptr) fail<UnsupportedError>("state: only an RWKV-7 model has one");
  return *network;
}

Generation Engine::start(std::vector<Request> requests) {
  std::list<Sequence> sequences;
  for (Request& request : requests) {
    check(request);
    // The last token is never run, so it needs no place in the context.
    request.max_tokens = std::min(request.max_tokens, info().max_context - std::ssize(request.prompt) + 1);
    sequences.push_back({.index = sequences.size(), .request = std::move(request)});
  }
  return enqueue(std::move(sequences));
}

Generation Engine::start_logits(std::span<const std::int32_t> tokens, const TensorView& logits,
                                const std::optional<RwkvState>& state) {
  Request request{.prompt = {tokens.begin(), tokens.end()}, .max_tokens = 1, .state = state};
  check(request);
  ops::check_tensor("logits", logits, {std::ssize(tokens), info().vocabulary_size}, DType::float32,
                    Device::cpu());
  return enqueue({{.request = std::move(request), .logits = static_cast<float*>(logits.data)}});
}

Generation Engine::start_prefill(std::span<const std::int32_t> tokens, const std::optional<RwkvState>& state,
                                 std::optional<RwkvState>& result) {
  recurrent_network();
  Request request{.prompt = {tokens.begin(), tokens.end()}, .max_tokens = 1, .state = state};
  check(request);
  return enqueue({{.request = std::move(request), .final_state = &result}});
}

Generation Engine::enqueue(std::list<Sequence> sequences) {
  auto job = std::make_shared<Job>(shared_from_this());
  job->requests = sequences.size();
  sequences.remove_if([](const Sequence& sequence) { return sequence.request.max_tokens == 0; });
  job->unfinished = sequences.size();
  for (Sequence& sequence : sequences) sequence.job = job.get();
  const std::scoped_lock lock(mutex_);
  waiting_.splice(waiting_.end(), sequences);
  may_admit_ = true;
  return Generation(std::move(job));
}

MemoryUse Engine::memory_use() const {
  const std::scoped_lock lock(mutex_);
  return {info().weight_bytes, cache_.bytes(), runner_.bytes()};
}

void Engine::step() {
  if (may_admit_) admit();
  if (running_.empty()) return;
  batch_.clear();
  try {
    const auto scoring =
        std::ranges::find_if(running_, [](const Sequence& s) { return s.logits != nullptr; });
    if (scoring != running_.end()) {
      run_logits(*scoring);
    } else {
      run_tokens();
    }
  } catch (...) {
    // The step may have left its sequences half written. Those that were not in it are unharmed.
    std::vector<Job*> jobs;
    jobs.reserve(batch_.size());
    for (const Sequence* sequence : batch_) jobs.push_back(sequence->job);
    if (jobs.empty()) throw;
    for (Job* job : jobs) abandon(*job, std::current_exception());
    runner_.release();
    cache_.release_if_idle();
  }
  running_.remove_if([](const Sequence& sequence) { return sequence.ended; });
}

void Engine::admit() {
  const auto pages_of = [&](const Sequence& sequence) { return cache_.pages_for(sequence.most_tokens()); };
  std::int64_t wanted = 0;
  std::size_t places = max_batch_ - running_.size();
  for (auto next = waiting_.begin(); next != waiting_.end() && places > 0; ++next, --places) {
    wanted += pages_of(*next);
  }
  if (wanted > 0) cache_.make_room(pages_of(waiting_.front()), wanted);
  while (!waiting_.empty() && running_.size() < max_batch_ &&
         pages_of(waiting_.front()) <= cache_.free_pages()) {
    waiting_.front().pages = cache_.take(pages_of(waiting_.front()));
    running_.splice(running_.end(), waiting_, waiting_.begin());
  }
  may_admit_ = false;
  if (!running_.empty() || waiting_.empty()) return;

  const Sequence& first = waiting_.front();
  const OutOfMemoryError error(concat("out of memory on ", to_string(info().device), ": a request of up to ",
                                      first.most_tokens(), " tokens needs ",
                                      ceil_div(pages_of(first) * info().page.bytes(), 1000000U),
                                      " MB of cache, more than is free or max_cache_tokens allows"));
  abandon(*first.job, std::make_exception_ptr(error));
}

void* Engine::slot(const Sequence& sequence) const {
  return static_cast<char*>(cache_.data()) + sequence.pages.front() * info().page.bytes();
}

Chunk Engine::begin_chunk(Sequence& sequence, std::span<const std::int32_t> tokens) {
  batch_.push_back(&sequence);
  const std::optional<RwkvState>& state = sequence.request.state;
  if (state && sequence.cached == 0) recurrent_network().write_state(*state, slot(sequence));
  // A given state counts as one earlier token, so that the sequence does not start afresh.
  return {tokens, (state ? 1 : 0) + sequence.cached + std::ssize(tokens), sequence.pages};
}

void Engine::run_logits(Sequence& sequence) {
  const std::int64_t count = std::min({sequence.unread(), prefill_chunk_, kMaxLogitRows});
  const Chunk chunk =
      begin_chunk(sequence, std::span(sequence.request.prompt).subspan(sequence.cached, count));
  float* logits = sequence.logits + sequence.cached * info().vocabulary_size;
  runner_.logits(chunk, cache_, logits);
  if (!is_finite({logits, DType::float32, {count, info().vocabulary_size}})) throw not_finite("logits are");
  sequence.cached += count;
  if (sequence.unread() == 0) end(sequence);
}

void Engine::run_tokens() {
  chunks_.clear();
  const auto add = [&](Sequence& sequence, std::span<const std::int32_t> tokens) {
    const Request& request = sequence.request;
    Chunk chunk = begin_chunk(sequence, tokens);
    if (std::ssize(tokens) >= sequence.unread() && sequence.final_state == nullptr) {
      chunk.sampling = SamplingRow{random_bits(request.seed, sequence.generated), request.temperature,
                                   request.top_p, request.top_k};
      chunk.penalties = sequence.repetitions.penalties();
    }
    chunks_.push_back(chunk);
  };

  std::int64_t budget = prefill_chunk_;
  for (Sequence& sequence : running_) {
    const std::int64_t count = std::min(sequence.unread(), budget);
    if (count <= 0) continue;
    add(sequence, std::span(sequence.request.prompt).subspan(sequence.cached, count));
    budget -= count;
  }
  if (batch_.empty()) {
    for (Sequence& sequence : running_) add(sequence, {&sequence.last_token, 1});
  }

  auto token = runner_.sample(chunks_, cache_).begin();
  std::vector<std::pair<Job*, const char*>> failed;
  for (std::size_t i = 0; i < batch_.size(); ++i) {
    Sequence& sequence = *batch_[i];
    sequence.cached += std::ssize(chunks_[i].tokens);
    if (chunks_[i].sampling && *token == SamplingRow::kNotFinite) {
      failed.emplace_back(sequence.job, "logits are");
      ++token;
    } else if (chunks_[i].sampling) {
      accept(sequence, *token++);
    } else if (sequence.unread() == 0) {
      const RwkvState state = recurrent_network().read_state(slot(sequence));
      if (std::ranges::all_of(std::array{state.wkv(), state.att_shift(), state.ffn_shift()}, is_finite)) {
        *sequence.final_state = state;
        end(sequence);
      } else {
        failed.emplace_back(sequence.job, "state is");
      }
    }
  }
  for (const auto& [job, what] : failed) abandon(*job, std::make_exception_ptr(not_finite(what)));
}

void Engine::accept(Sequence& sequence, std::int32_t token) {
  const std::vector<std::int32_t>& stops = sequence.request.stop_tokens;
  sequence.last_token = token;
  sequence.repetitions.add(token, sequence.request);
  Finish finish = ++sequence.generated == sequence.request.max_tokens ? Finish::length : Finish::none;
  if (std::ranges::find(stops, token) != stops.end()) finish = Finish::stop;
  sequence.job->events.push_back({sequence.index, token, finish});
  if (finish != Finish::none) end(sequence);
}

void Engine::end(Sequence& sequence) {
  cache_.give_back(sequence.pages);
  --sequence.job->unfinished;
  sequence.ended = true;
  may_admit_ = true;
}

void Engine::cancel(Job& job, std::optional<std::size_t> request) {
  if (job.unfinished == 0) return;
  for (std::list<Sequence>* sequences : {&running_, &waiting_}) {
    for (auto next = sequences->begin(); next != sequences->end();) {
      if (next->job != &job || next->ended || next->index != request.value_or(next->index)) {
        ++next;
        continue;
      }
      end(*next);
      next = sequences->erase(next);
      if (request) return;
    }
  }
}

void Engine::abandon(Job& job, const std::exception_ptr& error) {
  job.error = error;
  job.events.clear();
  cancel(job);
}

}  // namespace engine

std::vector<TokenEvent> Generation::step() {
  const std::scoped_lock lock(job_->engine->mutex_);
  if (job_->events.empty() && job_->unfinished > 0) job_->engine->step();
  if (job_->error) std::rethrow_exception(std::exchange(job_->error, nullptr));
  return std::exchange(job_->events, {});
}

void Generation::cancel(std::size_t request) {
  if (request >= job_->requests)
    fail("request: expected an index below ", job_->requests, ", found ", request);
  const std::scoped_lock lock(job_->engine->mutex_);
  job_->engine->cancel(*job_, request);
  std::erase_if(job_->events, [&](const TokenEvent& event) { return event.request == request; });
}

void Generation::cancel_all() {
  const std::scoped_lock lock(job_->engine->mutex_);
  job_->engine->abandon(*job_, nullptr);
}

bool Generation::done() const {
  const std::scoped_lock lock(job_->engine->mutex_);
  return job_->unfinished == 0 && job_->events.empty() && !job_->error;
}

}  // namespace halfbyte
