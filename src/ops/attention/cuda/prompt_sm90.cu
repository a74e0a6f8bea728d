// Attention for many query tokens on Hopper. Blocks are persistent, and have four warpgroups.
//
// Two are producers, one for keys and one for values, each with a ring. The two consumers have 64 of a tile's
// rows each, or with the largest heads the same rows and half of the values' channels. The softmax is hidden
// twice. A consumer starts the next scores and the last product with the values together, and takes the
// scores' softmax while that product runs. And the consumers take turns, so that one has the tensor cores
// while the other has the exponentials.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "device/cuda/ptx/wgmma.cuh"
#include "device/cuda/ring.cuh"
#include "device/cuda/tensor_map.h"
#include "device/cuda/with_bits.h"
#include "ops/attention/cuda/page_producer.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kConsumerWarps = 8;
constexpr int kThreads = 4 * kGroupThreads;

/// A row keeps its reference score until another is larger by this much, so that most steps need not rescale
/// the outputs. Weights then reach 2^6, which both 16-bit types hold.
constexpr float kHeadroom = 6;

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

/// Fills one ring, with pages of `kBits`. `kind` is 0 for the keys and 1 for the values. Pages of 16 bits
/// need only one warp, and the others would take issue slots from the softmax.
template <class T, int kHeadSize, int kBits>
__device__ __forceinline__ void produce(const Arguments& all, Memory<kHeadSize>& memory, int kind) {
  using Shared = Memory<kHeadSize>;
  constexpr int kOwnThreads = kBits == 16 ? kWarpThreads : kGroupThreads;
  if (threadIdx.x % kGroupThreads >= kOwnThreads) return;
  const PromptArguments& arguments = all.prompt;
  const PagedHeads& pages = kind == 0 ? arguments.key_pages : arguments.value_pages;
  RingCursor ring(memory.rings[kind], Shared::kStages);
  for_each_tile<kHeadSize>(arguments, [&](const PromptTile& tile, int first_step, int end_step) {
  // Producers are some steps ahead, which is time enough for the queries to reach L2.
#pragma unroll 1
    for (int row = threadIdx.x % kOwnThreads; row < tile.rows; row += kOwnThreads) {
      const RowPlace at = tile.place(row);
      for (int channel = kind * kSlabChannels; channel < kHeadSize; channel += 2 * kSlabChannels)
        ptx::prefetch_l2(arguments.queries.at<T>(at.token, at.head) + channel);
    }

    // A step's page that the tile does not see may not exist. A neighbour stands in for it, with no rows.
    const std::int32_t* table = arguments.pages_of(tile.sequence);
    const std::byte* head = pages.at(0, tile.kv_head);
    const auto look_up = [&](int page) { return table[min(max(page, tile.first_page), tile.end_page - 1)]; };
    const auto for_each_page = [&](auto fill) {
      int place = look_up(tile.first_page);
      int next = look_up(first_step * Shared::kStepPages + 1);
#pragma unroll 1
      for (int step = first_step; step < end_step; ++step, ring.advance()) {
        ring.wait_until_empty();
#pragma unroll
        for (int part = 0; part < Shared::kStepPages; ++part) {
          const int page = step * Shared::kStepPages + part;
          const int later = look_up(page + 2);
          const bool seen = page >= tile.first_page && page < tile.end_page;
          fill(PageSource{head + place * pages.page_stride, seen ? tile.length - page * kPageTokens : 0},
               page, part, place, next);
          place = next;
          next = later;
        }
        if constexpr (kBits < 16) ptx::fence_proxy_async();
        ring.publish_as_thread();
      }
    };
    if constexpr (kBits == 16) {
      for_each_page([&](PageSource from, int, int part, int place, int) {
        auto& stage = memory.stages[kind][ring.stage()];
        if (from.rows < kPageTokens) return copy_page(stage, part * kPageTokens, from);
        if (ptx::elect_one()) {
          ptx::mbarrier_expect_tx(ring.full_barrier(), sizeof stage / Shared::kStepPages);
#pragma unroll
          for (int slab = 0; slab < Shared::Stage::kSlabs; ++slab) {
            ptx::cp_async_bulk_tensor_4d(stage.slabs[slab][part * kPageTokens], all.maps[kind],
                                         {slab * kSlabChannels, 0, tile.kv_head, place}, ring.full_barrier());
          }
        }
        __syncwarp();
      });
    } else {
      PageUnpacker<T, kHeadSize, kBits> unpacker(head + look_up(tile.first_page) * pages.page_stride);
      for_each_page([&](PageSource from, int page, int part, int, int next) {
        const int steps = kind == 0 ? unpacker.offset_steps(from.bytes) : 0;
        unpacker.unpack(memory.stages[kind][ring.stage()], part * kPageTokens, from,
                        head + next * pages.page_stride);
        if (kind == 0)
          unpacker.turn_offsets(memory.offsets[ring.stage()][part], from.bytes, steps, page * kPageTokens);
      });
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
    fetch_offset_channels(rows);
    ptx::wgmma_wait_group<0>();
    weigh(scores, first_step, rows, decays);
    round_weights(scores, weights);
    if (first_step + 1 < end_step) keys_.wait_until_full();
#pragma unroll 1
    for (int step = first_step + 1; step < end_step; ++step) {
      values_.wait_until_full();
      ptx::bar_sync(kTurnBarriers + group_, 2 * kGroupThreads);
      ptx::pin_registers(outputs);
      ptx::pin_registers(weights);
      start_scores(scores);
      start_outputs(outputs, weights);
      pass_turn();
      fetch_offset_channels(rows);
      ptx::wgmma_wait_group<1>();
      weigh(scores, step, rows, decays);
      // Without this branch between them, ptxas moves the wait for the product ahead of the exponentials.
      ptx::pin_registers(rows.totals);
      if (step + 1 < end_step) keys_.wait_until_full();
      finish_outputs(outputs);
      round_weights(scores, weights);
      if (__any_sync(kAllLanes, decays[0] != 1 || decays[1] != 1)) {
#pragma unroll
        for (int i = 0; i < kChannels / 2; ++i) outputs[i] *= decays[i % 4 / 2];
      }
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
    std::uint32_t offset_channels[Shared::kStepPages][2][2];  ///< Of those, what meets a step's offsets.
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

  __device__ __forceinline__ void fetch_offset_channels(Rows& rows) const {
    if (arguments_.key_pages.bits == 16) return;
#pragma unroll
    for (int i = 0; i < 2 * Shared::kStepPages; ++i) {
      const TurnedOffsets& offsets = memory_.offsets[keys_.stage()][i / 2];
      const bool used = i % 2 < offsets.steps;
      const int pair = offsets.pairs[i % 2][lane_index() % 4];
#pragma unroll
      for (int row = 0; row < 2; ++row)
        rows.offset_channels[i / 2][i % 2][row] = used ? rows.turned[row][pair] : 0;
    }
  }

  __device__ __forceinline__ void add_offsets(float (&scores)[kKeys / 2], const Rows& rows) const {
#pragma unroll
    for (int i = 0; i < 2 * Shared::kStepPages; ++i) {
      const TurnedOffsets& offsets = memory_.offsets[keys_.stage()][i / 2];
      if (i % 2 >= offsets.steps) continue;
      const auto& [first, second] = rows.offset_channels[i / 2][i % 2];
#pragma unroll
      for (int block = 0; block < kPageTokens / 8; ++block) {
        const uint2 b = offsets.operands[i % 2][8 * block + lane_index() / 4][lane_index() % 4];
        ptx::mma_m16n8k16<T>(scores + i / 2 * kPageTokens / 2 + 4 * block, {first, second, first, second},
                             b.x, b.y);
      }
    }
  }

  /// Turns finished scores into weights. `decays` gets the factors by which the earlier ones have shrunk.
  __device__ __forceinline__ void weigh(float (&scores)[kKeys / 2], int step, Rows& rows,
                                        float (&decays)[2]) {
    ptx::pin_registers(scores);
    if (arguments_.key_pages.bits < 16) {
      add_offsets(scores, rows);
      keys_.release_as_thread();
    } else {
      keys_.release();
    }
    keys_.advance();
    cap_and_mask<kKeys>(scores, arguments_, step * kKeys, rows.visible);

    // Each of a block's four accumulators has a chain of its own, which hides the latency.
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kKeys / 2; ++i) largest[i % 4] = fmaxf(largest[i % 4], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float found = warp_max<4>(fmaxf(largest[2 * row], largest[2 * row + 1])) * arguments_.log2_scale;
      const float maximum = found > rows.maxima[row] + kHeadroom ? found : rows.maxima[row];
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
      const float inverse = ptx::rcp(warp_sum<4>(rows.totals[i]) +
                                     ptx::ex2(__shfl_sync(kAllLanes, sink, row) - rows.maxima[i]));
#pragma unroll
      for (int block = 0; block < kChannels / 8; ++block) {
        memory_.queries.template at<std::uint32_t>(first_row_ + row,
                                                   first_channel() + 8 * block + lane_index() % 4 * 2) =
            pack_pair<T>(outputs[4 * block + 2 * i] * inverse, outputs[4 * block + 2 * i + 1] * inverse);
      }
    }
    __syncwarp();
    constexpr int kRowLanes = kChannels / 8;
    const int channel = first_channel() + lane_index() % kRowLanes * 8;
    const bool aligned = reinterpret_cast<std::uintptr_t>(arguments_.out) % sizeof(uint4) == 0;
#pragma unroll 2
    for (int row = lane_index() / kRowLanes; row < kQueryRows; row += kWarpThreads / kRowLanes) {
      const RowPlace at = own.of_lane(row);
      auto pairs = bit_cast<std::array<std::uint32_t, 4>>(
          memory_.queries.template at<uint4>(first_row_ + row, channel));
      if (first_row_ + row >= tile.rows || channel >= kHeadSize) continue;
      if (arguments_.gates.data != nullptr) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          pairs[i] =
              gated_pair<T>(unpack_pair<T>(pairs[i]), arguments_.gates, at.token, at.head, channel + 2 * i);
      }
      T* out = output_row<T, kHeadSize>(arguments_, at) + channel;
      if (aligned) {
        *reinterpret_cast<uint4*>(out) = bit_cast<uint4>(pairs);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) reinterpret_cast<std::uint32_t*>(out)[i] = pairs[i];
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
  const auto bits_of = [&](int kind) {
    return (kind == 0 ? arguments.prompt.key_pages : arguments.prompt.value_pages).bits;
  };
  if (warp < 2) {
    const bool unpacked = bits_of(warp) < 16;
    memory.rings[warp].init(unpacked ? kGroupThreads : kWarpThreads,
                            unpacked && warp == 0 ? 2 * kGroupThreads : kConsumerWarps);
  }
  __syncthreads();
  ptx::griddepcontrol_wait();
  if (warp >= kConsumerWarps) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    const int kind = warp / 4 % 2;
    branch_on_bits(bits_of(kind),
                   [&]<int kBits>() { produce<T, kHeadSize, kBits>(arguments, memory, kind); });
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
