// The operators of halfbyte/rwkv_ops.h. Python passes the arrays of a call in dicts, by their names.
#include "halfbyte/rwkv_ops.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <cstdint>
#include <new>

#include "call.h"
#include "core/runtime.h"
#include "ops/elementwise/elementwise.h"
#include "quantize/rounding.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;
using Items = nb::typed<nb::list, NamedObjects>;

/// The arrays in a dict, as arguments of `call`. A missing one is no tensor.
struct Fields {
  Call& call;
  nb::dict values;

  nb::object operator[](const char* name) const { return values.get(name, nb::none()); }

  TensorView tensor(const char* name, Access access = Access::read) const {
    return call.tensor(name, (*this)[name], access);
  }
  TensorView input(const char* name, std::int64_t width = kAnySize) const {
    return call.input(name, (*this)[name], width);
  }

  /// Checkpoints store vectors as [1, 1, C] or [heads, 64] too.
  TensorView vector(const char* name) const {
    const TensorView view = tensor(name);
    if (view.rank < 2) return view;
    check_contiguous(name, view);
    return {view.data, view.dtype, {view.elements()}, view.device};
  }

  /// With `sum`, the call's first result is x + residual.
  rwkv::Norm norm(float epsilon, bool sum) const {
    const TensorView x = input("x");
    return {x,
            input("residual", x.shape[1]),
            vector("weight"),
            vector("bias"),
            epsilon,
            sum ? call.result_rows(x.dtype, x.shape[1]) : TensorView()};
  }

  /// Without `token_starts` an input [B, T, C] is B sequences, and any other is one.
  rwkv::Batch batch() const {
    const TensorView starts = tensor("token_starts");
    const Shape leading = call.leading_axes();
    const std::int64_t sequences = leading.size() == 2 ? leading[0] : 1;
    return {static_cast<int>(starts ? starts.shape[0] - 1 : sequences), starts, tensor("slots"),
            tensor("lengths")};
  }
};

template <class Arguments>
Results run(Call& call, void (*operation)(const Arguments&), Arguments arguments) {
  return call.run(0, [&](Stream stream, Workspace /*workspace*/) {
    arguments.stream = stream;
    operation(arguments);
  });
}

int count_of(const char* name, const Items& items, int most) {
  if (items.empty() || items.size() > static_cast<std::size_t>(most)) {
    fail(name, ": expected 1 to ", most, ", found ", items.size());
  }
  return static_cast<int>(items.size());
}

Results layer_norm(nb::handle converter, const NamedObjects& arrays, float epsilon,
                   std::optional<DType> dtype) {
  Call call(converter);
  const Fields fields{call, arrays};
  const rwkv::Norm norm = fields.norm(epsilon, /*sum=*/arrays.contains("residual"));
  const TensorView indices = fields.tensor("indices");
  if (indices) check_shape("indices", indices, {kAnySize});
  const DType type = dtype.value_or(norm.x.dtype);
  const std::int64_t width = norm.x.shape[1];
  const TensorView out =
      indices ? call.result(type, std::array{indices.shape[0], width}) : call.result_rows(type, width);
  return run(call, rwkv::layer_norm, {norm, indices, out});
}

Results token_shift(nb::handle converter, const NamedObjects& arrays, const Items& mixes, float epsilon) {
  Call call(converter);
  const Fields fields{call, arrays};
  rwkv::TokenShiftCall shift{fields.norm(epsilon, /*sum=*/!fields["residual"].is_none()), fields.batch(),
                             fields.tensor("shift", Access::write),
                             count_of("mixes", mixes, rwkv::kMaxMixes)};
  for (int i = 0; i < shift.count; ++i) {
    shift.mixes[i] = Fields{call, nb::cast<nb::dict>(mixes[i])}.vector("mixes");
    shift.outs[i] = call.result_rows(shift.norm.x.dtype, shift.norm.x.shape[1]);
  }
  return run(call, rwkv::token_shift, shift);
}

Results products(nb::handle converter, const Items& items, rwkv::WeightOrder order, bool batch_invariant) {
  Call call(converter);
  rwkv::ProductsCall all{.count = count_of("products", items, rwkv::kMaxProducts),
                         .order = order,
                         .batch_invariant = batch_invariant};
  const int output_axis = order == rwkv::WeightOrder::out_in ? 0 : 1;
  for (int i = 0; i < all.count; ++i) {
    const Fields fields{call, nb::cast<nb::dict>(items[i])};
    const TensorView weight = fields.tensor("weight");
    if (weight.rank != 2) fail("weight: expected a matrix, found shape ", shape_text(weight));
    const TensorView x = fields.input("x", weight.shape[1 - output_axis]);
    const std::int64_t outputs = weight.shape[output_axis];
    all.products[i] = {x,
                       weight,
                       call.result_rows(i == 0 ? x.dtype : all.products[0].x.dtype, outputs),
                       nb::cast<Nonlinearity>(fields["before"]),
                       nb::cast<Nonlinearity>(fields["after"]),
                       fields.input("value", outputs),
                       fields.input("first_value", outputs),
                       fields.vector("gate_bias")};
  }
  return run(call, rwkv::products, all);
}

