#include "ops/gemm/w4a4_w8a8_fixture.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "bench/native/random_weights.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "ops/gemm/reference.h"
#include "ops/gemm/w4a4_w8a8_tolerances.h"
#include "ops/reference.h"
#include "weights/code_values.h"

namespace halfbyte::test {
namespace {

using Shape = std::vector<std::int64_t>;

const char* compute_name(Activations compute) {
  constexpr std::array kNames{"auto", "float", "int8", "fp8", "int4"};
  return kNames[static_cast<int>(compute)];
}

std::string describe(const LinearFormat& format, const SvdqSpec& spec) {
  return concat(name_of(format.weight_type()), " weights, ", compute_name(format.compute),
                format.shifted ? " shifted" : "", " M=", spec.rows, " N=", format.out_features,
                " K=", format.in_features, " R=", format.rank, " input=", static_cast<int>(spec.input),
                " nonlinearity=", static_cast<int>(spec.nonlinearity),
                " stage=", static_cast<int>(spec.stage), " combine=", static_cast<int>(spec.combine));
}

std::int64_t y_columns(std::int64_t outputs, const SvdqSpec& spec) {
  Epilogue epilogue{spec.nonlinearity};
  if (spec.stage == Stage::linear_attention) epilogue.stage = LinearAttention{};
  return output_columns(outputs, combined(spec.combine, {}, epilogue));
}

std::vector<float> flatten(const reference::Codes& codes) {
  std::vector<float> all(codes.codes.begin(), codes.codes.end());
  for (const auto* part : {&codes.scales, &codes.low_rank}) all.insert(all.end(), part->begin(), part->end());
  return all;
}

double norm_of(const TensorView& matrix, std::int64_t row) {
  double squares = 0;
  for (const double value : reference::read(matrix, row * matrix.strides[0], matrix.shape[1]))
    squares += value * value;
  return std::sqrt(squares);
}

// An inexact norm would move some values across a tie, and so change their codes. These inputs make it exact.
constexpr float kNormEpsilon = 3;

/// `width` is a multiple of 4. The variances are 1, 13 and 61, and some means are far beyond the deviation.
std::vector<float> exactly_normed_rows(std::int64_t rows, std::int64_t width) {
  std::vector<float> values(rows * width);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const std::int64_t row = i / width;
    const float large = std::array{1.0F, 5.0F, 11.0F}[row % 3];
    const float mean = row % 19 == 1 ? 200 : static_cast<float>(row % 5 - 2);
    values[i] = mean + std::array{1.0F, large, -1.0F, -large}[(i + random_bits(1, i / 4)) % 4];
  }
  return values;
}

std::vector<float> short_floats(std::int64_t count, std::uint64_t seed) {
  std::vector<float> values = random_floats(count, seed, 2);
  for (float& value : values) value = std::round(value * 64) / 64;
  return values;
}

}  // namespace

std::vector<float> uneven_rows(std::int64_t rows, std::int64_t width, std::uint64_t seed) {
  std::vector<float> values = random_floats(rows * width, seed);
  for (std::int64_t m = 0; m < rows; ++m) {
    for (std::int64_t k = 0; k < width; ++k) {
      const float size = (1 + 0.25F * static_cast<float>(m % 5)) * (0.5F + random_unit(seed + m, k / 16));
      values[m * width + k] = m == 1 || (m == 2 && k / 64 == 1) ? 0 : values[m * width + k] * size;
    }
  }
  return values;
}

DeviceCodes::DeviceCodes(Place place, CodeType type, std::int64_t rows, std::int64_t width, std::int64_t rank)
    : type_(type),
      codes_(place, DType::uint8, {rows, code_bytes_of(type, width)}),
      scales_(place, DType::float32, {rows, groups_of(type, width)}) {
  if (rank > 0) low_rank_.emplace(place, DType::float32, Shape{rows, rank});
}

ActivationCodes DeviceCodes::view() const {
  return {type_, codes_.view(), scales_.view(), low_rank_ ? low_rank_->view() : TensorView()};
}

void DeviceCodes::reset() const {
  codes_.reset();
  scales_.reset();
  if (low_rank_) low_rank_->reset();
}

reference::Codes DeviceCodes::download() const {
  const std::vector<std::byte> bytes = codes_.download_bytes();
  const auto* first = reinterpret_cast<const std::uint8_t*>(bytes.data());
  return {type_,
          codes_.view().shape[0],
          {first, first + bytes.size()},
          scales_.download(),
          low_rank_ ? low_rank_->download() : std::vector<float>()};
}

