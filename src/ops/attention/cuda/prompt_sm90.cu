// Attention for many query tokens on Hopper. Blocks are persistent, and have four warpgroups.
//
// Two are producers, one for keys and one for values, each with a ring. The two consumers have 64 of a tile's
// rows each, or with the largest heads the same rows and half of the values' channels. The softmax is hidden
// twice. A consumer starts the next scores and the last product with the values together, and takes the
// scores' softmax while that product runs. And the consumers take turns, so that one has the tensor cores
// while the other has the exponentials.
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "device/cuda/ptx/wgmma.cuh"
#include "device/cuda/ring.cuh"
#include "device/cuda/tensor_map.h"
#include "ops/attention/cuda/page_producer.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kConsumerWarps = 8;
constexpr int kThreads = 4 * kGroupThreads;

// Named barriers, one for each consumer.
constexpr int kTurnBarriers = 1;
constexpr int kQueryBarriers = 3;

struct Arguments {
  CUtensorMap maps[2];  ///< Of the keys and the values, where they have 16 bits.
  PromptArguments prompt;
};

template <int kHeadSize>
struct Memory {
  static constexpr int kRows = prompt_tile_rows(kHeadSize, true);
  static constexpr int kStepPages = kHeadSize <= 128 ? 2 : 1;
  static constexpr int kKeys = kStepPages * kPageTokens;
  static constexpr int kStages = kHeadSize == 64 ? 4 : kHeadSize <= 256 ? 2 : 1;
  using Stage = SwizzledRows<kHeadSize, kKeys>;

  SwizzledRows<kHeadSize, kRows> queries;  ///< At a tile's end, its outputs.
  Stage stages[2][kStages];                ///< Keys, and values.
  TurnedOffsets offsets[kStages][kStepPages];
  RingBarriers<kStages> rings[2];
};

