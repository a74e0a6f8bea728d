#include "ops/gemm/cuda/w4a4_w8a8/launch.h"

#include <bit>

#include "core/workspace.h"
#include "ops/act_quant/cuda/launch.h"

namespace halfbyte::ops {
namespace {

using namespace cuda::act_quant;

/// A matrix whose rows start on multiples of 16 bytes.
TensorView take_rows(Arena& arena, DType dtype, std::int64_t rows, std::int64_t width) {
  return arena.take(dtype, {rows, round_up(width, 16 / size_of(dtype))}).slice(1, 0, width);
}

Operand operand_of(const TensorView& matrix) {
  const int bytes = size_of(matrix.dtype);
  return {matrix.data, matrix.strides[0] * bytes, static_cast<int>(matrix.shape[0]),
          static_cast<int>(matrix.shape[1] * bytes)};
}

Tiling tiling_of(const LinearFormat& format, std::int64_t rows, const Epilogue& epilogue) {
  const auto tokens = static_cast<int>(rows);
  const auto channels = static_cast<int>(format.out_features);
  const auto* attention = std::get_if<LinearAttention>(&epilogue.stage);
  const int items =
      epilogue.residual_gate ? std::max(static_cast<int>(epilogue.residual_gate.shape[0]), 1) : 1;
  if (attention == nullptr) return {tokens, std::max(tokens / items, 1), channels, 0};
  return {tokens, static_cast<int>(std::max<std::int64_t>(attention->tokens, 1)), channels, channels / 3};
}

/// The workspace. It does not depend on the kernel, nor on whether the call has x or codes.
struct Scratch {
  TensorView normed;
  TensorView codes;
  TensorView scales;
  TensorView wide;
  TensorView weights;
  SplitProjection input;
  TensorView low_rank;

  TensorView hidden;  ///< What a pass of its own quantizes for the next layer.
  SplitProjection next;
  TensorView attention_parts;

  Scratch(const CudaSvdqWeights& layer, std::int64_t rows, const GemmCall& call, DType dtype, Arena& arena) {
    const Epilogue& epilogue = call.epilogue;
    const LinearFormat& format = layer.format;
    const WeightLayout layout = WeightLayout::of(format);
    const bool hopper = gpu_info(layer.device).hopper_kernels;
    if (call.adaptive_norm.scale) normed = take_rows(arena, dtype, rows, format.in_features);
    if (format.takes_codes()) {
      codes = take_rows(arena, DType::uint8, rows, code_bytes_of(format.input_type(), format.in_features));
      scales = arena.take(DType::float32, {rows, groups_of(format.input_type(), format.in_features)});
    }
    if (takes_wide_operands(format, hopper ? SvdqKernel::wgmma : SvdqKernel::mma)) {
      wide = take_rows(arena, dtype, rows, format.in_features);
      weights = arena.take(dtype, {layout.rows, layout.columns});
    } else if (format.compute == Activations::fp8) {
      weights = arena.take(DType::uint8, {layout.rows, layout.columns});
    }
    input = {layer.quantizer.down, rows, arena};
    low_rank = arena.take(dtype, {rows, padded_rank(format.rank)});

    if (const auto* stage = std::get_if<Requantization>(&epilogue.stage)) {
      const Tiling tiling = tiling_of(format, rows, epilogue);
      next = {stage->quantizer.down, rows, tiling.projection_split(tiling.channels - 1) + 1, arena};
      if (bits_of(stage->quantizer.type) == 8) hidden = take_rows(arena, dtype, rows, format.out_features);
    }
    if (const Tiling tiling = tiling_of(format, rows, epilogue); tiling.seam > 0) {
      attention_parts =
          arena.take(DType::float32,
                     {tiling.token_tiles(), tiling.seam / LinearAttention::kHeadSize, AttentionPass::kSums});
    }
  }
};

DType dtype_of(const GemmCall& call, const LinearFormat& format) {
  if (call.x) return call.x.dtype;
  return call.y && call.y.dtype != DType::float32 ? call.y.dtype : format.dtype;
}

class Launcher {
 public:
  Launcher(const CudaSvdqWeights& layer, const GemmCall& call, SvdqKernel kernel, Arena arena)
      : layer_(layer),
        format_(layer.format),
        call_(call),
        kernel_(kernel),
        queue_{layer.device, call.stream},
        rows_(static_cast<int>(call.rows())),
        dtype_(dtype_of(call, format_)),
        scratch_(layer, rows_, call, dtype_, arena),
        gemm_{.tiling = tiling_of(format_, rows_, call.epilogue),
              .layout = WeightLayout::of(format_),
              .affine = layer.affine,
              .zero_terms = layer.zero_terms} {
    // Before any launch, since it may refuse the call.
    describe_finish();
  }

