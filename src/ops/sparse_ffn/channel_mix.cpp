#include "ops/sparse_ffn/channel_mix.h"

#include <algorithm>

#include "core/arena.h"
#include "core/tensor_checks.h"
#include "core/workspace.h"
#include "ops/operands.h"
#include "ops/sparse_ffn/input_rows.h"
#include "weights/matrix.h"

namespace halfbyte::rwkv {
namespace {

using namespace ops;

/// Each row reads its own weights, a tenth or so of all. Beyond this the dense GEMM is about as fast.
constexpr std::int64_t kMaxSparseRows = 4;

void check_call(const ChannelMixCall& call, std::int64_t inputs, std::int64_t outputs, Device device) {
  Operands operands(device);
  operands.output("hidden", call.hidden, {kAnySize, inputs});
  check_extent("hidden", call.hidden);
  check_activation_dtype("hidden", call.hidden, device);
  const Shape shape{call.hidden.shape[0], outputs};
  operands.output("y", call.y, shape);
  if (call.y.dtype != DType::float32) check_dtype("y", call.y, {call.hidden.dtype});
  if (call.residual) {
    operands.input_or_same("residual", call.residual, shape, call.y);
    check_dtype("residual", call.residual, {call.y.dtype});
  }
  check_workspace(call.workspace);
  operands.check_apart();
}

bool on_gpu(const LinearOptions& options) { return options.device.kind == DeviceKind::cuda; }

/// The most rows that a GPU multiplies sparsely. The two kernels round differently, and a named one is dense.
std::int64_t sparse_rows(const LinearOptions& options) {
  return options.batch_invariant || !options.kernel.empty() ? 0 : kMaxSparseRows;
}

bool has_sparse_copy(const LinearOptions& options) { return !on_gpu(options) || sparse_rows(options) > 0; }

/// Empty where the dense GEMM runs.
std::string sparse_kernel(std::int64_t rows, const LinearOptions& options) {
  if (!on_gpu(options)) return concat(name_of(cpu::best_isa()), "_sparse");
  return has_sparse_copy(options) && rows <= kMaxSparseRows ? "sparse" : "";
}

}  // namespace

struct ChannelMix::Weights {
  WeightFormat format;
  LinearOptions options;
  ops::LinearPtr dense;  ///< Only on a GPU.
  PackedRows sparse;

  std::size_t dense_workspace_bytes(std::int64_t rows) const {
    return round_up(rows * sizeof(float), Arena::kAlignmentBytes) + dense->workspace_bytes(rows);
  }

  std::size_t sparse_workspace_bytes(std::int64_t rows) const {
    return HALFBYTE_ON_DEVICE(options.device, sparse_mix_bytes(sparse.view, rows));
  }

  void run_sparse(ChannelMixCall call) const {
    const std::size_t bytes = sparse_workspace_bytes(call.hidden.shape[0]);
    const auto memory = borrow_workspace(call.workspace, bytes, options.device, call.stream);
    call.workspace = {memory.get(), bytes};
    HALFBYTE_ON_DEVICE(options.device, sparse_channel_mix(sparse.view, call));
  }

  void run_dense(const ChannelMixCall& call) const {
    const std::int64_t rows = call.hidden.shape[0];
    const std::size_t bytes = dense_workspace_bytes(rows);
    const auto memory = ops::borrow_workspace(call.workspace, bytes, options.device, call.stream);
    Arena arena(memory.get(), options.device);
    const TensorView row_scales = arena.take(DType::float32, {rows});
    HALFBYTE_CPU_OR_CUDA(
        options.device, void(),
        cuda::square_positive(call.hidden, static_cast<float*>(row_scales.data), call.stream));
    dense->run({.x = call.hidden,
                .y = call.y,
                .epilogue = {.row_scales = row_scales, .residual = call.residual},
                .stream = call.stream,
                .workspace = {arena.take(0), bytes - arena.used_bytes()}});
  }
};

ChannelMix::ChannelMix(const TensorView& weight, DType gpu_dtype, const LinearOptions& options) {
  ops::check_host_floats("weight", weight, {kAnySize, kAnySize});
  if (weight.elements() == 0 || std::max(weight.shape[0], weight.shape[1]) > layouts::kMaxSize) {
    fail("weight: expected sizes of 1 to ", layouts::kMaxSize, ", found shape ", shape_text(weight));
  }
  const DType dtype = on_gpu(options) ? gpu_dtype : weight.dtype;
  Weights weights{dense_format(weight, dtype), options};
  if (on_gpu(options)) weights.dense = ops::pack_dense_linear(weight, {}, dtype, options);
  if (has_sparse_copy(options)) weights.sparse = pack_input_rows(weight, dtype, options.device);
  weights_ = std::make_shared<Weights>(std::move(weights));
}

ChannelMix::ChannelMix(const QuantizedMatrix& weight, const LinearOptions& options) {
  layouts::validate(weight);
  if (weight.float_codes) fail<UnsupportedError>("weight: the channel mix takes no FP8 or FP4 weights");
  if (!weight.input_order.empty() || !weight.offsets.empty() || weight.int8_inputs) {
    fail<UnsupportedError>("weight: the channel mix takes no input order, float offsets or W8A8 layer");
  }
  Weights weights{layouts::format_of(weight), options};
  if (on_gpu(options)) weights.dense = ops::pack_linear(weight, {}, options);
  if (has_sparse_copy(options)) weights.sparse = pack_input_rows(weight, options.device);
  weights_ = std::make_shared<Weights>(std::move(weights));
}

void ChannelMix::operator()(const ChannelMixCall& call) const {
  check_call(call, in_features(), out_features(), weights_->options.device);
  const std::int64_t rows = call.hidden.shape[0];
  if (weights_->dense && weights_->format.dense())
    check_dtype("hidden", call.hidden, {weights_->format.dense_dtype()});
  if (rows == 0) return;
  !weights_->dense || rows <= sparse_rows(weights_->options) ? weights_->run_sparse(call)
                                                             : weights_->run_dense(call);
}

std::size_t ChannelMix::workspace_bytes(std::int64_t rows) const {
  checked_rows(rows);
  if (!weights_->dense) return 0;
  const std::int64_t few = std::min(rows, sparse_rows(weights_->options));
  return std::max(weights_->dense_workspace_bytes(rows), few > 0 ? weights_->sparse_workspace_bytes(few) : 0);
}

std::string ChannelMix::kernel(std::int64_t rows) const {
  const std::string sparse = sparse_kernel(rows, weights_->options);
  return sparse.empty() ? weights_->dense->kernel(rows) : sparse;
}

std::size_t ChannelMix::bytes() const {
  return weights_->sparse.bytes + (weights_->dense ? weights_->dense->bytes() : 0);
}
std::int64_t ChannelMix::in_features() const { return weights_->format.in_features; }
std::int64_t ChannelMix::out_features() const { return weights_->format.out_features; }

}  // namespace halfbyte::rwkv

namespace halfbyte::ops {

LinearPlan plan_channel_mix(const WeightFormat& format, std::int64_t rows, const LinearOptions& options) {
  LinearPlan plan = plan_linear(format, rows, options);
  if (!rwkv::on_gpu(options)) plan.bytes = 0;
  if (rwkv::has_sparse_copy(options)) plan.bytes += rwkv::input_rows_bytes(format);
  if (std::string sparse = rwkv::sparse_kernel(rows, options); !sparse.empty())
    plan.kernel = std::move(sparse);
  return plan;
}

}  // namespace halfbyte::ops
