// RWKV-7's low-rank products and its channel mix.
#include "bench/native/random_weights.h"
#include "ops/dense_gemm/dense_gemm.h"
#include "ops/dense_gemm/reference.h"
#include "ops/gemm/reference.h"
#include "ops/reference.h"
#include "ops/rwkv_fixture.h"
#include "ops/sparse_ffn/channel_mix.h"
#include "ops/sparse_ffn/input_rows.h"
#include "ops/sparse_ffn/reference.h"

namespace halfbyte::test {
namespace {

using rwkv::WeightOrder;

class RwkvProductsTest : public RwkvTest {
 protected:
  /// One product of each kind. `shapes` has the K and N of each.
  rwkv::ProductsCall random_products(std::int64_t rows, const std::vector<Sizes>& shapes, WeightOrder order,
                                     Spacing spacing) {
    rwkv::ProductsCall call{
        .count = static_cast<int>(shapes.size()), .order = order, .constant_weights = true};
    for (int i = 0; i < call.count; ++i) {
      const std::int64_t k = shapes[i][0];
      const std::int64_t n = shapes[i][1];
      rwkv::Product& product = call.products[i];
      product = {
          random(dtype(), {rows, k}, 1, spacing),
          random(dtype(), order == WeightOrder::out_in ? Sizes{n, k} : Sizes{k, n},
                 3 / std::sqrt(static_cast<float>(k)), spacing),
          random(i == 1 ? DType::float32 : dtype(), {rows, n}, 1, spacing),
          std::array{Nonlinearity::none, Nonlinearity::tanh, Nonlinearity::sigmoid, Nonlinearity::none}[i],
          std::array{Nonlinearity::tanh, Nonlinearity::none, Nonlinearity::sigmoid, Nonlinearity::none}[i]};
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
      if (plain_inputs) product.before = Nonlinearity::none;
    }
    RUN_RWKV_OPERATOR(products, call);
    for (rwkv::Product& p : std::span(call.products).first(call.count)) {
      host(p.x, p.weight, p.value, p.first_value, p.gate_bias);
      const bool rounded_input = on_gpu() && p.before != Nonlinearity::none;
      expect_near(p.y, reference::product(p, order),
                  kFloatNoise + (rounded_input ? 3 * unit_roundoff(dtype()) : 0));
    }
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
        HALFBYTE_ON_ISA(GetParam().isa.value_or(cpu::Isa::portable), sparse_channel_mix(packed.view, call));
      }
      host(call.hidden, call.residual);
      // A dense product rounds the squares and the weights to 16 bits.
      const bool dense = !mix.kernel(rows).ends_with("sparse");
      expect_near(call.y, reference::channel_mix(call, weight),
                  kFloatNoise + (dense ? 6 * unit_roundoff(dtype()) : 0));
    }
  }
};

