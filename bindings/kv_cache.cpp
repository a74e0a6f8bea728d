// halfbyte::KvCache, on arrays [tokens, heads, head_size] or [sequences, tokens, heads, head_size].
#include "halfbyte/kv_cache.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <span>
#include <utility>

#include "arrays.h"
#include "core/check.h"
#include "core/runtime.h"
#include "gil.h"
#include "module.h"
#include "staging.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using Integers = std::vector<std::int32_t>;

/// The matrices of a call. It has queries and `out`, or keys and values, or all four.
struct Matrices {
  TensorView queries;
  TensorView keys;
  TensorView values;
  TensorView out;
};

/// The same memory as [tokens, heads * head_size].
TensorView as_matrix(std::string_view name, const TensorView& x, std::int64_t heads,
                     const KvCacheOptions& options, bool counted) {
  if (!x) return x;
  const bool batched = x.rank == 4 && !counted;
  if (batched) {
    check_shape(name, x, {options.sequences, kAnySize, heads, options.head_size});
  } else {
    check_shape(name, x, {kAnySize, heads, options.head_size});
  }
  const int axis = x.rank - 3;  // Of the tokens.
  const std::int64_t sequences = batched ? x.shape[0] : 1;
  TensorView matrix(x.data, x.dtype, {sequences * x.shape[axis], x.shape[axis + 1] * options.head_size},
                    x.device);
  if (x.is_contiguous()) return matrix;

  matrix.strides[0] = x.strides[x.shape[axis] > 1 ? axis : 0];
  const bool plain_rows = x.slice(0, 0, 1).slice(axis, 0, 1).is_contiguous();
  if (!plain_rows || (sequences > 1 && x.strides[0] != x.shape[axis] * matrix.strides[0])) {
    fail(name, ": expected evenly spaced tokens whose heads are contiguous, found another layout");
  }
  return matrix;
}

void dispatch(KvCache& cache, const Matrices& call, KvCache::Integers counts, Stream stream,
              Workspace workspace) {
  if (!call.queries) return cache.append(call.keys, call.values, counts, stream);
  if (!call.keys && !call.values) return cache.attend(call.queries, call.out, counts, stream, workspace);
  cache.append_and_attend(call.queries, call.keys, call.values, call.out, counts, stream, workspace);
}

/// Has finished when it returns.
void run_from_host(KvCache& cache, Device device, const Matrices& call, KvCache::Integers counts,
                   Stream stream) {
  const Staged queries("queries", call.queries, device, stream);
  const Staged keys("keys", call.keys, device, stream);
  const Staged values("values", call.values, device, stream);
  const Staged out("out", call.out, device, stream);
  dispatch(cache, {queries.upload(), keys.upload(), values.upload(), out.view()}, counts, stream, {});
  out.download();
  Runtime::of(device).synchronize(stream);
}

void run_anywhere(KvCache& cache, const Matrices& arrays, const std::optional<Integers>& counts,
                  Stream stream, Workspace workspace) {
  const KvCacheOptions options = cache.options();
  if (counts && counts->empty()) fail("counts: expected one for each sequence, found none");
  const bool counted = counts.has_value();
  const Matrices call{as_matrix("queries", arrays.queries, kAnySize, options, counted),
                      as_matrix("keys", arrays.keys, options.kv_heads, options, counted),
                      as_matrix("values", arrays.values, options.kv_heads, options, counted),
                      as_matrix("out", arrays.out, kAnySize, options, counted)};
  const KvCache::Integers given = counts ? *counts : KvCache::Integers();
  const Device source = (call.queries ? call.queries : call.keys).device;
  if (source.kind == DeviceKind::cpu && options.device.kind == DeviceKind::cuda) {
    run_from_host(cache, options.device, call, given, stream);
  } else {
    dispatch(cache, call, given, stream, workspace);
  }
}

