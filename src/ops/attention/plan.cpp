#include "ops/attention/plan.h"

#include <algorithm>
#include <bit>
#include <queue>

#include "ops/attention/cuda/splits.h"
#include "ops/token_starts.h"

namespace halfbyte::ops {
namespace {

using Integers = std::span<const std::int32_t>;

constexpr std::int64_t kLeastPagesToDivide = 6;

int even_splits(const AttentionShape& shape, const std::vector<int>& pages, int graph_pages,
                int multiprocessors) {
  return cuda::choose_splits(
      static_cast<int>(pages.size()) * cuda::decode_head_blocks(shape.query_heads, shape.kv_heads),
      graph_pages > 0 ? graph_pages : std::ranges::max(pages), multiprocessors);
}

/// A block with more would end long after the others.
std::int64_t most_block_pages(const AttentionShape& shape, const std::vector<int>& pages,
                              int multiprocessors) {
  std::int64_t all_pages = 0;
  for (const int count : pages) all_pages += count;
  const std::int64_t fair_pages = all_pages * cuda::decode_head_blocks(shape.query_heads, shape.kv_heads) /
                                  cuda::resident_blocks(multiprocessors);
  return std::max(kLeastPagesToDivide, fair_pages * 5 / 4);
}

/// As many as an even batch would get, or more if some sequence would otherwise end long after the others.
int count_decode_tasks(const std::vector<int>& pages, int even, std::int64_t most_pages,
                       int multiprocessors) {
  const auto sequences = static_cast<int>(pages.size());
  unsigned extra = 0;
  for (const int count : pages)
    extra += std::min<std::int64_t>((count - 1) / most_pages, cuda::kMaxSplits - 1);
  if (static_cast<int>(extra) <= sequences * (even - 1)) return sequences * even;
  // Divided sequences have at most twice as many parts as there are extra ones, which the workspace must
  // hold.
  const int rounded =
      std::min(static_cast<int>(std::bit_ceil(extra)), multiprocessors * cuda::kSplitResultsPerSm / 2);
  return std::clamp(sequences + rounded, sequences * even, sequences * cuda::kMaxSplits);
}

/// Each further task goes to the sequence whose parts are longest.
std::vector<int> divide(const std::vector<int>& pages, int tasks, bool exactly) {
  std::vector<int> parts(pages.size(), 1);
  if (tasks == std::ssize(pages)) return parts;
  std::priority_queue<std::pair<double, std::size_t>> longest;
  for (std::size_t s = 0; s < pages.size(); ++s) longest.emplace(pages[s], s);
  for (auto made = std::ssize(pages); made < tasks && !longest.empty(); ++made) {
    const auto [length, s] = longest.top();
    if (length <= 1 && !exactly) break;
    longest.pop();
    if (++parts[s] < cuda::kMaxSplits) longest.emplace(static_cast<double>(pages[s]) / parts[s], s);
  }
  return parts;
}

void plan_decode(const AttentionShape& shape, Integers lengths, int graph_pages, int multiprocessors,
                 AttentionPlan& plan, std::vector<AttentionTask>& tasks) {
  std::vector<int> pages;
  for (const std::int32_t length : lengths)
    pages.push_back(ceil_div(length, kPageTokens) - first_seen_page(length - 1, shape.window));
  graph_pages = cuda::most_seen_pages(graph_pages, shape.window);
  const int even = even_splits(shape, pages, graph_pages, multiprocessors);
  const std::int64_t most_pages = most_block_pages(shape, pages, multiprocessors);
  const int longest = std::ranges::max(pages);
  const int cluster = shape.hopper ? cuda::cluster_splits(even, longest) : 0;
  const bool clustered = cluster > 1 && (cluster < even || longest <= cluster * most_pages);
  const std::vector<int> parts =
      clustered
          ? std::vector(pages.size(), cluster)
          : divide(pages, count_decode_tasks(pages, even, most_pages, multiprocessors), graph_pages > 0);
  std::vector<AttentionTask> merges;
  for (int s = 0, results = 0; s < plan.decode_sequences; ++s) {
    for (int part = 0; part < parts[s]; ++part) tasks.push_back({s, part, parts[s], results});
    plan.decode_tasks += parts[s];
    if (parts[s] == 1 || clustered) continue;
    merges.push_back({s, 0, parts[s], results});
    results += parts[s];
  }
  if (graph_pages > 0 && !clustered)
    merges.resize(std::min(plan.decode_sequences, plan.decode_tasks - plan.decode_sequences));
  plan.merge_tasks = static_cast<int>(merges.size());
  tasks.insert(tasks.end(), merges.begin(), merges.end());
}

void plan_prompts(const AttentionShape& shape, Integers starts, Integers lengths, AttentionPlan& plan,
                  std::vector<AttentionTask>& tasks) {
  const int group = shape.query_heads / shape.kv_heads;
  const int tile_rows = cuda::prompt_tile_rows(shape.head_size, shape.hopper);
  const std::ptrdiff_t first = std::ssize(tasks);
  for (int s = plan.decode_sequences; s < std::ssize(lengths); ++s) {
    const int tiles = ceil_div((starts[s + 1] - starts[s]) * group, tile_rows);
    for (int tile = 0; tile < tiles; ++tile) tasks.push_back({s, tile});
  }
  std::ranges::sort(tasks.begin() + first, tasks.end(), std::greater{}, [&](const AttentionTask& task) {
    const int s = task.sequence;
    return lengths[s] - (starts[s + 1] - starts[s]) + task.part * tile_rows / group;
  });
  plan.prompt_tasks = static_cast<int>(std::ssize(tasks) - first);
}

}  // namespace

AttentionPlan plan_attention(const AttentionShape& shape, Integers token_starts, Integers lengths,
                             int graph_pages, int multiprocessors, std::vector<AttentionTask>& tasks) {
  const int singles = shape.batch_invariant ? 0 : decoding_sequences(token_starts);
  AttentionPlan plan{.decode_sequences = singles};
  if (singles > 0) plan_decode(shape, lengths.first(singles), graph_pages, multiprocessors, plan, tasks);
  plan_prompts(shape, token_starts, lengths, plan, tasks);
  return plan;
}

}  // namespace halfbyte::ops
