// The RWKV-7 operators of every back end, against the reference.
#include "reference/rwkv.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "core/check.h"
#include "ops/rwkv/choice.h"
#include "ops/rwkv/elementwise.h"
#include "ops/rwkv/input_rows.h"
#include "reference/random_matrix.h"
#include "reference/reference.h"
#include "support/backends.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

using rwkv::Activation;
using rwkv::WeightOrder;
using Counts = std::vector<std::int32_t>;
using Sizes = std::vector<std::int64_t>;

/// Makes tensors, and finds them again from their views. So a call is built once, for the device, and `host`
/// turns each of its fields into the reference's.
class RwkvTest : public BackendTest {
 protected:
  TensorView blank(DType type, const Sizes& shape, Spacing spacing = {}) {
    return tensors_.emplace_back(place(), type, shape, spacing).view();
  }

  TensorView filled(DType type, const Sizes& shape, std::span<const float> values, Spacing spacing = {}) {
    return tensors_.emplace_back(place(), type, shape, values, spacing).view();
  }

  TensorView random(DType type, const Sizes& shape, float amplitude = 1, Spacing spacing = {},
                    float mean = 0) {
    std::vector<float> values =
        random_floats(TensorView(nullptr, type, shape).elements(), tensors_.size(), amplitude);
    for (float& value : values) value += mean;
    return filled(type, shape, values, spacing);
  }

  TensorView integers(const Counts& values) {
    return tensors_.emplace_back(place(), Sizes{std::ssize(values)}, values).view();
  }

  DeviceTensor& owner(const TensorView& view) {
    return *std::ranges::find(tensors_, view.data, [](const DeviceTensor& t) { return t.view().data; });
  }

  template <class... Views>
  void host(Views&... views) {
    for (TensorView* view : {&views...}) {
      if (!*view) continue;
      view->data = owner(*view).host().data;
      view->device = Device::cpu();
    }
  }
  void host_norm(rwkv::Norm& norm) { host(norm.x, norm.residual, norm.weight, norm.bias); }
  void host_batch(rwkv::Batch& batch) { host(batch.token_starts, batch.slots, batch.lengths); }

  /// Sequences of these sizes in falling slots, of which slot 0 stays unused. Every other one is fresh.
  rwkv::Batch ragged(const Counts& counts) {
    Counts starts{0};
    Counts table;
    Counts lengths;
    for (int s = 0; s < std::ssize(counts); ++s) {
      starts.push_back(starts.back() + counts[s]);
      table.insert(table.end(), {static_cast<int>(counts.size()) - s, -1});
      lengths.push_back(counts[s] + (s % 2 == 0 ? 5 : 0));
    }
    rwkv::Batch batch{static_cast<int>(counts.size()), integers(starts), integers(table), integers(lengths)};
    batch.slots.shape[0] = batch.sequences;
    batch.slots.strides[0] = 2;
    return batch;
  }

  /// Through the public function as a graph, or else straight through the instruction set under test.
  template <class Call>
  void run(void (*checked)(const Call&), void (*direct)(const Call&, const cpu::RwkvKernels&), Call call) {
    call.stream = place().stream;
    if (!is_public()) return direct(call, GetParam().cpu_kernels->rwkv);
    runtime().capture(call.stream, [&] { checked(call); })();
  }
  static bool is_public() { return on_gpu() || GetParam().cpu_kernels == &cpu::best_kernels(); }

  /// Allows one rounding to the output's type, and `noise` times the root mean square for all before it.
  void expect_near(const TensorView& found, const std::vector<double>& values, double noise) {
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    const double floor = noise * std::sqrt(squares / static_cast<double>(values.size())) + 0x1p-25;
    Expected expected{values, {}, unit_roundoff(found.dtype) + noise, found.shape[found.rank - 1]};
    for (const double value : values)
      expected.tolerances.push_back(std::abs(value) * unit_roundoff(found.dtype) + floor);
    EXPECT_TRUE(matches(owner(found).download(), expected));
  }

  rwkv::Norm random_norm(std::int64_t rows, std::int64_t width, DType x_type, DType parameter_type,
                         Spacing spacing) {
    // The mean is far from 0, which a variance from raw squares would not survive.
    return {.x = random(x_type, {rows, width}, 1, spacing, 9),
            .weight = random(parameter_type, {width}, 0.5F, spacing, 1),
            .bias = random(parameter_type, {width}, 1, spacing)};
  }

