#include "ops/gemm/linear_fixture.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "bench/native/random_weights.h"
#include "core/check.h"
#include "core/floats.h"
#include "ops/gemm/reference.h"
#include "ops/reference.h"
#include "weights/matrix.h"

namespace halfbyte::test {
namespace {

bool has_other(const CallSpec& spec) {
  return spec.combine == Combine::residual || spec.combine == Combine::gate;
}

struct Norms {
  template <class T>
  explicit Norms(std::span<const T> values) {
    for (const double value : values) {
      two += value * value;
      four += value * value * value * value;
      largest = std::max(largest, std::abs(value));
    }
    two = std::sqrt(two);
    four = std::sqrt(std::sqrt(four));
  }

  double two = 0;
  double four = 0;
  double largest = 0;
};

/// How far each product x * W^T may be off.
///
/// Rounding errors are independent, so they add up like the root of the sum of the squared terms, which is
/// at most |x|_4 * |w|_4. Each allowance is about ten standard deviations of:
/// - float32 sums, whose error grows like the root of their length;
/// - on a GPU, rounding the scale, the weight and a normalized x to 16 bits;
/// - with int8, moving each x by up to 1/254 of the largest.
std::vector<double> product_tolerances(const Layer& layer, const GemmCall& call, bool int8) {
  const std::int64_t inputs = call.x.shape[1];
  double per_term = unit_roundoff(DType::float32) * (32 + std::sqrt(inputs));
  if (layer.packed->options().device.kind == DeviceKind::cuda) per_term += 8 * unit_roundoff(call.x.dtype);

  std::vector<Norms> weights;
  for (std::int64_t first = 0; first < std::ssize(layer.weight); first += inputs) {
    weights.emplace_back(std::span(layer.weight).subspan(first, inputs));
  }
  std::vector<double> tolerances;
  for (std::int64_t m = 0; m < call.x.shape[0]; ++m) {
    std::vector<double> row = reference::read(call.x, m * call.x.strides[0], inputs);
    reference::rms_norm(row, call.norm_weight, call.norm_epsilon);
    for (double& value : row)
      value *= call.epilogue.row_scales ? reference::read(call.epilogue.row_scales, m, 1)[0] : 1;
    const Norms x{std::span<const double>(row)};
    for (std::size_t n = 0; n < weights.size(); ++n) {
      const double bias = layer.bias.empty() ? 0 : std::abs(layer.bias[n]);
      tolerances.push_back(per_term * x.four * weights[n].four + bias * unit_roundoff(DType::float32) +
                           (int8 ? 5 * x.largest / 254 * weights[n].two : 0));
    }
  }
  return tolerances;
}

/// Carries the products' tolerances through the epilogue.
std::vector<double> epilogue_tolerances(const Layer& layer, GemmCall call, std::vector<double> tolerances) {
  const Gating& gating = call.epilogue.gating;
  const auto factor = [&](double gate) {
    return std::abs(reference::gated({gating.slope, gating.cubic}, std::min<double>(gate, gating.limit), 1));
  };
  if (call.epilogue.gate) {
    const std::int64_t columns = call.y.shape[1];
    for (std::int64_t i = 0; i < std::ssize(tolerances); ++i) {
      const std::int64_t index = i / columns * call.epilogue.gate.strides[0] + i % columns;
      tolerances[i] *= factor(load_float(call.epilogue.gate.data, call.epilogue.gate.dtype, index));
    }
  } else if (call.epilogue.nonlinearity == Nonlinearity::swiglu) {
    const double steepest = gating.cubic == 0 ? 1.1 : 1.13;
    call.epilogue.nonlinearity = Nonlinearity::none;
    const std::vector<double> p = reference::linear(call, layer.weight, layer.bias);
    for (std::size_t i = 0; i < p.size(); i += 2) {
      tolerances[i / 2] = steepest * tolerances[i] * (std::abs(p[i + 1]) + gating.shift + tolerances[i + 1]) +
                          factor(p[i]) * tolerances[i + 1];
    }
    tolerances.resize(p.size() / 2);
  }
  return tolerances;
}

double relative_l2_limit(DType dtype, bool int8) {
  if (int8) return 2e-2;
  if (dtype == DType::float32) return 1e-5;
  return dtype == DType::float16 ? 1e-3 : 8e-3;
}

std::vector<float> make_bias(std::int64_t outputs, bool wanted) {
  return random_floats(wanted ? outputs : 0, 7);
}

}  // namespace

std::string describe(const WeightFormat& format) {
  constexpr std::array kZeroKinds{"symmetric", "zeros", "offsets"};
  const std::string sizes = concat("N=", format.out_features, " K=", format.in_features, ' ');
  if (format.dense()) return sizes + to_string(format.dense_dtype());
  return concat(sizes, format.bits(), "-bit group=", format.group_size, ' ',
                format.float_codes() ? "floats" : kZeroKinds[static_cast<int>(format.zero_kind)],
                " ordered=", format.ordered_columns);
}

Problem::Problem(const Layer& layer, const CallSpec& spec, Place place, DType dtype, std::uint64_t seed)
    : x(place, dtype, {spec.rows, layer.packed->format().in_features}, spec.x),
      y(place, spec.float32_y ? DType::float32 : dtype,
        {spec.rows, layer.packed->format().out_features / (spec.combine == Combine::swiglu ? 2 : 1)}, spec.y),
      layer_(layer),
      spec_(spec),
      stream_(place.stream) {
  // Rows differ in size, so that one row's norm or scale does not fit another.
  const std::int64_t inputs = x.view().shape[1];
  std::vector<float> values = random_floats(x.view().elements(), seed);
  for (std::int64_t i = 0; i < std::ssize(values); ++i)
    values[i] *= 1 + 0.25F * static_cast<float>(i / inputs % 5);
  x.fill(values);

  if (spec.norm)
    norm_weight_.emplace(place, DType::float32, std::vector{inputs}, random_floats(inputs, 3, 2));
  if (spec.row_scales)
    row_scales_.emplace(place, DType::float32, std::vector{spec.rows}, random_floats(spec.rows, 4, 4));
  if (has_other(spec)) {
    if (!spec.in_place)
      other_.emplace(place, y.view().dtype, std::vector{spec.rows, y.view().shape[1]}, spec.other);
    (other_ ? *other_ : y).fill(random_floats(y.view().elements(), seed + 100, 3));
  }
  if (spec.workspace) {
    const auto bytes = static_cast<std::int64_t>(layer.packed->workspace_bytes(spec.rows, call()));
    workspace_.emplace(place, DType::uint8, std::vector{bytes});
  }
}

GemmCall Problem::call_with(TensorView (DeviceTensor::*view)() const) const {
  GemmCall call{.x = (x.*view)(), .y = (y.*view)(), .norm_epsilon = 0.01F, .stream = stream_};
  if (norm_weight_) call.norm_weight = (*norm_weight_.*view)();
  if (row_scales_) call.epilogue.row_scales = (*row_scales_.*view)();
  call.epilogue = combined(spec_.combine, other_ ? (*other_.*view)() : call.y, call.epilogue);
  call.epilogue.gating = spec_.gating;
  if (workspace_)
    call.workspace = {workspace_->view().data, static_cast<std::size_t>(workspace_->view().shape[0])};
  return call;
}

GemmCall Problem::call() const { return call_with(&DeviceTensor::view); }

Expected Problem::expected() const {
  const GemmCall call = call_with(&DeviceTensor::host);
  const bool int8 = layer_.packed->kernel(spec_.rows).ends_with("_int8");
  Expected expected{reference::linear(call, layer_.weight, layer_.bias),
                    epilogue_tolerances(layer_, call, product_tolerances(layer_, call, int8)),
                    relative_l2_limit(call.x.dtype, int8), call.y.shape[1]};
  // The epilogue's own float32 arithmetic, then the rounding of y, which may be subnormal.
  const double relative = 16 * unit_roundoff(DType::float32) + unit_roundoff(call.y.dtype);
  const double smallest = call.y.dtype == DType::float16 ? 0x1p-25 : 0;
  for (std::size_t i = 0; i < expected.values.size(); ++i) {
    expected.tolerances[i] += relative * (std::abs(expected.values[i]) + expected.tolerances[i]) + smallest;
  }
  return expected;
}

std::vector<float> Problem::run(const std::string& kernel) const {
  y.reset();
  if (workspace_) workspace_->reset();
  layer_.packed->run(call(), kernel);
  if (workspace_) workspace_->check_guards();
  return y.download();
}

void Problem::check(const std::vector<std::string>& kernels) const {
  ASSERT_FALSE(kernels.empty());
  const std::string label =
      concat(describe(layer_.packed->format()), " M=", spec_.rows, " norm=", spec_.norm,
             " combine=", static_cast<int>(spec_.combine), " in_place=", spec_.in_place,
             " float32_y=", spec_.float32_y, " x=", spec_.x.row_gap, '+', spec_.x.offset,
             " y=", spec_.y.row_gap, '+', spec_.y.offset, " workspace=", spec_.workspace);
  const Expected wanted = expected();
  // One failure for all kernels keeps the report short enough to read.
  std::string first_failure;
  std::string failed;
  for (const std::string& kernel : kernels) {
    SCOPED_TRACE(concat(kernel, ' ', label));
    std::vector<float> found;
    ASSERT_EQ(error_of([&] { found = run(kernel); }), "no error");
    const ::testing::AssertionResult result = matches(found, wanted);
    if (result) continue;
    if (failed.empty()) first_failure = result.message();
    failed += " " + kernel;
  }
  if (!failed.empty()) ADD_FAILURE() << label << "\nfailed:" << failed << "\nthe first: " << first_failure;
  EXPECT_TRUE(same_bits(x.download(), x.initial())) << "x was overwritten; " << label;
}

LinearOptions LinearTest::options(bool only_floats) {
  const Backend& backend = GetParam();
  LinearOptions options{.device = backend.device};
  if (on_gpu()) return options;
  options.kernel = concat(name_of(backend.isa.value_or(cpu::Isa::portable)),
                          backend.int8 && !only_floats ? "_int8" : "_float");
  return options;
}

LinearOptions LinearTest::options_for(const WeightFormat& format) {
  return options(format.dense() || format.element == Element::e4m3);
}

WeightFormat LinearTest::dense(std::int64_t outputs, std::int64_t inputs) {
  return {outputs, inputs, dense_element(dtype())};
}

Layer LinearTest::layer_of(const QuantizedMatrix& matrix, bool with_bias) {
  const std::vector<float> bias = make_bias(matrix.out_features, with_bias);
  return {ops::pack_linear(matrix, bias, options_for(layouts::format_of(matrix))),
          reference::dequantize(matrix), bias};
}

Layer LinearTest::make_layer(const WeightFormat& format, bool with_bias) {
  const std::uint64_t seed = format.out_features + format.in_features;
  if (!format.dense()) return layer_of(reference::random_matrix(format, seed), with_bias);
  const std::vector<std::byte> memory = reference::random_dense_matrix(format, seed);
  const TensorView weight(memory.data(), format.dense_dtype(), {format.out_features, format.in_features});
  const std::vector<float> bias = make_bias(format.out_features, with_bias);
  return {ops::pack_dense_linear(weight, bias, dtype(), options(true)), to_floats(weight), bias};
}

std::vector<std::string> LinearTest::kernels(const Layer& layer, std::int64_t rows) {
  return on_gpu() ? layer.packed->kernels(rows) : std::vector{layer.packed->kernel(rows)};
}

void LinearTest::check_each_kernel_once(const Layer& layer) const {
  std::set<std::string> seen;
  for (const std::int64_t rows : {3, 40, 260}) {
    std::vector<std::string> fresh = kernels(layer, rows);
    std::erase_if(fresh, [&](const std::string& kernel) { return !seen.insert(kernel).second; });
    if (!fresh.empty()) Problem(layer, {.rows = rows}, place(), dtype()).check(fresh);
  }
}

void LinearTest::check(const Layer& layer, const CallSpec& spec) const {
  Problem(layer, spec, place(), dtype()).check(kernels(layer, spec.rows));
}

void LinearTest::check(const Layer& layer, const CallSpec& spec,
                       const std::vector<std::int64_t>& row_counts) const {
  CallSpec sized = spec;
  for (const std::int64_t rows : row_counts) {
    sized.rows = rows;
    check(layer, sized);
  }
}

HALFBYTE_INSTANTIATE(LinearTest, linear_backends());

}  // namespace halfbyte::test