DeviceQuantizer::DeviceQuantizer(Place place, const ActivationQuantizer& options, std::int64_t width,
                                 std::int64_t rank, bool smooth, DType down_dtype)
    : options_(options) {
  std::vector<float> factors = random_floats(width, 21);
  for (float& factor : factors) factor = std::exp2(factor);
  if (smooth) smooth_.emplace(place, DType::float32, Shape{width}, factors);
  if (rank > 0)
    down_.emplace(place, down_dtype, Shape{rank, width}, random_floats(rank * width, 22, 0.1F),
                  Spacing{.row_gap = rank % 3 * 8});
}

ActivationQuantizer DeviceQuantizer::with(TensorView (DeviceTensor::*tensor)() const) const {
  ActivationQuantizer quantizer = options_;
  if (smooth_) quantizer.smooth = (*smooth_.*tensor)();
  if (down_) quantizer.down = (*down_.*tensor)();
  return quantizer;
}

::testing::AssertionResult DeviceQuantizer::made(const reference::Codes& found, const TensorView& x) const {
  const ActivationQuantizer quantizer = host();
  const reference::Codes wanted = reference::quantize(x, quantizer);
  if (auto same = same_bits(found.scales, wanted.scales); !same) return same << " among the scales";
  const auto [mine, theirs] = std::ranges::mismatch(found.codes, wanted.codes);
  if (mine != found.codes.end()) {
    return ::testing::AssertionFailure()
           << "byte " << mine - found.codes.begin() << " of the codes is " << +*mine << ", not " << +*theirs;
  }
  const std::int64_t rank = quantizer.down.shape[0];
  Expected low_rank{
      {wanted.low_rank.begin(), wanted.low_rank.end()}, {}, 2e-5, std::max<std::int64_t>(rank, 1)};
  std::vector<double> norms(rank);
  for (std::int64_t r = 0; r < rank; ++r) norms[r] = norm_of(quantizer.down, r);
  for (std::int64_t m = 0; m < x.shape[0]; ++m) {
    const double size = 0x1p-18 * norm_of(x, m);
    for (const double norm : norms) low_rank.tolerances.push_back(size * norm);
  }
  return matches(found.low_rank, low_rank) << " in the down projection";
}

SvdqProblem::SvdqProblem(const SvdqPair& layer, const SvdqSpec& spec, Place place, DType dtype)
    : x(place, dtype, {spec.rows, layer.packed->format().in_features},
        spec.adaptive_norm ? exactly_normed_rows(spec.rows, layer.packed->format().in_features)
                           : uneven_rows(spec.rows, layer.packed->format().in_features, 1),
        spec.x),
      y(place, spec.float32_y ? DType::float32 : dtype,
        {spec.rows, y_columns(layer.packed->format().out_features, spec)}, spec.y),
      layer_(layer),
      spec_(spec),
      place_(place) {
  const std::int64_t inputs = x.view().shape[1];
  if (spec.input != Input::x) make_codes();
  make_stage();
  if (spec.norm) norm_weight_.emplace(place, DType::float32, Shape{inputs}, random_floats(inputs, 3, 2));
  if (spec.combine == Combine::residual || spec.combine == Combine::gate) {
    if (!spec.in_place) other_.emplace(place, y.view().dtype, Shape{spec.rows, y.view().shape[1]}, spec.x);
    (other_ ? *other_ : y).fill(random_floats(y.view().elements(), 4, 3));
  }
  if (spec.adaptive_norm) {
    scale_.emplace(place, dtype, Shape{spec.batch, inputs}, short_floats(spec.batch * inputs, 14), spec.x);
    shift_.emplace(place, dtype, Shape{spec.batch, inputs}, short_floats(spec.batch * inputs, 15), spec.x);
  }
  if (spec.residual_gate) {
    const std::int64_t outputs = y.view().shape[1];
    residual_gate_.emplace(place, y.view().dtype, Shape{spec.batch, outputs},
                           random_floats(spec.batch * outputs, 16, 2), spec.x);
  }
  if (spec.workspace) {
    const auto bytes = static_cast<std::int64_t>(layer.packed->workspace_bytes(spec.rows, call()));
    workspace_.emplace(place, DType::uint8, Shape{bytes});
  }
}

