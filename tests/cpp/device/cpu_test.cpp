// What only the CPU back end has or promises.
#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "bench/native/random_weights.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "core/floats.h"
#include "device/cpu/threads.h"
#include "device/cpu/weight_memory.h"
#include "ops/gemm/linear_fixture.h"
#include "ops/gemm/reference.h"
#include "ops/reference.h"

namespace halfbyte::test {
namespace {

class ThreadCount {
 public:
  explicit ThreadCount(int threads) { omp_set_num_threads(threads); }
  ~ThreadCount() { omp_set_num_threads(previous_); }

 private:
  int previous_ = omp_get_max_threads();
};

TEST(CpuThreads, EveryItemIsVisitedOnce) {
  for (const int threads : {1, 2, 5}) {
    const ThreadCount scope(threads);
    for (const std::int64_t count : {1, 3, 1000}) {
      for (const std::int64_t cycles : {1, 10000, 1000000}) {
        std::vector<std::atomic<int>> visits(count);
        cpu::parallel_for(count, cycles, [&](std::int64_t begin, std::int64_t end) {
          for (std::int64_t i = begin; i < end; ++i) ++visits[i];
        });
        EXPECT_EQ(std::count(visits.begin(), visits.end(), 1), count)
            << threads << " threads, " << cycles << " cycles";
      }
    }
  }
}

TEST(CpuThreads, AnErrorReachesTheCaller) {
  const ThreadCount scope(3);
  const auto body = [](std::int64_t /*begin*/, std::int64_t end) {
    if (end == 30) fail<OutOfMemoryError>("no scratch");
  };
  EXPECT_EQ(error_of([&] { cpu::parallel_for(30, 10000, body); }), "OutOfMemoryError: no scratch");
}

TEST(CpuWeightMemory, ADroppedLayerFreesItsPagesAndSparesItsNeighbours) {
#ifdef HALFBYTE_SANITIZED
  GTEST_SKIP() << "under ASan each layer is a heap block";
#endif
  constexpr std::size_t kBytes = 300'001;
  std::vector<std::shared_ptr<void>> layers;
  for (int i = 0; i < 250; ++i) {  // More than one chunk holds.
    std::memset(layers.emplace_back(cpu::allocate_weights(kBytes)).get(), i + 1, kBytes);
  }
  void* dropped = layers[1].get();
  layers[1].reset();
  std::vector<unsigned char> resident(ceil_div(kBytes, sysconf(_SC_PAGESIZE)));
  ASSERT_EQ(mincore(dropped, kBytes, resident.data()), 0);
  EXPECT_EQ(std::ranges::count(resident, 0), std::ssize(resident));
  for (int i = 0; i < 250; ++i) {
    const auto* bytes = static_cast<const std::uint8_t*>(layers[i].get());
    if (bytes == nullptr) continue;
    EXPECT_EQ(std::count(bytes, bytes + kBytes, i + 1), kBytes) << i;
  }
}

/// A layer that multiplies one input by each of `weights`, which passes values through a kernel's
/// conversions.
ops::LinearPtr column_layer(const TensorView& weights) {
  return ops::pack_dense_linear(weights, {}, weights.dtype, {});
}

TEST(CpuVectors, WidenEverySixteenBitValue) {
  std::vector<std::uint16_t> all(1 << 16);
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = i;
  const float one = 1;
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const TensorView weights(all.data(), dtype, {1 << 16, 1});
    const Expected expected{reference::read(weights, 0, 1 << 16), std::vector<double>(1 << 16)};
    const ops::LinearPtr layer = column_layer(weights);
    for (const std::string& kernel : layer->kernels(1)) {
      const DeviceTensor y({}, DType::float32, {1, 1 << 16});
      layer->run({{&one, DType::float32, {1, 1}}, y.view()}, kernel);
      EXPECT_TRUE(matches(y.download(), expected)) << kernel << ' ' << to_string(dtype);
    }
  }
}

TEST(CpuVectors, RoundAsTheScalarConversionsDo) {
  // Every pattern of a float's upper 20 bits, which includes all ties, and the floats on either side.
  std::vector<std::uint32_t> floats;
  for (std::uint32_t upper = 0; upper < 1U << 20; ++upper) {
    for (const int step : {-1, 0, 1}) floats.push_back((upper << 12) + step);
  }
  const TensorView weights(floats.data(), DType::float32, {std::ssize(floats), 1});
  const ops::LinearPtr layer = column_layer(weights);
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const DeviceTensor x({}, dtype, {1, 1}, std::vector{1.0F});
    const DeviceTensor rounded({}, dtype, {std::ssize(floats)}, to_floats(weights));
    const Expected expected{reference::read(rounded.host(), 0, std::ssize(floats)),
                            std::vector<double>(floats.size())};
    const DeviceTensor y({}, dtype, {1, std::ssize(floats)});
    for (const std::string& kernel : layer->kernels(1)) {
      y.reset();
      layer->run({x.view(), y.view()}, kernel);
      EXPECT_TRUE(matches(y.download(), expected)) << kernel << ' ' << to_string(dtype);
    }
  }
}

