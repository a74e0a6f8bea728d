#include "ops/attention/attention.h"

#include <algorithm>
#include <span>

#include "core/arithmetic.h"
#include "core/check_number.h"
#include "core/runtime.h"
#include "core/tensor_checks.h"

namespace halfbyte {

std::size_t LayerPages::bytes() const {
  return static_cast<std::size_t>(kv_heads) *
         (PageLayout{head_size, key_bits, true}.bytes() + PageLayout{head_size, value_bits}.bytes());
}

CachePages LayerPages::view(bool keys, void* first, std::int64_t pages, std::size_t stride,
                            Device device) const {
  const PageLayout layout{head_size, keys ? key_bits : value_bits, keys};
  const std::int64_t skipped =
      keys ? 0 : std::int64_t{kv_heads} * PageLayout{head_size, key_bits, true}.bytes();
  TensorView memory(static_cast<std::byte*>(first) + skipped, DType::uint8, {pages, kv_heads, layout.bytes()},
                    device);
  memory.strides[0] = static_cast<std::int64_t>(stride);
  return {memory, layout.bits};
}

}  // namespace halfbyte

namespace halfbyte::ops {
namespace {

/// The matrix that sets the number of tokens, their type and the device.
const TensorView& leading(const AttentionCall& call) { return call.queries ? call.queries : call.keys; }

void check_multiple(std::string_view name, std::int64_t bytes, int multiple) {
  if (bytes % multiple == 0) return;
  fail(name, ": expected an address and strides that are multiples of ", multiple,
       " bytes, found a remainder of ", bytes % multiple);
}

void check_heads(std::string_view name, const TensorView& matrix, const AttentionCall& call,
                 std::int64_t heads) {
  const TensorView& first = leading(call);
  check_matrix(name, matrix, {&matrix == &first ? kAnySize : first.shape[0], heads * call.head_size},
               first.dtype, first.device);
  check_activation_dtype(name, matrix, first.device);
  if (first.device.kind != DeviceKind::cpu) {
    check_multiple(name, reinterpret_cast<std::intptr_t>(matrix.data), 4);
    if (matrix.shape[0] > 1) check_multiple(name, matrix.strides[0] * size_of(matrix.dtype), 4);
  }
  if (call.queries) {
    if (&matrix == &first)
      check_tensor("out", call.out, {first.shape[0], std::int64_t{call.query_heads} * call.head_size},
                   first.dtype, first.device);
    check_disjoint("out", call.out, name, matrix);
  }
}

void check_pages(std::string_view name, const CachePages& pages, const AttentionCall& call) {
  const int float_bits = 8 * size_of(call.dtype());
  if (pages.bits != 4 && pages.bits != 8 && pages.bits != float_bits) {
    fail(name, ": expected 4, 8 or ", float_bits, " bits, found ", pages.bits);
  }
  const bool keys = &pages == &call.key_pages;
  const TensorView& memory = pages.memory;
  check_shape(name, memory,
              {keys ? kAnySize : call.key_pages.memory.shape[0], call.kv_heads,
               PageLayout{call.head_size, pages.bits, keys}.bytes()});
  check_dtype(name, memory, {DType::uint8});
  check_device(name, memory, leading(call).device);
  if (memory.strides[2] != 1)
    fail(name, ": expected contiguous pages, found a stride of ", memory.strides[2]);
  check_multiple(name, reinterpret_cast<std::intptr_t>(memory.data), 16);
  // Pages may hold heads, or heads pages.
  const int inner = memory.strides[0] < memory.strides[1] ? 0 : 1;
  std::int64_t extent = memory.shape[2];
  for (const int axis : {inner, 1 - inner}) {
    check_multiple(name, memory.strides[axis], 16);
    if (memory.shape[axis] <= 1) continue;
    if (memory.strides[axis] < extent) {
      fail(name, ": expected a stride of at least ", extent, ", found ", memory.strides[axis]);
    }
    extent += (memory.shape[axis] - 1) * memory.strides[axis];
  }
}

void check_options(const AttentionCall& call) {
  const Device device = leading(call).device;
  check_range("window", call.window, 0);
  check_not_negative("soft_cap", call.soft_cap);
  if (call.sinks) check_tensor("sinks", call.sinks, {call.query_heads}, DType::float32, device);
  if (call.rope_tables) {
    check_tensor("rope_tables", call.rope_tables, {call.lengths.shape[0]}, DType::int32, device);
    check_tensor("rope_frequencies", call.rope_frequencies, {kAnySize, kAnySize}, DType::float32, device);
  } else if (call.rope_frequencies) {
    check_tensor("rope_frequencies", call.rope_frequencies, {kAnySize}, DType::float32, device);
  }
  check_turned_pairs(device, call.head_size, call.turned_pairs());
}

void check_tensors(const AttentionCall& call) {
  if (!leading(call)) fail("queries: expected queries, or keys and values, found neither");
  const Device device = leading(call).device;
  if (call.kv_heads < 1 || call.query_heads < 1 || call.query_heads % call.kv_heads != 0) {
    fail("heads: expected query heads that are a multiple of the KV heads, found ", call.query_heads, " and ",
         call.kv_heads);
  }
  check_head_size(device, call.head_size);
  const std::int64_t size = call.head_size;
  if (call.queries || call.out)
    check_heads("queries", call.queries, call, call.gated ? 2 * call.query_heads : call.query_heads);
  if (call.keys || call.values) {
    check_heads("keys", call.keys, call, call.kv_heads);
    check_heads("values", call.values, call, call.kv_heads);
  }
  if (call.query_norm_weight || call.key_norm_weight) {
    check_tensor("query_norm_weight", call.query_norm_weight, {size}, DType::float32, device);
    check_tensor("key_norm_weight", call.key_norm_weight, {size}, DType::float32, device);
  }
  check_pages("key_pages", call.key_pages, call);
  check_pages("value_pages", call.value_pages, call);
  check_tensor("lengths", call.lengths, {kAnySize}, DType::int32, device);
  const std::int64_t sequences = call.lengths.shape[0];
  check_tensor("token_starts", call.token_starts, {sequences + 1}, DType::int32, device);
  check_tensor("page_table", call.page_table, {sequences, kAnySize}, DType::int32, device);
  if (leading(call).shape[0] < sequences || leading(call).shape[0] > sequences * call.max_new_tokens) {
    fail(call.queries ? "queries" : "keys", ": expected 1 to ", call.max_new_tokens, " rows for each of ",
         sequences, " sequences, found ", leading(call).shape[0]);
  }
  check_options(call);
  check_workspace(call.workspace);
}

/// Reads the tensors, so it is for the CPU only.
void check_sequences(const AttentionCall& call) {
  const auto* starts = static_cast<const std::int32_t*>(call.token_starts.data);
  const auto* lengths = static_cast<const std::int32_t*>(call.lengths.data);
  const std::int64_t sequences = call.lengths.shape[0];
  const std::int64_t width = call.page_table.shape[1];
  if (starts[0] != 0 || starts[sequences] != leading(call).shape[0]) {
    fail("token_starts: expected 0 to ", leading(call).shape[0], ", found ", starts[0], " to ",
         starts[sequences]);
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
    const int first = first_seen_page(lengths[s] - static_cast<int>(count), call.queries ? call.window : 1);
    for (const std::int32_t page : std::span(pages, ceil_div(lengths[s], kPageTokens)).subspan(first)) {
      if (page < 0 || page >= call.key_pages.memory.shape[0]) {
        fail("page_table: expected 0 to ", call.key_pages.memory.shape[0] - 1, ", found ", page);
      }
    }
  }
}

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

void check_turned_pairs(Device device, int head_size, std::int64_t pairs) {
  if (pairs > head_size / 2)
    fail("rope_frequencies: expected at most ", head_size / 2, " values, found ", pairs);
  if (device.kind == DeviceKind::cuda && pairs % 2 != 0)
    fail<UnsupportedError>("rope_frequencies: expected an even number of values on a GPU, found ", pairs);
}

std::size_t attention_workspace_bytes(Device device, int query_heads, int head_size, int sequences) {
  check_head_size(device, head_size);
  return HALFBYTE_ON_DEVICE(device, attention_workspace_bytes(device, query_heads, head_size, sequences));
}

void attention(const AttentionCall& call) {
  check_tensors(call);
  if (leading(call).shape[0] == 0) return;
  if (leading(call).device.kind == DeviceKind::cpu) check_sequences(call);
  HALFBYTE_ON_DEVICE(leading(call).device, attention(call));
}

}  // namespace halfbyte::ops