  void check_shift(const rwkv::Batch& batch, std::int64_t rows, std::int64_t width, int count,
                   DType state_type, Spacing spacing) {
    SCOPED_TRACE(concat(rows, " rows of ", width));
    rwkv::TokenShiftCall call{random_norm(rows, width, state_type, state_type, spacing), batch,
                              random(state_type, {batch.sequences + 1, width}, 1, spacing), count};
    if (state_type != DType::float32) {
      call.norm.residual = random(dtype(), {rows, width}, 1, spacing);
      call.norm.sum = blank(dtype(), {rows, width}, spacing);
    }
    for (int i = 0; i < count; ++i) {
      call.mixes[i] = random(state_type, {width}, 0.5F, spacing, 0.5F);
      call.outs[i] = blank(dtype(), {rows, width}, spacing);
    }
    run(rwkv::token_shift, cpu::token_shift, call);
    host_norm(call.norm);
    host_batch(call.batch);
    const TensorView shift = call.shift;
    host(call.shift);
    for (TensorView& mix : call.mixes) host(mix);
    const reference::Shifted expected = reference::token_shift(call);
    // A u that lies near a tie may be rounded the other way. It is below 4.
    const double noise = kFloatNoise + 4 * unit_roundoff(state_type);
    for (int i = 0; i < count; ++i) expect_near(call.outs[i], expected.outs[i], noise);
    expect_near(shift, expected.shift, noise);
    if (call.norm.sum) expect_near(call.norm.sum, expected.sum, kFloatNoise);
  }

  /// One product of each kind. `shapes` has the K and N of each.
  rwkv::ProductsCall random_products(std::int64_t rows, const std::vector<Sizes>& shapes, WeightOrder order,
                                     Spacing spacing) {
    rwkv::ProductsCall call{
        .count = static_cast<int>(shapes.size()), .order = order, .constant_weights = true};
    for (int i = 0; i < call.count; ++i) {
      const std::int64_t k = shapes[i][0];
      const std::int64_t n = shapes[i][1];
      rwkv::Product& product = call.products[i];
      product = {random(dtype(), {rows, k}, 1, spacing),
                 random(dtype(), order == WeightOrder::out_in ? Sizes{n, k} : Sizes{k, n},
                        3 / std::sqrt(static_cast<float>(k)), spacing),
                 random(i == 1 ? DType::float32 : dtype(), {rows, n}, 1, spacing),
                 std::array{Activation::none, Activation::tanh, Activation::sigmoid, Activation::none}[i],
                 std::array{Activation::tanh, Activation::none, Activation::sigmoid, Activation::none}[i]};
      if (i < 3) continue;
      product.value = product.y;
      product.first_value = random(dtype(), {rows, n}, 1, spacing);
      product.gate_bias = random(DType::float32, {n}, 1, spacing);
    }
    return call;
  }

  void check_products(std::int64_t rows, const std::vector<Sizes>& shapes, WeightOrder order, Spacing spacing,
                      bool plain_inputs = false) {
    SCOPED_TRACE(concat(rows, " rows, K = ", shapes[0][0], ", order ", static_cast<int>(order)));
    rwkv::ProductsCall call = random_products(rows, shapes, order, spacing);
    for (rwkv::Product& product : call.products) {
      if (plain_inputs) product.before = Activation::none;
    }
    run(rwkv::products, cpu::products, call);
    for (rwkv::Product& p : std::span(call.products).first(call.count)) {
      host(p.x, p.weight, p.value, p.first_value, p.gate_bias);
      const bool rounded_input = on_gpu() && p.before != Activation::none;
      expect_near(p.y, reference::product(p, order),
                  kFloatNoise + (rounded_input ? 3 * unit_roundoff(dtype()) : 0));
    }
  }

  rwkv::StateUpdateCall random_update(std::int64_t rows, std::int64_t heads, std::int64_t slots,
                                      DType state_type) {
    const std::int64_t width = heads * rwkv::kHeadSize;
    rwkv::StateUpdateCall call;
    for (TensorView* input :
         {&call.receptance, &call.decay, &call.key, &call.value, &call.rate, &call.gate}) {
      *input = random(dtype(), {rows, width}, 1.5F, {.row_gap = 8});
    }
    for (TensorView* parameter :
         {&call.a0, &call.k_k, &call.k_a, &call.r_k, &call.norm_weight, &call.norm_bias}) {
      *parameter = random(DType::float32, {width});
    }
    call.w0 = random(DType::float32, {width}, 5, {}, -2);
    call.state = random(state_type, {slots, heads * rwkv::kHeadStateSize}, 1, {.row_gap = 16});
    call.state.rank = 4;
    call.state.shape = {slots, heads, rwkv::kHeadSize, rwkv::kHeadSize};
    call.state.strides = {call.state.strides[0], rwkv::kHeadStateSize, rwkv::kHeadSize, 1};
    call.out = blank(dtype(), {rows, width}, {.row_gap = 16});
    return call;
  }

