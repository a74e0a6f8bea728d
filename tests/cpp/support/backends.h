// The back ends that one parameterized suite holds against the reference.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include <optional>
#include "core/runtime.h"
#include "device/cpu/isa.h"
#include "support/device_tensor.h"

namespace halfbyte::test {

struct Backend {
  Device device;
  std::optional<cpu::Isa> isa;   ///< None on a GPU.
  DType dtype = DType::float32;  ///< Of the activations.
  bool int8 = false;

  /// Such as "avx2_int8_float32" or "cuda_bfloat16".
  friend std::ostream& operator<<(std::ostream& out, const Backend& backend);
};

/// Each instruction set of this processor, and a GPU whether there is one or not, in each of their types.
std::vector<Backend> float_backends();

/// Those, and int8 activations.
std::vector<Backend> linear_backends();

/// One for each instruction set, and one GPU.
std::vector<Backend> untyped_backends();

/// Gives each test a stream of its own. Skips where the GPU is missing.
class BackendTest : public ::testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;

  static bool on_gpu() { return GetParam().device.kind == DeviceKind::cuda; }
  static DType dtype() { return GetParam().dtype; }
  static Runtime& runtime() { return Runtime::of(GetParam().device); }
  Place place() const { return {GetParam().device, {stream_.get()}}; }

 private:
  std::shared_ptr<void> stream_;
};

#define HALFBYTE_INSTANTIATE(Suite, backends) \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(backends), ::testing::PrintToStringParamName())

}  // namespace halfbyte::test