TEST(CpuVectors, SiluIsAccurateOverTheWholeRange) {
  std::vector<float> gates = random_floats(100000, 1, 100);
  gates.insert(gates.end(), {0, 1e-30F, 3e38F, -3e38F, INFINITY, NAN});
  const std::int64_t count = std::ssize(gates);
  Expected expected{.relative_l2 = 1e-7};
  for (const float gate : gates) {
    expected.values.push_back(reference::silu(gate));
    expected.tolerances.push_back(4 * unit_roundoff(DType::float32) * std::abs(expected.values.back()) +
                                  1e-36);
  }
  const std::vector<float> ones(count, 1);
  const ops::LinearPtr layer = column_layer({ones.data(), DType::float32, {count, 1}});
  for (const std::string& kernel : layer->kernels(1)) {
    const DeviceTensor y({}, DType::float32, {1, count}, gates);
    layer->run({.x = {ones.data(), DType::float32, {1, 1}}, .y = y.view(), .epilogue = {.gate = y.view()}},
               kernel);
    EXPECT_TRUE(matches(y.download(), expected)) << kernel;
  }
}

TEST(CpuLinear, BitsDoNotDependOnTheThreadCount) {
  const Layer layer{reference::random_linear({200, 1000, Element::int4, 128, ZeroKind::integer}, 1, {})};
  const Problem problem(layer, {.rows = 50, .norm = true}, {}, DType::float32);
  for (const std::string& kernel : layer.packed->kernels(50)) {
    const std::vector<float> expected = problem.run(kernel);
    for (const int threads : {1, 3, 7}) {
      const ThreadCount scope(threads);
      EXPECT_TRUE(same_bits(problem.run(kernel), expected)) << kernel << " on " << threads;
    }
  }
}

TEST(CpuLinear, Int8BlocksFollowTheSizeOfTheirValues) {
  // The large inputs have no weight, so y shows what is left of the small ones beside them.
  QuantizedMatrix matrix{128, 256, 4, 128};
  for (int i = 0; i < 128 * 256; ++i) matrix.codes.push_back(i % 256 < 32 ? 8 : random_bits(1, i) % 16);
  matrix.scales.assign(128 * 2, 1);
  const Layer layer{ops::pack_linear(matrix, {}, {.activations = Activations::int8}),
                    reference::dequantize(matrix)};
  for (const float size : {1e-30F, 1.0F, 1e30F}) {
    Problem problem(layer, {}, {}, DType::float32);
    std::vector<float> x = random_floats(256, 2, size);
    for (int k = 0; k < 32; ++k) x[k] *= 1e4F;
    problem.x.fill(x);
    problem.check(layer.packed->kernels(1));
  }
}

}  // namespace
}  // namespace halfbyte::test