void SvdqProblem::make_codes() {
  const LinearFormat& format = layer_.packed->format();
  const DeviceCodes& codes =
      codes_.emplace(place_, format.input_type(), spec_.rows, format.in_features, format.rank);
  quantize_activations(x.view(), layer_.packed->quantizer(), codes.view(), place_.stream);
  if (spec_.input != Input::any_codes) return;

  // Also the codes that no quantizer makes, such as -8, but not the NaN of E4M3 or anything in the padding.
  host_codes_ = codes.download();
  const std::int64_t row_bytes = codes.view().codes.shape[1];
  for (std::int64_t i = 0; i < std::ssize(host_codes_.codes); ++i) {
    const auto byte = static_cast<std::uint8_t>(random_bits(5, i));
    const bool is_nan = host_codes_.type == CodeType::e4m3 && (byte & 0x7F) == 0x7F;
    if (!is_nan && i % row_bytes < format.in_features * bits_of(host_codes_.type) / 8)
      host_codes_.codes[i] = byte;
  }
  Runtime::of(place_.device)
      .copy_now(codes.view().codes.data, host_codes_.codes.data(), host_codes_.codes.size());
}

void SvdqProblem::make_stage() {
  const LinearFormat& format = layer_.packed->format();
  const std::int64_t outputs = format.out_features;
  const std::int64_t tokens = std::max<std::int64_t>(spec_.rows / spec_.batch, 1);
  Shape optional_shape;
  if (spec_.stage == Stage::requantization) {
    const ActivationQuantizer options{spec_.next_type, format.dtype,
                                      spec_.next_type == CodeType::uint4 ? SvdqWeights::kShift : 0};
    next_quantizer_.emplace(place_, options, outputs, spec_.next_rank, spec_.next_rank > 0, format.dtype);
    next_codes_.emplace(place_, spec_.next_type, spec_.rows, outputs, spec_.next_rank);
  } else if (spec_.stage == Stage::rotated_heads) {
    std::vector<float> turns;
    for (const float angle : random_floats(tokens * 64, 8, 3))
      turns.insert(turns.end(), {std::sin(angle), std::cos(angle)});
    for (const int seed : {6, 7})
      stage_inputs_.emplace_back(place_, DType::float32, Shape{128}, random_floats(128, seed, 2));
    stage_inputs_.emplace_back(place_, DType::float32, Shape{tokens, 64, 2}, turns);
    optional_shape = {ceil_div(spec_.rows, 128), outputs / 3 * 2};
  } else if (spec_.stage == Stage::linear_attention) {
    optional_shape = {spec_.rows / tokens, outputs / 96, 33, 32};
  }
  if (spec_.optional_output && !optional_shape.empty())
    stage_output_.emplace(place_, DType::float32, optional_shape);
}

GemmCall SvdqProblem::call_with(TensorView (DeviceTensor::*view)() const) const {
  const auto of = [view](const std::optional<DeviceTensor>& tensor) {
    return tensor ? (*tensor.*view)() : TensorView();
  };
  GemmCall call{.y = (y.*view)(),
                .norm_weight = of(norm_weight_),
                .norm_epsilon = 0.01F,
                .adaptive_norm = {of(scale_), of(shift_), kNormEpsilon},
                .rank_scales = spec_.rank_scales,
                .stream = place_.stream};
  call.epilogue = combined(spec_.combine, spec_.in_place ? call.y : of(other_), {spec_.nonlinearity});
  call.epilogue.residual_gate = of(residual_gate_);
  if (view == &DeviceTensor::view && codes_) {
    call.codes = codes_->view();
  } else if (spec_.input == Input::any_codes) {
    call.codes = host_codes_.view();
  } else {
    call.x = (x.*view)();
  }

  if (next_quantizer_ && next_codes_)
    call.epilogue.stage = Requantization{next_quantizer_->view(), next_codes_->view()};
  if (spec_.stage == Stage::rotated_heads) {
    call.epilogue.stage = RotatedHeads{(stage_inputs_[0].*view)(), (stage_inputs_[1].*view)(), 0.01F,
                                       (stage_inputs_[2].*view)(), of(stage_output_)};
  }
  if (spec_.stage == Stage::linear_attention) {
    call.epilogue.stage =
        LinearAttention{std::max<std::int64_t>(spec_.rows / spec_.batch, 1), 0.5F, of(stage_output_)};
  }
  if (workspace_)
    call.workspace = {workspace_->view().data, static_cast<std::size_t>(workspace_->view().shape[0])};
  return call;
}

void SvdqProblem::reset() const {
  y.reset();
  if (next_codes_) next_codes_->reset();
  if (stage_output_) stage_output_->reset();
  if (workspace_) workspace_->reset();
}

std::vector<float> SvdqProblem::outputs() const {
  std::vector<float> all = y.download();
  std::vector<float> more;
  if (next_codes_) more = flatten(next_codes_->download());
  if (stage_output_) more = stage_output_->download();
  all.insert(all.end(), more.begin(), more.end());
  if (workspace_) workspace_->check_guards();
  return all;
}

