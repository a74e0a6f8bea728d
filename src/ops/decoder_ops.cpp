#include "ops/decoder_ops.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/arithmetic.h"
#include "core/runtime.h"
#include "cpu/decoder_kernels.h"
#include "cuda/decoder_kernels.h"
#include "ops/tensor_checks.h"

namespace halfbyte::ops {
namespace {

/// Throws if the device is a GPU that cannot be used, as every GPU is without the CUDA back end.
bool on_cpu(Device device) {
  Runtime::of(device);
  return device.kind == DeviceKind::cpu;
}

void check_tensors(const AttentionCall& call) {
  const Device device = call.qkv.device;
  const DType dtype = call.qkv.dtype;
  if (call.kv_heads < 1 || call.query_heads < 1 || call.query_heads % call.kv_heads != 0) {
    fail("heads: expected query heads that are a multiple of the KV heads, found ", call.query_heads, " and ",
         call.kv_heads);
  }
  check_head_size(device, call.head_size);
  const std::int64_t size = call.head_size;
  check_tensor("qkv", call.qkv, {kAnySize, call.query_heads * size + call.kv_heads * size * 2}, dtype,
               device);
  check_activation_dtype("qkv", call.qkv, device);
  check_tensor("out", call.out, {call.qkv.shape[0], call.query_heads * size}, dtype, device);
  check_disjoint("out", call.out, "qkv", call.qkv);
  check_tensor("rope_frequencies", call.rope_frequencies, {size / 2}, DType::float32, device);
  if (call.query_norm_weight || call.key_norm_weight) {
    check_tensor("query_norm_weight", call.query_norm_weight, {size}, DType::float32, device);
    check_tensor("key_norm_weight", call.key_norm_weight, {size}, DType::float32, device);
  }
  check_tensor("key_pages", call.key_pages, {kAnySize, call.kv_heads, kPageTokens, size}, dtype, device);
  check_tensor("value_pages", call.value_pages, {call.key_pages.shape[0], call.kv_heads, kPageTokens, size},
               dtype, device);
  check_tensor("lengths", call.lengths, {kAnySize}, DType::int32, device);
  const std::int64_t sequences = call.lengths.shape[0];
  check_tensor("token_starts", call.token_starts, {sequences + 1}, DType::int32, device);
  check_tensor("page_table", call.page_table, {sequences, kAnySize}, DType::int32, device);
  if (call.qkv.shape[0] < sequences || call.qkv.shape[0] > sequences * call.max_new_tokens) {
    fail("qkv: expected 1 to ", call.max_new_tokens, " rows for each of ", sequences, " sequences, found ",
         call.qkv.shape[0]);
  }
  check_workspace(call.workspace);
}

/// Reads the tensors, so it is for the CPU only.
void check_sequences(const AttentionCall& call) {
  const auto* starts = static_cast<const std::int32_t*>(call.token_starts.data);
  const auto* lengths = static_cast<const std::int32_t*>(call.lengths.data);
  const std::int64_t sequences = call.lengths.shape[0];
  const std::int64_t width = call.page_table.shape[1];
  if (starts[0] != 0 || starts[sequences] != call.qkv.shape[0]) {
    fail("token_starts: expected 0 to ", call.qkv.shape[0], ", found ", starts[0], " to ", starts[sequences]);
  }
  for (std::int64_t s = 0; s < sequences; ++s) {
    const std::int64_t count = std::int64_t{starts[s + 1]} - starts[s];
    if (count < 1 || count > call.max_new_tokens) {
      fail("token_starts: expected steps of 1 to ", call.max_new_tokens, ", found ", count);
    }
    if (lengths[s] < count || lengths[s] > width * kPageTokens) {
      fail("lengths: expected ", count, " to ", width * kPageTokens, ", found ", lengths[s]);
    }
    const auto* pages = static_cast<const std::int32_t*>(call.page_table.data) + s * width;
    for (const std::int32_t page : std::span(pages, ceil_div(lengths[s], kPageTokens))) {
      if (page < 0 || page >= call.key_pages.shape[0]) {
        fail("page_table: expected 0 to ", call.key_pages.shape[0] - 1, ", found ", page);
      }
    }
  }
}

void check_sampling(const SamplingRow& row) {
  if (!std::isfinite(row.temperature) || row.temperature < 0) {
    fail("temperature: expected a finite value of at least 0, found ", row.temperature);
  }
  if (std::isnan(row.top_p) || row.top_p < 0 || row.top_p > 1) {
    fail("top_p: expected 0 to 1, found ", row.top_p);
  }
  if (row.top_k < 0) fail("top_k: expected at least 0, found ", row.top_k);
}

#if HALFBYTE_CUDA
void gpu_attention(AttentionCall call) {
  const Device device = call.qkv.device;
  const std::size_t bytes = cuda::attention_workspace_bytes(device, call.query_heads, call.head_size,
                                                            static_cast<int>(call.lengths.shape[0]));
  std::shared_ptr<void> memory;
  if (call.workspace.data == nullptr && bytes > 0) {
    memory = Runtime::of(device).allocate_on(call.stream, bytes);
    call.workspace = {memory.get(), bytes};
  }
  if (call.workspace.bytes < bytes) {
    fail("workspace: expected at least ", bytes, " bytes, found ", call.workspace.bytes);
  }
  cuda::attention(call);
}
#endif

}  // namespace

void check_head_size(Device device, int head_size) {
  if (device.kind == DeviceKind::cpu) {
    if (head_size >= 2 && head_size <= cpu::kMaxHeadSize && head_size % 2 == 0) return;
    fail<UnsupportedError>("head_size: expected an even size up to ", cpu::kMaxHeadSize, ", found ",
                           head_size);
  }
  if (std::ranges::find(cuda::kHeadSizes, head_size) != cuda::kHeadSizes.end()) return;
  std::string sizes;
  for (const int size : cuda::kHeadSizes) sizes += concat(sizes.empty() ? "" : ", ", size);
  fail<UnsupportedError>("head_size: expected one of ", sizes, " on a GPU, found ", head_size);
}

std::size_t attention_workspace_bytes(Device device, [[maybe_unused]] int query_heads, int head_size,
                                      [[maybe_unused]] int sequences) {
  check_head_size(device, head_size);
  if (!on_cpu(device)) {
#if HALFBYTE_CUDA
    return cuda::attention_workspace_bytes(device, query_heads, head_size, sequences);
#endif
  }
  return 0;
}

void attention(const AttentionCall& call) {
  check_tensors(call);
  if (call.qkv.shape[0] == 0) return;
  if (on_cpu(call.qkv.device)) {
    check_sequences(call);
    cpu::attention(call, cpu::best_kernels());
#if HALFBYTE_CUDA
  } else {
    gpu_attention(call);
#endif
  }
}

void sample(const SampleCall& call) {
  const Device device = call.logits.device;
  check_tensor("logits", call.logits, {kAnySize, kAnySize}, DType::float32, device);
  const std::int64_t rows = call.logits.shape[0];
  check_tensor("tokens", call.tokens, {rows}, DType::int32, device);
  if (rows == 0) return;
  if (call.logits.shape[1] == 0) fail("logits: expected at least one column, found 0");
  if (call.rows == nullptr) fail("rows: expected data, found a null pointer");
  if (on_cpu(device)) {
    std::for_each_n(call.rows, rows, check_sampling);
    cpu::sample(call, cpu::best_kernels());
#if HALFBYTE_CUDA
  } else {
    cuda::sample(call);
#endif
  }
}

void gather_rows(const GatherCall& call) {
  const Device device = call.table.device;
  check_tensor("table", call.table, {kAnySize, kAnySize}, call.table.dtype, device);
  check_activation_dtype("table", call.table, device);
  check_indices(call.indices, call.table.shape[0], device);
  check_tensor("out", call.out, {call.indices.shape[0], call.table.shape[1]}, call.table.dtype, device);
  check_disjoint("out", call.out, "table", call.table);
  if (call.out.elements() == 0) return;
  if (on_cpu(device)) {
    cpu::gather_rows(call);
#if HALFBYTE_CUDA
  } else {
    cuda::gather_rows(call);
#endif
  }
}

}  // namespace halfbyte::ops
