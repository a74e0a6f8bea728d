#include "halfbyte/rwkv_state.h"

#include "core/check.h"
#include "core/floats.h"
#include "core/tensor_checks.h"
#include "halfbyte/rwkv_ops.h"

namespace halfbyte {

using rwkv::kHeadSize;

RwkvState::RwkvState(const TensorView& wkv, const TensorView& att_shift, const TensorView& ffn_shift)
    : layers_(wkv.shape[0]), heads_(wkv.shape[1]) {
  ops::check_host_floats("wkv", wkv, {kAnySize, kAnySize, kHeadSize, kHeadSize});
  const std::int64_t width = heads_ * kHeadSize;
  if (att_shift) ops::check_host_floats("att_shift", att_shift, {layers_, width});
  if (ffn_shift) ops::check_host_floats("ffn_shift", ffn_shift, {layers_, width});

  auto values = std::make_shared<std::vector<float>>(wkv.elements() + 2 * layers_ * width);
  const auto copy = [&](const TensorView& tensor, std::int64_t start) {
    const std::int64_t count = tensor ? tensor.elements() : 0;
    for (std::int64_t i = 0; i < count; ++i) (*values)[start + i] = load_float(tensor.data, tensor.dtype, i);
  };
  copy(att_shift, 0);
  copy(ffn_shift, layers_ * width);
  copy(wkv, 2 * layers_ * width);
  values_ = std::move(values);
}

TensorView RwkvState::att_shift() const {
  return {values_->data(), DType::float32, {layers_, heads_ * kHeadSize}};
}

TensorView RwkvState::ffn_shift() const {
  return {values_->data() + att_shift().elements(), DType::float32, {layers_, heads_ * kHeadSize}};
}

TensorView RwkvState::wkv() const {
  return {
      values_->data() + 2 * att_shift().elements(), DType::float32, {layers_, heads_, kHeadSize, kHeadSize}};
}

}  // namespace halfbyte
