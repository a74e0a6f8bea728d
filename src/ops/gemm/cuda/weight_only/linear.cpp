// A weight-only layer on a GPU: holds the packed weights, and turns a call into launches.
#include <algorithm>
#include <array>

#include "core/workspace.h"
#include "device/cuda/occupancy.h"
#include "ops/gemm/backends.h"
#include "ops/gemm/cuda/weight_only/choice.h"
#include "ops/gemm/cuda/weight_only/kernels.h"
#include "ops/gemm/cuda/weight_only/upload.h"

namespace halfbyte::cuda {
namespace {

static_assert(hopper_shared_bytes(2) <= kMostSpreadBytes, "a wgmma block of half a multiprocessor spreads");

/// Longer calls run in pieces, which bounds the workspace and the grids. Grouped calls cannot be cut on the
/// host.
constexpr std::int64_t kMaxTokensPerLaunch = 16384;
constexpr std::int64_t kMaxGroupedTokens = std::int64_t{1} << 20;

std::int64_t launch_tokens(const LinearFormat& format, std::int64_t rows) {
  if (!format.grouped()) return std::min(rows, kMaxTokensPerLaunch);
  if (rows > kMaxGroupedTokens)
    fail("x: expected at most ", kMaxGroupedTokens, " rows in a grouped GEMM on a GPU, found ", rows);
  return rows;
}

/// Whether FP8 kernels are among the layer's. Which calls they take depends on their rows.
bool may_round_input(const LinearFormat& format, const LinearOptions& options) {
  const bool prescribed = format.fp8_inputs && format.element == Element::e4m3 &&
                          options.activations == Activations::automatic && !options.batch_invariant;
  return (prescribed || options.activations == Activations::fp8) && ops::has_fp8_kernel(format) &&
         gpu_info(options.device).hopper_kernels;
}

std::vector<ops::Candidate> candidates_for(const LinearFormat& format, std::int64_t rows,
                                           const LinearOptions& options) {
  const WeightStorage storage(format);
  const auto tokens = static_cast<int>(std::max<std::int64_t>(launch_tokens(format, rows), 1));
  const int matrices =
      std::max(format.matrices, format.grouped() ? 2 : 1);  // Several get the grouped kernels.
  return ops::weight_only_kernels({storage.layout, tokens, storage.format.ordered_columns > 0,
                                   options.batch_invariant, matrices, may_round_input(format, options)},
                                  gpu_info(options.device));
}

void launch_gemm(const Queue& queue, const Gemm& gemm, const KernelConfig& config) {
#ifdef HALFBYTE_HOPPER
  if (config.family == Family::gemv) return launch_gemv(queue, {&gemm, 1}, config);
  if (config.family == Family::wgmma)
    return with_bits(gemm.layout.bits, [&]<int kBits>() { launch_wgmma<kBits>(queue, gemm, config); });
#endif
  launch_mma(queue, gemm, config);
}

class WeightOnlyLinear final : public ops::Linear {
 public:
  WeightOnlyLinear(std::shared_ptr<void> memory, const LinearFormat& format, const LinearOptions& options)
      : Linear(format, options),
        runtime_(Runtime::of(options.device)),
        storage_(format),
        memory_(std::move(memory)),
        exact_(format.matrices) {}

  void upload(int index, const ops::HostMatrix& matrix, const layouts::CodeReader& codes) {
    TileStager stager(storage_, matrix, codes);
    upload_tiles(options().device, stager, part(index * storage_.layout.bytes()));
    for_each_table(index, stager.tables(), [&](std::byte* device, const void* host, std::size_t bytes) {
      runtime_.copy_now(device, host, bytes);
    });
    exact_[index] = stager.exact_parameters();
  }

  std::size_t workspace_bytes(std::int64_t rows, const GemmCall& like) const override {
    const bool prepares = like.norm_weight || reordered() || format().in_features % 8 != 0;
    return std::max(prepares ? prepared_bytes(rows) : 0,
                    may_round_input(format(), options()) ? rounded_bytes(rows) : 0);
  }

  std::size_t bytes() const override { return storage_.bytes; }

  Gemm gemm_of(const GemmCall& call) const {
    const auto tokens = static_cast<int>(call.x.shape[0]);
    const bool aligned =
        reinterpret_cast<std::uintptr_t>(call.x.data) % 16 == 0 &&
        (tokens == 1 || (call.x.strides[0] % 8 == 0 && call.x.strides[0] >= call.x.shape[1]));
    const auto* order = reinterpret_cast<const std::uint16_t*>(part(storage_.order_offset));
    return {
        {call.x.data, call.x.strides[0], tokens, static_cast<int>(format().in_features), aligned,
         InputOrder::at(order, storage_.format), static_cast<const float*>(call.norm_weight.data),
         call.norm_epsilon},
        part(0),
        storage_.layout,
        make_output(call, format().out_features,
                    reinterpret_cast<ChannelAffine*>(part(storage_.affine_offset))),
        call.x.dtype,
        {static_cast<const std::int32_t*>(call.row_starts.data), format().matrices, call.settled_row_starts}};
  }