Results update_state(nb::handle converter, const NamedObjects& arrays, float epsilon) {
  Call call(converter);
  const Fields f{call, arrays};
  const TensorView receptance = f.input("receptance");
  const std::int64_t width = receptance.shape[1];
  rwkv::StateUpdateCall update{receptance,
                               f.input("decay", width),
                               f.input("key", width),
                               f.input("value", width),
                               f.input("rate", width),
                               f.input("gate", width),
                               f.vector("w0"),
                               f.vector("a0"),
                               f.vector("k_k"),
                               f.vector("k_a"),
                               f.vector("r_k"),
                               f.vector("norm_weight"),
                               f.vector("norm_bias"),
                               epsilon,
                               f.batch(),
                               f.tensor("state", Access::write),
                               f.tensor("initial_state"),
                               call.result_rows(receptance.dtype, width)};
  const std::size_t bytes = width < rwkv::kHeadSize ? 0
                                                    : rwkv::state_update_workspace_bytes(
                                                          receptance.device, receptance.shape[0], width);
  return call.run(bytes, [&](Stream stream, Workspace workspace) {
    update.stream = stream;
    update.workspace = workspace;
    rwkv::update_state(update);
  });
}

Results add(nb::handle converter, nb::handle x, nb::handle y) {
  Call call(converter);
  const TensorView left = call.input("x", x);
  const TensorView right = call.input("y", y, left.shape[1]);
  const TensorView out = call.result_rows(left.dtype, left.shape[1]);
  return call.run(0, [&](Stream stream, Workspace /*workspace*/) { rwkv::add(left, right, out, stream); });
}

void advance(nb::handle converter, nb::handle x, std::int32_t amount) {
  Call call(converter);
  const TensorView counters = call.tensor("x", x, Access::write);
  call.run(0, [&](Stream stream, Workspace /*workspace*/) { rwkv::advance(counters, amount, stream); });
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

Results mix_channels(const rwkv::ChannelMix& mix, nb::handle converter, Device device, nb::handle input,
                     nb::handle residual) {
  Call call(converter, device);
  const TensorView hidden = call.input("hidden", input, mix.in_features());
  rwkv::ChannelMixCall arguments{hidden, call.input("residual", residual, mix.out_features()),
                                 call.result_rows(hidden.dtype, mix.out_features())};
  // A dense GEMM would overwrite the caller's array.
  const bool copied = hidden.device.kind == DeviceKind::cuda && hidden.elements() > 0 &&
                      mix.kernel(hidden.shape[0]) != "sparse";
  return call.run(mix.workspace_bytes(hidden.shape[0]), [&](Stream stream, Workspace workspace) {
    std::shared_ptr<void> copy;
    if (copied) {
      const std::size_t bytes =
          ((hidden.shape[0] - 1) * hidden.strides[0] + hidden.shape[1]) * size_of(hidden.dtype);
      Runtime& runtime = Runtime::of(hidden.device);
      copy = runtime.allocate_on(stream, bytes);
      runtime.copy(copy.get(), hidden.data, bytes, stream);
      arguments.hidden.data = copy.get();
    }
    arguments.stream = stream;
    arguments.workspace = workspace;
    mix(arguments);
  });
}

}  // namespace

void bind_rwkv_ops(nb::module_& module) {
  nb::enum_<rwkv::WeightOrder>(module, "RwkvWeightOrder")
      .value("out_in", rwkv::WeightOrder::out_in)
      .value("in_out", rwkv::WeightOrder::in_out);

  module.def("rwkv_layer_norm", layer_norm, "call"_a, "arrays"_a, "epsilon"_a, "dtype"_a = nb::none());
  module.def("rwkv_token_shift", token_shift, "call"_a, "arrays"_a, "mixes"_a, "epsilon"_a);
  module.def("rwkv_products", products, "call"_a, "items"_a, "order"_a, "batch_invariant"_a);
  module.def("rwkv_update_state", update_state, "call"_a, "arrays"_a, "epsilon"_a);
  module.def("rwkv_add", add, "call"_a, "x"_a.none(), "y"_a.none());
  module.def("rwkv_advance", advance, "call"_a, "x"_a.none(), "amount"_a);

  nb::class_<rwkv::ChannelMix>(module, "RwkvChannelMix")
      .def("__init__", make_channel_mix, "weight"_a, "bits"_a, "gpu_dtype"_a, "options"_a)
      .def("run", mix_channels, "call"_a, "device"_a, "hidden"_a.none(), "residual"_a.none())
      .def("kernel", &rwkv::ChannelMix::kernel, "rows"_a)
      .def_prop_ro("bytes", &rwkv::ChannelMix::bytes);
}

}  // namespace halfbyte::bindings
