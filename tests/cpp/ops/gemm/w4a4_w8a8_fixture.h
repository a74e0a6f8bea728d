// Layers, calls and tolerances for the tests of SVDQuant and W8A8 layers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/act_quant/reference.h"
#include "ops/gemm/linear.h"
#include "support/backends.h"
#include "support/expectations.h"
#include "support/formats.h"

namespace halfbyte::test {

struct LayerKind {
  CodeType weights = CodeType::int4;
  Activations compute = Activations::int4;
  bool shifted = false;
  Int8Inputs int8;
};

inline constexpr LayerKind kW8a8{CodeType::int8, Activations::int8};

struct SvdqPair {
  SvdqWeights weights;
  ops::SvdqPtr packed;
};

/// Rows and runs of 16 columns differ in size, so that no scale fits in another's place. Row 1 is zero, and
/// so are columns 64 to 127 of row 2.
std::vector<float> uneven_rows(std::int64_t rows, std::int64_t width, std::uint64_t seed);

/// Poisoned memory for `ActivationCodes`.
class DeviceCodes {
 public:
  DeviceCodes(Place place, CodeType type, std::int64_t rows, std::int64_t width, std::int64_t rank);

  ActivationCodes view() const;
  void reset() const;
  reference::Codes download() const;

 private:
  CodeType type_;
  DeviceTensor codes_;
  DeviceTensor scales_;
  std::optional<DeviceTensor> low_rank_;
};

/// A quantizer with random tensors.
class DeviceQuantizer {
 public:
  DeviceQuantizer(Place place, const ActivationQuantizer& options, std::int64_t width, std::int64_t rank,
                  bool smooth, DType down_dtype);

  ActivationQuantizer view() const { return with(&DeviceTensor::view); }
  ActivationQuantizer host() const { return with(&DeviceTensor::host); }

  /// Codes and scales must be the reference's for the host tensor x, and the down projection close to its.
  ::testing::AssertionResult made(const reference::Codes& found, const TensorView& x) const;

 private:
  ActivationQuantizer with(TensorView (DeviceTensor::*tensor)() const) const;

  ActivationQuantizer options_;
  std::optional<DeviceTensor> smooth_;
  std::optional<DeviceTensor> down_;
};

enum class Input { x, quantized_x, any_codes };
enum class Stage { none, requantization, rotated_heads, linear_attention };

struct SvdqSpec {
  std::int64_t rows = 1;
  Input input = Input::x;
  Spacing x;
  Spacing y;
  bool float32_y = false;
  bool workspace = false;
  std::vector<float> rank_scales;

  Nonlinearity nonlinearity = Nonlinearity::none;
  Stage stage = Stage::none;
  CodeType next_type = CodeType::uint4;  ///< Of a requantization.
  std::int64_t next_rank = 0;
  std::int64_t batch = 1;       ///< The items that share a rotary table, or that attend on their own.
  bool optional_output = true;  ///< The pool, or the attention's sums.

  bool norm = false;
  Combine combine = Combine::none;
  bool in_place = false;  ///< `other` is y.

  // Each has a row for every item of the batch.
  bool adaptive_norm = false;
  bool residual_gate = false;
};

/// The tensors of one call, with random inputs.
class SvdqProblem {
 public:
  SvdqProblem(const SvdqPair& layer, const SvdqSpec& spec, Place place, DType dtype);

  GemmCall call() const { return call_with(&DeviceTensor::view); }

  /// Poisons the outputs, and returns all of them as one list.
  void reset() const;
  std::vector<float> outputs() const;

  /// Both, around the call.
  std::vector<float> run(const std::string& kernel = {}) const;

  /// Holds each kernel against the reference.
  void check(const std::vector<std::string>& kernels) const;

  DeviceTensor x;
  DeviceTensor y;

 private:
  GemmCall call_with(TensorView (DeviceTensor::*view)() const) const;
  void make_codes();
  void make_stage();
  void check_requantization(const std::string& kernel) const;

  const SvdqPair& layer_;
  SvdqSpec spec_;
  Place place_;
  reference::Codes host_codes_;
  std::optional<DeviceCodes> codes_;
  std::optional<DeviceCodes> next_codes_;
  std::optional<DeviceQuantizer> next_quantizer_;
  std::vector<DeviceTensor> stage_inputs_;
  std::optional<DeviceTensor> stage_output_;
  std::optional<DeviceTensor> norm_weight_;
  std::optional<DeviceTensor> scale_;
  std::optional<DeviceTensor> shift_;
  std::optional<DeviceTensor> residual_gate_;
  std::optional<DeviceTensor> other_;
  std::optional<DeviceTensor> workspace_;
};

class SvdqGemmTest : public BackendTest {
 protected:
  /// One for each product of the back end; with `all`, for each weight type and form of input too.
  static std::vector<LayerKind> kinds(bool all);

  static DType layer_dtype() { return dtype() == DType::float32 ? DType::bfloat16 : dtype(); }

  /// On the CPU they name the back end's kernel.
  static LinearOptions options(const LayerKind& kind);

  static SvdqWeights make_weights(const LayerKind& kind, std::int64_t outputs, std::int64_t inputs,
                                  std::int64_t rank);
  static SvdqPair make_layer(const LayerKind& kind, std::int64_t outputs, std::int64_t inputs,
                             std::int64_t rank);

  /// All that a GPU lists; on the CPU each kernel is a back end of its own.
  static std::vector<std::string> kernels(const SvdqPair& layer, std::int64_t rows,
                                          const Epilogue& epilogue = {});

  /// Holds all of those against the reference. Codes become x on a compute type that takes none.
  void check(const SvdqPair& layer, SvdqSpec spec) const;
};

}  // namespace halfbyte::test
