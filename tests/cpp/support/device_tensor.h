#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "halfbyte/tensor.h"

namespace halfbyte::test {

struct Place {
  Device device;
  Stream stream;
};

/// Departures from a contiguous, aligned tensor, in elements.
struct Spacing {
  std::int64_t row_gap = 0;
  std::int64_t offset = 0;
};

/// Uniform between -amplitude and amplitude.
std::vector<float> random_floats(std::int64_t count, std::uint64_t seed, float amplitude = 1);

/// A tensor on a device, and the host image that it starts from.
///
/// Until it is filled it is poisoned with bytes of 0xFF, a NaN in every float type. So are the guards around
/// it and the gaps between its rows: reading them spoils a result, and writing them fails the test.
class DeviceTensor {
 public:
  DeviceTensor(Place place, DType dtype, const std::vector<std::int64_t>& shape, Spacing spacing = {});

  /// Float values, rounded to `dtype`.
  DeviceTensor(Place place, DType dtype, const std::vector<std::int64_t>& shape,
               std::span<const float> values, Spacing spacing = {});

  /// int32 values.
  DeviceTensor(Place place, const std::vector<std::int64_t>& shape, std::span<const std::int32_t> values);

  TensorView view() const;
  TensorView host() const;

  /// Sets the image, and the device's copy.
  void fill(std::span<const float> values);

  /// Copies the image to the device again.
  void reset() const;

  /// Waits for the stream, checks the guards and gaps, and returns the device's elements.
  std::vector<float> download() const { return elements_of(download_image()); }
  void check_guards() const { download_image(); }

  /// The same for a contiguous tensor, as bytes.
  std::vector<std::byte> download_bytes() const;

  /// The image's elements.
  std::vector<float> initial() const { return elements_of(image_); }

 private:
  std::vector<std::byte> download_image() const;
  std::vector<float> elements_of(const std::vector<std::byte>& image) const;
  std::int64_t columns() const { return layout_.shape[layout_.rank - 1]; }

  Place place_;
  TensorView layout_;
  std::int64_t rows_ = 0;
  std::int64_t first_byte_ = 0;
  std::int64_t pitch_bytes_ = 0;
  std::vector<std::byte> image_;
  std::shared_ptr<void> memory_;
};

}  // namespace halfbyte::test