TEST_P(RwkvProductsTest, SmallProductsOfEveryKindInBothOrders) {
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

TEST_P(RwkvProductsTest, SmallProductsWithKDividedAmongAnyNumberOfBlocks) {
  for (const std::int64_t inputs : {72, 520, 1024, 2104}) {
    check_products(inputs == 520 ? 135 : 21, {{inputs, 24}, {inputs + 64, 136}, {inputs, 7}, {inputs, 72}},
                   WeightOrder::out_in, {8, 0}, /*plain_inputs=*/true);
  }
}

TEST_P(RwkvProductsTest, SmallInvariantProductsGiveARowTheSameBitsInAnyBatch) {
  for (const WeightOrder order : {WeightOrder::out_in, WeightOrder::in_out}) {
    rwkv::ProductsCall call = random_products(131, {{328, 16}}, order, {});
    call.batch_invariant = true;
    rwkv::Product& product = call.products[0];
    product.y = blank(DType::float32, {131, 16});
    RUN_RWKV_OPERATOR(products, call);
    const std::vector<float> all = owner(product.y).download();
    product.x = product.x.slice(0, 77, 1);
    product.y = blank(DType::float32, {1, 16});
    RUN_RWKV_OPERATOR(products, call);
    EXPECT_TRUE(same_bits(owner(product.y).download(), std::span(all).subspan(77 * 16, 16)));
  }
}

TEST_P(RwkvProductsTest, SmallChannelMixesOfDenseWeights) {
  const DeviceTensor weight({}, dtype(), {150, 601}, random_floats(150 * 601, 1, 0.1F));
  check_mix({weight.host(), dtype(), {.device = place().device}},
            rwkv::pack_input_rows(weight.host(), dtype(), Device::cpu()), weight.initial());
}

TEST_P(RwkvProductsTest, SmallChannelMixesOfCodes) {
  for (const WeightFormat& format :
       {WeightFormat{260, 384, Element::int8, 128},
        WeightFormat{70, 300, Element::int4, 32, ZeroKind::integer}, WeightFormat{9, 160, Element::int3, 160},
        WeightFormat{24, 96, Element::int8, 48, ZeroKind::integer}}) {
    const QuantizedMatrix weight = reference::random_matrix(format, 3);
    check_mix({weight, {.device = place().device}}, rwkv::pack_input_rows(weight, Device::cpu()),
              reference::dequantize(weight));
  }
}

TEST_P(RwkvProductsTest, SmallChannelMixesReadNoWeightsOfIdleInputs) {
  const DeviceTensor weight({}, dtype(), {1, 4}, std::vector<float>{NAN, 3, NAN, 0.5F});
  const rwkv::ChannelMix mix(weight.host(), dtype(), {.device = place().device});
  const TensorView y = blank(DType::float32, {2, 1});
  mix({.hidden = filled(dtype(), {2, 4}, std::vector<float>{-1, 2, 0, 4, -1, NAN, -1, 1}),
       .y = y,
       .stream = place().stream});
  EXPECT_TRUE(matches(owner(y).download(), {{20, NAN}, {0, 0}}));
}

TEST_P(RwkvProductsTest, SmallChannelMixesOfInputsWhoseSquaresPassFloat16) {
  constexpr std::array kPeaks{1.0F, 255.875F, 256.0F, 3000.0F, 65504.0F, 511.75F, 0.5F};
  constexpr std::int64_t kRows = kPeaks.size();
  for (const std::int64_t inputs : {200, 2101, 16400}) {
    const DeviceTensor weight({}, dtype(), {16, inputs}, random_floats(16 * inputs, 1, 0.1F));
    const rwkv::ChannelMix mix(weight.host(), dtype(), {.device = place().device});
    std::vector<float> values = random_floats(kRows * inputs, 2, 1);
    for (std::int64_t row = 0; row < kRows; ++row)
      values[row * inputs + (row % 2 == 0 ? inputs - 1 : row)] = kPeaks[row];
    rwkv::ChannelMixCall call{.hidden = filled(dtype(), {kRows, inputs}, values),
                              .y = blank(DType::float32, {kRows, 16}),
                              .stream = place().stream};
    mix(call);
    host(call.hidden);
    const std::vector<double> wanted = reference::channel_mix(call, weight.initial());
    const std::vector<float> found = owner(call.y).download();
    for (std::int64_t row = 0; row < kRows; ++row) {
      const auto part = std::span(wanted).subspan(row * 16, 16);
      const double size = std::sqrt(std::inner_product(part.begin(), part.end(), part.begin(), 0.0) / 16);
      for (int n = 0; n < 16; ++n) {
        EXPECT_NEAR(found[row * 16 + n], part[n], size * (kFloatNoise + 6 * unit_roundoff(dtype())))
            << inputs << " inputs, row " << row;
      }
    }
  }
}

HALFBYTE_INSTANTIATE(RwkvProductsTest, float_backends());

}  // namespace
}  // namespace halfbyte::test
