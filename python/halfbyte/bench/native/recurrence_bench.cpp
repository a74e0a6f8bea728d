#include "bench/native/recurrence_bench.h"

#include "bench/native/gemm_check.h"
#include "bench/native/tensors.h"
#include "core/check_number.h"
#include "ops/recurrence/delta_net.h"

namespace halfbyte::bench {
namespace {

/// `call` is on the CPU, and `fields(call)` lists its tensors. Every run starts the sequence afresh.
template <class Call, class Fields>
Measurement measure(Device device, Call call, void (*run)(const Call&), const Fields& fields) {
  Tensors tensors;
  const std::vector<std::int32_t> length{static_cast<std::int32_t>(call.out.shape[0])};
  call.batch.lengths = tensors.integers(Device::cpu(), length);
  run(call);
  const std::vector<float> wanted = to_floats(call.out);
  const std::vector<double> expected(wanted.begin(), wanted.end());

  for (TensorView* field : fields(call)) *field = tensors.copy_to(device, *field);
  call.batch.lengths = tensors.integers(device, length);
  const auto stream = Runtime::of(device).create_stream();
  call.stream = {stream.get()};
  const auto error = [&] {
    Tensors host;
    const std::vector<float> found = to_floats(host.copy_to(Device::cpu(), call.out));
    return relative_error(found, expected, found);
  };
  return check_and_time(
      call.out, call.stream, 1, [&](std::size_t) { run(call); }, error,
      call.out.dtype == DType::float16 ? 2e-3 : 1.6e-2);
}

}  // namespace

Measurement measure_state_update(Device device, std::int64_t tokens, std::int64_t heads) {
  check_range("tokens", tokens, 1);
  check_range("heads", heads, 1);
  Tensors host;
  const std::int64_t width = heads * rwkv::kHeadSize;
  rwkv::StateUpdateCall call{
      .state = host.empty({}, DType::float32, {1, heads, rwkv::kHeadSize, rwkv::kHeadSize}),
      .out = host.empty({}, DType::float16, {tokens, width}),
      .chunked = true};
  const auto fields = [](rwkv::StateUpdateCall& c) {
    return std::array{&c.receptance, &c.decay, &c.key, &c.value,       &c.rate,      &c.gate,  &c.w0, &c.a0,
                      &c.k_k,        &c.k_a,   &c.r_k, &c.norm_weight, &c.norm_bias, &c.state, &c.out};
  };
  for (TensorView* input : {&call.receptance, &call.decay, &call.key, &call.value, &call.rate, &call.gate})
    *input = host.random({}, DType::float16, {tokens, width});
  for (TensorView* parameter : fields(call)) {
    if (!*parameter) *parameter = host.random({}, DType::float32, {width}, parameter == &call.w0 ? -3 : 0);
  }
  return measure(device, call, rwkv::update_state, fields);
}

Measurement measure_delta_net(Device device, std::int64_t tokens, int key_heads, int value_heads) {
  const DeltaNetSizes sizes{key_heads, value_heads, DeltaNetSizes::kGpuHeadSize, DeltaNetSizes::kGpuHeadSize};
  check_range("tokens", tokens, 1);
  ops::check_sizes(device, sizes);
  Tensors host;
  const DeltaNetCall call{
      .sizes = sizes,
      .x = host.random({}, DType::bfloat16, {tokens, sizes.convolved_columns() + sizes.value_columns()}),
      .rates = host.random({}, DType::bfloat16, {tokens, std::int64_t{2} * value_heads}),
      .out = host.empty({}, DType::bfloat16, {tokens, sizes.value_columns()}),
      .convolution =
          host.random({}, DType::float32, {std::int64_t{sizes.convolved_columns()} * DeltaNetSizes::kTaps}),
      .decay_logs = host.random({}, DType::float32, {value_heads}, -3),
      .decay_biases = host.random({}, DType::float32, {value_heads}),
      .norm_weight = host.random({}, DType::float32, {sizes.value_size}),
      .norm_epsilon = 1e-6F,
      .state = host.empty({}, DType::float32, {1, sizes.state_floats()})};
  return measure(device, call, ops::delta_net, [](DeltaNetCall& c) {
    return std::array{&c.x,          &c.rates,        &c.out,         &c.convolution,
                      &c.decay_logs, &c.decay_biases, &c.norm_weight, &c.state};
  });
}

}  // namespace halfbyte::bench
