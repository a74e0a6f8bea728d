// halfbyte::KvCache, on arrays [tokens, heads, head_size] or [sequences, tokens, heads, head_size].
#include "halfbyte/kv_cache.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <utility>

#include "call.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using Integers = std::vector<std::int32_t>;

/// `arrays` has queries to attend for, keys and values to append, or all three.
Results run(KvCache& cache, nb::handle converter, const NamedObjects& arrays,
            const std::optional<Integers>& counts) {
  if (counts && counts->empty()) fail("counts: expected one for each sequence, found none");
  const KvCacheOptions options = cache.options();
  Call call(converter, options.device);
  const auto tokens = [&](const char* name, std::int64_t heads) -> Call::Rows {
    if (!arrays.contains(name)) return {};
    const Call::Rows rows =
        call.flatten(name, arrays[name], Access::read, {&options.dtype, 1}, /*row_axes=*/2);
    if (rows.shape.size() == 4 && !counts) {
      check_axes(name, rows.shape, {options.sequences, kAnySize, heads, options.head_size});
    } else {
      check_axes(name, rows.shape, {kAnySize, heads, options.head_size});
    }
    return rows;
  };
  const Call::Rows q = tokens("queries", kAnySize);
  const TensorView k = tokens("keys", options.kv_heads).matrix;
  const TensorView v = tokens("values", options.kv_heads).matrix;
  const TensorView out = q.matrix ? call.result(options.dtype, q.shape, /*row_axes=*/2) : TensorView();
  const KvCache::Integers given = counts ? *counts : KvCache::Integers();
  const std::size_t bytes = q.matrix ? cache.workspace_bytes(static_cast<int>(q.shape.last(2).front())) : 0;
  return call.run(bytes, [&](Stream stream, Workspace workspace) {
    if (!q.matrix) return cache.append(k, v, given, stream);
    if (!k) return cache.attend(q.matrix, out, given, stream, workspace);
    cache.append_and_attend(q.matrix, k, v, out, given, stream, workspace);
  });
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
             bool batch_invariant, double scale, int window, float soft_cap, std::vector<float> sinks) {
            new (self) KvCache({device, sequences, kv_heads, head_size, dtype, key_bits, value_bits,
                                std::move(rope_frequencies), max_bytes, batch_invariant, scale, window,
                                soft_cap, std::move(sinks)});
          },
          "device"_a, "sequences"_a, "kv_heads"_a, "head_size"_a, "dtype"_a, "key_bits"_a, "value_bits"_a,
          "rope_frequencies"_a, "max_bytes"_a, "batch_invariant"_a, "scale"_a = 0, "window"_a = 0,
          "soft_cap"_a = 0, "sinks"_a = std::vector<float>())
      .def("run", run, "call"_a, "arrays"_a, "counts"_a.none())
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
      .def_prop_ro("lengths", &KvCache::lengths)
      .def_prop_ro("bytes", &KvCache::bytes);
}

}  // namespace halfbyte::bindings