/// Calls `function(tile, its first step, the end of its steps)`. Tiles come by falling cost, so blocks take
/// them in an order that turns round at each lap.
template <int kHeadSize, class Function>
__device__ __forceinline__ void for_each_tile(const PromptArguments& arguments, Function function) {
  constexpr int kStepPages = Memory<kHeadSize>::kStepPages;
#pragma unroll 1
  for (int lap = 0;; ++lap) {
    const int index = lap * gridDim.x + (lap % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    if (index >= arguments.tiles) return;
    const PromptTile tile(arguments, index, Memory<kHeadSize>::kRows);
    if (tile.rows > 0) function(tile, tile.first_page / kStepPages, ceil_div(tile.end_page, kStepPages));
  }
}

/// `kind` is 0 for the keys and 1 for the values.
template <class T, int kHeadSize>
__device__ __forceinline__ void produce(const Arguments& all, Memory<kHeadSize>& memory, int kind) {
  using Shared = Memory<kHeadSize>;
  using Producer = PageProducer<T, kHeadSize, typename Shared::Stage>;
  const PromptArguments& arguments = all.prompt;
  const PagedHeads& pages = kind == 0 ? arguments.key_pages : arguments.value_pages;
  RingCursor ring(memory.rings[kind], Shared::kStages);
  for_each_tile<kHeadSize>(arguments, [&](const PromptTile& tile, int first_step, int end_step) {
    // Producers are some steps ahead, which is time enough for the queries to reach L2.
    const RowPlace row = tile.place(threadIdx.x % kGroupThreads);
    for (int channel = kind * kSlabChannels; channel < kHeadSize; channel += 2 * kSlabChannels)
      ptx::prefetch_l2(arguments.queries.at<T>(row.token, row.head) + channel);

    // A step's page that the tile does not see may not exist. A neighbour stands in for it, with no rows.
    const auto look_up = [&](int page) {
      return arguments.pages_of(tile.sequence)[min(max(page, tile.first_page), tile.end_page - 1)];
    };
    int next = look_up(tile.first_page);
#pragma unroll 1
    for (int page = first_step * Shared::kStepPages; page < end_step * Shared::kStepPages; ++page) {
      const int place = next;
      next = look_up(page + 1);
      const bool seen = page >= tile.first_page && page < tile.end_page;
      const PageSource from{pages.at(place, tile.kv_head), seen ? tile.length - page * kPageTokens : 0};
      const unsigned part = static_cast<unsigned>(page) % Shared::kStepPages;
      auto& stage = memory.stages[kind][ring.stage()];
      const auto wait = [&] {
        if (part == 0) ring.wait_until_empty();
      };
      if (pages.bits == 16) {
        wait();
        from.rows >= kPageTokens ? Producer::copy_whole(stage, part * kPageTokens, all.maps[kind], place,
                                                        tile.kv_head, ring.full_barrier())
                                 : Producer::copy_part(stage, part * kPageTokens, from);
      } else {
        const auto* entries =
            reinterpret_cast<const KeyOffset*>(from.bytes + PageLayout{kHeadSize, pages.bits}.offsets_byte());
        const float2 largest = kind == 0 ? *reinterpret_cast<const float2*>(&entries->low) : float2{};
        pages.bits == 8 ? Producer::template unpack<8>(stage, part * kPageTokens, from, wait)
                        : Producer::template unpack<4>(stage, part * kPageTokens, from, wait);
        if (kind == 0)
          Producer::turn_offsets(memory.offsets[ring.stage()][part], entries,
                                 largest.x != 0 || largest.y != 0, page * kPageTokens);
      }
      if (part + 1 < Shared::kStepPages) continue;
      ptx::fence_proxy_async();
      ring.publish_as_thread();
      ring.advance();
    }
  });
}

template <class T, int kHeadSize>
class Consumer {
 public:
  __device__ Consumer(const PromptArguments& arguments, Memory<kHeadSize>& memory, int warp)
      : arguments_(arguments),
        memory_(memory),
        keys_(memory.rings[0], Shared::kStages),
        values_(memory.rings[1], Shared::kStages),
        group_(warp / 4),
        first_row_(warp * kQueryRows % Shared::kRows) {
    if (group_ == 1) pass_turn();
  }

  __device__ __forceinline__ void run(const PromptTile& tile, int first_step, int end_step) {
    stage_queries(tile);
    Rows rows;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const RowPlace at = tile.place(first_row_ + lane_index() / 4 + 8 * i);
      rows.visible[i] = at.position + 1;
      rows.turned[i] = reinterpret_cast<const std::uint32_t*>(output_row<T, kHeadSize>(arguments_, at));
    }
    float outputs[kChannels / 2] = {};
    float scores[kKeys / 2] = {};
    Weights weights;
    float decays[2];

    keys_.wait_until_full();
    start_scores(scores);
    ptx::wgmma_wait_group<0>();
    weigh(scores, first_step, rows, decays);
    round_weights(scores, weights);
#pragma unroll 1
    for (int step = first_step + 1; step < end_step; ++step) {
      keys_.wait_until_full();
      values_.wait_until_full();
      ptx::bar_sync(kTurnBarriers + group_, 2 * kGroupThreads);
      ptx::pin_registers(outputs);
      ptx::pin_registers(weights);
      start_scores(scores);
      start_outputs(outputs, weights);
      pass_turn();
      ptx::wgmma_wait_group<1>();
      weigh(scores, step, rows, decays);
      ptx::pin_registers(rows.totals);  // So the exponentials come before the wait.
      finish_outputs(outputs);
      round_weights(scores, weights);
#pragma unroll
      for (int i = 0; i < kChannels / 2; ++i) outputs[i] *= decays[i % 4 / 2];
    }
    values_.wait_until_full();
    ptx::pin_registers(outputs);
    ptx::pin_registers(weights);
    ptx::wgmma_fence();
    start_outputs(outputs, weights);
    finish_outputs(outputs);
    store(tile, outputs, rows);
  }

 private:
  using Shared = Memory<kHeadSize>;
  static constexpr int kKeys = Shared::kKeys;
  static constexpr int kParts = channel_parts(kHeadSize);
  static constexpr int kChannels = Shared::Stage::kSlabs * kSlabChannels / kParts;
  using Weights = std::uint32_t[kKeys / 16][4];

  /// A lane's two.
  struct Rows {
    int visible[2];
    float maxima[2] = {kNoScore, kNoScore};
    float totals[2] = {};

    /// With quantized keys, the rotated query's pairs. They lie where its output will.
    const std::uint32_t* turned[2];
  };

  __device__ int first_channel() const { return kParts > 1 ? group_ * kChannels : 0; }
  __device__ void pass_turn() const { ptx::bar_arrive(kTurnBarriers + (group_ ^ 1), 2 * kGroupThreads); }

  /// Meets the warps that have the same 64 rows.
  __device__ void meet() const { ptx::bar_sync(kQueryBarriers + group_ / kParts, kParts * kGroupThreads); }

  __device__ __forceinline__ void stage_queries(const PromptTile& tile) const {
    using Fragment = HeadFragment<kHeadSize>;
    constexpr int kOwnRows = kQueryRows / kParts;
    for_each_query<T, kHeadSize, kOwnRows>(
        arguments_, tile, first_row_ + group_ % kParts * kOwnRows,
        [&](int row, const RowPlace& at, Fragment& query) {
          if (arguments_.key_pages.bits < 16) {
            auto* turned = reinterpret_cast<std::uint32_t*>(output_row<T, kHeadSize>(arguments_, at));
#pragma unroll
            for (int i = 0; i < Fragment::kPairs; ++i) {
              if (row < tile.rows && Fragment::exists(i))
                turned[Fragment::pair_index(i)] = pack_pair<T>(query.pairs[i].x, query.pairs[i].y);
            }
            query.spread();
          }
          query.for_each_two([&](int channel, float first, float second) {
            memory_.queries.template at<std::uint32_t>(row, channel) = pack_pair<T>(first, second);
          });
        });
    ptx::fence_proxy_async();
    meet();
  }

  __device__ __forceinline__ void start_scores(float (&scores)[kKeys / 2]) const {
    const std::uint64_t queries =
        ptx::swizzled_descriptor(ptx::shared_address(memory_.queries.slabs[0][first_row_ / 64 * 64]));
    const std::uint64_t keys =
        ptx::swizzled_descriptor(ptx::shared_address(&memory_.stages[0][keys_.stage()]));
    ptx::pin_registers(scores);
    ptx::wgmma_fence();
    ptx::wgmma_shared<T, kKeys, false>(scores, queries, keys);
#pragma unroll
    for (int step = 1; step < kHeadSize / 16; ++step) {
      ptx::wgmma_shared<T, kKeys>(
          scores,
          ptx::advance_descriptor(queries, step / 4 * decltype(memory_.queries)::kSlabBytes + step % 4 * 32),
          ptx::advance_descriptor(keys, step / 4 * Shared::Stage::kSlabBytes + step % 4 * 32));
    }
    ptx::wgmma_commit_group();
  }

  __device__ __forceinline__ void start_outputs(float (&outputs)[kChannels / 2],
                                                const Weights& weights) const {
    const std::uint64_t values = ptx::transposed_descriptor(
        ptx::shared_address(memory_.stages[1][values_.stage()].slabs[first_channel() / kSlabChannels]),
        Shared::Stage::kSlabBytes);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      // An instruction's operands must fit the 128 registers that a thread has at launch.
      constexpr int kWidth = kChannels < 128 ? kChannels : 128;
#pragma unroll
      for (int first = 0; first < kChannels; first += kWidth) {
        const int bytes = first / kSlabChannels * Shared::Stage::kSlabBytes + step * 16 * kSlabChannels * 2;
        ptx::wgmma_transposed<T>(reinterpret_cast<float(&)[kWidth / 2]>(outputs[first / 2]), weights[step],
                                 ptx::advance_descriptor(values, bytes));
      }
    }
    ptx::wgmma_commit_group();
  }

  __device__ __forceinline__ void finish_outputs(float (&outputs)[kChannels / 2]) {
    ptx::wgmma_wait_group<0>();
    ptx::pin_registers(outputs);
    values_.release();
    values_.advance();
  }

  __device__ __forceinline__ void add_offsets(float* scores, const TurnedOffsets& offsets,
                                              const Rows& rows) const {
    if (!offsets.used) return;
    const int2 pairs = offsets.pairs[lane_index() % 4];
    std::uint32_t a[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i / 2][i % 2] = a[i / 2][i % 2 + 2] = rows.turned[i % 2][i < 2 ? pairs.x : pairs.y];
#pragma unroll
    for (int block = 0; block < kPageTokens / 8; ++block) {
      const uint4 b = offsets.operands[8 * block + lane_index() / 4][lane_index() % 4];
      ptx::mma_m16n8k16<T>(scores + 4 * block, a[0], b.x, b.y);
      ptx::mma_m16n8k16<T>(scores + 4 * block, a[1], b.z, b.w);
    }
  }

  /// Turns finished scores into weights. `decays` gets the factors by which the earlier ones have shrunk.
  __device__ __forceinline__ void weigh(float (&scores)[kKeys / 2], int step, Rows& rows,
                                        float (&decays)[2]) {
    ptx::pin_registers(scores);
    if (arguments_.key_pages.bits < 16) {
#pragma unroll
      for (int page = 0; page < Shared::kStepPages; ++page)
        add_offsets(scores + page * kPageTokens / 2, memory_.offsets[keys_.stage()][page], rows);
    }
    keys_.release();
    keys_.advance();
    cap_and_mask<kKeys>(scores, arguments_, step * kKeys, rows.visible);

    // Each of a block's four accumulators has a chain of its own, which hides the latency.
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kKeys / 2; ++i) largest[i % 4] = fmaxf(largest[i % 4], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float maximum =
          fmaxf(rows.maxima[row],
                warp_max<4>(fmaxf(largest[2 * row], largest[2 * row + 1])) * arguments_.log2_scale);
      decays[row] = ptx::ex2(rows.maxima[row] - maximum);
      rows.maxima[row] = maximum;
      rows.totals[row] *= decays[row];
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = ptx::ex2(fmaf(scores[i], arguments_.log2_scale, -rows.maxima[i % 4 / 2]));
      rows.totals[i % 4 / 2] = __fadd_rn(rows.totals[i % 4 / 2], scores[i]);
    }
  }

  static __device__ __forceinline__ void round_weights(const float (&scores)[kKeys / 2], Weights& weights) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i)
      weights[i / 4][i % 4] = pack_pair<T>(scores[2 * i], scores[2 * i + 1]);
  }

  /// Through the queries' place, so that a warp writes whole lines.
  __device__ __forceinline__ void store(const PromptTile& tile, const float (&outputs)[kChannels / 2],
                                        const Rows& rows) const {
    const RowPlace own = tile.place(first_row_ + lane_index() % kQueryRows);
    const float sink = sink_of(arguments_, own.head);
    meet();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane_index() / 4 + 8 * i;
      const float inverse = __frcp_rn(warp_sum<4>(rows.totals[i]) +
                                      ptx::ex2(__shfl_sync(kAllLanes, sink, row) - rows.maxima[i]));
#pragma unroll
      for (int block = 0; block < kChannels / 8; ++block) {
        memory_.queries.template at<std::uint32_t>(first_row_ + row,
                                                   first_channel() + 8 * block + lane_index() % 4 * 2) =
            pack_pair<T>(outputs[4 * block + 2 * i] * inverse, outputs[4 * block + 2 * i + 1] * inverse);
      }
    }
    __syncwarp();
