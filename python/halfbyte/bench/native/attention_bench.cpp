#include "bench/native/attention_bench.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

#include "bench/native/gemm_check.h"
#include "bench/native/tensors.h"
#include "bench/native/timing.h"
#include "core/check.h"
#include "core/floats.h"
#include "core/runtime.h"
#include "ops/attention/attention.h"
#include "ops/attention/reference.h"
#include "ops/reference.h"

namespace halfbyte::bench {
namespace {

constexpr std::int64_t kSampledSequences = 3;
constexpr std::int64_t kSampledHeads = 2;
constexpr std::int64_t kSampledTokens = 5;
constexpr double kRopeBase = 500000;

/// The query, the probabilities and the output are each rounded to the type.
double attention_tolerance(DType dtype) {
  if (dtype == DType::bfloat16) return 4e-2;
  return dtype == DType::float16 ? 5e-3 : 2e-4;
}

TensorView random_heads(Tensors& tensors, Device device, const AttentionProblem& problem, std::int64_t rows,
                        std::int64_t heads, std::uint64_t seed, float bias = 0) {
  const int size = problem.head_size;
  std::vector<float> biases(size);
  for (const int channel : {1, size / 4, size / 2 + size / 8, size - 1}) biases[channel] = bias;
  return tensors.generate(device, problem.dtype, {rows, heads * size},
                          [&](std::int64_t i) { return random_bell(seed, i) + biases[i % size]; });
}

/// A decode step on a cache that holds all earlier tokens, or prompts on one that holds them. The pages lie
/// in random order.
AttentionCall prepare_step(Tensors& tensors, Device device, const AttentionProblem& problem, Stream stream) {
  Runtime& runtime = Runtime::of(device);
  const std::int64_t sequences = problem.sequences;
  const std::int64_t width = ceil_div(problem.context, kPageTokens);
  const int size = problem.head_size;

  std::vector<float> frequencies(size / 2);
  for (int i = 0; i < size / 2; ++i)
    frequencies[i] = static_cast<float>(std::pow(kRopeBase, -2.0 * i / size));
  std::vector<std::int32_t> table(sequences * width);
  std::iota(table.begin(), table.end(), 0);
  std::shuffle(table.begin(), table.end(), std::minstd_rand(table.size()));

  const auto pages = [&](bool keys) {
    const int bytes = PageLayout{size, problem.bits, keys}.bytes();
    const TensorView memory =
        tensors.empty(device, DType::uint8, {sequences * width, problem.kv_heads, bytes});
    runtime.fill(memory.data, 0xFF, Tensors::bytes(memory), stream);  // A slot that is not written reads NaN.
    return CachePages{memory, problem.bits};
  };
  AttentionCall call{
      .query_heads = problem.query_heads,
      .kv_heads = problem.kv_heads,
      .head_size = size,
      .rope_frequencies = tensors.copy_to(device, TensorView(frequencies.data(), DType::float32, {size / 2})),
      .key_pages = pages(true),
      .value_pages = pages(false),
      .page_table = tensors.copy_to(device, TensorView(table.data(), DType::int32, {sequences, width})),
      .stream = stream};

  // Sequence s is the rows from s on, so that few random numbers make a different cache for each.
  const int earlier = problem.prompt ? problem.context : problem.context - 1;
  const std::int64_t rows = earlier + sequences;
  const TensorView keys = random_heads(tensors, device, problem, rows, problem.kv_heads, 2, problem.key_bias);
  const TensorView values = random_heads(tensors, device, problem, rows, problem.kv_heads, 3);
  AttentionCall fill = call;
  fill.token_starts = tensors.integers(device, {0, earlier});
  fill.lengths = tensors.integers(device, {earlier});
  fill.max_new_tokens = earlier;
  for (std::int64_t s = 0; earlier > 0 && s < sequences; ++s) {
    fill.keys = keys.slice(0, s, earlier);
    fill.values = values.slice(0, s, earlier);
    fill.page_table = call.page_table.slice(0, s, 1);
    ops::attention(fill);
  }

  std::vector<std::int32_t> starts(sequences + 1);
  call.max_new_tokens = problem.prompt ? problem.context : 1;
  for (int s = 0; s <= sequences; ++s) starts[s] = s * call.max_new_tokens;
  call.token_starts = tensors.integers(device, starts);
  call.lengths = tensors.integers(device, std::vector<std::int32_t>(sequences, problem.context));
  call.queries = random_heads(tensors, device, problem, starts.back(), problem.query_heads, 4);
  if (!problem.prompt) {
    call.keys = keys.slice(0, earlier, sequences);
    call.values = values.slice(0, earlier, sequences);
  }
  call.out = tensors.empty(device, problem.dtype, {starts.back(), call.queries.shape[1]});
  call.workspace = tensors.workspace(
      device, ops::attention_workspace_bytes(device, problem.query_heads, size, problem.sequences));
  runtime.synchronize(stream);
  return call;
}

/// What a finished step must have put out for some sequences and KV heads, given the bytes in its cache.
class StepCheck {
 public:
  StepCheck(const AttentionCall& step, int context) {
    for (const std::int64_t sequence : sample_indices(step.lengths.shape[0], kSampledSequences)) {
      for (const std::int64_t head : sample_indices(step.kv_heads, kSampledHeads)) {
        for (const std::int64_t token : sample_indices(step.max_new_tokens, kSampledTokens)) {
          const std::int64_t row = sequence * step.max_new_tokens + token;
          const auto length = static_cast<int>(context - step.max_new_tokens + token + 1);
          const std::vector<double> out = attend(step, length, sequence, row, head);
          expected_.insert(expected_.end(), out.begin(), out.end());
          for (std::int64_t i = 0; i < std::ssize(out); ++i)
            indices_.push_back(row * step.out.shape[1] + head * std::ssize(out) + i);
        }
      }
    }
  }

