// The mixture of experts against its reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "bench/native/experts_bench.h"
#include "bench/native/random_weights.h"
#include "core/floats.h"
#include "ops/gemm/reference.h"
#include "ops/moe/experts.h"
#include "ops/moe/reference.h"
#include "support/backends.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

/// The formats of one expert's gate, up and down projections. `ordered_columns` counts the padding, plus one.
using Formats = std::array<WeightFormat, 3>;

constexpr WeightFormat kInt4{.element = Element::int4, .group_size = 32};
constexpr WeightFormat kInt8{.element = Element::int8, .group_size = 64, .zero_kind = ZeroKind::integer};
constexpr WeightFormat kDense{.element = Element::float16};
constexpr WeightFormat kOrdered{.element = Element::int4, .group_size = 32, .ordered_columns = 1};
constexpr WeightFormat kPadded{.element = Element::int4, .group_size = 32, .ordered_columns = 33};
constexpr WeightFormat kOddGroups{.element = Element::int4, .group_size = 24};
constexpr WeightFormat kFp8{.element = Element::e4m3, .group_size = 128};
constexpr WeightFormat kNvfp4{.element = Element::e2m1, .group_size = 16};
constexpr WeightFormat kMxfp4{.element = Element::e2m1, .group_size = 32};
constexpr WeightFormat kW8a8{.element = Element::int8, .int8_inputs = true};

constexpr Formats all(const WeightFormat& format) { return {format, format, format}; }

struct MixtureSpec {
  ExpertsConfig config{.experts = 5, .top_k = 2};
  std::int64_t hidden = 64;
  std::int64_t inner = 32;
  std::vector<Formats> formats{all(kInt4)};  ///< The experts take them in turn.
  WeightFormat router = kDense;
  std::optional<Formats> shared;
  bool shared_gate = false;
  bool bias = false;
  bool batch_invariant = false;
};

struct CallSpec {
  std::int64_t rows = 1;
  bool as_in_a_model = false;  ///< With a norm and the residual, in place.
  Spacing spacing;
};

using Choices = std::vector<std::vector<reference::ChosenExpert>>;

class MoeTest : public BackendTest {
 protected:
  void make(const MixtureSpec& spec) {
    spec_ = spec;
    spec_.config.dtype = dtype();
    const LinearOptions options{
        .device = place().device,
        .activations = GetParam().int8 ? Activations::automatic : Activations::floating,
        .batch_invariant = spec.batch_invariant};
    const auto pack = [&](const WeightFormat& format, std::int64_t outputs,
                          reference::FloatProjection& exact) {
      // A rounded input could change the choice of experts.
      LinearOptions unrounded = options;
      unrounded.activations = Activations::floating;
      return ops::pack_projection(projection(format, outputs, spec.hidden, exact), dtype(), unrounded);
    };
    experts_.assign(spec.config.experts, {});
    ops::ExpertsLayers layers{.router = pack(spec.router, spec.config.experts, router_)};
    if (spec.shared)
      layers.shared =
          ops::pack_shared_expert(expert(*spec.shared, 2 * spec.inner, shared_), dtype(), options);
    if (spec.shared_gate) layers.shared_gate = pack(kDense, 1, shared_gate_);
    layers.expert = [&](int number) {
      const Formats& formats = spec.formats[number % spec.formats.size()];
      return ops::pack_expert(expert(formats, spec.inner, experts_[number]), dtype(), options);
    };
    layer_ = std::make_unique<ops::Experts>(spec_.config, layers);
  }

  LinearWeights projection(WeightFormat format, std::int64_t outputs, std::int64_t inputs,
                           reference::FloatProjection& exact) {
    format.out_features = outputs;
    format.in_features = inputs;
    if (format.ordered_columns > 0) format.ordered_columns += inputs - 1;
    if (format.int8_inputs) format.group_size = inputs;
    exact.bias = spec_.bias ? random_floats(outputs, ++seed_, 0.5F) : std::vector<float>();
    if (!format.dense()) {
      QuantizedMatrix matrix = reference::random_matrix(format, ++seed_);
      exact.weight = reference::dequantize(matrix);
      return {std::move(matrix), exact.bias};
    }
    format.element = dense_element(dtype());
    const auto memory =
        std::make_shared<std::vector<std::byte>>(reference::random_dense_matrix(format, ++seed_));
    const TensorView tensor(memory->data(), dtype(), {outputs, inputs});
    exact.weight = to_floats(tensor);
    return {DenseWeight{tensor, memory}, exact.bias};
  }

