#include "engine/requests.h"

#include <bit>
#include <cmath>

#include "core/check_number.h"
#include "ops/sample/sample.h"

namespace halfbyte::engine {
namespace {

void check_token(const char* name, std::int32_t token, std::int64_t vocabulary_size) {
  if (token < 0 || token >= vocabulary_size) {
    fail(name, ": expected token ids from 0 to ", vocabulary_size - 1, ", found ", token);
  }
}

void check_share(const char* name, float value) {
  if (!(value >= 0 && value <= 1)) fail(name, ": expected 0 to 1, found ", value);
}

void check_finite(const char* name, float value) {
  if (!std::isfinite(value)) fail(name, ": expected a finite number, found ", value);
}

/// A lower one could make a logit infinite.
void check_penalty(const char* name, float value) {
  check_finite(name, value);
  if (value < -1e20F) fail(name, ": expected at least -1e+20, found ", value);
}

void check_penalties(const Request& request, std::int64_t vocabulary_size) {
  check_penalty("presence_penalty", request.presence_penalty);
  check_penalty("frequency_penalty", request.frequency_penalty);
  check_share("penalty_decay", request.penalty_decay);
  if (!(request.repetition_penalty >= 1e-6F && request.repetition_penalty <= 1e6F)) {
    fail("repetition_penalty: expected 1e-06 to 1e+06, found ", request.repetition_penalty);
  }
  std::int64_t banned = 0;
  for (const auto& [token, bias] : request.logit_bias) {
    check_token("logit_bias", token, vocabulary_size);
    if (!(bias <= 1e30F)) fail("logit_bias: expected numbers of at most 1e+30, found ", bias);
    banned += std::isinf(bias) ? 1 : 0;
  }
  if (banned == vocabulary_size) fail("logit_bias: expected a token that is not banned, found none");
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

void check_request(const Request& request, std::int64_t vocabulary_size, std::int64_t max_context) {
  if (request.prompt.empty()) fail("prompt: expected at least one token, found none");
  if (std::ssize(request.prompt) > max_context) {
    fail("prompt: expected at most the context of ", max_context, " tokens, found ", request.prompt.size());
  }
  for (const std::int32_t token : request.prompt) check_token("prompt", token, vocabulary_size);
  for (const std::int32_t token : request.stop_tokens) check_token("stop_tokens", token, vocabulary_size);
  if (request.max_tokens < 0) fail("max_tokens: expected at least 0, found ", request.max_tokens);
  check_not_negative("temperature", request.temperature);
  if (request.top_k < 0) fail("top_k: expected at least 0, found ", request.top_k);
  if (std::isnan(request.top_p) || request.top_p <= 0 || request.top_p > 1) {
    fail("top_p: expected more than 0 and at most 1, found ", request.top_p);
  }
  check_share("min_p", request.min_p);
  check_penalties(request, vocabulary_size);
  check_range("logprobs", request.logprobs.value_or(0), 0, kMaxTopLogprobs);
  check_range("prompt_logprobs", request.prompt_logprobs.value_or(0), 0, kMaxTopLogprobs);
}

void check_mask(std::span<const std::uint32_t> mask, const Request& request, std::int64_t vocabulary_size) {
  if (std::ssize(mask) != mask_words(vocabulary_size)) {
    fail("mask: expected ", mask_words(vocabulary_size), " words, found ", mask.size());
  }
  std::int64_t allowed = std::popcount(mask.back() << (32 * std::ssize(mask) - vocabulary_size));
  for (const std::uint32_t word : mask.first(mask.size() - 1)) allowed += std::popcount(word);
  for (const auto& [token, bias] : request.logit_bias)
    allowed -= std::isinf(bias) ? mask[token / 32] >> token % 32 & 1 : 0;
  if (allowed == 0) fail("mask: expected a token that is allowed and not banned, found none");
}

}  // namespace halfbyte::engine