  void launch() {
    prepare_ranks();
    const RankSum left = prepare_activations();
    gemm_.weights = {layer_.codes, gemm_.layout.row_bytes(), gemm_.layout.rows, gemm_.layout.row_bytes()};
    gemm_.weight_scales = layer_.scales;
    if (expands()) expand_weights(left);
    multiply();
    complete_epilogue();
  }

 private:
  bool expands() const {
    return takes_wide_operands(format_, kernel_) || format_.compute == Activations::fp8;
  }

  /// Leaves out the ranks from the last one whose scale is not 0.
  void prepare_ranks() {
    RankSum& sum = scratch_.input.sum;
    for (int i = 0; i * LowRank::kRanksPerScale < format_.rank; ++i) {
      sum.scales.at(i) = call_.rank_scales.empty() ? 1 : call_.rank_scales[i];
      gemm_.live_ranks |= std::uint64_t{sum.scales.at(i) != 0} << i;
    }
    const auto live = static_cast<int>(std::bit_width(gemm_.live_ranks)) * LowRank::kRanksPerScale;
    scratch_.input.projection.rank = sum.rank = std::min(sum.rank, live);
    sum.pitch = scratch_.input.projection.pitch();
    if (!call_.x) {
      sum.parts = static_cast<const float*>(call_.codes.low_rank.data);
      sum.splits = 1;
      sum.pitch = static_cast<int>(format_.rank);
    }
    sum.operand = scratch_.low_rank.data;
    gemm_.low_rank = {sum.operand, std::int64_t{2} * live, rows_, 2 * live};
    gemm_.up = {layer_.up, std::int64_t{2} * padded_rank(format_.rank), gemm_.layout.rows, 2 * live};
  }

  /// Returns the sum of the down projection if it is left to the expansion, whose many short blocks hide it
  /// best.
  RankSum prepare_activations() {
    const bool wide = takes_wide_operands(format_, kernel_);
    const Codes own{format_.input_type(), static_cast<std::uint8_t*>(scratch_.codes.data),
                    scratch_.codes.strides[0], static_cast<float*>(scratch_.scales.data),
                    static_cast<int>(format_.in_features)};
    const Codes codes = call_.x ? own : device_codes(call_.codes, format_.in_features);
    RankSum left = scratch_.input.sum;
    if (call_.x) {
      const RowPass pass{
          .x = Matrix::of(call_.x),
          .rows = rows_,
          .quantizer = device_quantizer(layer_.quantizer, format_.takes_codes() ? own : Codes{}),
          .norm_weight = Matrix::of(call_.norm_weight),
          .norm_epsilon = call_.norm_epsilon,
          .wide = wide ? Matrix::of(scratch_.wide) : Matrix{}};
      left = launch_quantizer(queue_, pass, scratch_.input, expands(), dtype_,
                              LayerInput{norm(), Matrix::of(scratch_.normed)});
    }

    const bool aligned = reinterpret_cast<std::uintptr_t>(codes.data) % 16 == 0 && codes.stride % 16 == 0;
    gemm_.activations = operand_of(wide ? scratch_.wide : scratch_.codes);
    CodePass pass{codes, rows_, expands() ? RankSum{} : left};
    if (!call_.x && (wide || !aligned)) {
      pass.out = static_cast<std::uint8_t*>(wide ? scratch_.wide.data : scratch_.codes.data);
      pass.out_stride = gemm_.activations.stride;
    } else if (!wide) {
      gemm_.activations.data = codes.data;
    }
    if (pass.out != nullptr || pass.rank_sum.rank > 0) run(queue_, pass, dtype_);
    gemm_.activation_scales = codes.scales;
    gemm_.kind = wide ? OperandKind::wide : operand_kind(codes.type);
    return left;
  }

  Norm norm() const {
    const auto& [scale, shift, epsilon] = call_.adaptive_norm;
    if (!scale) return {};
    return {Matrix::of(scale), Matrix::of(shift), static_cast<int>(rows_ / scale.shape[0]), epsilon};
  }

  static OperandKind operand_kind(CodeType type) {
    if (type == CodeType::e4m3) return OperandKind::e4m3;
    if (type == CodeType::int8) return OperandKind::int8;
    return type == CodeType::uint4 ? OperandKind::uint4 : OperandKind::int4;
  }

