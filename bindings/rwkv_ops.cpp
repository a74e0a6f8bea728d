// The operators of halfbyte/rwkv_ops.h. Python makes the outputs, and passes the tensors of a call in a dict.
#include "halfbyte/rwkv_ops.h"

#include <nanobind/stl/string.h>

#include <cstdint>
#include <new>

#include "call_arrays.h"
#include "core/check.h"
#include "core/runtime.h"
#include "gil.h"
#include "module.h"
#include "ops/elementwise/elementwise.h"
#include "quantize/rounding.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using Tensors = nb::typed<nb::dict, nb::str, nb::object>;
using Items = nb::typed<nb::list, Tensors>;

/// The tensors in a dict, by name. A missing one is no tensor.
class Fields {
 public:
  Fields(CallArrays& arrays, nb::handle values) : arrays_(arrays), values_(nb::borrow<nb::dict>(values)) {}

  nb::object operator[](const char* name) const {
    return values_.contains(name) ? nb::object(values_[name]) : nb::none();
  }

  TensorView tensor(const char* name, Access access = Access::read) const {
    return arrays_.tensor(name, (*this)[name], access);
  }
  TensorView rows(const char* name, Access access = Access::read) const {
    return arrays_.rows(name, (*this)[name], access);
  }

  /// Checkpoints store vectors as [1, 1, C] or [heads, 64] too.
  TensorView vector(const char* name) const { return flat(name, tensor(name)); }

  static TensorView flat(const char* name, const TensorView& view) {
    if (view.rank < 2) return view;
    check_contiguous(name, view);
    return {view.data, view.dtype, {view.elements()}, view.device};
  }

  rwkv::Norm norm(float epsilon) const {
    return {rows("x"),      rows("residual"), vector("weight"),
            vector("bias"), epsilon,          rows("sum", Access::write)};
  }

  rwkv::Batch batch(int sequences) const {
    const TensorView starts = tensor("token_starts");
    return {starts ? static_cast<int>(starts.shape[0] - 1) : sequences, starts, tensor("slots"),
            tensor("lengths")};
  }

 private:
  CallArrays& arrays_;
  nb::dict values_;
};

template <class Call>
void run(CallArrays& arrays, void (*operation)(const Call&), Call call) {
  arrays.run(0, [&](Stream stream, Workspace /*workspace*/) {
    call.stream = stream;
    operation(call);
  });
}

int count_of(const char* name, const Items& items, int most) {
  if (items.empty() || items.size() > static_cast<std::size_t>(most)) {
    fail(name, ": expected 1 to ", most, ", found ", items.size());
  }
  return static_cast<int>(items.size());
}

void layer_norm(CallArrays& arrays, const Tensors& tensors, float epsilon) {
  const Fields fields(arrays, tensors);
  run(arrays, rwkv::layer_norm,
      {fields.norm(epsilon), fields.tensor("indices"), fields.rows("out", Access::write)});
}

void token_shift(CallArrays& arrays, const Tensors& tensors, const Items& mixes, int sequences,
                 float epsilon) {
  const Fields fields(arrays, tensors);
  rwkv::TokenShiftCall call{fields.norm(epsilon), fields.batch(sequences),
                            fields.tensor("shift", Access::write), count_of("mixes", mixes, rwkv::kMaxMixes)};
  for (int i = 0; i < call.count; ++i) {
    const Fields mix(arrays, mixes[i]);
    call.mixes[i] = mix.vector("mixes");
    call.outs[i] = mix.rows("out", Access::write);
  }
  run(arrays, rwkv::token_shift, call);
}

void products(CallArrays& arrays, const Items& items, rwkv::WeightOrder order, bool batch_invariant) {
  rwkv::ProductsCall call{.count = count_of("products", items, rwkv::kMaxProducts),
                          .order = order,
                          .batch_invariant = batch_invariant};
  for (int i = 0; i < call.count; ++i) {
    const Fields fields(arrays, items[i]);
    call.products[i] = {fields.rows("x"),
                        fields.tensor("weight"),
                        fields.rows("y", Access::write),
                        nb::cast<Nonlinearity>(fields["before"]),
                        nb::cast<Nonlinearity>(fields["after"]),
                        fields.rows("value"),
                        fields.rows("first_value"),
                        fields.vector("gate_bias")};
  }
  run(arrays, rwkv::products, call);
}

