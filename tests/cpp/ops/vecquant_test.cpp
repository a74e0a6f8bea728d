// quantized_matmul on every back end.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/floats.h"
#include "ops/vecquant/cuda/tiling.h"
#include "ops/vecquant/reference.h"
#include "support/backends.h"
#include "support/expectations.h"

namespace halfbyte::test {
namespace {

struct Packing {
  int bits = 8;
  DType dtype = DType::uint8;
  PackedAlong along = PackedAlong::n;
};

constexpr std::array<Packing, 7> kPackings{{{8, DType::uint8, PackedAlong::n},
                                            {4, DType::uint8, PackedAlong::n},
                                            {4, DType::uint8, PackedAlong::k},
                                            {8, DType::int32, PackedAlong::n},
                                            {4, DType::int32, PackedAlong::n},
                                            {8, DType::int32, PackedAlong::k},
                                            {4, DType::int32, PackedAlong::k}}};
constexpr std::array kScalings{ScalesPer::column, ScalesPer::row, ScalesPer::group};
constexpr std::array kFloatTypes{DType::float32, DType::float16, DType::bfloat16};
constexpr std::int64_t kGroups = 3;

enum class Zeros { floats, integers, packed };

struct Sizes {
  std::int64_t batch, m, k, n;
};

struct Spec {
  Sizes sizes{2, 3, 20, 24};
  Packing packing;
  ScalesPer scales_per = ScalesPer::column;
  Zeros zeros = Zeros::floats;
  DType x_dtype = DType::float32;
  DType table_dtype = DType::float32;
  DType out_dtype = DType::float32;
  bool accumulate = false;
  std::int64_t code_offset = 0;  ///< From an aligned address, in elements.
};

std::string describe(const Spec& spec) {
  return concat(spec.sizes.batch, " of M=", spec.sizes.m, " K=", spec.sizes.k, " N=", spec.sizes.n, ", ",
                spec.packing.bits, " bits in ", to_string(spec.packing.dtype), " along ",
                spec.packing.along == PackedAlong::k ? "K" : "N", ", scaling ",
                static_cast<int>(spec.scales_per), ", zeros ", static_cast<int>(spec.zeros), ", ",
                to_string(spec.x_dtype), " by ", to_string(spec.table_dtype), " into ",
                to_string(spec.out_dtype));
}

class Problem {
 public:
  Problem(const Spec& spec, Place place)
      : spec_(spec),
        place_(place),
        x(floats(spec.x_dtype, {spec.sizes.batch, spec.sizes.m, spec.sizes.k}, 1)),
        codes(integers(spec.packing.dtype, code_shape(), 0, spec.code_offset)),
        scales(floats(spec.table_dtype, table_shape(1), 0.05F)),
        zeros(make_zeros()),
        g_idx(integers(DType::int32, {spec.sizes.k}, kGroups)),
        out(spec.accumulate ? floats(spec.out_dtype, out_shape(), 3)
                            : DeviceTensor(place, spec.out_dtype, out_shape())) {}

  CodedMatrices weights(TensorView (DeviceTensor::*view)() const = &DeviceTensor::view) const {
    return {.codes = (codes.*view)(),
            .scales = (scales.*view)(),
            .zeros = (zeros.*view)(),
            .g_idx = spec_.scales_per == ScalesPer::group ? (g_idx.*view)() : TensorView(),
            .scales_per = spec_.scales_per,
            .bits = spec_.packing.bits,
            .packed_along = spec_.packing.along,
            .packed_zeros = spec_.zeros == Zeros::packed,
            .zero_offset = spec_.zeros == Zeros::integers ? 0 : 1};
  }

  void queue(std::optional<cpu::Isa> isa) const {
    if (!isa || isa == cpu::best_isa() || spec_.sizes.k == 0) {
      quantized_matmul(x.view(), weights(), out.view(), {spec_.accumulate, place_.stream});
    } else {
      HALFBYTE_ON_ISA(
          isa.value_or(cpu::Isa::portable),
          vecquant(ops::checked_vecquant(x.view(), weights(), out.view(), spec_.accumulate), {}, {}));
    }
  }

