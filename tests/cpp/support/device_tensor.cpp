#include "support/device_tensor.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "core/arithmetic.h"
#include "core/floats.h"
#include "core/runtime.h"

namespace halfbyte::test {
namespace {

constexpr std::int64_t kGuardBytes = 1024;
constexpr std::byte kPoison{0xFF};

}  // namespace

std::vector<float> random_floats(std::int64_t count, std::uint64_t seed, float amplitude) {
  std::vector<float> values(count);
  const std::uint64_t sequence = random_bits(seed, 0);
  for (std::int64_t i = 0; i < count; ++i) values[i] = (2 * random_unit(sequence, i) - 1) * amplitude;
  return values;
}

DeviceTensor::DeviceTensor(Place place, DType dtype, const std::vector<std::int64_t>& shape, Spacing spacing)
    : place_(place), layout_(nullptr, dtype, shape) {
  if (layout_.rank == 2) layout_.strides[0] += spacing.row_gap;
  rows_ = columns() > 0 ? layout_.elements() / columns() : 0;
  first_byte_ = kGuardBytes + spacing.offset * size_of(dtype);
  pitch_bytes_ = (columns() + spacing.row_gap) * size_of(dtype);
  image_.assign(first_byte_ + rows_ * pitch_bytes_ + kGuardBytes, kPoison);
  memory_ = Runtime::of(place.device).allocate(image_.size());
  reset();
}

DeviceTensor::DeviceTensor(Place place, DType dtype, const std::vector<std::int64_t>& shape,
                           std::span<const float> values, Spacing spacing)
    : DeviceTensor(place, dtype, shape, spacing) {
  fill(values);
}

DeviceTensor::DeviceTensor(Place place, const std::vector<std::int64_t>& shape,
                           std::span<const std::int32_t> values)
    : DeviceTensor(place, DType::int32, shape) {
  std::ranges::copy(std::as_bytes(values), &image_[first_byte_]);
  reset();
}

TensorView DeviceTensor::view() const {
  TensorView view = layout_;
  view.data = static_cast<std::byte*>(memory_.get()) + first_byte_;
  view.device = place_.device;
  return view;
}

TensorView DeviceTensor::host() const {
  TensorView view = layout_;
  view.data = const_cast<std::byte*>(&image_[first_byte_]);
  return view;
}

void DeviceTensor::fill(std::span<const float> values) {
  ASSERT_EQ(std::ssize(values), layout_.elements());
  for (std::int64_t row = 0; row < rows_; ++row) {
    std::byte* to = &image_[first_byte_ + row * pitch_bytes_];
    for (std::int64_t i = 0; i < columns(); ++i)
      store_float(to, layout_.dtype, i, values[row * columns() + i]);
  }
  reset();
}

void DeviceTensor::reset() const {
  Runtime& runtime = Runtime::of(place_.device);
  runtime.copy(memory_.get(), image_.data(), image_.size(), place_.stream);
  runtime.synchronize(place_.stream);
}

std::vector<std::byte> DeviceTensor::download_image() const {
  std::vector<std::byte> bytes(image_.size());
  Runtime& runtime = Runtime::of(place_.device);
  runtime.copy(bytes.data(), memory_.get(), bytes.size(), place_.stream);
  runtime.synchronize(place_.stream);

  const std::int64_t row_bytes = columns() * size_of(layout_.dtype);
  std::int64_t checked = 0;
  for (std::int64_t row = 0; row <= rows_; ++row) {
    const std::int64_t start = row < rows_ ? first_byte_ + row * pitch_bytes_ : std::ssize(bytes);
    while (checked < start && bytes[checked] == kPoison) ++checked;
    if (checked < start) {
      ADD_FAILURE() << "a write outside a tensor, at byte " << checked - first_byte_
                    << " from its start; it has " << rows_ << " rows of " << row_bytes << " bytes, "
                    << pitch_bytes_ << " apart";
      break;
    }
    checked += row_bytes;
  }
  return bytes;
}

std::vector<std::byte> DeviceTensor::download_bytes() const {
  const std::vector<std::byte> image = download_image();
  return {image.begin() + first_byte_, image.end() - kGuardBytes};
}

std::vector<float> DeviceTensor::elements_of(const std::vector<std::byte>& image) const {
  std::vector<float> values(layout_.elements());
  float* to = values.data();
  for (std::int64_t row = 0; row < rows_; ++row) {
    const void* from = &image[first_byte_ + row * pitch_bytes_];
    for (std::int64_t i = 0; i < columns(); ++i) {
      *to++ = layout_.dtype == DType::int32 ? static_cast<float>(static_cast<const std::int32_t*>(from)[i])
                                            : load_float(from, layout_.dtype, i);
    }
  }
  return values;
}

}  // namespace halfbyte::test
