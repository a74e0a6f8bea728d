// The GEMM is held against the reference on a sample of rows. An epilogue is then held against the
// reference's epilogue of the device's own float32 GEMM, as linear attention needs more rows than the
// reference could multiply in good time.
#include "bench/native/svdq_bench.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "bench/native/gemm_check.h"
#include "bench/native/random_weights.h"
#include "bench/native/tensors.h"
#include "bench/native/timing.h"
#include "core/check.h"
#include "ops/gemm/linear.h"
#include "ops/gemm/reference.h"
#include "weights/code_values.h"

namespace halfbyte::bench {
namespace {

constexpr std::int64_t kSampledRows = 6;
constexpr double kTolerance = 8e-3;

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

double error_of(const std::vector<float>& found, const std::vector<double>& expected) {
  return relative_error(found, expected, found);
}

class SvdqBench {
 public:
  SvdqBench(Device device, const SvdqProblem& problem, std::size_t rotation_bytes)
      : device_(device),
        problem_(problem),
        weights_(reference::random_svdq_weights(problem.format, 0)),
        stream_(Runtime::of(device).create_stream()),
        rows_(sample_indices(problem.rows, kSampledRows)) {
    do {
      copies_.push_back(ops::pack_svdq(weights_, {device, problem.format.compute}));
    } while (copies_.size() < copies_to_pass(copies_.front()->bytes(), rotation_bytes));
    plain_ = {.x = tensors_.random(device_, problem.format.dtype, {problem.rows, problem.format.in_features}),
              .y = matrix(problem.format.dtype, problem.format.out_features),
              .stream = {stream_.get()}};
    fused_ = plain_;
    fused_.epilogue = make_epilogue();
    fused_.y = matrix(problem.format.dtype, output_columns(problem.format.out_features, fused_.epilogue));
    if (problem.epilogue == SvdqEpilogue::requantization) fused_.y = {};

    std::size_t bytes =
        std::max(layer().workspace_bytes(problem.rows, {}), layer().workspace_bytes(problem.rows, fused_));
    if (const auto* stage = std::get_if<Requantization>(&fused_.epilogue.stage)) {
      bytes = std::max(
          {bytes, layer().workspace_bytes(problem.rows, {.epilogue = {Nonlinearity::gelu}}),
           quantize_workspace_bytes(stage->quantizer, problem.rows, problem.format.out_features, device)});
    }
    plain_.workspace = fused_.workspace = tensors_.workspace(device, bytes);
  }

  SvdqMeasurement measure() {
    const std::vector<float> x = fetch_rows(plain_.x, rows_);
    const GemmCall sample{.x = {x.data(), DType::float32, {std::ssize(rows_), problem_.format.in_features}}};
    const std::vector<double> z =
        reference::svdq_accumulators(sample, weights_, layer().format().compute).values;
    const bool blocks = layer().format().compute == Activations::int8 && !layer().format().takes_codes();
    const double allowed = blocks ? 2e-2 : kTolerance;

    SvdqMeasurement result{.kernel = layer().kernel(problem_.rows),
                           .bytes = layer().bytes(),
                           .workspace_bytes = plain_.workspace.bytes,
                           .copies = copies_.size()};
    result.seconds = result.plain_seconds =
        timed([&](const ops::SvdqLayer& copy) { copy.run(plain_); }, plain_.y,
              [&] { return error_of(fetch_rows(plain_.y, rows_), z); }, allowed);
    if (problem_.epilogue != SvdqEpilogue::none) measure_epilogue(result);
    result.error = error_;
    return result;
  }

 private:
  const ops::SvdqLayer& layer() const { return *copies_.front(); }
  std::int64_t tokens() const { return problem_.rows / problem_.batch; }
  TensorView matrix(DType dtype, std::int64_t columns) {
    return tensors_.empty(device_, dtype, {problem_.rows, columns});
  }

  Epilogue make_epilogue() {
    const LinearFormat& format = problem_.format;
    const std::int64_t width = format.out_features;
    constexpr int kHead = RotatedHeads::kHeadSize;
    switch (problem_.epilogue) {
      case SvdqEpilogue::none:
        return {};
      case SvdqEpilogue::gelu:
        return {Nonlinearity::gelu};
      case SvdqEpilogue::silu:
        return {Nonlinearity::silu};
      case SvdqEpilogue::glu:
        return {Nonlinearity::glu};
      case SvdqEpilogue::linear_attention:
        return {.stage = LinearAttention{tokens()}};
      case SvdqEpilogue::rotated_heads:
        return {.stage = RotatedHeads{
                    .query_norm_weight = tensors_.random(device_, DType::float32, {kHead}, 1, 0.1F),
                    .key_norm_weight = tensors_.random(device_, DType::float32, {kHead}, 1, 0.1F),
                    .rotary = tensors_.random(device_, DType::float32, {tokens(), kHead / 2, 2}, 0, 0.7F)}};
      case SvdqEpilogue::requantization:
        break;
    }
    constexpr CodeType kType = CodeType::uint4;
    Requantization stage{{kType, format.dtype, SvdqWeights::kShift,
                          tensors_.random(device_, DType::float32, {width}, 1, 0.1F)},
                         {kType, matrix(DType::uint8, code_bytes_of(kType, width)),
                          matrix(DType::float32, groups_of(kType, width))}};
    if (format.rank > 0) {
      stage.quantizer.down = tensors_.random(device_, format.dtype, {format.rank, width}, 0, 0.01F);
      stage.out.low_rank = matrix(DType::float32, format.rank);
    }
    return {Nonlinearity::gelu, stage};
  }

