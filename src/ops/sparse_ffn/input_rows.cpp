#include "ops/sparse_ffn/input_rows.h"

#include <algorithm>
#include <cstring>

#include "core/floats.h"
#include "core/runtime.h"
#include "device/cpu/threads.h"
#include "weights/matrix.h"

namespace halfbyte::rwkv {
namespace {

/// Where the rows, the scales and the zeros lie in one allocation.
struct Storage {
  explicit Storage(const WeightFormat& format)
      : view{.inputs = static_cast<int>(format.in_features),
             .columns = static_cast<int>(format.out_features),
             .bits = std::max(format.bits(), 4),
             .dtype = format.dense_dtype(),
             .group_size =
                 static_cast<int>(std::min(format.dense() ? 128 : format.group_size, format.in_features))} {
    const std::size_t parameters = format.dense() ? 0 : std::int64_t{view.groups()} * view.padded_columns();
    scales_offset = view.inputs * view.row_bytes();
    zeros_offset = scales_offset + parameters * sizeof(float);
    bytes = zeros_offset + (format.zero_kind == ZeroKind::integer ? parameters : 0);
  }

  InputRows view;
  std::size_t scales_offset;
  std::size_t zeros_offset;
  std::size_t bytes;
};

/// That allocation on the host, while it is filled.
class Image : public Storage {
 public:
  explicit Image(const WeightFormat& format)
      : Storage(format), memory_(Runtime::of(Device::cpu()).allocate(bytes)) {
    std::memset(memory_.get(), 0, bytes);
  }

  float* scales() const { return reinterpret_cast<float*>(at(scales_offset)); }
  std::uint8_t* zeros() const { return reinterpret_cast<std::uint8_t*>(at(zeros_offset)); }

  /// Calls `put(row, n, k)` for each weight, in an order that keeps both sides in the cache.
  template <class Put>
  void transpose(Put put) const {
    constexpr std::int64_t kBlock = 32;
    const std::int64_t row_bytes = view.row_bytes();
    cpu::parallel_for(
        ceil_div(view.inputs, kBlock), 4 * kBlock * view.columns, [&](std::int64_t begin, std::int64_t end) {
          for (std::int64_t block = begin * kBlock; block < end * kBlock; block += kBlock) {
            const std::int64_t last_input = std::min<std::int64_t>(block + kBlock, view.inputs);
            for (std::int64_t first = 0; first < view.columns; first += kBlock) {
              const std::int64_t last_column = std::min<std::int64_t>(first + kBlock, view.columns);
              for (std::int64_t k = block; k < last_input; ++k) {
                for (std::int64_t n = first; n < last_column; ++n) put(at(k * row_bytes), n, k);
              }
            }
          }
        });
  }

  PackedRows move_to(Device device) {
    if (device.kind != DeviceKind::cpu) {
      Runtime& runtime = Runtime::of(device);
      std::shared_ptr<void> copy = runtime.allocate(bytes);
      runtime.copy_now(copy.get(), memory_.get(), bytes);
      memory_ = std::move(copy);
    }
    view.rows = at(0);
    if (zeros_offset > scales_offset) view.scales = scales();
    if (bytes > zeros_offset) view.zeros = zeros();
    return {view, std::move(memory_), bytes};
  }

 private:
  std::byte* at(std::size_t offset) const { return static_cast<std::byte*>(memory_.get()) + offset; }

  std::shared_ptr<void> memory_;
};

template <int kBits>
void put_codes(const Image& image, const QuantizedMatrix& weight, int added) {
  image.transpose([&](std::byte* row, std::int64_t n, std::int64_t k) {
    const std::int64_t bit = InputRows::code_bit(kBits, n);
    row[bit / 8] |= static_cast<std::byte>((weight.codes[n * weight.in_features + k] + added) << bit % 8);
  });
}

}  // namespace

std::size_t input_rows_bytes(const WeightFormat& format) { return Storage(format).bytes; }

PackedRows pack_input_rows(const TensorView& weight, DType dtype, Device device) {
  const std::int64_t inputs = weight.shape[1];
  Image image(dense_format(weight, dtype));
  if (dtype == weight.dtype && dtype != DType::float32) {
    image.transpose([&](std::byte* row, std::int64_t n, std::int64_t k) {
      std::memcpy(row + 2 * n, static_cast<const std::uint16_t*>(weight.data) + n * inputs + k, 2);
    });
  } else {
    image.transpose([&](std::byte* row, std::int64_t n, std::int64_t k) {
      store_float(row, dtype, n, load_float(weight.data, weight.dtype, n * inputs + k));
    });
  }
  return image.move_to(device);
}

PackedRows pack_input_rows(const QuantizedMatrix& weight, Device device) {
  Image image(layouts::format_of(weight));
  const InputRows& shape = image.view;
  const bool symmetric = weight.zeros.empty();
  // A widened symmetric code keeps its distance from the middle.
  const int added = symmetric ? (1 << (shape.bits - 1)) - (1 << (weight.bits - 1)) : 0;
  (shape.bits == 8 ? put_codes<8> : put_codes<4>)(image, weight, added);
  const std::int64_t groups = shape.groups();
  for (std::int64_t group = 0; group < groups; ++group) {
    for (std::int64_t n = 0; n < shape.columns; ++n) {
      const std::int64_t to = group * shape.padded_columns() + n;
      image.scales()[to] = weight.scales[n * groups + group];
      if (!symmetric) image.zeros()[to] = weight.zeros[n * groups + group];
    }
  }
  return image.move_to(device);
}

}  // namespace halfbyte::rwkv
