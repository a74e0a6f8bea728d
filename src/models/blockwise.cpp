#include "models/blockwise.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/tensor_checks.h"
#include "models/decoder.h"
#include "models/rwkv.h"

namespace halfbyte::models {
namespace {

using quantize::DeviceArray;
using quantize::to_device;

/// The step of one sequence, with all its memory but the buffers.
class SequenceStep {
 public:
  SequenceStep(const Network& part, std::int32_t length, bool logits) : device_(part.info().device) {
    const NetworkInfo& info = part.info();
    const std::array<std::int32_t, 2> starts{0, length};
    std::vector<std::int32_t> numbers(length);
    std::iota(numbers.begin(), numbers.end(), 0);
    const TensorView counting = upload(numbers);
    plan_ = part.plan(starts, std::span(starts).last(1), 0);
    step.tokens = counting;
    step.token_starts = upload(starts);
    step.lengths = step.token_starts.slice(0, 1, 1);
    step.max_new_tokens = length;
    step.plan_counts = plan_.counts;
    step.plan_lists = static_cast<const std::int32_t*>(upload(plan_.lists).data);
    step.long_sequences = upload(std::array<std::int32_t, 1>{info.cache.is_long(length) ? 1 : 0});
    for (const cache::PageKind kind : cache::kPageKinds) {
      if (!info.cache.has(kind)) continue;
      const std::int64_t pages = kind == cache::kState ? 1 : info.cache.pages_for(length);
      step.pools[kind] = {allocate(pages * info.cache.bytes[kind]),
                          pages,
                          {counting.data, DType::int32, {1, pages}, device_}};
    }
    if (logits) {
      step.logits = {allocate(length * info.vocabulary_size * sizeof(float)),
                     DType::float32,
                     {length, info.vocabulary_size},
                     device_};
      step.logit_rows = counting;
    }
    const std::size_t bytes = part.scratch_bytes({length, 1, logits ? length : 0});
    step.scratch = {allocate(bytes), bytes};
  }

  Step step;

 private:
  TensorView upload(std::span<const std::int32_t> values) {
    const DeviceArray array = to_device(values, device_);
    memory_.push_back(array.memory);
    return array.view;
  }
  void* allocate(std::size_t bytes) {
    return memory_.emplace_back(Runtime::of(device_).allocate(bytes)).get();
  }