  ExpertWeights expert(const Formats& formats, std::int64_t inner, reference::FloatExpert& exact) {
    return {projection(formats[0], inner, spec_.hidden, exact.gate),
            projection(formats[1], inner, spec_.hidden, exact.up),
            projection(formats[2], spec_.hidden, inner, exact.down)};
  }

  std::vector<float> norm_weights() const { return random_floats(spec_.hidden, 7, 1.5F); }

  std::vector<double> input(std::span<const float> row, bool normed) const {
    std::vector<double> x(row.begin(), row.end());
    if (!normed) return x;
    const double squares = std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
    const double factor = 1 / std::sqrt(squares / static_cast<double>(x.size()) + kEpsilon);
    std::ranges::transform(x, norm_weights(), x.begin(), [&](double a, float b) { return a * factor * b; });
    return x;
  }

  /// Random tokens whose choice of experts no rounding can change.
  std::vector<float> tokens(std::int64_t rows, bool normed = false) {
    std::vector<float> values;
    while (std::ssize(values) < rows * spec_.hidden) {
      const std::vector<float> row = random_floats(spec_.hidden, ++seed_, 2);
      std::vector<double> logits = router_(input(row, normed));
      std::ranges::sort(logits, std::greater());
      const int k = spec_.config.top_k;
      if (k == spec_.config.experts || logits[k - 1] - logits[k] > 0.04)
        values.insert(values.end(), row.begin(), row.end());
    }
    return values;
  }

  Expected expected(const std::vector<float>& rows, bool as_in_a_model, const Choices& given = {}) const {
    const double error = GetParam().int8 ? 0.03 : std::max(5 * unit_roundoff(dtype()), 1e-5);
    Expected wanted{.relative_l2 = error, .columns = spec_.hidden};
    for (std::int64_t t = 0; t < std::ssize(rows) / spec_.hidden; ++t) {
      const auto row = std::span(rows).subspan(t * spec_.hidden, spec_.hidden);
      const std::vector<double> x = input(row, as_in_a_model);
      std::vector<double> y(x.size());
      double squares = 0;
      const auto add = [&](double weight, const std::vector<double>& term) {
        for (std::size_t i = 0; i < y.size(); ++i) {
          y[i] += weight * term[i];
          squares += weight * weight * term[i] * term[i];
        }
      };
      for (const auto& [number, weight] :
           given.empty() ? reference::route(router_(x), spec_.config) : given[t]) {
        if (number >= 0 && number < spec_.config.experts) add(weight, experts_[number](x));
      }
      if (spec_.shared) add(spec_.shared_gate ? 1 / (1 + std::exp(-shared_gate_(x)[0])) : 1, shared_(x));
      if (as_in_a_model) add(1, input(row, false));
      wanted.values.insert(wanted.values.end(), y.begin(), y.end());
      wanted.tolerances.resize(wanted.values.size(),
                               5 * error * std::sqrt(squares / static_cast<double>(y.size())));
    }
    return wanted;
  }

  DeviceTensor workspace(std::int64_t rows) const {
    return {place(), DType::float32, {static_cast<std::int64_t>(layer_->workspace_bytes(rows) / 4)}};
  }

  ExpertsCall call_of(const DeviceTensor& x, const DeviceTensor& y, const DeviceTensor& memory) const {
    return {.x = x.view(),
            .y = y.view(),
            .stream = place().stream,
            .workspace = {memory.view().data, static_cast<std::size_t>(4 * memory.view().elements())}};
  }

  std::vector<float> run(const std::vector<float>& values, const CallSpec& spec = {},
                         const Routing& routing = {}) {
    const std::int64_t rows = std::ssize(values) / spec_.hidden;
    const DeviceTensor x(place(), dtype(), {rows, spec_.hidden}, values, spec.spacing);
    const DeviceTensor y(place(), dtype(), {rows, spec_.hidden}, spec.spacing);
    const DeviceTensor norm(place(), DType::float32, {spec_.hidden}, norm_weights());
    const DeviceTensor memory = workspace(rows);
    const DeviceTensor& out = spec.as_in_a_model ? x : y;
    ExpertsCall call = call_of(x, out, memory);
    call.routing = routing;
    if (spec.as_in_a_model) {
      call.norm_weight = norm.view();
      call.norm_epsilon = kEpsilon;
      call.residual = true;
    }
    layer_->run(call);
    memory.check_guards();
    return out.download();
  }