  /// Terms of random sign, each at most `largest`, add up to about sqrt(K) of it, and so do as many
  /// roundings.
  Expected expected() const {
    const double largest = 0.05 * (2 << spec_.packing.bits);
    const double summing = unit_roundoff(DType::float32) * (4 + static_cast<double>(spec_.sizes.k)) * largest;
    Expected result{
        reference::quantized_matmul(x.host(), weights(&DeviceTensor::host), out.host(), spec_.accumulate),
        {},
        unit_roundoff(spec_.out_dtype) + 2e-6,
        spec_.sizes.n};
    for (const double value : result.values) {
      result.tolerances.push_back(summing + unit_roundoff(spec_.out_dtype) * std::abs(value));
    }
    return result;
  }

 private:
  using Shape = std::vector<std::int64_t>;

  Shape out_shape() const { return {spec_.sizes.batch, spec_.sizes.m, spec_.sizes.n}; }

  Shape code_shape() const {
    const auto [batch, m, k, n] = spec_.sizes;
    const int fields = 8 * size_of(spec_.packing.dtype) / spec_.packing.bits;
    if (spec_.packing.along == PackedAlong::k) return {batch, ceil_div(k, fields), n};
    return {batch, k, ceil_div(n, fields)};
  }

  Shape table_shape(int fields) const {
    const auto [batch, m, k, n] = spec_.sizes;
    if (spec_.scales_per == ScalesPer::group) return {batch, kGroups, ceil_div(n, fields)};
    return {batch, ceil_div(spec_.scales_per == ScalesPer::row ? k : n, fields)};
  }

  DeviceTensor make_zeros() {
    const int codes = 1 << spec_.packing.bits;
    if (spec_.zeros == Zeros::floats) return floats(spec_.table_dtype, table_shape(1), codes);
    if (spec_.zeros == Zeros::integers) return integers(DType::int32, table_shape(1), 2 * codes);
    return integers(DType::int32, table_shape(32 / spec_.packing.bits), 0);
  }

  DeviceTensor floats(DType dtype, const Shape& shape, float amplitude) {
    const std::int64_t count = TensorView(nullptr, dtype, shape).elements();
    return {place_, dtype, shape, random_floats(count, ++seed_, amplitude)};
  }

  /// Below `limit`; any bits if that is 0.
  DeviceTensor integers(DType dtype, const Shape& shape, std::uint32_t limit, std::int64_t offset = 0) {
    DeviceTensor tensor(place_, dtype, shape, Spacing{.offset = offset});
    const TensorView host = tensor.host();
    const std::uint64_t sequence = random_bits(++seed_, 0);
    for (std::int64_t i = 0; i < host.elements(); ++i) {
      const std::uint64_t value = limit == 0 ? random_bits(sequence, i) : random_bits(sequence, i) % limit;
      std::memcpy(static_cast<std::byte*>(host.data) + i * size_of(dtype), &value, size_of(dtype));
    }
    tensor.reset();
    return tensor;
  }

  Spec spec_;
  Place place_;
  std::uint64_t seed_ = 0;

 public:
  DeviceTensor x, codes, scales, zeros, g_idx, out;
};

class ProductsTest : public BackendTest {
 protected:
  void check(const Spec& spec) const {
    const Problem problem(spec, place());
    problem.queue(GetParam().isa);
    EXPECT_TRUE(matches(problem.out.download(), problem.expected())) << describe(spec);
  }

  /// Every packing and scaling. The other choices change from one to the next.
  void check_layouts(const Sizes& sizes, std::int64_t code_offset = 0) {
    for (const Packing& packing : kPackings) {
      for (const ScalesPer scales_per : kScalings) {
        const auto pick = [&](int count) { return random_bits(5, draws_++) % count; };
        check({sizes, packing, scales_per, static_cast<Zeros>(pick(3)), kFloatTypes[pick(3)],
               kFloatTypes[pick(3)], DType::float32, pick(2) == 0, code_offset});
      }
    }
  }