  void check_update(rwkv::StateUpdateCall call) {
    SCOPED_TRACE(concat(call.batch.sequences, " sequences, shape ", shape_text(call.out)));
    run(rwkv::update_state, cpu::update_state, call);
    const TensorView state = call.state;
    host(call.receptance, call.decay, call.key, call.value, call.rate, call.gate, call.w0, call.a0, call.k_k,
         call.k_a, call.r_k, call.norm_weight, call.norm_bias, call.state, call.initial_state);
    host_batch(call.batch);
    const reference::Updated expected = reference::update_state(call);
    expect_near(call.out, expected.out, kFloatNoise);
    expect_near(state, expected.state, kFloatNoise);
  }

  /// `packed` has the same weights, for an instruction set that `mix` would not choose.
  void check_mix(const rwkv::ChannelMix& mix, const rwkv::PackedRows& packed, std::span<const float> weight) {
    for (const std::int64_t rows : {1, 3, 50}) {
      SCOPED_TRACE(concat(rows, " rows, ", mix.kernel(rows), ", ", packed.view.bits, " bits"));
      rwkv::ChannelMixCall call{
          .hidden = random(dtype(), {rows, mix.in_features()}, 2, {.row_gap = 8}, rows == 3 ? 1 : -1),
          .y = random(rows == 3 ? dtype() : DType::float32, {rows, mix.out_features()}, 0.1F, {1, 1}),
          .stream = place().stream};
      if (rows != 3) call.residual = call.y;
      if (is_public()) {
        runtime().capture(call.stream, [&] { mix(call); })();
      } else {
        cpu::channel_mix(packed.view, call, GetParam().cpu_kernels->rwkv);
      }
      host(call.hidden, call.residual);
      // A dense product rounds the squares and the weights to 16 bits.
      const bool dense = !mix.kernel(rows).ends_with("sparse");
      expect_near(call.y, reference::channel_mix(call, weight),
                  kFloatNoise + (dense ? 6 * unit_roundoff(dtype()) : 0));
    }
  }

  /// Some hundred float32 roundings, and exponentials that are good to a few units in the last place.
  static constexpr double kFloatNoise = 2e-5;

 private:
  std::deque<DeviceTensor> tensors_;
};

TEST_P(RwkvTest, SmallLayerNormsTakeAnyWidthAndChosenRows) {
  for (const std::int64_t width : {1, 77, 768, 8200}) {
    SCOPED_TRACE(width);
    const Spacing spacing = width == 77 ? Spacing{2, 1} : Spacing{8, 0};
    rwkv::LayerNormCall call{
        random_norm(3, width, dtype(), width == 768 ? DType::float32 : dtype(), spacing)};
    if (width != 8200) call.indices = integers({2, 0, 2, 1});
    const std::int64_t rows = call.indices ? 4 : 3;
    if (width != 768) {
      call.norm.residual = random(DType::float32, {3, width}, 1, spacing);
      call.norm.sum = blank(dtype(), {rows, width}, spacing);
    }
    call.out = blank(width == 768 ? DType::float32 : dtype(), {rows, width}, spacing);
    run(rwkv::layer_norm, cpu::layer_norm, call);
    host_norm(call.norm);
    host(call.indices);
    const reference::Normalized expected = reference::layer_norm(call);
    expect_near(call.out, expected.out, kFloatNoise);
    if (call.norm.sum) expect_near(call.norm.sum, expected.sum, kFloatNoise);
  }
}

TEST_P(RwkvTest, SmallTokenShiftsKeepSequencesApart) {
  check_shift(ragged({1, 1, 1}), 3, 768, 6, DType::float32, {});
  check_shift(ragged({9, 1, 2, 21}), 33, 77, 6, dtype(), {2, 1});
  check_shift(ragged({300, 2, 301}), 603, 16, 2, DType::float32, {});
  check_shift({.sequences = 2}, 6, 4104, 1, dtype(), {8, 0});
}

