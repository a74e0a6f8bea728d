// The GEMM is held against the reference on a sample of rows. An ending is then held against the
// reference's ending of the device's own float32 product, as linear attention needs more rows than the
// reference could multiply in good time.
#include "bench/native/scaled_bench.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "bench/native/gemm_check.h"
#include "bench/native/random_weights.h"
#include "bench/native/tensors.h"
#include "bench/native/timing.h"
#include "core/check.h"
#include "device/cpu/threads.h"
#include "ops/gemm/linear.h"
#include "ops/gemm/reference.h"
#include "weights/code_values.h"

namespace halfbyte::bench {
namespace {

constexpr std::int64_t kSampledRows = 6;

/// A value that crosses a tie moves by a whole step.
constexpr double kCodeTolerance = 3e-2;

std::vector<double> values_of(const ActivationCodes& codes, const std::vector<std::int64_t>& rows,
                              std::int64_t width) {
  const std::vector<float> scales = fetch_rows(codes.scales, rows);
  Tensors tensors;
  std::vector<double> values;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const auto* bytes = static_cast<const std::uint8_t*>(
        tensors.copy_to(Device::cpu(), codes.codes.slice(0, rows[i], 1)).data);
    for (std::int64_t k = 0; k < width; ++k) {
      values.push_back(activation_value(codes.type, activation_code(codes.type, bytes, k)) *
                       scales[i * codes.scales.shape[1] + k / group_size_of(codes.type, width)]);
    }
  }
  return values;
}

class ScaledBench {
 public:
  ScaledBench(Device device, const ScaledWork& work, std::size_t rotation_bytes)
      : device_(device),
        work_(work),
        weights_(reference::random_svdq_weights(work.format, 0)),
        stream_(Runtime::of(device).create_stream()),
        rows_(sample_indices(work.rows, kSampledRows)) {
    do {
      copies_.push_back(ops::pack_svdq(weights_, {device, work.format.compute}));
    } while (copies_.size() < copies_to_pass(copies_.front()->bytes(), rotation_bytes));
    plain_ = {.x = random(work.format.dtype, {work.rows, work.format.in_features}, 0, 1),
              .y = matrix(work.format.dtype, work.format.out_features),
              .stream = {stream_.get()}};
    fused_ = plain_;
    fused_.epilogue = make_epilogue();
    fused_.y = matrix(work.format.dtype, output_columns(work.format.out_features, fused_.epilogue));
    if (work.ending == ScaledEnding::requantization) fused_.y = {};

    std::size_t bytes =
        std::max(layer().workspace_bytes(work.rows, {}), layer().workspace_bytes(work.rows, fused_));
    if (const auto* stage = std::get_if<Requantization>(&fused_.epilogue.stage)) {
      bytes =
          std::max({bytes, layer().workspace_bytes(work.rows, {.epilogue = {Nonlinearity::gelu}}),
                    quantize_workspace_bytes(stage->quantizer, work.rows, work.format.out_features, device)});
    }
    plain_.workspace = fused_.workspace = {
        tensors_.empty(device, DType::uint8, {static_cast<std::int64_t>(bytes)}).data, bytes};
  }

  ScaledMeasurement measure() {
    const std::vector<float> x = fetch_rows(plain_.x, rows_);
    const GemmCall sample{.x = {x.data(), DType::float32, {std::ssize(rows_), work_.format.in_features}}};
    const std::vector<double> z =
        reference::svdq_accumulators(sample, weights_, layer().format().compute).values;
    const bool blocks = layer().format().compute == Activations::int8 && !layer().format().takes_codes();
    const double allowed = blocks ? 2e-2 : 8e-3;

    ScaledMeasurement result{.kernel = layer().kernel(work_.rows),
                             .bytes = layer().bytes(),
                             .workspace_bytes = plain_.workspace.bytes,
                             .copies = copies_.size()};
    result.seconds = result.plain_seconds =
        timed([&](const ops::SvdqLayer& copy) { copy.run(plain_); }, plain_.y,
              [&](const char* when) { check(fetch_rows(plain_.y, rows_), z, allowed, when); });
    if (work_.ending != ScaledEnding::none) measure_ending(result);
    result.error = error_;
    return result;
  }

