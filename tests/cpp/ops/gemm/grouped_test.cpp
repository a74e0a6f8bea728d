// Layers of several matrices, and weights in memory that the caller owns.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "bench/native/random_weights.h"
#include "ops/gemm/linear_fixture.h"

namespace halfbyte::test {
namespace {

using Starts = std::vector<std::int32_t>;

/// A grouped layer, and each of its matrices as a layer of its own.
class GroupedTest : public LinearTest {
 protected:
  void make(const WeightFormat& format, int count) {
    std::vector<QuantizedMatrix> codes(count);
    std::vector<std::vector<std::byte>> floats(count);
    std::vector<ops::HostMatrix> matrices(count);
    singles_.assign(count, {});
    for (int i = 0; i < count; ++i) {
      singles_[i].bias = random_floats(format.out_features, 100 + i);
      matrices[i].bias = singles_[i].bias;
      if (format.dense()) {
        floats[i] = reference::random_dense_matrix(format, i);
        matrices[i].dense = {
            floats[i].data(), format.dense_dtype(), {format.out_features, format.in_features}};
      } else {
        codes[i] = reference::random_matrix(format, i);
        matrices[i].codes = &codes[i];
      }
      singles_[i].packed = ops::pack_linear({&matrices[i], 1}, dtype(), options_for(format));
      singles_[i].weight = weights_of(*singles_[i].packed);
    }
    grouped_ = {.packed = ops::pack_linear(matrices, dtype(), options_for(format))};
  }

  static std::vector<float> weights_of(const ops::Linear& layer) {
    const LinearFormat& format = layer.format();
    std::vector<float> values(format.matrices * format.out_features * format.in_features);
    layer.dequantize(
        {values.data(), DType::float32, {format.matrices * format.out_features, format.in_features}});
    return values;
  }

  void set(const DeviceTensor& tensor, const Starts& starts) {
    runtime().synchronize(place().stream);
    runtime().copy_now(tensor.view().data, starts.data(), starts.size() * sizeof(std::int32_t));
  }

  /// Captures one call for each kernel, and replays it for every way to share out the rows.
  void check_groups(const CallSpec& spec, const std::vector<Starts>& cases) {
    Problem problem(singles_.front(), spec, place(), dtype());
    std::vector<Expected> by_matrix;
    by_matrix.reserve(singles_.size());
    for (const Layer& single : singles_)
      by_matrix.push_back(Problem(single, spec, place(), dtype()).expected());
    const DeviceTensor starts(place(), DType::int32, {std::ssize(singles_) + 1});
    GemmCall call = problem.call();
    call.row_starts = starts.view();
    const std::int64_t columns = call.y.shape[1];
    const std::vector<float> before(spec.rows * columns, 3);
    for (const std::string& kernel : kernels(grouped_, spec.rows)) {
      set(starts, cases.front());
      const auto replay = runtime().capture(place().stream, [&] { grouped_.packed->run(call, kernel); });
      for (const Starts& rows : cases) {
        Expected wanted{{before.begin(), before.end()},
                        std::vector<double>(before.size()),
                        by_matrix[0].relative_l2,
                        columns};
        for (std::size_t i = 0; i < singles_.size(); ++i) {
          for (std::int64_t at = rows[i] * columns; at < rows[i + 1] * columns; ++at) {
            wanted.values[at] = by_matrix[i].values[at];
            wanted.tolerances[at] = by_matrix[i].tolerances[at];
          }
        }
        set(starts, rows);
        problem.y.fill(before);
        replay();
        EXPECT_TRUE(matches(problem.y.download(), wanted)) << kernel << " " << testing::PrintToString(rows);
      }
    }
  }