TEST_P(RwkvTest, SmallProductsOfEveryKindInBothOrders) {
  for (const WeightOrder order : {WeightOrder::out_in, WeightOrder::in_out}) {
    for (const std::int64_t rows : {1, 11, 131}) {
      check_products(rows, {{rows < 100 ? 520 : 200, 24}, {32, 136}, {96, 8}, {40, 72}}, order, {8, 0});
      check_products(rows, {{67, 5}, {1, 3}, {13, 70}, {35, 33}}, order, {1, 1});
    }
    check_products(2, {{4400, 9}}, order, {});
    // Without an activation on x, aligned operands take kernels of their own.
    for (const std::int64_t rows : {1, 13, 70})
      check_products(rows, {{rows == 1 ? 4400 : 168, rows == 1 ? 8 : 136}}, order, {8, 0});
  }
}

TEST_P(RwkvTest, SmallProductsWithKDividedAmongAnyNumberOfBlocks) {
  for (const std::int64_t inputs : {72, 520, 1024, 2104}) {
    check_products(inputs == 520 ? 135 : 21, {{inputs, 24}, {inputs + 64, 136}, {inputs, 7}, {inputs, 72}},
                   WeightOrder::out_in, {8, 0}, /*plain_inputs=*/true);
  }
}

TEST_P(RwkvTest, SmallInvariantProductsGiveARowTheSameBitsInAnyBatch) {
  for (const WeightOrder order : {WeightOrder::out_in, WeightOrder::in_out}) {
    rwkv::ProductsCall call = random_products(131, {{328, 16}}, order, {});
    call.batch_invariant = true;
    rwkv::Product& product = call.products[0];
    product.y = blank(DType::float32, {131, 16});
    run(rwkv::products, cpu::products, call);
    const std::vector<float> all = owner(product.y).download();
    product.x = product.x.slice(0, 77, 1);
    product.y = blank(DType::float32, {1, 16});
    run(rwkv::products, cpu::products, call);
    EXPECT_TRUE(same_bits(owner(product.y).download(), std::span(all).subspan(77 * 16, 16)));
  }
}

TEST_P(RwkvTest, SmallStateUpdatesKeepSequencesApart) {
  for (const Counts& counts : {Counts{1, 1, 1}, Counts{3, 1, 2}, Counts{35, 16, 1, 17}}) {
    for (const DType state_type : {DType::float32, DType::float16}) {
      rwkv::StateUpdateCall call = random_update(std::accumulate(counts.begin(), counts.end(), 0), 2,
                                                 std::ssize(counts) + 1, state_type);
      call.batch = ragged(counts);
      if (state_type == DType::float32) call.initial_state = random(DType::float32, {2, 64, 64});
      check_update(call);
    }
  }
}

TEST_P(RwkvTest, SmallStateUpdatesWithHeadsWholeAndDivided) {
  const int multiprocessors = on_gpu() ? gpu_info(place().device).multiprocessors : 4;
  for (const int blocks : {1, 2, 4}) {
    const int heads = multiprocessors / blocks;
    EXPECT_EQ(rwkv::blocks_per_head(37, 1, heads, {.multiprocessors = multiprocessors}), blocks);
    check_update(random_update(37, heads, 1, DType::float32));
  }
  rwkv::StateUpdateCall call = random_update(70, 1, 3, DType::float16);
  call.batch = ragged({3, 67});
  check_update(call);
}

TEST_P(RwkvTest, SmallKeysOfZeroLeaveTheStateFinite) {
  rwkv::StateUpdateCall call = random_update(2, 1, 1, DType::float32);
  call.key = random(dtype(), {2, 64}, 0);
  check_update(call);
}

// The first state is not symmetric, so a kernel that took its axes the other way round would fail.
TEST_P(RwkvTest, SmallPrefillAndStepsAgreeBitForBit) {
  constexpr int kTokens = 40;
  const rwkv::StateUpdateCall whole = random_update(kTokens, 2, 1, DType::float32);
  check_update(whole);
  const std::vector<float> out = owner(whole.out).download();
  const std::vector<float> state = owner(whole.state).download();
  for (const int step : {1, 7}) {
    owner(whole.out).reset();
    owner(whole.state).reset();
    for (int first = 0; first < kTokens; first += step) {
      rwkv::StateUpdateCall c = whole;
      for (TensorView* rows : {&c.receptance, &c.decay, &c.key, &c.value, &c.rate, &c.gate, &c.out}) {
        *rows = rows->slice(0, first, std::min(step, kTokens - first));
      }
      run(rwkv::update_state, cpu::update_state, c);
    }
    EXPECT_TRUE(same_bits(owner(whole.out).download(), out));
    EXPECT_TRUE(same_bits(owner(whole.state).download(), state));
  }
}

