// Stores one new key or value in its page, as ops/attention/kv_page.h defines it. A whole warp does each.
// It can also bring a `copy` of that page in shared memory up to date.
#pragma once

#include "ops/attention/cuda/arguments.h"
#include "ops/attention/cuda/head_fragment.cuh"
#include "ops/attention/cuda/shared_page.h"

namespace halfbyte::cuda {

/// Where a new token of one key head comes from and goes to.
struct NewToken {
  int row;  ///< Among the call's tokens.
  int sequence;
  int kv_head;
  int position;
  int first_new_position;  ///< Of its sequence, in this call.
};

template <class T, int kHeadSize>
class PageWriter {
 public:
  using Fragment = HeadFragment<kHeadSize>;

  __device__ PageWriter(const AttentionArguments& arguments, const Rotary<kHeadSize>& rotary, NewToken token)
      : arguments_(arguments),
        rotary_(rotary),
        token_(token),
        page_(arguments.pages_of(token.sequence)[token.position / kPageTokens]),
        slot_(token.position % kPageTokens) {}

  __device__ void write_value(Fragment value, std::byte* copy = nullptr) const {
    value.normalize(arguments_.values, arguments_.norm_epsilon);
    write_row(value, arguments_.value_pages, copy);
  }

  __device__ void write_key(Fragment key, std::byte* copy = nullptr) const {
    key.normalize(arguments_.keys, arguments_.norm_epsilon);
    const PageLayout layout{kHeadSize, arguments_.key_pages.bits, true};
    if (layout.quantized()) {
      auto* entries = reinterpret_cast<KeyOffset*>(arguments_.key_pages.at(page_, token_.kv_head) +
                                                   layout.offsets_byte());
      auto* copied = copy != nullptr ? reinterpret_cast<KeyOffset*>(copy + layout.offsets_byte()) : entries;
      // If the page starts in this call, another block may be writing its entries, so they are derived again.
      const bool page_is_new = token_.position - slot_ >= token_.first_new_position;
      const Fragment offsets = page_is_new ? choose_offsets(normalized_key(token_.row - slot_),
                                                            slot_ == 0 ? entries : nullptr, copied)
                                           : read_offsets(copied);
#pragma unroll
      for (int i = 0; i < Fragment::kPairs; ++i) {
        key.pairs[i] = make_float2(key.pairs[i].x - offsets.pairs[i].x, key.pairs[i].y - offsets.pairs[i].y);
      }
    }
    key.turn(rotary_.key_turns(token_.position));
    if (layout.quantized()) key.spread();
    write_row(key, arguments_.key_pages, copy);
  }

 private:
  __device__ Fragment normalized_key(int row) const {
    Fragment key = Fragment::template load<T>(arguments_.keys, row, token_.kv_head);
    key.normalize(arguments_.keys, arguments_.norm_epsilon);
    return key;
  }

  static __device__ Fragment read_offsets(const KeyOffset* entries) {
    Fragment offsets;
#pragma unroll
    for (int rank = kKeyOffsets - 1; rank >= 0; --rank) {  // Unused entries come last, and name pair 0.
      const auto entry = bit_cast<KeyOffset>(reinterpret_cast<const uint4*>(entries)[rank]);
#pragma unroll
      for (int i = 0; i < Fragment::kPairs; ++i) {
        if (entry.pair == Fragment::pair_index(i)) offsets.pairs[i] = make_float2(entry.low, entry.high);
      }
    }
    return offsets;
  }