  /// Infinite if any element of `out` is not finite.
  double error(const TensorView& out) const {
    Tensors host;
    const std::vector<float> found = to_floats(host.copy_to(Device::cpu(), out));
    std::vector<float> sample;
    sample.reserve(indices_.size());
    for (const std::int64_t index : indices_) sample.push_back(found[index]);
    return relative_error(sample, expected_, found);
  }

 private:
  static std::vector<double> attend(const AttentionCall& step, int context, std::int64_t sequence,
                                    std::int64_t row, std::int64_t head) {
    const Device cpu = Device::cpu();
    Runtime& runtime = Runtime::of(step.out.device);
    Tensors host;
    const TensorView table = host.copy_to(cpu, step.page_table.slice(0, sequence, 1));
    auto* numbers = static_cast<std::int32_t*>(table.data);
    const std::int64_t width = ceil_div(context, kPageTokens);
    const auto gather = [&](const CachePages& pages) {
      const TensorView memory = host.empty(cpu, DType::uint8, {width, 1, pages.memory.shape[2]});
      for (std::int64_t i = 0; i < width; ++i) {
        const TensorView page = pages.memory.slice(0, numbers[i], 1).slice(1, head, 1);
        runtime.copy_now(memory.slice(0, i, 1).data, page.data, page.shape[2]);
      }
      return CachePages{memory, pages.bits};
    };

    const int group = step.query_heads / step.kv_heads;
    const std::int64_t columns = std::int64_t{group} * step.head_size;
    const TensorView queries = host.copy_to(cpu, step.queries.slice(0, row, 1));
    const AttentionCall call{.query_heads = group,
                             .kv_heads = 1,
                             .head_size = step.head_size,
                             .queries = queries.slice(1, head * columns, columns),
                             .rope_frequencies = host.copy_to(cpu, step.rope_frequencies),
                             .key_pages = gather(step.key_pages),
                             .value_pages = gather(step.value_pages),
                             .page_table = table,
                             .token_starts = host.integers(cpu, {0, 1}),
                             .lengths = host.integers(cpu, {context})};
    std::iota(numbers, numbers + width, 0);
    return reference::attention(call);
  }

  std::vector<std::int64_t> indices_;
  std::vector<double> expected_;
};

}  // namespace

AttentionMeasurement measure_attention(Device device, const AttentionProblem& problem,
                                       std::size_t rotation_bytes) {
  if (std::min({problem.sequences, problem.context, problem.query_heads, problem.kv_heads}) < 1) {
    fail("problem: expected at least one sequence, token and head");
  }
  ops::check_head_size(device, problem.head_size);
  const auto owned_stream = Runtime::of(device).create_stream();
  const Stream stream{owned_stream.get()};
  Tensors tensors;
  const AttentionCall step = prepare_step(tensors, device, problem, stream);

  // The copies are taken before the step, so each has to append for itself.
  const std::size_t bytes = Tensors::bytes(step.key_pages.memory) + Tensors::bytes(step.value_pages.memory);
  std::vector<AttentionCall> steps(copies_to_pass(bytes, rotation_bytes), step);
  for (std::size_t copy = 1; copy < steps.size(); ++copy) {
    steps[copy].key_pages.memory = tensors.copy_to(device, step.key_pages.memory);
    steps[copy].value_pages.memory = tensors.copy_to(device, step.value_pages.memory);
  }

  // The lengths stay as they are, so every replay writes the same token to the same slot.
  std::optional<StepCheck> check;
  const auto error = [&] {
    if (!check) check.emplace(steps.back(), problem.context);
    return check->error(step.out);
  };
  const auto run = [&](std::size_t copy) { ops::attention(steps[copy]); };
  return {check_and_time(step.out, stream, steps.size(), run, error, attention_tolerance(problem.dtype)),
          bytes, steps.size()};
}

}  // namespace halfbyte::bench
