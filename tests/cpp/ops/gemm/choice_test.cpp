// Kernel choice, for cards that are only described.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "halfbyte/error.h"
#include "ops/gemm/cuda/weight_only/choice.h"
#include "support/formats.h"

namespace halfbyte::ops {
namespace {

using cuda::Family;
using cuda::KernelConfig;

GpuInfo h100() { return {"H100", 90, true, 132, 227 * 1024, 3.35e12}; }

std::vector<GpuInfo> cards() {
  return {h100(),
          {"a slice of an H100", 90, true, 16, 227 * 1024, 4e11},
          {"H100 without sm_90a code", 90, false, 132, 227 * 1024, 3.35e12},
          {"A100", 80, false, 108, 163 * 1024, 2e12},
          {"RTX 5090", 120, false, 170, 99 * 1024, 1.8e12}};
}

CudaProblem problem(std::int64_t outputs, std::int64_t inputs, int tokens, int bits = 4) {
  return {cuda::TileLayout::of({outputs, inputs, element_of(bits), 128}), tokens};
}

Candidate best(const CudaProblem& problem, const GpuInfo& gpu) {
  return choose_kernel(weight_only_kernels(problem, gpu), "");
}
KernelConfig best_config(const CudaProblem& problem, const GpuInfo& gpu) {
  return weight_only_kernel(best(problem, gpu).id);
}

std::vector<cuda::TileLayout> layouts() {
  std::vector<cuda::TileLayout> all;
  for (const std::int64_t outputs : {1, 576, 4096, 28672, 152064}) {
    for (const std::int64_t inputs : {1, 576, 4096, 53248, 1 << 20}) {
      all.push_back(cuda::TileLayout::of({outputs, inputs, Element::int4, 128}));
      all.push_back(cuda::TileLayout::of({outputs, inputs, Element::int8, 16, ZeroKind::offset}));
      all.push_back(cuda::TileLayout::of({outputs, inputs, Element::float16}));
    }
  }
  return all;
}

constexpr std::array kTokenCounts{1, 2, 4, 5, 16, 24, 64, 100, 192, 700, 4096, 16384};

TEST(KernelChoiceTest, AlwaysFindsAListedKernelThatTheCardHas) {
  for (const GpuInfo& gpu : cards()) {
    for (const cuda::TileLayout& layout : layouts()) {
      for (const int tokens : kTokenCounts) {
        for (const int matrices : {1, 8}) {
          const CudaProblem sized{.layout = layout, .tokens = tokens, .matrices = matrices};
          const Candidate chosen = best(sized, gpu);
          ASSERT_LT(chosen.cost, Candidate::kNeverChosen) << gpu.name;
          ASSERT_TRUE(gpu.hopper_kernels || weight_only_kernel(chosen.id).family == Family::mma) << gpu.name;
          ASSERT_EQ(choose_kernel(weight_only_kernels(sized, gpu), std::string(chosen.name)).id, chosen.id);
        }
      }
    }
  }
}

TEST(KernelChoiceTest, BatchInvariantLayersDivideKAlikeForEveryBatch) {
  for (const GpuInfo& gpu : cards()) {
    for (const cuda::TileLayout& layout : layouts()) {
      std::set<std::tuple<Family, int, int>> orders;
      for (const int tokens : kTokenCounts) {
        const CudaProblem invariant{layout, tokens, false, true};
        const KernelConfig config = best_config(invariant, gpu);
        orders.emplace(config.family, config.splits, config.tile.channels);
      }
      ASSERT_EQ(orders.size(), 1) << gpu.name;
    }
  }
}

// LinearTest.SmallEveryKernel runs what is listed for these shapes.
TEST(KernelChoiceTest, TheSmallTestListsEveryKernelThatCanBeChosen) {
  for (const int bits : {4, 8, 16}) {
    std::set<std::string> tested;
    for (const int tokens : {3, 40, 260}) {
      for (const Candidate& kernel : weight_only_kernels(problem(264, 1064, tokens, bits), h100())) {
        if (kernel.cost < Candidate::kNeverChosen) tested.emplace(kernel.name);
      }
    }
    for (const cuda::TileLayout& layout : layouts()) {
      for (const int tokens : kTokenCounts) {
        const std::string name(best({layout, tokens}, h100()).name);
        ASSERT_TRUE(layout.bits != bits || tested.contains(name)) << name << " at " << bits << " bits";
      }
    }
  }
}

TEST(KernelChoiceTest, FollowsTheShapeOnAnH100) {
  EXPECT_EQ(best(problem(4096, 4096, 1), h100()).name, "gemv-b2");
  EXPECT_GT(best_config(problem(4096, 14336, 16), h100()).splits, 1);
  EXPECT_EQ(best_config(problem(28672, 4096, 16), h100()).splits, 1);
  const KernelConfig prefill = best_config(problem(28672, 4096, 4096), h100());
  EXPECT_EQ(prefill.family, Family::wgmma);
  EXPECT_GE(prefill.tile.tokens, 128);
  for (const int tokens : {512, 2048}) {
    for (const int outputs : {4096, 6144, 28672})
      EXPECT_EQ(best(problem(outputs, 4096, tokens, 8), h100()).name, "wgmma-c128-t128-k1-b1") << outputs;
  }
}

TEST(KernelChoiceTest, RefusesWhatCannotRun) {
  const auto named = [](const char* name, const CudaProblem& sized) {
    return choose_kernel(weight_only_kernels(sized, h100()), name);
  };
  EXPECT_EQ(named("wgmma-c128-t8-k1-b1", problem(4096, 4096, 4096)).cost, Candidate::kNeverChosen);
  EXPECT_THROW(named("wgmma-c128-t17-k1-b1", problem(4096, 4096, 17)), ArgumentError);
  EXPECT_THROW(named("gemv-b2", problem(4096, 4096, 5)), ArgumentError);
  EXPECT_THROW(named("gemv-b1", problem(4096, 1 << 20, 1)), ArgumentError);
  EXPECT_THROW(named("wgmma-c128-t16-k4-b2", problem(4096, 256, 16)), ArgumentError);
}

}  // namespace
}  // namespace halfbyte::ops