  std::shared_ptr<Linear> blank_stack(int matrices) const override {
    const LinearFormat stacked = stacked_format(matrices);
    return std::make_shared<WeightOnlyLinear>(ops::allocate_weights(WeightStorage(stacked).bytes, options()),
                                              stacked, options());
  }

  void copy_matrix(int index, const Linear& layer, int source) override {
    const auto& from = dynamic_cast<const WeightOnlyLinear&>(layer);
    const auto copy = [&](std::size_t offset, std::size_t from_offset, std::size_t bytes) {
      runtime_.copy_now(part(offset + index * bytes), from.part(from_offset + source * bytes), bytes);
    };
    copy(0, 0, storage_.layout.bytes());
    copy(storage_.affine_offset, from.storage_.affine_offset, storage_.affine_bytes());
    if (reordered()) {
      runtime_.copy_now(part(storage_.order_offset), from.part(from.storage_.order_offset),
                        storage_.bytes - storage_.order_offset);
    }
    exact_[index] = from.exact_[source];
  }

 private:
  bool reordered() const { return storage_.format.ordered_columns > 0; }
  std::byte* part(std::size_t offset) const { return static_cast<std::byte*>(memory_.get()) + offset; }

  template <class Image, class Function>
  void for_each_table(int matrix, Image& image, Function function) const {
    function(part(storage_.affine_offset + matrix * storage_.affine_bytes()), image.affine.data(),
             storage_.affine_bytes());
    if (reordered())
      function(part(storage_.order_offset), image.order.data(), storage_.bytes - storage_.order_offset);
  }

  int prepared_columns() const { return static_cast<int>(round_up(storage_.format.columns(), 8)); }
  std::size_t prepared_bytes(std::int64_t rows) const {
    return launch_tokens(format(), rows) * prepared_columns() * 2;
  }

  Fp8Rows fp8_rows(std::int64_t rows) const {
    return {static_cast<int>(launch_tokens(format(), rows)),
            static_cast<int>(round_up(storage_.format.columns(), 16))};
  }

  std::size_t rounded_bytes(std::int64_t rows) const {
    const Fp8Rows whole = fp8_rows(rows);
    return storage_.layout.bits == 4 ? whole.bytes() : Fp8Input{whole.tokens, whole.columns}.bytes();
  }

  std::vector<ops::Candidate> candidates(const ops::CallShape& shape) const override {
    return candidates_for(format(), shape.rows, options());
  }

  void run_checked(const GemmCall& call, int kernel) const override {
    const std::int64_t rows = call.x.shape[0];
    const std::int64_t most = launch_tokens(format(), rows);
    if (rows == most) return run_piece(call, ops::weight_only_kernel(kernel));
    for (std::int64_t first = 0; first < rows; first += most) {
      run_piece(call.slice(first, std::min(rows - first, most)), ops::weight_only_kernel(kernel));
    }
  }

#ifdef HALFBYTE_HOPPER
  bool run_as_one(std::span<const ops::LayerCall> calls) const override {
    const GemmCall& first = calls.front().call;
    const std::int64_t rows = first.x.shape[0];
    if (calls.size() > kMaxJointGemms || rows < 1 || rows > kMaxTokensPerLaunch) return false;
    const KernelConfig& own = ops::weight_only_kernel(choose({rows}));
    std::array<Gemm, kMaxJointGemms> storage{};
    const std::span gemms = std::span(storage).first(calls.size());
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const GemmCall& call = calls[i].call;
      const auto* layer = dynamic_cast<const WeightOnlyLinear*>(calls[i].layer);
      if (layer == nullptr || layer->storage_.layout != storage_.layout || layer->format().grouped() ||
          call.x.shape[0] != rows || call.x.dtype != first.x.dtype || !layer->options().kernel.empty() ||
          ops::weight_only_kernel(layer->choose({rows})) != own) {
        return false;
      }
      gemms[i] = layer->gemm_of(call);
    }
    const Queue queue{options().device, first.stream};
    if (own.family != Family::gemv)
      return own.family == Family::wgmma && !own.fp8_operands && run_side_by_side(queue, gemms);
    launch_gemv(queue, gemms, {.family = Family::gemv, .blocks_per_sm = 1});
    return true;
  }