std::vector<float> SvdqProblem::run(const std::string& kernel) const {
  reset();
  layer_.packed->run(call(), kernel);
  return outputs();
}

/// The codes are exactly those of the y that came with them, and the same without a y.
void SvdqProblem::check_requantization(const std::string& kernel) const {
  if (!next_quantizer_ || !next_codes_) return;
  std::vector<float> hidden = y.download();
  for (float& value : hidden) value = round_to_dtype(value, layer_.weights.dtype);
  const reference::Codes codes = next_codes_->download();
  EXPECT_TRUE(next_quantizer_->made(codes, {hidden.data(), DType::float32, {spec_.rows, y.view().shape[1]}}));

  GemmCall without_y = call();
  without_y.y = {};
  reset();
  layer_.packed->run(without_y, kernel);
  EXPECT_TRUE(same_bits(flatten(next_codes_->download()), flatten(codes))) << "without y";
}

void SvdqProblem::check(const std::vector<std::string>& kernels) const {
  const LinearFormat& format = layer_.packed->format();
  const SvdqExpectation expected = expect_svdq(call_with(&DeviceTensor::host), layer_.weights, format.compute,
                                               place_.device.kind, x.view().dtype);
  ASSERT_FALSE(kernels.empty());
  for (const std::string& kernel : kernels) {
    SCOPED_TRACE(kernel + ": " + describe(format, spec_));
    const std::vector<float> found = run(kernel);
    const std::size_t count = y.view().elements();
    EXPECT_TRUE(matches(std::span(found).first(count), expected.y));
    if (stage_output_) {
      EXPECT_TRUE(matches(std::span(found).subspan(count), expected.stage_output)) << "in the stage's output";
    }
    check_requantization(kernel);
  }
  EXPECT_TRUE(same_bits(x.download(), x.initial()));
}

std::vector<LayerKind> SvdqGemmTest::kinds(bool all) {
  std::vector<LayerKind> kinds{kW8a8};
  if (all) kinds.push_back({CodeType::int8, Activations::int8, false, {.scale = 0.015F, .zero = -37}});
  if (all && !on_gpu()) kinds.push_back({CodeType::int8, Activations::floating});
  for (const Activations compute :
       {Activations::int4, Activations::floating, Activations::fp8, Activations::int8}) {
    if (on_gpu() && compute == Activations::int8) continue;
    if (on_gpu() && compute == Activations::fp8 && !gpu_info(GetParam().device).hopper_kernels) continue;
    kinds.push_back({CodeType::int4, compute});
    if (all) kinds.insert(kinds.end(), {{CodeType::int4, compute, true}, {CodeType::e2m1, compute}});
  }
  return kinds;
}

LinearOptions SvdqGemmTest::options(const LayerKind& kind) {
  LinearOptions options{GetParam().device, kind.compute};
  if (!on_gpu())
    options.kernel = concat(name_of(GetParam().isa.value_or(cpu::Isa::portable)), '_',
                            kind.weights == CodeType::int8 && kind.compute == Activations::int8
                                ? "w8a8"
                                : compute_name(kind.compute));
  return options;
}

SvdqWeights SvdqGemmTest::make_weights(const LayerKind& kind, std::int64_t outputs, std::int64_t inputs,
                                       std::int64_t rank) {
  SvdqWeights weights = reference::random_svdq_weights(
      svdq_format(outputs, inputs, kind.weights, rank, kind.shifted, layer_dtype()), outputs + inputs);
  if (weights.residual.int8_inputs) weights.residual.int8_inputs = kind.int8;
  return weights;
}

SvdqPair SvdqGemmTest::make_layer(const LayerKind& kind, std::int64_t outputs, std::int64_t inputs,
                                  std::int64_t rank) {
  SvdqPair layer{make_weights(kind, outputs, inputs, rank)};
  layer.packed = ops::pack_svdq(layer.weights, options(kind));
  return layer;
}

std::vector<std::string> SvdqGemmTest::kernels(const SvdqPair& layer, std::int64_t rows,
                                               const Epilogue& epilogue) {
  return on_gpu() ? layer.packed->kernels(rows, epilogue) : std::vector{layer.packed->kernel(rows)};
}

void SvdqGemmTest::check(const SvdqPair& layer, SvdqSpec spec) const {
  if (!layer.packed->format().takes_codes()) spec.input = Input::x;
  const SvdqProblem problem(layer, spec, place(), dtype());
  problem.check(kernels(layer, spec.rows, problem.call().epilogue));
}

HALFBYTE_INSTANTIATE(SvdqGemmTest, float_backends());

}  // namespace halfbyte::test