 private:
  const ops::SvdqLayer& layer() const { return *copies_.front(); }
  std::int64_t tokens() const { return work_.rows / work_.batch; }
  TensorView matrix(DType dtype, std::int64_t columns) {
    return tensors_.empty(device_, dtype, {work_.rows, columns});
  }

  TensorView random(DType dtype, std::initializer_list<std::int64_t> shape, float mean, float deviation) {
    Tensors host;
    const TensorView values = host.empty(Device::cpu(), dtype, shape);
    const std::uint64_t seed = ++seed_;
    cpu::parallel_for(values.elements(), 16, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i)
        store_float(values.data, dtype, i, mean + deviation * random_bell(seed, i));
    });
    return tensors_.copy_to(device_, values);
  }

  Epilogue make_epilogue() {
    const LinearFormat& format = work_.format;
    const std::int64_t width = format.out_features;
    constexpr int kHead = RotatedHeads::kHeadSize;
    switch (work_.ending) {
      case ScaledEnding::none:
        return {};
      case ScaledEnding::gelu:
        return {Nonlinearity::gelu};
      case ScaledEnding::silu:
        return {Nonlinearity::silu};
      case ScaledEnding::glu:
        return {Nonlinearity::glu};
      case ScaledEnding::linear_attention:
        return {.stage = LinearAttention{tokens()}};
      case ScaledEnding::rotated_heads:
        return {.stage = RotatedHeads{.query_norm_weight = random(DType::float32, {kHead}, 1, 0.1F),
                                      .key_norm_weight = random(DType::float32, {kHead}, 1, 0.1F),
                                      .rotary = random(DType::float32, {tokens(), kHead / 2, 2}, 0, 0.7F)}};
      case ScaledEnding::requantization:
        break;
    }
    constexpr CodeType kType = CodeType::uint4;
    Requantization stage{{kType, format.dtype, SvdqWeights::kShift, random(DType::float32, {width}, 1, 0.1F)},
                         {kType, matrix(DType::uint8, code_bytes_of(kType, width)),
                          matrix(DType::float32, groups_of(kType, width))}};
    if (format.rank > 0) {
      stage.quantizer.down = random(format.dtype, {format.rank, width}, 0, 0.01F);
      stage.out.low_rank = matrix(DType::float32, format.rank);
    }
    return {Nonlinearity::gelu, stage};
  }

  void check(const std::vector<float>& found, const std::vector<double>& expected, double allowed,
             const char* when) {
    error_ = std::max(error_, checked(relative_error(found, expected, found), allowed, when));
  }

  /// `verify` sees one call, whose `output` was NaN before, and then the replays.
  template <class Call, class Verify>
  double timed(const Call& call, const TensorView& output, const Verify& verify) {
    Runtime& runtime = Runtime::of(device_);
    runtime.fill(output.data, 0xFF, Tensors::bytes(output), plain_.stream);
    call(layer());
    runtime.synchronize(plain_.stream);
    verify("from a single call");
    const double seconds = seconds_per_copy(device_, plain_.stream, copies_.size(),
                                            [&](std::size_t copy) { call(*copies_[copy]); });
    runtime.synchronize(plain_.stream);
    verify("after the replays");
    return seconds;
  }

  /// The reference's y for `rows_`.
  std::vector<double> expected_ending() {
    Tensors host;
    GemmCall exact = plain_;
    exact.y = host.empty(device_, DType::float32, {work_.rows, work_.format.out_features});
    layer().run(exact);
    Runtime::of(device_).synchronize(exact.stream);
    const std::vector<float> z = fetch_rows(exact.y, rows_);

    GemmCall sample{.x = {nullptr, DType::float32, {std::ssize(rows_), 0}}, .epilogue = fused_.epilogue};
    std::vector<float> turns;
    if (auto* stage = std::get_if<RotatedHeads>(&sample.epilogue.stage)) {
      std::vector<std::int64_t> entries = rows_;
      for (std::int64_t& entry : entries) entry %= tokens();
      turns = fetch_rows({stage->rotary.data, DType::float32, {tokens(), RotatedHeads::kHeadSize}, device_},
                         entries);
      *stage = {host.copy_to(Device::cpu(), stage->query_norm_weight),
                host.copy_to(Device::cpu(), stage->key_norm_weight),
                stage->epsilon,
                {turns.data(), DType::float32, {std::ssize(rows_), RotatedHeads::kHeadSize / 2, 2}}};
    }
    return reference::finish(sample, {z.begin(), z.end()}).y;
  }

  void measure_ending(ScaledMeasurement& result) {
    if (work_.ending == ScaledEnding::linear_attention) {
      rows_.resize(tokens());
      std::iota(rows_.begin(), rows_.end(), work_.rows - tokens());
    }
    const std::vector<double> y = expected_ending();
    const auto run = [&](const ops::SvdqLayer& copy) { copy.run(fused_); };
    const auto* stage = std::get_if<Requantization>(&fused_.epilogue.stage);
    if (stage == nullptr) {
      result.seconds =
          timed(run, fused_.y, [&](const char* when) { check(fetch_rows(fused_.y, rows_), y, 8e-3, when); });
      return;
    }

    const std::int64_t width = work_.format.out_features;
    std::vector<float> hidden(y.begin(), y.end());
    for (float& value : hidden) value = round_to_dtype(value, work_.format.dtype);
    ActivationQuantizer quantizer = stage->quantizer;
    quantizer.smooth = tensors_.copy_to(Device::cpu(), quantizer.smooth);
    if (quantizer.down) quantizer.down = tensors_.copy_to(Device::cpu(), quantizer.down);
    const reference::Codes codes =
        reference::quantize({hidden.data(), DType::float32, {std::ssize(rows_), width}}, quantizer);
    const std::vector<double> values = values_of(codes.view(), sample_indices(codes.rows, codes.rows), width);
    const auto verify = [&](const char* when) {
      const std::vector<double> found = values_of(stage->out, rows_, width);
      check({found.begin(), found.end()}, values, kCodeTolerance, when);
      if (quantizer.down)
        check(fetch_rows(stage->out.low_rank, rows_), {codes.low_rank.begin(), codes.low_rank.end()}, 8e-3,
              when);
    };
    result.seconds = timed(run, stage->out.scales, verify);

    GemmCall first = plain_;
    first.epilogue = {Nonlinearity::gelu};
    const auto run_apart = [&](const ops::SvdqLayer& copy) {
      copy.run(first);
      quantize_activations(first.y, stage->quantizer, stage->out, first.stream, first.workspace);
    };
    result.unfused_seconds = timed(run_apart, stage->out.scales, verify);
  }

  Device device_;
  ScaledWork work_;
  SvdqWeights weights_;
  std::shared_ptr<void> stream_;
  std::vector<std::int64_t> rows_;  ///< Those that are checked.
  std::vector<ops::SvdqPtr> copies_;
  Tensors tensors_;
  std::uint64_t seed_ = 0;
  GemmCall plain_;
  GemmCall fused_;
  double error_ = 0;
};

}  // namespace

ScaledMeasurement measure_scaled(Device device, const ScaledWork& work, std::size_t rotation_bytes) {
  if (std::min({work.format.out_features, work.format.in_features, work.rows, work.batch}) < 1 ||
      work.format.rank < 0) {
    fail("sizes: expected at least one output, input, row and batch item, and no negative rank");
  }
  if (work.rows % work.batch != 0)
    fail("batch: expected a divisor of the ", work.rows, " rows, found ", work.batch);
  return ScaledBench(device, work, rotation_bytes).measure();
}

}  // namespace halfbyte::bench