  bool run_side_by_side(const Queue& queue, std::span<const Gemm> gemms) const {
    std::optional<KernelConfig> config =
        ops::side_by_side_kernel({storage_.layout, gemms.front().input.tokens},
                                 static_cast<int>(gemms.size()), gpu_info(queue.device));
    if (!config || options().batch_invariant ||
        !std::ranges::all_of(gemms, [](const Gemm& gemm) { return gemm.input.plain(); })) {
      return false;
    }
    for (const Gemm& gemm : gemms) {
      config->company = &gemm == gemms.data() ? Company::first : Company::beside;
      launch_gemm(queue, gemm, *config);
    }
    return true;
  }

  void run_in_fp8(const Queue& queue, Gemm gemm, const KernelConfig& config, std::byte* rounded) const {
    if (config.family == Family::fp8) {
      round_input(queue, gemm, rounded);
      return launch_fp8(queue, gemm, rounded);
    }
    const Fp8Rows rows = fp8_rows(gemm.input.tokens);
    round_rows(queue, gemm, rows.columns, rounded);
    gemm.input = {rounded, rows.columns, rows.tokens, rows.columns, true};
    gemm.output.row_scales = reinterpret_cast<const float*>(rounded + rows.scales_byte());
    launch_4bit_fp8_wgmma(queue, gemm, config);
  }
#endif

  void run_piece(const GemmCall& call, const KernelConfig& config) const {
    const Queue queue{options().device, call.stream};
    Gemm gemm = gemm_of(call);
    Input& input = gemm.input;
    std::shared_ptr<void> prepared;
#ifdef HALFBYTE_HOPPER
    if (config.family == Family::fp8 || config.fp8_operands) {
      prepared =
          ops::borrow_workspace(call.workspace, rounded_bytes(input.tokens), queue.device, call.stream);
      return run_in_fp8(queue, gemm, config, static_cast<std::byte*>(prepared.get()));
    }
#endif
    if (config.family != Family::gemv && !input.plain()) {
      // No workspace is asked for on account of a misaligned x.
      const std::size_t bytes = prepared_bytes(input.tokens);
      prepared = ops::borrow_workspace(call.workspace.bytes < bytes ? Workspace{} : call.workspace, bytes,
                                       queue.device, call.stream);
      prepare_input(queue, input, call.x.dtype, prepared_columns(), prepared.get());
      input = {prepared.get(), prepared_columns(), input.tokens, prepared_columns(), true};
    }
    launch_gemm(queue, gemm, config);
  }

  void gather_rows_checked(const GatherCall& call) const override {
    gather_weight_rows(call, part(0), storage_.layout, format().dense_dtype());
  }

  void dequantize_checked(float* weight) const override {
    PackedImage image = blank_image(storage_.format);
    for (int i = 0; i < format().matrices; ++i) {
      runtime_.copy_now(image.tiles.data(), part(i * storage_.layout.bytes()), storage_.layout.bytes());
      for_each_table(i, image, [&](const std::byte* device, void* host, std::size_t bytes) {
        runtime_.copy_now(host, device, bytes);
      });
      unpack_weights(storage_.format, image, exact_[i],
                     weight + i * format().out_features * format().in_features);
    }
  }

  Runtime& runtime_;
  WeightStorage storage_;
  std::shared_ptr<void> memory_;
  std::vector<ExactParameters> exact_;
};

}  // namespace

Gemm gemm_of(const ops::Linear& layer, const GemmCall& call) {
  return dynamic_cast<const WeightOnlyLinear&>(layer).gemm_of(call);
}

ops::LinearPtr pack_weight_only(std::span<const ops::HostMatrix> matrices, const LinearFormat& format,
                                const LinearOptions& options, const layouts::CodeReader& codes) {
  auto layer = std::make_shared<WeightOnlyLinear>(ops::allocate_weights(WeightStorage(format).bytes, options),
                                                  format, options);
  for (int i = 0; i < format.matrices; ++i) layer->upload(i, matrices[i], codes);
  return layer;
}

ops::LinearPtr adopt_weight_only(std::shared_ptr<void> memory, const LinearFormat& format,
                                 const LinearOptions& options) {
  return std::make_shared<WeightOnlyLinear>(std::move(memory), format, options);
}

ops::LinearPlan plan_weight_only(const LinearFormat& format, std::int64_t rows,
                                 const LinearOptions& options) {
  const WeightStorage storage(format);
  return {storage.bytes, storage.layout.bits,
          std::string(choose_kernel(candidates_for(format, rows, options), options.kernel).name)};
}

}  // namespace halfbyte::cuda
