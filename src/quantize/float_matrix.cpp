#include "quantize/float_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/arithmetic.h"
#include "core/floats.h"
#include "core/runtime.h"
#include "quantize/grid.h"

namespace halfbyte::quantize {
namespace {

/// Between host matrices of one shape, with contiguous rows.
void convert(const TensorView& from, const TensorView& to) {
  const std::int64_t columns = from.shape[1];
  for_each_row(from.shape[0], columns, [&](std::int64_t row) {
    const void* source = from.slice(0, row, 1).data;
    void* target = to.slice(0, row, 1).data;
    for (std::int64_t i = 0; i < columns; ++i)
      store_float(target, to.dtype, i, load_float(source, from.dtype, i));
  });
}

bool same_bytes(const TensorView& host, const TensorView& device) {
  return host.dtype == device.dtype && host.is_contiguous();
}

DeviceArray host_twin(const TensorView& matrix) {
  return {{matrix.shape[0], matrix.shape[1]}, matrix.dtype, Device::cpu()};
}

std::size_t bytes_of(const TensorView& tensor) { return tensor.elements() * size_of(tensor.dtype); }

}  // namespace

FloatMatrix::FloatMatrix(const TensorView& source) : FloatMatrix(source.shape[0], source.shape[1]) {
  convert(source, view());
}

std::vector<float> FloatMatrix::diagonal() const {
  std::vector<float> values(rows_);
  for (std::int64_t i = 0; i < rows_; ++i) values[i] = (*this)[i][i];
  return values;
}

bool FloatMatrix::is_finite() const {
  return std::ranges::all_of(values_, [](float value) { return std::isfinite(value); });
}

float dot(const float* a, const float* b, std::int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

FloatMatrix transpose(const TensorView& source) {
  constexpr std::int64_t kTile = 16;
  const std::int64_t rows = source.shape[0];
  const std::int64_t columns = source.shape[1];
  const auto* from = static_cast<const float*>(source.data);
  FloatMatrix result(columns, rows);
  for_each_row(ceil_div(columns, kTile), kTile * rows, [&](std::int64_t tile) {
    for (std::int64_t first = 0; first < rows; first += kTile) {
      const std::int64_t end = std::min(first + kTile, rows);
      for (std::int64_t j = tile * kTile; j < std::min((tile + 1) * kTile, columns); ++j) {
        const std::span<float> to = result[j];
        for (std::int64_t i = first; i < end; ++i) to[i] = from[i * source.strides[0] + j];
      }
    }
  });
  return result;
}

FloatMatrix dequantize(const QuantizedMatrix& matrix) {
  const std::int64_t inputs = matrix.in_features;
  FloatMatrix values(matrix.out_features, inputs);
  for_each_row(matrix.out_features, inputs, [&](std::int64_t row) {
    for (std::int64_t first = 0; first < inputs; first += matrix.group_size) {
      const Grid grid = grid_of(matrix, row, first / matrix.group_size);
      for (std::int64_t c = first; c < std::min(first + matrix.group_size, inputs); ++c) {
        values[row][matrix.input_order.empty() ? c : matrix.input_order[c]] =
            grid.value(matrix.codes[row * inputs + c]);
      }
    }
  });
  return values;
}

DType working_dtype(Device device) {
  return device.kind == DeviceKind::cpu ? DType::float32 : DType::bfloat16;
}

DeviceArray::DeviceArray(std::initializer_list<std::int64_t> shape, DType dtype, Device device)
    : view(nullptr, dtype, shape, device), memory(Runtime::of(device).allocate(bytes_of(view))) {
  view.data = memory.get();
}

void DeviceArray::upload(const TensorView& from) const {
  if (same_bytes(from, view)) return Runtime::of(view.device).copy_now(view.data, from.data, bytes_of(view));
  const DeviceArray staged = host_twin(view);
  convert(from, staged.view);
  upload(staged.view);
}

void DeviceArray::download(const TensorView& to) const {
  if (same_bytes(to, view)) return Runtime::of(view.device).copy_now(to.data, view.data, bytes_of(view));
  const DeviceArray staged = host_twin(view);
  download(staged.view);
  convert(staged.view, to);
}

DenseGemm::DenseGemm(const TensorView& weight, Device device, std::span<const float> bias)
    : layer_(ops::pack_dense_linear(weight, bias, working_dtype(device), {device, Activations::floating})) {}

void DenseGemm::run(const TensorView& x, const TensorView& y, const Epilogue& epilogue,
                    const Poll& poll) const {
  const bool on_cpu = layer_->options().device.kind == DeviceKind::cpu;
  // Pieces are short enough for an interrupt to be noticed, and to leave most of a GPU's memory free.
  const std::int64_t piece_rows = on_cpu ? 512 : 4096;
  for (std::int64_t first = 0; first < x.shape[0]; first += piece_rows) {
    const std::int64_t count = std::min(piece_rows, x.shape[0] - first);
    const TensorView in = x.slice(0, first, count);
    const TensorView out = y.slice(0, first, count);
    if (on_cpu) {
      layer_->run({.x = in,
                   .y = out,
                   .epilogue = {.nonlinearity = epilogue.nonlinearity,
                                .residual = epilogue.residual ? out : TensorView{}}});
    } else {
      run_on_gpu(in, out, epilogue);
    }
    if (poll) poll();
  }
}

/// All of it is on the default stream, which the last copy waits for.
void DenseGemm::run_on_gpu(const TensorView& x, const TensorView& y, const Epilogue& epilogue) const {
  const Device device = layer_->options().device;
  const DeviceArray in({x.shape[0], x.shape[1]}, working_dtype(device), device);
  const DeviceArray out({y.shape[0], y.shape[1]}, DType::float32, device);
  in.upload(x);
  if (epilogue.residual) out.upload(y);
  layer_->run({.x = in.view,
               .y = out.view,
               .epilogue = {.nonlinearity = epilogue.nonlinearity,
                            .residual = epilogue.residual ? out.view : TensorView{}}});
  out.download(y);
}

}  // namespace halfbyte::quantize
