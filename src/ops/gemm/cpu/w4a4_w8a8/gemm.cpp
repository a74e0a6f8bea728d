// Takes the rows of a call slab by slab through three parallel steps: loading by rows, the GEMM by panels,
// and the epilogue by rows. A slab's sums wait in the cache, in float32, between the last two.
#include <algorithm>
#include <optional>
#include <vector>
#include "ops/act_quant/act_quant.h"
#include "ops/gemm/cpu/w4a4_w8a8/slab.h"

// What follows is compiled for one instruction set.
#include "ops/gemm/cpu/w4a4_w8a8/epilogue.h"
#include "ops/gemm/cpu/w4a4_w8a8/multiply.h"

namespace halfbyte::cpu {
namespace {

/// Room for a batch's codes, which lasts until the thread asks again.
ActivationCodes scratch_codes(CodeType type, std::int64_t rows, const LinearFormat& format) {
  const std::int64_t bytes = code_bytes_of(type, format.in_features);
  const std::int64_t groups = groups_of(type, format.in_features);
  thread_local Scratch memory;
  auto* floats = memory.get<float>(rows * (groups + format.rank + ceil_div(bytes, 4)));
  return {type,
          {floats + rows * (groups + format.rank), DType::uint8, {rows, bytes}},
          {floats, DType::float32, {rows, groups}},
          format.rank > 0 ? TensorView(floats + rows * groups, DType::float32, {rows, format.rank})
                          : TensorView()};
}

void load_slab(const SvdqPanels& weights, const GemmCall& call, const Slab& slab) {
  const LinearFormat& format = weights.format;
  const ActivationQuantizer quantizer = weights.quantizer();
  for_each_batch(slab.rows, format.in_features, format.rank,
                 [&](int first, std::int64_t count, float* scratch) {
                   const std::int64_t row = slab.first_row + first;
                   if (!call.x) return load_codes(format, call, rows_of(call.codes, row, count), slab, first);
                   const RowBatch batch{quantizer,
                                        call.x.slice(0, row, count),
                                        scratch_codes(quantizer.type, count, format),
                                        call.norm_weight,
                                        call.norm_epsilon,
                                        call.adaptive_norm,
                                        row,
                                        call.rows()};
                   if (!format.takes_codes()) return load_rows(format, call, batch, slab, first, scratch);
                   quantize_batch(batch, scratch);
                   load_codes(format, call, batch.out, slab, first);
                 });
}

/// Adds the slab's finished rows to their means, in the order of the rows.
void pool_slab(const TensorView& pool, const Slab& slab, std::int64_t rows) {
  constexpr std::int64_t kPoolRows = RotatedHeads::kPoolRows;
  constexpr int kSize = RotatedHeads::kHeadSize;
  parallel_for(pool.shape[1] / kSize, slab.rows * kSize, [&](std::int64_t begin, std::int64_t end) {
    for (int r = 0; r < slab.rows; ++r) {
      const std::int64_t row = slab.first_row + r;
      const float share = 1 / static_cast<float>(std::min(kPoolRows, rows - row / kPoolRows * kPoolRows));
      float* means = static_cast<float*>(pool.data) + row / kPoolRows * pool.shape[1];
      if (row % kPoolRows == 0) std::fill(means + begin * kSize, means + end * kSize, 0.0F);
      for (std::int64_t n = begin * kSize; n < end * kSize; ++n)
        means[n] += share * slab.z[r * slab.z_stride + n];
    }
  });
}

/// Linear attention, which keeps a batch item's queries until its last token has come.
class Attention {
 public:
  Attention(const LinearAttention& stage, const TensorView& y)
      : stage_(stage),
        y_(y),
        heads_(y.shape[1] / kSize),
        queries_(stage.tokens * y.shape[1]),
        sums_(heads_ * kSums) {}

  void add(const Slab& slab) {
    parallel_for(heads_, 400 * slab.rows, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t head = begin; head < end; ++head) {
        for (int r = 0; r < slab.rows; ++r) add_row(slab.z + r * slab.z_stride, slab.first_row + r, head);
      }
    });
  }

 private:
  static constexpr int kSize = LinearAttention::kHeadSize;
  static constexpr int kSums = (kSize + 1) * kSize;

  void add_row(const float* z, std::int64_t row, std::int64_t head) {
    const std::int64_t token = row % stage_.tokens;
    float* queries = &queries_[head * stage_.tokens * kSize];
    float* sums = &sums_[head * kSums];
    std::copy_n(z + head * kSize, kSize, queries + token * kSize);
    add_token(z + (heads_ + 2 * head) * kSize, sums);
    if (token + 1 < stage_.tokens) return;

    for (std::int64_t t = 0; t <= token; ++t) {
      attend(queries + t * kSize, sums, stage_.epsilon, y_, (row - token + t) * y_.strides[0] + head * kSize);
    }
    if (stage_.sums) {
      std::copy_n(sums, kSums,
                  static_cast<float*>(stage_.sums.data) + (row / stage_.tokens * heads_ + head) * kSums);
    }
    std::fill_n(sums, kSums, 0.0F);
  }

  const LinearAttention& stage_;
  const TensorView& y_;
  std::int64_t heads_;
  std::vector<float> queries_;  ///< [heads, tokens, 32]
  std::vector<float> sums_;
};

}  // namespace

void HALFBYTE_ISA::svdq_gemm(const SvdqPanels& weights, const GemmCall& call) {
  const LinearFormat& format = weights.format;
  const ChunkLayout layout(format);
  const std::int64_t most_rows = std::min<std::int64_t>(call.rows(), kSlabRows);
  // The odd cache line keeps a panel's rows of z out of each other's cache sets.
  const std::int64_t z_stride = weights.residual->packed.layout.panels * kPanelChannels + 16;
  thread_local Scratch chunk_memory;
  thread_local Scratch z_memory;
  float row_scales[kSlabRows];
  Slab slab{chunk_memory.get<RowChunk>(layout.chunks * most_rows), row_scales,
            z_memory.get<float>(most_rows * z_stride), z_stride};

  const auto* requantization = std::get_if<Requantization>(&call.epilogue.stage);
  const auto* rotation = std::get_if<RotatedHeads>(&call.epilogue.stage);
  std::optional<Attention> attention;
  if (const auto* stage = std::get_if<LinearAttention>(&call.epilogue.stage))
    attention.emplace(*stage, call.y);

  for (; slab.first_row < call.rows(); slab.first_row += kSlabRows) {
    slab.rows = static_cast<int>(std::min(most_rows, call.rows() - slab.first_row));
    load_slab(weights, call, slab);
    parallel_for(weights.residual->packed.layout.panels, layout.chunks * 300 * (slab.rows + 4),
                 [&](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t panel = begin; panel < end; ++panel)
                     multiply(weights, call, slab, panel);
                 });
    parallel_for(slab.rows, format.out_features, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t r = begin; r < end; ++r)
        finish(call, slab.first_row + r, slab.z + r * z_stride, format.out_features);
    });

    if (requantization != nullptr) {
      const TensorView z =
          TensorView(slab.z, DType::float32, {slab.rows, z_stride}).slice(1, 0, format.out_features);
      quantize_rows(z, requantization->quantizer, rows_of(requantization->out, slab.first_row, slab.rows), {},
                    {});
    }
    if (rotation != nullptr && rotation->pool) pool_slab(rotation->pool, slab, call.rows());
    if (attention) attention->add(slab);
  }
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