  std::vector<float> rounded(const std::vector<float>& values) const {
    return DeviceTensor(place(), dtype(), {std::ssize(values)}, values).initial();
  }

  void check(const CallSpec& spec) {
    const std::vector<float> x = rounded(tokens(spec.rows, spec.as_in_a_model));
    EXPECT_TRUE(matches(run(x, spec), expected(x, spec.as_in_a_model))) << spec.rows << " rows";
  }

  /// `number(token, slot)` makes the routing.
  void check_routing(std::int64_t rows, const std::function<int(std::int64_t, int)>& number) {
    const int k = spec_.config.top_k;
    const std::vector<float> weights = rounded(random_floats(rows * k, 3));
    std::vector<std::int32_t> numbers;
    Choices choices(rows);
    for (std::int64_t pair = 0; pair < rows * k; ++pair) {
      numbers.push_back(number(pair / k, static_cast<int>(pair % k)));
      choices[pair / k].push_back({numbers.back(), weights[pair]});
    }
    const DeviceTensor experts(place(), {rows, k}, numbers);
    const DeviceTensor shares(place(), dtype(), {rows, k}, weights, {.row_gap = 1});
    const std::vector<float> x = rounded(tokens(rows));
    EXPECT_TRUE(matches(run(x, {}, {experts.view(), shares.view()}), expected(x, false, choices))) << rows;
  }

  static constexpr float kEpsilon = 0.1F;

  MixtureSpec spec_;
  std::uint64_t seed_ = 100;
  std::vector<reference::FloatExpert> experts_;
  reference::FloatExpert shared_;
  reference::FloatProjection router_, shared_gate_;
  std::unique_ptr<ops::Experts> layer_;
};

TEST_P(MoeTest, SmallLayersOfEachFormat) {
  for (const WeightFormat& format : {kInt4, kInt8, kDense, kOddGroups, kW8a8, kFp8, kNvfp4, kMxfp4}) {
    make({.formats = {all(format)}});
    check({.rows = 3});
  }
}

TEST_P(MoeTest, SmallBatchesOfEverySize) {
  make({.config = {.experts = 5, .top_k = 2, .normalize = false}, .bias = true});
  for (const std::int64_t rows : {0, 1, 16, 17, 70}) check({.rows = rows, .as_in_a_model = rows % 2 == 1});
}

TEST_P(MoeTest, SmallBatchesAmongManyExperts) {
  make({.config = {.experts = 16, .top_k = 2}, .hidden = 640, .inner = 384, .bias = true});
  for (const std::int64_t rows : {1, 2, 3}) check({.rows = rows, .as_in_a_model = rows != 2});
  make({.config = {.experts = 12, .top_k = 10}, .hidden = 37, .inner = 21, .shared = all(kDense)});
  check({.rows = 1, .spacing = {.offset = 1}});
}

TEST_P(MoeTest, SmallOddSizesAndStrides) {
  make({.config = {.experts = 3, .top_k = 3}, .hidden = 37, .inner = 21, .shared = all(kDense)});
  check({.rows = 2, .spacing = {.row_gap = 3, .offset = 1}});
  check({.rows = 18, .as_in_a_model = true, .spacing = {.row_gap = 2}});
  make({.config = {.experts = 1, .top_k = 1}});
  check({.rows = 2});
}

TEST_P(MoeTest, SmallExpertsEachHaveTheirInputOrder) {
  make({.formats = {all(kOrdered), all(kPadded)}, .router = kOrdered});
  check({.rows = 2, .as_in_a_model = true});
  check({.rows = 19});
}

TEST_P(MoeTest, SmallExpertsOfMixedFormats) {
  make({.config = {.experts = 6, .top_k = 3},
        .formats = {all(kInt4), all(kDense), {kInt4, kInt8, kPadded}, all(kInt4), {kDense, kInt4, kInt8}},
        .router = kInt8,
        .bias = true});
  check({.rows = 2});
  check({.rows = 20, .as_in_a_model = true});
}

TEST_P(MoeTest, SmallSharedExperts) {
  make({.shared = all(kInt4), .shared_gate = true, .bias = true});
  check({.rows = 3, .as_in_a_model = true});
  make({.shared = Formats{kOrdered, kInt8, kOrdered}});
  check({.rows = 6});
}