 private:
  std::uint64_t draws_ = 0;
};

TEST_P(ProductsTest, SmallWholeAndRaggedRows) {
  check_layouts({2, 4, 24, 40});
  check_layouts({2, 5, 37, 43});
  check_layouts({1, 1, 16, 32}, 1);
}

TEST_P(ProductsTest, SmallWithSeveralChunksOfInputs) { check_layouts({1, 2, 2053, 16}); }

TEST_P(ProductsTest, AnyShape) {
  for (const Sizes& sizes : std::vector<Sizes>{{1, 1, 1, 1},
                                               {3, 2, 3, 7},
                                               {1, 9, 65, 129},
                                               {2, 3, 128, 263},
                                               {1, 4, 1024, 64},
                                               {1, 1, 7, 4101}}) {
    check_layouts(sizes);
  }
}

TEST_P(ProductsTest, EveryTypeOfEveryTensor) {
  for (int i = 0; i < 27; ++i) {
    for (const ScalesPer scales_per : kScalings) {
      for (const Zeros zeros : {Zeros::floats, Zeros::integers, Zeros::packed}) {
        check({{2, 3, 11, 27},
               {},
               scales_per,
               zeros,
               kFloatTypes[i % 3],
               kFloatTypes[i / 3 % 3],
               kFloatTypes[i / 9],
               zeros != Zeros::integers});
      }
    }
  }
}

/// Enough matrices that a GPU takes tiles of every width.
TEST_P(ProductsTest, ManyMatrices) {
  for (const std::int64_t n : {33, 72, 136, 259, 520, 1027, 2056}) {
    check({{264, 1, 9, n},
           {},
           n % 2 == 0 ? ScalesPer::column : ScalesPer::row,
           Zeros::floats,
           DType::float16,
           DType::float16,
           DType::float16,
           true});
  }
  check({.sizes = {264, 1, 1100, 40}, .scales_per = ScalesPer::row});
}

TEST_P(ProductsTest, EmptyShapes) {
  for (const Sizes& sizes : std::vector<Sizes>{{0, 2, 8, 8}, {2, 0, 8, 8}, {2, 2, 0, 8}, {2, 2, 8, 0}}) {
    check_layouts(sizes);
  }
}

TEST_P(ProductsTest, ReplaysACapturedCallOnNewInputWithTheSameBits) {
  Problem problem({.sizes = {2, 4, 300, 72}, .scales_per = ScalesPer::row}, place());
  const auto replay = runtime().capture(place().stream, [&] { problem.queue(GetParam().isa); });
  problem.x.fill(random_floats(problem.x.view().elements(), 99));
  replay();
  const std::vector<float> replayed = problem.out.download();
  EXPECT_TRUE(matches(replayed, problem.expected()));
  problem.out.reset();
  problem.queue(GetParam().isa);
  EXPECT_TRUE(same_bits(problem.out.download(), replayed));
}

TEST_P(ProductsTest, SmallWithAGroupOutOfRange) {
  for (const std::int32_t group : {-1, 3, 1 << 30}) {
    const Problem problem({.scales_per = ScalesPer::group, .accumulate = true}, place());
    static_cast<std::int32_t*>(problem.g_idx.host().data)[7] = group;
    problem.g_idx.reset();
    const std::string error = error_of([&] { problem.queue(GetParam().isa); });
    if (on_gpu()) {
      EXPECT_TRUE(std::ranges::all_of(problem.out.download(), [](float value) { return std::isnan(value); }));
    } else {
      EXPECT_EQ(error, concat("ArgumentError: g_idx: expected 0 to 2, found ", group));
      EXPECT_TRUE(same_bits(problem.out.download(), problem.out.initial()));
    }
  }
}

HALFBYTE_INSTANTIATE(ProductsTest, untyped_backends());

TEST(VecquantTiling, CoversTheMatrixAndFillsTheCard) {
  const auto tiling_of = [](const Sizes& sizes) {
    return cuda::choose_tiling({.batch = sizes.batch, .rows = sizes.m, .inputs = sizes.k, .columns = sizes.n},
                               132);
  };
  for (const std::int64_t batch : {1, 8, 256}) {
    for (std::int64_t n = 1; n < 5000; n += 7) {
      const cuda::VecquantTiling tiling = tiling_of({batch, 5, 64, n});
      ASSERT_EQ(tiling.row_tiles, 2);
      ASSERT_GE(tiling.column_tiles * tiling.columns(), n);
      ASSERT_LT((tiling.column_tiles - 1) * tiling.columns(), n);
      ASSERT_EQ(tiling.splits() * tiling.split_threads, cuda::VecquantTiling::kThreads);
    }
  }
  EXPECT_EQ(tiling_of({256, 4, 128, 4096}).columns(), 2048);
  EXPECT_EQ(tiling_of({256, 4, 4096, 128}).columns(), 128);
  EXPECT_EQ(tiling_of({8, 4, 32768, 128}).columns(), 32);
}

}  // namespace
}  // namespace halfbyte::test
