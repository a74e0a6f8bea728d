// Work lists: what they hold, and attention that follows them.
#include <numeric>

#include "ops/attention/attention_fixture.h"
#include "ops/attention/cuda/splits.h"
#include "ops/attention/plan.h"

namespace halfbyte::test {
namespace {

constexpr ops::AttentionShape kLlama{32, 8, 128};
constexpr int kMultiprocessors = 132;

struct Planned {
  Planned(const std::vector<Sequence>& sequences, int graph_pages, const ops::AttentionShape& shape = kLlama,
          int multiprocessors = kMultiprocessors) {
    const Paging paging({.sequences = sequences});
    plan = ops::plan_attention(shape, paging.starts, paging.lengths, graph_pages, multiprocessors, tasks);
  }

  AttentionPlan plan;
  std::vector<AttentionTask> tasks;
};

TEST(AttentionPlanTest, AMixedStepHasNoEmptyBlocks) {
  const Planned planned({{200, 1}, {3, 1}, {0, 17}, {5000, 2000}}, 0);
  EXPECT_EQ(planned.plan.decode_sequences, 2);
  EXPECT_EQ(planned.plan.decode_tasks, 4 + 1);
  EXPECT_EQ(planned.plan.merge_tasks, 1);
  EXPECT_EQ(planned.plan.prompt_tasks, 2 + 125);
  ASSERT_EQ(std::ssize(planned.tasks), planned.plan.size());
  EXPECT_EQ(planned.tasks[6].part, 124);  // The tile that sees the most keys.
}

TEST(AttentionPlanTest, AnEvenBatchIsDividedAsWithoutAList) {
  for (const auto& [sequences, pages] : {std::pair{1, 512}, {1, 16}, {8, 32}, {32, 64}, {128, 16}}) {
    const Planned planned(std::vector(sequences, Sequence{pages * kPageTokens - 1, 1}), pages);
    const int splits = cuda::choose_splits(8 * sequences, pages, kMultiprocessors);
    EXPECT_EQ(planned.plan.decode_tasks, sequences * splits);
    for (const AttentionTask& task : planned.tasks) EXPECT_EQ(task.parts, splits);
  }
}

TEST(AttentionPlanTest, OnHopperShortSequencesMergeAsClusters) {
  ops::AttentionShape hopper = kLlama;
  hopper.hopper = true;
  const Planned short_one({{1024, 1}}, 32, hopper);
  EXPECT_GT(short_one.plan.decode_tasks, 1);
  EXPECT_LE(short_one.plan.decode_tasks, cuda::kMaxClusterSplits);
  EXPECT_EQ(short_one.plan.merge_tasks, 0);
  EXPECT_EQ(Planned({{1024, 1}}, 32).plan.merge_tasks, 1);

  std::vector<Sequence> uneven(8, {100, 1});
  uneven[0].cached = 100000;
  EXPECT_GT(Planned(uneven, 2048, hopper).plan.merge_tasks, 0);
}

TEST(AttentionPlanTest, OneLongSequenceAmongManyIsDivided) {
  std::vector<Sequence> sequences(128, {300, 1});
  sequences[0].cached = 32000;
  const Planned planned(sequences, 512);
  EXPECT_GE(planned.tasks[0].parts, 10);
  EXPECT_EQ(planned.tasks[planned.plan.decode_tasks - 1].parts, 1);
}

TEST(AttentionPlanTest, TheResultsFitTheWorkspace) {
  for (int seed = 0; seed < 300; ++seed) {
    const int multiprocessors = seed % 2 == 0 ? 4 : kMultiprocessors;
    std::vector<Sequence> sequences(1 + random_bits(seed, 0) % (seed % 3 == 0 ? 400 : 8));
    for (std::size_t s = 0; s < sequences.size(); ++s)
      sequences[s] = {static_cast<int>(random_bits(seed, s) % (s % 7 == 0 ? 30000 : 300)), 1};
    const Planned planned(
        sequences, seed % 4 < 2 ? 512 : 0,
        {.query_heads = 8, .kv_heads = 1 + seed % 5 / 4, .head_size = 64, .hopper = seed % 3 == 1},
        multiprocessors);
    const auto merges = std::span(planned.tasks).subspan(planned.plan.decode_tasks);
    int results = 0;
    for (const AttentionTask& merge : merges) results += merge.parts > 1 ? merge.parts : 0;
    EXPECT_LE(results, cuda::most_split_results(std::ssize(sequences), multiprocessors)) << seed;
  }
}

void check_planned(const AttentionSpec& spec, Place place, DType dtype) {
  const AttentionProblem problem(spec, place, dtype);
  const GpuInfo& gpu = gpu_info(place.device);
  for (const int graph_pages : {0, problem.paging.width}) {
    SCOPED_TRACE(::testing::Message() << spec << ", a graph of " << graph_pages << " pages");
    const Planned planned(
        spec.sequences, graph_pages,
        {spec.query_heads, spec.kv_heads, spec.head_size, spec.invariant, 0, gpu.hopper_kernels},
        gpu.multiprocessors);
    const DeviceTensor tasks(place, {4 * std::ssize(planned.tasks)},
                             std::span(&planned.tasks[0].sequence, 4 * planned.tasks.size()));
    AttentionCall call = problem.call();
    call.plan = planned.plan;
    call.tasks = static_cast<const AttentionTask*>(tasks.view().data);
    call.settled_cache = graph_pages > 0;
    problem.reset();
    ops::attention(call);
    problem.check();
  }
}

class PlannedAttention : public BackendTest {};

TEST_P(PlannedAttention, SmallMixedSteps) {
  AttentionSpec spec{4, 1, 64, {{400, 1}, {70, 1}, {0, 1}, {60, 20}, {3, 1}}, {8, 8}};
  check_planned(spec, place(), dtype());
  spec.invariant = true;
  check_planned(spec, place(), dtype());
}

// The last page is in shared memory before its new token is, or with many pages after it.
TEST_P(PlannedAttention, SmallSplitsOfOneSequence) {
  for (const Widths widths : kEqualWidths) {
    for (const int cached : {0, 128, 170, 1300}) {
      AttentionSpec spec{5, 1, 64, {{cached, 1}}, widths};
      spec.edit_key = large_channels(2, true);
      spec.sinks = spec.gated = cached == 170;
      check_planned(spec, place(), dtype());
    }
  }
}

TEST_P(PlannedAttention, ClustersOfEverySize) {
  for (int sequences = 1; sequences <= 18; ++sequences) {
    const int head_size = cuda::kHeadSizes[sequences % cuda::kHeadSizes.size()];
    AttentionSpec spec{4 * (1 + sequences * 7 % 20), 4, head_size, {}, kEqualWidths[sequences % 3]};
    for (int s = 0; s < sequences; ++s) spec.sequences.push_back({s == 2 ? 5 : 700 - 13 * s, 1});
    check_planned(spec, place(), dtype());
  }
}

TEST_P(PlannedAttention, UnevenBatches) {
  for (const Widths widths : kEqualWidths) {
    AttentionSpec spec{14, 2, 128, {{9000, 1}, {2500, 1}}, widths};
    check_planned(spec, place(), dtype());
    for (int s = 120; s >= 0; --s) spec.sequences.push_back({s, 1});
    check_planned(spec, place(), dtype());
    spec.sequences.insert(spec.sequences.end(), {{100, 70}, {0, 2}});
    check_planned(spec, place(), dtype());
  }
}

HALFBYTE_INSTANTIATE(PlannedAttention,
                     (std::vector<Backend>{{Device::cuda(), std::nullopt, DType::float16}}));

}  // namespace
}  // namespace halfbyte::test