void update_state(CallArrays& arrays, const Tensors& tensors, int sequences, float epsilon) {
  const Fields f(arrays, tensors);
  rwkv::StateUpdateCall call{f.rows("receptance"),
                             f.rows("decay"),
                             f.rows("key"),
                             f.rows("value"),
                             f.rows("rate"),
                             f.rows("gate"),
                             f.vector("w0"),
                             f.vector("a0"),
                             f.vector("k_k"),
                             f.vector("k_a"),
                             f.vector("r_k"),
                             f.vector("norm_weight"),
                             f.vector("norm_bias"),
                             epsilon,
                             f.batch(sequences),
                             f.tensor("state", Access::write),
                             f.tensor("initial_state"),
                             f.rows("out", Access::write)};
  const TensorView& out = call.out;
  const std::size_t bytes = out.shape[1] < rwkv::kHeadSize
                                ? 0
                                : rwkv::state_update_workspace_bytes(out.device, out.shape[0], out.shape[1]);
  arrays.run(bytes, [&](Stream stream, Workspace workspace) {
    call.stream = stream;
    call.workspace = workspace;
    rwkv::update_state(call);
  });
}

void add(CallArrays& arrays, const Tensors& tensors) {
  const Fields fields(arrays, tensors);
  const TensorView x = fields.rows("x");
  const TensorView y = fields.rows("y");
  const TensorView out = fields.rows("out", Access::write);
  arrays.run(0, [&](Stream stream, Workspace /*workspace*/) { rwkv::add(x, y, out, stream); });
}

void advance(CallArrays& arrays, nb::handle x, std::int32_t amount) {
  const TensorView counters = arrays.tensor("x", x, Access::write);
  arrays.run(0, [&](Stream stream, Workspace /*workspace*/) { rwkv::advance(counters, amount, stream); });
}

void make_channel_mix(rwkv::ChannelMix* self, nb::handle weight, int bits, DType gpu_dtype,
                      const LinearOptions& options) {
  const Array values("weight", weight);
  const ReleasedGil released;
  if (bits == 0) {
    new (self) rwkv::ChannelMix(values.view(), gpu_dtype, options);
  } else {
    new (self) rwkv::ChannelMix(quantize::round_to_nearest(values.view(), bits), options);
  }
}

void mix_channels(const rwkv::ChannelMix& mix, CallArrays& arrays, const Tensors& tensors) {
  const Fields fields(arrays, tensors);
  rwkv::ChannelMixCall call{fields.rows("hidden"), fields.rows("residual"), fields.rows("y", Access::write)};
  const TensorView hidden = call.hidden;
  // A dense product would overwrite the caller's array.
  const bool copied = hidden.device.kind == DeviceKind::cuda && hidden.elements() > 0 &&
                      mix.kernel(hidden.shape[0]) != "sparse";
  if (copied && hidden.strides[0] < 0) check_contiguous("hidden", hidden);
  arrays.run(mix.workspace_bytes(hidden.shape[0]), [&](Stream stream, Workspace workspace) {
    std::shared_ptr<void> copy;
    if (copied) {
      const std::size_t bytes =
          ((hidden.shape[0] - 1) * hidden.strides[0] + hidden.shape[1]) * size_of(hidden.dtype);
      Runtime& runtime = Runtime::of(hidden.device);
      copy = runtime.allocate_on(stream, bytes);
      runtime.copy(copy.get(), hidden.data, bytes, stream);
      call.hidden.data = copy.get();
    }
    call.stream = stream;
    call.workspace = workspace;
    mix(call);
  });
}

}  // namespace

void bind_rwkv_ops(nb::module_& module) {
  nb::enum_<rwkv::WeightOrder>(module, "RwkvWeightOrder")
      .value("out_in", rwkv::WeightOrder::out_in)
      .value("in_out", rwkv::WeightOrder::in_out);

  nb::class_<CallArrays>(module, "RwkvCall", "One call of an operator.")
      .def(nb::init<Device, std::uintptr_t, nb::handle>(), "device"_a, "stream"_a, "allocate"_a.none(),
           nb::keep_alive<1, 4>())
      .def("layer_norm", layer_norm, "tensors"_a, "epsilon"_a)
      .def("token_shift", token_shift, "tensors"_a, "mixes"_a, "sequences"_a, "epsilon"_a)
      .def("products", products, "items"_a, "order"_a, "batch_invariant"_a)
      .def("update_state", update_state, "tensors"_a, "sequences"_a, "epsilon"_a)
      .def("add", add, "tensors"_a)
      .def("advance", advance, "x"_a, "amount"_a);

  nb::class_<rwkv::ChannelMix>(module, "RwkvChannelMix")
      .def("__init__", make_channel_mix, "weight"_a, "bits"_a, "gpu_dtype"_a, "options"_a)
      .def("run", mix_channels, "call"_a, "tensors"_a)
      .def("kernel", &rwkv::ChannelMix::kernel, "rows"_a)
      .def_prop_ro("in_features", &rwkv::ChannelMix::in_features)
      .def_prop_ro("out_features", &rwkv::ChannelMix::out_features)
      .def_prop_ro("bytes", &rwkv::ChannelMix::bytes);
}

}  // namespace halfbyte::bindings
