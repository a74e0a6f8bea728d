// Layers, calls and tolerances for the tests of linear layers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/gemm/linear.h"
#include "support/backends.h"
#include "support/expectations.h"
#include "support/formats.h"

namespace halfbyte::test {

struct Layer {
  ops::LinearPtr packed;
  std::vector<float> weight;  ///< From the reference.
  std::vector<float> bias;
};

struct CallSpec {
  std::int64_t rows = 1;
  Spacing x;
  Spacing y;
  Spacing other;
  bool norm = false;
  bool row_scales = false;
  Combine combine = Combine::none;
  bool in_place = false;  ///< `other` is y.
  bool float32_y = false;
  bool workspace = false;
  Gating gating{};
};

/// The tensors of one call, with random inputs.
class Problem {
 public:
  Problem(const Layer& layer, const CallSpec& spec, Place place, DType dtype, std::uint64_t seed = 1);

  GemmCall call() const;

  /// The reference's result for the present inputs.
  Expected expected() const;

  /// Resets y, runs the call, and returns y.
  std::vector<float> run(const std::string& kernel = {}) const;

  /// Holds each kernel against the reference.
  void check(const std::vector<std::string>& kernels) const;

  DeviceTensor x;
  DeviceTensor y;

 private:
  GemmCall call_with(TensorView (DeviceTensor::*view)() const) const;

  const Layer& layer_;
  CallSpec spec_;
  Stream stream_;
  std::optional<DeviceTensor> norm_weight_;
  std::optional<DeviceTensor> row_scales_;
  std::optional<DeviceTensor> other_;
  std::optional<DeviceTensor> workspace_;
};

class LinearTest : public BackendTest {
 protected:
  /// On the CPU they name the back end's kernel. Dense and E4M3 weights have `only_floats` for activations.
  static LinearOptions options(bool only_floats = false);
  static LinearOptions options_for(const WeightFormat& format);

  /// Dense weights of the back end's type.
  static WeightFormat dense(std::int64_t outputs, std::int64_t inputs);

  static Layer layer_of(const QuantizedMatrix& matrix, bool with_bias = false);
  static Layer make_layer(const WeightFormat& format, bool with_bias = false);

  /// All that a GPU lists; on the CPU each kernel is a back end of its own.
  static std::vector<std::string> kernels(const Layer& layer, std::int64_t rows);

  /// Holds all of those against the reference.
  void check(const Layer& layer, const CallSpec& spec) const;
  void check(const Layer& layer, const CallSpec& spec, const std::vector<std::int64_t>& row_counts) const;

  /// Each kernel with the fewest of three numbers of rows that it takes.
  void check_each_kernel_once(const Layer& layer) const;
};

std::string describe(const WeightFormat& format);

}  // namespace halfbyte::test