  Layer grouped_;
  std::vector<Layer> singles_;
};

TEST_P(GroupedTest, SmallGroupsFollowTheRowStartsOfEachReplay) {
  for (const WeightFormat& format :
       {WeightFormat{72, 128, Element::int4, 64}, WeightFormat{72, 128, Element::e4m3, 128},
        WeightFormat{72, 64, Element::e2m1, 16}, dense(72, 64)}) {
    make(format, 3);
    check_groups({.rows = 21}, {{0, 2, 2, 21}, {0, 0, 17, 18}, {0, 0, 0, 0}});
  }
}

TEST_P(GroupedTest, SmallGroupsHaveEveryEpilogueAndMayStartLate) {
  make({40, 136, Element::int4, 32, ZeroKind::integer}, 3);
  const std::vector<Starts> cases{{1, 2, 2, 4}};
  check_groups({.rows = 5, .x = {.row_gap = 3}, .norm = true, .combine = Combine::swiglu}, cases);
  check_groups({.rows = 5, .row_scales = true, .combine = Combine::residual, .float32_y = true}, cases);
}

TEST_P(GroupedTest, ManyMatricesOfEveryFormatAndEpilogue) {
  const std::vector<Starts> cases{{0, 1, 1, 130, 131, 140, 290, 290, 300},
                                  {0, 0, 0, 0, 300, 300, 300, 300, 300},
                                  {0, 8, 16, 24, 32, 40, 48, 56, 64}};
  for (const WeightFormat& format : {WeightFormat{264, 520, Element::int4, 128, ZeroKind::integer},
                                     WeightFormat{136, 256, Element::int8, 64}, dense(136, 200)}) {
    make(format, 8);
    check_groups({.rows = 300}, cases);
    check_groups({.rows = 300, .norm = true, .combine = Combine::swiglu}, cases);
    check_groups({.rows = 300, .row_scales = true, .combine = Combine::residual}, cases);
  }
}

TEST_P(GroupedTest, SmallGroupsOfFloatCodes) {
  for (const WeightFormat& format :
       {WeightFormat{72, 192, Element::e2m1, 16}, WeightFormat{72, 192, Element::e2m1, 32},
        WeightFormat{72, 192, Element::e4m3, 128}}) {
    make(format, 3);
    check_groups({.rows = 21, .combine = Combine::swiglu}, {{0, 2, 2, 21}, {0, 1, 17, 18}});
    std::vector<float> wanted;
    for (const Layer& single : singles_)
      wanted.insert(wanted.end(), single.weight.begin(), single.weight.end());
    EXPECT_EQ(weights_of(*grouped_.packed), wanted);
  }
}

TEST_P(GroupedTest, DequantizesEveryMatrix) {
  make({40, 128, Element::int4, 32, ZeroKind::offset}, 3);
  std::vector<float> wanted;
  for (const Layer& single : singles_)
    wanted.insert(wanted.end(), single.weight.begin(), single.weight.end());
  EXPECT_EQ(weights_of(*grouped_.packed), wanted);
}

TEST_P(GroupedTest, SmallBadRowStartsStayInsideTheTensors) {
  make({40, 64, Element::int4, 32}, 2);
  const Problem problem(singles_.front(), {.rows = 5}, place(), dtype());
  const DeviceTensor starts(place(), DType::int32, {3});
  GemmCall call = problem.call();
  EXPECT_THROW(grouped_.packed->run(call), ArgumentError);
  call.row_starts = starts.view();
  EXPECT_THROW(singles_.front().packed->run(call), ArgumentError);
  GemmCall overlapping = call;
  overlapping.epilogue.row_scales = {call.y.data, DType::float32, {5}, place().device};
  set(starts, {0, 2, 5});
  EXPECT_NE(error_of([&] { grouped_.packed->run(overlapping); }).find("overlap"), std::string::npos);
  for (const Starts& bad : {Starts{0, 4, 2}, Starts{0, 2, 900}, Starts{-70, 2, 5}}) {
    set(starts, bad);
    if (!on_gpu()) {
      EXPECT_THROW(grouped_.packed->run(call), ArgumentError);
      continue;
    }
    for (const std::string& kernel : kernels(grouped_, 5)) grouped_.packed->run(call, kernel);
    problem.y.check_guards();
  }
}

TEST_P(GroupedTest, RefusesMatricesOfDifferentFormats) {
  const QuantizedMatrix first = reference::random_matrix({40, 64, Element::int4, 32}, 1);
  const QuantizedMatrix second = reference::random_matrix({40, 64, Element::int8, 32}, 1);
  const std::vector<ops::HostMatrix> matrices{{&first}, {&second}};
  EXPECT_THROW(ops::pack_linear(matrices, dtype(), options()), ArgumentError);
}

TEST_P(GroupedTest, SmallLayerLivesInTheCallersMemory) {
  std::weak_ptr<void> memory;
  std::size_t taken = 0;
  LinearOptions owned = options();
  owned.allocate = [&](std::size_t bytes) {
    const std::shared_ptr<void> block = runtime().allocate(bytes);
    memory = block;
    taken += bytes;
    return block;
  };
  const QuantizedMatrix matrix = reference::random_matrix({40, 128, Element::int4, 64}, 1);
  Layer layer = layer_of(matrix);
  layer.packed = ops::pack_linear(matrix, {}, owned);
  EXPECT_EQ(taken, layer.packed->bytes());
  check(layer, {.rows = 2});
  EXPECT_FALSE(memory.expired());
  layer.packed.reset();
  EXPECT_TRUE(memory.expired());

  owned.allocate = [](std::size_t) { return std::shared_ptr<void>(); };
  EXPECT_THROW(ops::pack_linear(matrix, {}, owned), Error);
}

HALFBYTE_INSTANTIATE(GroupedTest, linear_backends());

}  // namespace
}  // namespace halfbyte::test