  Device device_;
  StepPlan plan_;
  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace

void run_part(const Network& part, const PartCall& call) {
  const auto given = std::ranges::find_if(call.buffers, [](const DeviceArray& b) { return b.view.rank > 0; });
  const std::int64_t rows = given->view.shape[0];
  std::unique_ptr<SequenceStep> sequence;
  std::vector<TensorView> views(call.buffers.size());
  for (std::int64_t first = 0; first < rows; first += call.length) {
    const std::int64_t count = std::min(call.length, rows - first);
    if (!sequence || count < call.length)
      sequence = std::make_unique<SequenceStep>(part, static_cast<std::int32_t>(count), call.logits.rank > 0);
    Step& step = sequence->step;
    std::ranges::transform(call.buffers, views.begin(), [&](const DeviceArray& buffer) {
      return buffer.view ? buffer.view.slice(0, first, count) : TensorView{};
    });
    step.buffers = views;
    if (call.tokens) step.tokens = call.tokens.slice(0, first, count);
    part.forward(step);
    if (call.logits) {
      Runtime::of(part.info().device)
          .copy_now(call.logits.slice(0, first, count).data, step.logits.data,
                    step.logits.elements() * sizeof(float));
    }
    if (call.poll) call.poll();
  }
}

Buffers clone(const Buffers& buffers) {
  Buffers copies;
  for (const DeviceArray& buffer : buffers)
    copies.push_back(buffer.view ? quantize::copied({.from = buffer.view}, buffer.view.dtype)
                                 : DeviceArray());
  return copies;
}

Blockwise::Blockwise(AnyConfig config, Device device, std::span<const std::int32_t> tokens,
                     std::int64_t length, const WeightReader& weights)
    : config_(std::move(config)),
      options_{
          .device = device, .dtype = quantize::working_dtype(device), .activations = Activations::floating},
      length_(length) {
  const std::int64_t rows = std::ssize(tokens);
  if (length < 1 || rows == 0 || rows % length != 0)
    fail("tokens: expected whole sequences of ", length, ", found ", rows, " tokens");
  const std::shared_ptr<const Network> embedding = load_end(/*head=*/false, weights);
  ops::check_indices({tokens.data(), DType::int32, {rows}}, embedding->info().vocabulary_size, Device::cpu());

  const std::int64_t width = std::visit([](const auto& own) { return own.hidden_size; }, config_);
  if (std::holds_alternative<RwkvConfig>(config_)) {
    buffers_.push_back({{rows, width}, DType::float32, device});
    buffers_.push_back(
        quantize::copied({.from = quantize::zeros(rows, width, device).view}, activation_dtype(options_)));
  } else {
    buffers_.push_back({{rows, width}, activation_dtype(options_), device});
  }
  run_part(*embedding, {.buffers = buffers_, .length = length, .tokens = to_device(tokens, device).view});
}

int Blockwise::take_block() {
  const int layers = std::visit([](const auto& own) { return own.layers; }, config_);
  if (next_block_ == layers) fail("all ", layers, " blocks are done");
  return next_block_++;
}

void Blockwise::run_next_block(const WeightReader& weights, const quantize::Poll& poll) {
  run_part(*load_block(take_block(), weights), {buffers_, length_, poll});
}

std::vector<double> Blockwise::compare_next_block(const WeightReader& weights,
                                                  std::span<const WeightReader> others,
                                                  const quantize::Poll& poll) {
  const Buffers before = clone(buffers_);
  run_next_block(weights, poll);
  const TensorView exact = buffers_.front().view;
  const std::vector<float> sizes = quantize::row_squares(exact);
  std::vector<double> changes;
  for (const WeightReader& other : others) {
    const Buffers tried = clone(before);
    run_part(*load_block(next_block_ - 1, other), {tried, length_, poll});
    const std::vector<float> errors =
        quantize::row_squares(quantize::copied({.from = tried.front().view, .minus = exact}).view);
    double sum = 0;
    for (std::size_t t = 0; t < sizes.size(); ++t) sum += sizes[t] > 0 ? errors[t] / sizes[t] : 0;
    changes.push_back(sum / static_cast<double>(sizes.size()));
  }
  return changes;
}

void Blockwise::run_head(const WeightReader& weights, const TensorView& logits) const {
  const std::shared_ptr<const Network> head = load_end(/*head=*/true, weights);
  ops::check_tensor("logits", logits, {buffers_.front().view.shape[0], head->info().vocabulary_size},
                    DType::float32, Device::cpu());
  run_part(*head, {.buffers = buffers_, .length = length_, .logits = logits});
}

std::shared_ptr<const Network> Blockwise::load_block(int layer, const WeightReader& weights) const {
  if (const auto* rwkv = std::get_if<RwkvConfig>(&config_)) {
    const RwkvPart part{.layer = layer, .time_mix = true, .channel_mix = true};
    return std::make_shared<Rwkv>(*rwkv, options_, weights, &part);
  }
  const auto& decoder = std::get<DecoderConfig>(config_);
  const DecoderPart part{.steps = block_steps(decoder, layer)};
  return load_decoder(decoder, options_, weights, &part);
}

std::shared_ptr<const Network> Blockwise::load_end(bool head, const WeightReader& weights) const {
  if (const auto* rwkv = std::get_if<RwkvConfig>(&config_)) {
    const RwkvPart part{.embedding = !head, .head = head};
    return std::make_shared<Rwkv>(*rwkv, options_, weights, &part);
  }
  const DecoderPart part{.embedding = !head, .head = head};
  return load_decoder(std::get<DecoderConfig>(config_), options_, weights, &part);
}

}  // namespace halfbyte::models
