#include "quantize/device_matrix.h"

namespace halfbyte::quantize {

void copy(const MatrixCopyCall& call) {
  if (call.to.elements() > 0) HALFBYTE_ON_DEVICE(call.to.device, copy_matrix(call));
}

void add_product(const MatrixProductCall& call) {
  if (call.c.elements() > 0) HALFBYTE_ON_DEVICE(call.c.device, add_product(call));
}

void substitute(const SubstitutionCall& call) {
  if (call.x.elements() > 0) HALFBYTE_ON_DEVICE(call.x.device, substitute(call));
}

DeviceArray zeros(std::int64_t rows, std::int64_t columns, Device device) {
  DeviceArray matrix({rows, columns}, DType::float32, device);
  Runtime::of(device).fill(matrix.view.data, 0, rows * columns * sizeof(float), {});
  return matrix;
}

DeviceArray copied(MatrixCopyCall call, DType dtype) {
  DeviceArray matrix({call.rows ? call.rows.shape[0] : call.from.shape[0],
                      call.columns ? call.columns.shape[0] : call.from.shape[1]},
                     dtype, call.from.device);
  call.to = matrix.view;
  copy(call);
  return matrix;
}

DeviceArray to_device(const TensorView& tensor, Device device) {
  DeviceArray array = tensor.rank == 1
                          ? DeviceArray({tensor.shape[0]}, tensor.dtype, device)
                          : DeviceArray({tensor.shape[0], tensor.shape[1]}, tensor.dtype, device);
  array.upload(tensor);
  return array;
}

DeviceArray to_device(std::span<const float> values, Device device) {
  return values.empty() ? DeviceArray()
                        : to_device({values.data(), DType::float32, {std::ssize(values)}}, device);
}

DeviceArray to_device(std::span<const std::int32_t> values, Device device) {
  return values.empty() ? DeviceArray()
                        : to_device({values.data(), DType::int32, {std::ssize(values)}}, device);
}

FloatMatrix to_host(const MatrixCopyCall& call) {
  const DeviceArray source = copied(call);
  FloatMatrix matrix(source.view.shape[0], source.view.shape[1]);
  source.download(matrix.view());
  return matrix;
}

std::vector<float> row_squares(const TensorView& x) {
  std::vector<float> sums(x.shape[0]);
  const DeviceArray out({x.shape[0]}, DType::float32, x.device);
  HALFBYTE_ON_DEVICE(x.device, sum_row_squares({x, out.view}));
  out.download({sums.data(), DType::float32, {x.shape[0]}});
  return sums;
}

std::vector<float> diagonal(const TensorView& matrix) {
  TensorView row = matrix.slice(0, 0, 1);
  row.strides[1] += matrix.strides[0];
  const FloatMatrix values = to_host({.from = row});
  return {values[0].begin(), values[0].end()};
}

}  // namespace halfbyte::quantize