TEST_P(MoeTest, SmallRoutingOfTheCaller) {
  make({.formats = {all(kInt4), all(kInt8)}});
  for (const std::int64_t rows : {3, 35}) {
    check_routing(rows, [](std::int64_t, int) { return 3; });
    check_routing(rows, [](std::int64_t token, int slot) { return static_cast<int>(token + slot) % 7 - 2; });
    check_routing(rows, [](std::int64_t, int) { return -1; });
    const auto beyond = [&] { check_routing(rows, [](std::int64_t, int slot) { return 4 + slot; }); };
    EXPECT_EQ(error_of(beyond),
              on_gpu() ? "no error" : "ArgumentError: experts: expected numbers below 5, found 5");
  }
}

TEST_P(MoeTest, SmallEqualLogitsTakeTheLowestNumbers) {
  make({.config = {.experts = 9, .top_k = 5}, .bias = true});
  ops::ExpertsLayers layers{.expert = [&](int number) {
    return ops::pack_expert(expert(all(kInt4), 32, experts_[number]), dtype(),
                            {place().device, Activations::floating});
  }};
  router_ = {std::vector<float>(9 * spec_.hidden), {0, 1, 0, 0, 0, 0, 1, 0, 2}};
  layers.router = ops::pack_dense_linear({router_.weight.data(), DType::float32, {9, spec_.hidden}},
                                         router_.bias, dtype(), {place().device});
  layer_ = std::make_unique<ops::Experts>(spec_.config, layers);
  const std::vector<float> x = rounded(random_floats(spec_.hidden, 1));
  EXPECT_TRUE(matches(run(x), expected(x, false)));
}

TEST_P(MoeTest, SmallRowsOfNanSpareTheOthers) {
  make({});
  for (const std::int64_t rows : {4, 20}) {
    std::vector<float> x = rounded(tokens(rows));
    Expected wanted = expected(x, false);
    x[spec_.hidden] = NAN;
    std::fill_n(x.begin() + 2 * spec_.hidden, spec_.hidden, INFINITY);
    std::fill_n(wanted.values.begin() + spec_.hidden, 2 * spec_.hidden, NAN);
    EXPECT_TRUE(matches(run(x), wanted)) << rows;
  }
}

TEST_P(MoeTest, SmallReplaysFollowTheirTokens) {
  make({});
  for (const std::int64_t rows : {2, 18}) {
    DeviceTensor x(place(), dtype(), {rows, spec_.hidden}, tokens(rows));
    const DeviceTensor y(place(), dtype(), {rows, spec_.hidden});
    const DeviceTensor memory = workspace(rows);
    const auto replay = runtime().capture(place().stream, [&] { layer_->run(call_of(x, y, memory)); });
    for (int round = 0; round < 2; ++round) {
      x.fill(tokens(rows));
      replay();
      const std::vector<float> first = y.download();
      EXPECT_TRUE(matches(first, expected(x.initial(), false)));
      replay();
      EXPECT_TRUE(same_bits(y.download(), first));
    }
  }
}

TEST_P(MoeTest, SmallBatchInvariantRowsKeepTheirBits) {
  make({.shared = all(kInt4), .shared_gate = true, .batch_invariant = true});
  const std::vector<float> x = random_floats(40 * spec_.hidden, 1);
  const std::vector<float> whole = run(x, {.as_in_a_model = true});
  for (const std::int64_t rows : {1, 9}) {
    const std::int64_t count = rows * spec_.hidden;
    EXPECT_TRUE(
        same_bits(run({x.end() - count, x.end()}, {.as_in_a_model = true}), std::span(whole).last(count)));
  }
}

TEST_P(MoeTest, SmallMatricesOfManyExperts) {
  for (const auto& [experts, top_k] : {std::pair(70, 9), {200, 4}, {1024, 32}}) {
    make({.config = {.experts = experts, .top_k = top_k, .normalize = experts != 200},
          .hidden = 32,
          .inner = 8});
    check({.rows = 1});
    if (experts == 70) check({.rows = 17});
  }
}

TEST_P(MoeTest, CountsAreAddedUpByEachCopyOrByOneBlock) {
  for (const auto& [experts, rows] : {std::pair(70, 33), {70, 512}, {70, 513}, {512, 40}, {513, 40}}) {
    make({.config = {.experts = experts, .top_k = 2}, .hidden = 32, .inner = 8});
    check({.rows = rows});
  }
}