TEST_P(RwkvTest, SmallChannelMixesOfDenseWeights) {
  const DeviceTensor weight({}, dtype(), {150, 601}, random_floats(150 * 601, 1, 0.1F));
  check_mix({weight.host(), dtype(), {.device = place().device}},
            rwkv::pack_input_rows(weight.host(), dtype(), Device::cpu()), weight.initial());
}

TEST_P(RwkvTest, SmallChannelMixesOfCodes) {
  for (const WeightFormat& format :
       {WeightFormat{260, 384, 8, 128}, WeightFormat{70, 300, 4, 32, ZeroKind::integer},
        WeightFormat{9, 160, 3, 160}, WeightFormat{24, 96, 8, 48, ZeroKind::integer}}) {
    const QuantizedMatrix weight = reference::random_matrix(format, 3);
    check_mix({weight, {.device = place().device}}, rwkv::pack_input_rows(weight, Device::cpu()),
              reference::dequantize(weight));
  }
}

TEST_P(RwkvTest, SmallChannelMixesReadNoWeightsOfIdleInputs) {
  const DeviceTensor weight({}, dtype(), {1, 4}, std::vector<float>{NAN, 3, NAN, 0.5F});
  const rwkv::ChannelMix mix(weight.host(), dtype(), {.device = place().device});
  const TensorView y = blank(DType::float32, {2, 1});
  mix({.hidden = filled(dtype(), {2, 4}, std::vector<float>{-1, 2, 0, 4, -1, NAN, -1, 1}),
       .y = y,
       .stream = place().stream});
  EXPECT_TRUE(matches(owner(y).download(), {{20, NAN}, {0, 0}}));
}

TEST_P(RwkvTest, SmallAdditions) {
  for (const std::int64_t width : {7, 4100}) {
    const TensorView x = random(dtype(), {2, width});
    const TensorView y = random(DType::float32, {2, width}, 1, {.row_gap = 4});
    const TensorView out = blank(dtype(), {2, width});
    rwkv::add(x, y, out, place().stream);
    std::vector<double> sums(2 * width);
    std::ranges::transform(owner(x).initial(), owner(y).initial(), sums.begin(), std::plus<double>());
    expect_near(out, sums, kFloatNoise);
  }
  const TensorView counters = integers({0, 7});
  rwkv::advance(counters, -3, place().stream);
  EXPECT_EQ(owner(counters).download(), (std::vector<float>{-3, 4}));
}

TEST_P(RwkvTest, SmallWrongArgumentsAreNamed) {
  const rwkv::StateUpdateCall good = random_update(4, 1, 2, DType::float32);
  const auto refusal = [&](const std::function<void(rwkv::StateUpdateCall&)>& spoil) {
    rwkv::StateUpdateCall call = good;
    spoil(call);
    return error_of([&] { rwkv::update_state(call); });
  };
  EXPECT_EQ(refusal([](auto& c) { c.out = c.gate; }),
            "ArgumentError: out: expected memory of its own, found an overlap with gate");
  EXPECT_EQ(refusal([](auto& c) { c.receptance.shape[1] = 32; }),
            "ArgumentError: receptance: expected whole heads of 64, found 32 channels");
  EXPECT_EQ(refusal([](auto& c) { c.state.dtype = DType::bfloat16; }),
            "ArgumentError: state: expected float32 or float16, found bfloat16");
  EXPECT_EQ(
      refusal([](auto& c) { c.batch.sequences = 4; }),
      "ArgumentError: sequences: expected at least 1, and no more than the 4 rows or the 2 slots, found 4");
  if (on_gpu()) return;
  EXPECT_EQ(refusal([&](auto& c) {
              c.batch = {2, integers({0, 4, 4})};
            }),
            "ArgumentError: token_starts: expected rising values, found 4 before 4");
  EXPECT_EQ(refusal([&](auto& c) {
              c.batch = {2, {}, integers({1, 1})};
            }),
            "ArgumentError: slots: expected each at most once, found 1 twice");
  EXPECT_EQ(refusal([&](auto& c) {
              c.batch = {2, {}, integers({0, 2})};
            }),
            "ArgumentError: slots: expected 0 to 1, found 2");
}

HALFBYTE_INSTANTIATE(RwkvTest, float_backends());

}  // namespace
}  // namespace halfbyte::test