  template <class Call>
  double timed(const Call& call, const TensorView& output, const std::function<double()>& error,
               double allowed) {
    const auto run = [&](std::size_t copy) { call(*copies_[copy]); };
    const Measurement measured = check_and_time(output, plain_.stream, copies_.size(), run, error, allowed);
    error_ = std::max(error_, measured.error);
    return measured.seconds;
  }

  /// The reference's y for `rows_`.
  std::vector<double> expected_epilogue() {
    Tensors host;
    GemmCall exact = plain_;
    exact.y = host.empty(device_, DType::float32, {problem_.rows, problem_.format.out_features});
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

  void measure_epilogue(SvdqMeasurement& result) {
    if (problem_.epilogue == SvdqEpilogue::linear_attention) {
      rows_.resize(tokens());
      std::iota(rows_.begin(), rows_.end(), problem_.rows - tokens());
    }
    const std::vector<double> y = expected_epilogue();
    const auto run = [&](const ops::SvdqLayer& copy) { copy.run(fused_); };
    const auto* stage = std::get_if<Requantization>(&fused_.epilogue.stage);
    if (stage == nullptr) {
      result.seconds = timed(
          run, fused_.y, [&] { return error_of(fetch_rows(fused_.y, rows_), y); }, kTolerance);
      return;
    }

    const std::int64_t width = problem_.format.out_features;
    std::vector<float> hidden(y.begin(), y.end());
    for (float& value : hidden) value = round_to_dtype(value, problem_.format.dtype);
    ActivationQuantizer quantizer = stage->quantizer;
    quantizer.smooth = tensors_.copy_to(Device::cpu(), quantizer.smooth);
    if (quantizer.down) quantizer.down = tensors_.copy_to(Device::cpu(), quantizer.down);
    const reference::Codes codes =
        reference::quantize({hidden.data(), DType::float32, {std::ssize(rows_), width}}, quantizer);
    const std::vector<double> values = values_of(codes.view(), sample_indices(codes.rows, codes.rows), width);
    const auto error = [&] {
      if (quantizer.down) {
        const double low_rank =
            error_of(fetch_rows(stage->out.low_rank, rows_), {codes.low_rank.begin(), codes.low_rank.end()});
        if (!(low_rank <= kTolerance))
          fail<Error>("wrong result: expected a low-rank projection within ", kTolerance,
                      ", found an error of ", low_rank);
      }
      const std::vector<double> found = values_of(stage->out, rows_, width);
      return error_of({found.begin(), found.end()}, values);
    };
    result.seconds = timed(run, stage->out.scales, error, kCodeTolerance);

    GemmCall first = plain_;
    first.epilogue = {Nonlinearity::gelu};
    const auto run_apart = [&](const ops::SvdqLayer& copy) {
      copy.run(first);
      quantize_activations(first.y, stage->quantizer, stage->out, first.stream, first.workspace);
    };
    result.unfused_seconds = timed(run_apart, stage->out.scales, error, kCodeTolerance);
  }

  Device device_;
  SvdqProblem problem_;
  SvdqWeights weights_;
  std::shared_ptr<void> stream_;
  std::vector<std::int64_t> rows_;  ///< Those that are checked.
  std::vector<ops::SvdqPtr> copies_;
  Tensors tensors_;
  GemmCall plain_;
  GemmCall fused_;
  double error_ = 0;
};

}  // namespace

SvdqMeasurement measure_svdq(Device device, const SvdqProblem& problem, std::size_t rotation_bytes) {
  if (std::min({problem.format.out_features, problem.format.in_features, problem.rows, problem.batch}) < 1 ||
      problem.format.rank < 0) {
    fail("sizes: expected at least one output, input, row and batch item, and no negative rank");
  }
  if (problem.rows % problem.batch != 0)
    fail("batch: expected a divisor of the ", problem.rows, " rows, found ", problem.batch);
  return SvdqBench(device, problem, rotation_bytes).measure();
}

}  // namespace halfbyte::bench