TEST_P(MoeTest, WideRowsAndLongCalls) {
  make({.config = {.experts = 4, .top_k = 2}, .hidden = 2304, .inner = 136});
  for (const std::int64_t rows : {1, 5, 40}) check({.rows = rows, .as_in_a_model = true});
  make({.config = {.experts = 40, .top_k = 2}, .hidden = 32, .inner = 16});
  check({.rows = ops::piece_tokens(1 << 20, place().device) + 50});
}

TEST_P(MoeTest, SmallBenchChecksWhatItTimes) {
  const ExpertsConfig config{.experts = 4, .top_k = 2, .dtype = dtype()};
  const bench::ExpertsMeasurement result =
      bench::measure_experts(config, {32, 128, Element::int4, 128}, {place().device, Activations::floating},
                             1, /*rotation_bytes=*/1);
  EXPECT_GT(result.error, 0);
  EXPECT_GT(result.read_bytes, 2 * 3 * 32 * 128 / 2);
}

TEST_P(MoeTest, SmallWrongArgumentsAreNamed) {
  make({});
  const DeviceTensor x(place(), dtype(), {3, 64});
  const DeviceTensor y(place(), dtype(), {3, 64});
  const DeviceTensor memory = workspace(3);
  const auto error = [&](const std::function<void(ExpertsCall&)>& change) {
    ExpertsCall call = call_of(x, y, memory);
    change(call);
    return error_of([&] { layer_->run(call); });
  };
  EXPECT_EQ(error([](auto& c) { c.x = c.x.slice(1, 0, 60); }),
            "ArgumentError: x: expected shape [any, 64], found [3, 60]");
  EXPECT_EQ(error([](auto& c) { c.y = c.y.slice(0, 0, 2); }),
            "ArgumentError: y: expected shape [3, 64], found [2, 64]");
  EXPECT_TRUE(
      error([](auto& c) { c.workspace.bytes -= 1; }).starts_with("ArgumentError: workspace: expected at"));
  EXPECT_TRUE(
      error([](auto& c) { c.routing.weights = c.x.slice(1, 0, 2); }).starts_with("ArgumentError: experts:"));
  const auto overlap = [](auto& c) {
    c.y = c.x.slice(0, 1, 2);
    c.x = c.x.slice(0, 0, 2);
  };
  EXPECT_NE(error(overlap).find("overlap"), std::string::npos);
}

TEST_P(MoeTest, SmallPublicLayerHoldsOneExpertAtATime) {
  make({.formats = {all(kDense)}});
  const LinearOptions options{place().device, Activations::floating};
  std::weak_ptr<const void> previous;
  ExpertsWeights weights{.router = projection(kDense, 5, 64, router_)};
  weights.expert = [&](int number) {
    EXPECT_TRUE(previous.expired());
    ExpertWeights made = expert(all(kDense), 32, experts_[number]);
    previous = std::get<DenseWeight>(made.down.matrix).owner;
    return made;
  };
  const Experts layer(spec_.config, weights, options);
  const DeviceTensor x(place(), dtype(), {2, 64}, tokens(2));
  const DeviceTensor y(place(), dtype(), {2, 64});
  layer.run(x.view(), y.view(), place().stream);
  EXPECT_TRUE(matches(y.download(), expected(x.initial(), false)));

  EXPECT_EQ(error_of([&] { Experts({.experts = 5, .top_k = 6}, weights, options); }),
            "ArgumentError: top_k: expected 1 to 5, found 6");
  EXPECT_EQ(error_of([&] { Experts({.experts = 4, .top_k = 1}, weights, options); }),
            "ArgumentError: router: expected shape [4, 64], found [5, 64]");
  weights.router.reset();
  EXPECT_EQ(error_of([&] { Experts(spec_.config, weights, options).run(x.view(), y.view()); }),
            "ArgumentError: routing: expected experts and weights for a layer without a router, found none");
  weights.expert = [&](int /*number*/) {
    ExpertWeights made = expert(all(kDense), 32, shared_);
    made.down = made.up;
    return made;
  };
  EXPECT_EQ(error_of([&] { Experts(spec_.config, weights, options); }),
            "ArgumentError: expert 0: down: expected shape [64, 32] beside this gate, found [32, 64]");
}

/// The layers and the kernels around them take the best instruction set.
std::vector<Backend> moe_backends() {
  std::vector<Backend> backends = linear_backends();
  std::erase_if(backends,
                [](const Backend& backend) { return backend.isa && backend.isa != cpu::best_isa(); });
  return backends;
}

HALFBYTE_INSTANTIATE(MoeTest, moe_backends());

}  // namespace
}  // namespace halfbyte::test