#pragma unroll 4
    for (int row = 0; row < kQueryRows; ++row) {
      const RowPlace at = own.of_lane(row);
#pragma unroll
      for (int first = 0; first < kChannels; first += kSlabChannels) {
        const int channel = first_channel() + first + 2 * lane_index();
        if (first_row_ + row >= tile.rows || channel >= kHeadSize) continue;
        std::uint32_t pair = memory_.queries.template at<std::uint32_t>(first_row_ + row, channel);
        if (arguments_.gates.data != nullptr)
          pair = gated_pair<T>(unpack_pair<T>(pair), arguments_.gates, at.token, at.head, channel);
        *reinterpret_cast<std::uint32_t*>(output_row<T, kHeadSize>(arguments_, at) + channel) = pair;
      }
    }
    kParts > 1 ? meet() : __syncwarp();
  }

  const PromptArguments& arguments_;
  Shared& memory_;
  RingCursor keys_;
  RingCursor values_;
  int group_;
  int first_row_;  ///< Of the warp.
};

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kThreads, 1) prompt_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kProducerRegisters = kHeadSize <= 128 ? 48 : 40;
  extern __shared__ __align__(1024) std::byte swizzled_shared[];
  auto& memory = *reinterpret_cast<Memory<kHeadSize>*>(ptx::computed_once(swizzled_shared));
  const int warp = warp_index();
  ptx::griddepcontrol_launch_dependents();
  if (warp < 2) memory.rings[warp].init(kGroupThreads, kConsumerWarps);
  __syncthreads();
  ptx::griddepcontrol_wait();
  if (warp >= kConsumerWarps) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    produce<T>(arguments, memory, warp / 4 % 2);
  } else {
    ptx::setmaxnreg_inc<256 - kProducerRegisters>();
    Consumer<T, kHeadSize> consumer(arguments.prompt, memory, warp);
    for_each_tile<kHeadSize>(arguments.prompt, [&](const PromptTile& tile, int first_step, int end_step) {
      consumer.run(tile, first_step, end_step);
    });
  }
}

CUtensorMap pages_map(const AttentionLaunch& call, const PagedHeads& pages) {
  if (pages.bits != 16) return {};
  TensorView view(pages.data, call.dtype,
                  {call.arguments.cache_pages, call.arguments.kv_heads, kPageTokens, call.head_size},
                  call.queue.device);
  view.strides[0] = pages.page_stride / 2;
  view.strides[1] = pages.head_stride / 2;
  return swizzled_blocks_map(view);
}

}  // namespace

void prompt_attention_sm90(const AttentionLaunch& call, int max_new_tokens) {
  const Arguments arguments{
      {pages_map(call, call.arguments.key_pages), pages_map(call, call.arguments.value_pages)},
      {call, max_new_tokens, prompt_tile_rows(call.head_size, true)}};
  const dim3 blocks(std::min(arguments.prompt.tiles, gpu_info(call.queue.device).multiprocessors));
  with_type(call.dtype, [&]<class T>() {
    with_head_size(call.head_size, [&]<int kHeadSize>() {
      launch<prompt_kernel<T, kHeadSize>>(call.queue, {blocks, kThreads, sizeof(Memory<kHeadSize>)},
                                          arguments);
    });
  });
}

}  // namespace halfbyte::cuda