  void expand_weights(const RankSum& sum) {
    run(queue_,
        Expansion{gemm_.layout, layer_.codes, layer_.scales, layer_.factors, gemm_.kind == OperandKind::e4m3,
                  scratch_.weights.data, rows_, sum},
        dtype_);
    gemm_.weights = operand_of(scratch_.weights);
  }

  void describe_finish() {
    Finish& finish = gemm_.finish;
    const cuda::Combine combine = cuda::combine_of(call_.epilogue);
    finish = {combine == cuda::Combine::swiglu ? Nonlinearity::none : call_.epilogue.nonlinearity,
              combine,
              call_.epilogue.gating,
              Matrix::of(epilogue_operand(call_.epilogue)),
              Matrix::of(call_.epilogue.residual_gate),
              {Matrix::of(call_.y), Matrix::of(scratch_.hidden)}};
    if (const auto* stage = std::get_if<Requantization>(&call_.epilogue.stage)) {
      finish.stage = Finish::Stage::requantize;
      next_ = device_quantizer(stage->quantizer, device_codes(stage->out, format_.out_features));
      if (!scratch_.hidden) finish.quantizer = next_;
      finish.projection = scratch_.next.projection;
      scratch_.next.sum.sums = static_cast<float*>(stage->out.low_rank.data);
    } else if (const auto* heads = std::get_if<RotatedHeads>(&call_.epilogue.stage)) {
      finish.stage = Finish::Stage::rotate_heads;
      finish.head_weights = {Matrix::of(heads->query_norm_weight), Matrix::of(heads->key_norm_weight)};
      finish.rotary_rows = static_cast<int>(heads->rotary.shape[0]);
      finish.rotary =
          Matrix::of({heads->rotary.data, DType::float32, {finish.rotary_rows, RotatedHeads::kHeadSize}});
      finish.epsilon = heads->epsilon;
      finish.pool = static_cast<float*>(heads->pool.data);
    } else if (scratch_.attention_parts) {
      finish.stage = Finish::Stage::linear_attention;
      finish.attention_parts = static_cast<float*>(scratch_.attention_parts.data);
    }
  }

  void multiply() const {
    if (kernel_ == SvdqKernel::gemv) {
      return launch_gemv(queue_, gemm_, cuda::make_output(call_, format_.out_features, layer_.affine),
                         dtype_);
    }
#ifdef HALFBYTE_HOPPER
    if (kernel_ != SvdqKernel::mma) {
      return launch_wgmma(queue_, gemm_, dtype_, kernel_ == SvdqKernel::wgmma_paired);
    }
#endif
    launch_mma(queue_, gemm_, dtype_);
  }

  void complete_epilogue() const {
    if (scratch_.hidden) {
      run(queue_, RowPass{Matrix::of(scratch_.hidden), rows_, next_, scratch_.next.sum}, dtype_);
    } else if (scratch_.next.sum.rank > 0) {
      run(queue_, CodePass{.rows = rows_, .rank_sum = scratch_.next.sum}, dtype_);
    }
    if (const auto* attention = std::get_if<LinearAttention>(&call_.epilogue.stage)) {
      run(queue_,
          AttentionPass{Matrix::of(call_.y), gemm_.tiling, gemm_.finish.attention_parts, attention->epsilon,
                        static_cast<float*>(attention->sums.data)},
          dtype_);
    }
  }

  const CudaSvdqWeights& layer_;
  const LinearFormat& format_;
  const GemmCall& call_;
  SvdqKernel kernel_;
  cuda::Queue queue_;
  int rows_;
  DType dtype_;
  Scratch scratch_;
  Gemm gemm_;
  Quantizer next_;
};

}  // namespace

std::size_t call_workspace_bytes(const CudaSvdqWeights& layer, std::int64_t rows, const GemmCall& like) {
  Arena counter;
  const Scratch scratch(layer, launchable_rows(rows), like, layer.format.dtype, counter);
  return counter.used_bytes();
}

void launch_call(const CudaSvdqWeights& layer, const GemmCall& call, SvdqKernel kernel) {
  const auto memory = borrow_workspace(call.workspace, call_workspace_bytes(layer, call.rows(), call),
                                       layer.device, call.stream);
  Launcher(layer, call, kernel, {memory.get(), layer.device}).launch();
}

}  // namespace halfbyte::ops