  /// The outlying pairs of a page's first key, and zeros for the others. Also lists them in `entries`, if
  /// given, and then in `copied`.
  __device__ Fragment choose_offsets(const Fragment& first, KeyOffset* entries, KeyOffset* copied) const {
    float sizes[Fragment::kPairs];
    int ranks[Fragment::kPairs] = {};  // How many pairs come before this one, from the largest down.
#pragma unroll
    for (int i = 0; i < Fragment::kPairs; ++i) {
      const float size =
          fmaf(first.pairs[i].x, first.pairs[i].x, __fmul_rn(first.pairs[i].y, first.pairs[i].y));
      sizes[i] = Fragment::exists(i) && !isnan(size) ? size : -1;
    }
#pragma unroll 4
    for (int lane = 0; lane < kWarpThreads; ++lane) {
#pragma unroll
      for (int j = 0; j < Fragment::kPairs; ++j) {
        const float other = __shfl_sync(kAllLanes, sizes[j], lane);
#pragma unroll
        for (int i = 0; i < Fragment::kPairs; ++i) {
          ranks[i] += other > sizes[i] ||
                      (other == sizes[i] && Fragment::pair_index(j, lane) < Fragment::pair_index(i));
        }
      }
    }
    float median = 0;
#pragma unroll
    for (int i = 0; i < Fragment::kPairs; ++i) {
      if (ranks[i] == Fragment::kHalf - 1 - Fragment::kHalf / 2) median = sizes[i];
    }
    const float threshold = kOutlierRatio * warp_max(median);

    Fragment offsets;
#pragma unroll
    for (int i = 0; i < Fragment::kPairs; ++i) {
      if (ranks[i] >= kKeyOffsets) continue;
      KeyOffset entry{};
      if (sizes[i] > threshold)
        entry = {Fragment::pair_index(i), rotary_.frequency(i), first.pairs[i].x, first.pairs[i].y};
      offsets.pairs[i] = make_float2(entry.low, entry.high);
      if (entries == nullptr) continue;
      reinterpret_cast<uint4*>(entries)[ranks[i]] = bit_cast<uint4>(entry);
      if (copied != entries) reinterpret_cast<uint4*>(copied)[ranks[i]] = bit_cast<uint4>(entry);
    }
    return offsets;
  }

  __device__ void write_row(const Fragment& head, const PagedHeads& pages, std::byte* copy) const {
    const PageLayout layout{kHeadSize, pages.bits};
    std::byte* page = pages.at(page_, token_.kv_head);
    const auto store = [&]<class Word>(int byte, Word word) {
      *reinterpret_cast<Word*>(page + slot_ * layout.row_bytes() + byte) = word;
      if (copy != nullptr) *reinterpret_cast<Word*>(copy + swizzled_byte(layout, slot_, byte)) = word;
    };
    if (!layout.quantized()) {
      return head.for_each_two(
          [&](int channel, float first, float second) { store(2 * channel, pack_pair<T>(first, second)); });
    }

    float largest = 0;
    float minus_smallest = 0;
    bool finite = true;
#pragma unroll
    for (const float2 pair : head.pairs) {
      largest = fmaxf(largest, fmaxf(pair.x, pair.y));
      minus_smallest = fmaxf(minus_smallest, fmaxf(-pair.x, -pair.y));
      finite = finite && isfinite(pair.x) && isfinite(pair.y);
    }
    largest = warp_max(largest);
    minus_smallest = warp_max(minus_smallest);
    const int middle = 1 << (layout.bits - 1);
    const float minus_extreme = largest >= minus_smallest ? 0.0F - largest : minus_smallest;
    const float scale =
        __all_sync(kAllLanes, finite) ? minus_extreme * (layout.bits == 4 ? 0x1p-3F : 0x1p-7F) : NAN;
    if (lane_index() == 0) {
      reinterpret_cast<float*>(page + layout.scales_byte())[slot_] = scale;
      if (copy != nullptr) reinterpret_cast<float*>(copy + layout.scales_byte())[slot_] = scale;
    }

    const auto code = [&](float value) {
      return fabsf(scale) > 0 ? max(min(__float2int_rn(value / scale), middle - 1), -middle) + middle
                              : middle;
    };
    head.for_each_two([&](int channel, float first, float second) {
      const int both = code(first) | code(second) << layout.bits;
      layout.bits == 4 ? store(channel / 2, static_cast<std::uint8_t>(both))
                       : store(channel, static_cast<std::uint16_t>(both));
    });
  }

  const AttentionArguments& arguments_;
  const Rotary<kHeadSize>& rotary_;
  NewToken token_;
  int page_;
  int slot_;
};

}  // namespace halfbyte::cuda