void run(KvCache& cache, nb::handle queries, nb::handle keys, nb::handle values, nb::handle out,
         const std::optional<Integers>& counts, std::uintptr_t stream, nb::handle workspace) {
  const Array q("queries", queries);
  const Array k("keys", keys);
  const Array v("values", values);
  const Array result("out", out, Access::write);
  const Array scratch("workspace", workspace, Access::write);
  const ReleasedGil released;
  run_anywhere(cache, {q.view(), k.view(), v.view(), result.view()}, counts, stream_of(stream),
               {scratch.view().data, static_cast<std::size_t>(scratch.view().elements())});
}

/// For arrays whose library offers no allocator and no stream.
nb::object apply(KvCache& cache, nb::handle queries, nb::handle keys, nb::handle values,
                 const std::optional<Integers>& counts, std::uintptr_t stream) {
  const Array q("queries", queries);
  const Array k("keys", keys);
  const Array v("values", values);
  const TensorView& like = q.view();
  TensorView out(nullptr, like.dtype, std::span(like.shape).first(like.rank), like.device);
  std::shared_ptr<void> memory;
  {
    const ReleasedGil released;
    Runtime& runtime = Runtime::of(like ? like.device : k.view().device);
    if (out) memory = allocate_for(out);
    run_anywhere(cache, {like, k.view(), v.view(), out}, counts, stream_of(stream), {});
    runtime.synchronize(stream_of(stream));
  }
  return out ? export_array(out, std::move(memory)) : nb::none();
}

void dequantize(const KvCache& cache, int sequence, nb::handle keys, nb::handle values,
                std::uintptr_t stream) {
  const Array k("keys", keys, Access::write);
  const Array v("values", values, Access::write);
  const ReleasedGil released;
  cache.dequantize(sequence, k.view(), v.view(), stream_of(stream));
}

}  // namespace

void bind_kv_cache(nb::module_& module) {
  nb::class_<KvCache>(module, "KvCache")
      .def(
          "__init__",
          [](KvCache* self, Device device, int sequences, int kv_heads, int head_size, DType dtype,
             int key_bits, int value_bits, std::vector<float> rope_frequencies, std::size_t max_bytes,
             bool batch_invariant) {
            new (self) KvCache({device, sequences, kv_heads, head_size, dtype, key_bits, value_bits,
                                std::move(rope_frequencies), max_bytes, batch_invariant});
          },
          "device"_a, "sequences"_a, "kv_heads"_a, "head_size"_a, "dtype"_a, "key_bits"_a, "value_bits"_a,
          "rope_frequencies"_a, "max_bytes"_a, "batch_invariant"_a)
      .def("run", run, "queries"_a.none(), "keys"_a.none(), "values"_a.none(), "out"_a.none(),
           "counts"_a.none(), "stream"_a, "workspace"_a.none(),
           "Appends, attends or both. A GPU cache copies host arrays there and back.")
      .def("apply", apply, "queries"_a.none(), "keys"_a.none(), "values"_a.none(), "counts"_a.none(),
           "stream"_a, "As run, but finished, and with the output as a new DLPack array.")
      .def("dequantize", dequantize, "sequence"_a, "keys"_a, "values"_a, "stream"_a)
      .def(
          "reserve",
          [](KvCache& self, std::int32_t length, std::uintptr_t stream) {
            self.reserve(length, stream_of(stream));
          },
          "length"_a, "stream"_a, WithoutGil())
      .def(
          "advance",
          [](KvCache& self, std::int32_t tokens, std::uintptr_t stream) {
            self.advance(tokens, stream_of(stream));
          },
          "tokens"_a, "stream"_a, WithoutGil())
      .def(
          "select", [](KvCache& self, const Integers& indices) { self.select(indices); }, "indices"_a)
      .def(
          "crop", [](KvCache& self, const Integers& lengths) { self.crop(lengths); }, "lengths"_a)
      .def("workspace_bytes", &KvCache::workspace_bytes, "query_heads"_a)
      .def_prop_ro("lengths", &KvCache::lengths)
      .def_prop_ro("bytes", &KvCache::bytes);
}

}  // namespace halfbyte::bindings
