// What the tests of the RWKV-7 operators share. They hold every back end against the reference.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "core/check.h"
#include "halfbyte/rwkv_ops.h"
#include "support/backends.h"
#include "support/expectations.h"

namespace halfbyte::test {

using Counts = std::vector<std::int32_t>;
using Sizes = std::vector<std::int64_t>;

/// Makes tensors, and finds them again from their views. So a call is built once, for the device, and `host`
/// turns each of its fields into the reference's.
class RwkvTest : public BackendTest {
 protected:
  TensorView blank(DType type, const Sizes& shape, Spacing spacing = {}) {
    return tensors_.emplace_back(place(), type, shape, spacing).view();
  }

  TensorView filled(DType type, const Sizes& shape, std::span<const float> values, Spacing spacing = {}) {
    return tensors_.emplace_back(place(), type, shape, values, spacing).view();
  }

  TensorView random(DType type, const Sizes& shape, float amplitude = 1, Spacing spacing = {},
                    float mean = 0) {
    std::vector<float> values =
        random_floats(TensorView(nullptr, type, shape).elements(), tensors_.size(), amplitude);
    for (float& value : values) value += mean;
    return filled(type, shape, values, spacing);
  }

  TensorView integers(const Counts& values) {
    return tensors_.emplace_back(place(), Sizes{std::ssize(values)}, values).view();
  }

  DeviceTensor& owner(const TensorView& view) {
    return *std::ranges::find(tensors_, view.data, [](const DeviceTensor& t) { return t.view().data; });
  }

  template <class... Views>
  void host(Views&... views) {
    for (TensorView* view : {&views...}) {
      if (!*view) continue;
      view->data = owner(*view).host().data;
      view->device = Device::cpu();
    }
  }
  void host_batch(rwkv::Batch& batch) { host(batch.token_starts, batch.slots, batch.lengths); }

  /// Sequences of these sizes in falling slots, of which slot 0 stays unused. Every other one is fresh.
  rwkv::Batch ragged(const Counts& counts) {
    Counts starts{0};
    Counts table;
    Counts lengths;
    for (int s = 0; s < std::ssize(counts); ++s) {
      starts.push_back(starts.back() + counts[s]);
      table.insert(table.end(), {static_cast<int>(counts.size()) - s, -1});
      lengths.push_back(counts[s] + (s % 2 == 0 ? 5 : 0));
    }
    rwkv::Batch batch{static_cast<int>(counts.size()), integers(starts), integers(table), integers(lengths)};
    batch.slots.shape[0] = batch.sequences;
    batch.slots.strides[0] = 2;
    return batch;
  }

  /// Through the public function as a graph, or else straight through the instruction set under test.
  template <class Call>
  void run(void (*checked)(const Call&), void (*direct)(const Call&), Call call) {
    call.stream = place().stream;
    if (!is_public()) return direct(call);
    runtime().capture(call.stream, [&] { checked(call); })();
  }
  static bool is_public() { return on_gpu() || GetParam().isa == cpu::best_isa(); }

  /// Allows one rounding to the output's type, and `noise` times the root mean square for all before it.
  void expect_near(const TensorView& found, const std::vector<double>& values, double noise) {
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    const double floor = noise * std::sqrt(squares / static_cast<double>(values.size())) + 0x1p-25;
    Expected expected{values, {}, unit_roundoff(found.dtype) + noise, found.shape[found.rank - 1]};
    for (const double value : values)
      expected.tolerances.push_back(std::abs(value) * unit_roundoff(found.dtype) + floor);
    EXPECT_TRUE(matches(owner(found).download(), expected));
  }

  /// For a GPU's chunked kernels, which round some ten operands of each result to the activations' type.
  /// On the CPU, the roundings of a run of equal `tokens` add up and do not cancel.
  void expect_chunked(const TensorView& found, const std::vector<double>& values, std::int64_t tokens) {
    if (!on_gpu())
      return expect_near(found, values,
                         kFloatNoise + 2 * unit_roundoff(DType::float32) * static_cast<double>(tokens));
    const double roundoff = unit_roundoff(dtype());
    const double size = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
                                  static_cast<double>(values.size()));
    Expected expected{values, {}, 3 * roundoff, found.shape[found.rank - 1]};
    for (const double value : values)
      expected.tolerances.push_back(roundoff * (4 * std::abs(value) + 32 * size));
    EXPECT_TRUE(matches(owner(found).download(), expected));
  }

  /// Every row is the first.
  TensorView repeated(const TensorView& matrix) {
    std::vector<float> values = owner(matrix).initial();
    for (std::size_t i = matrix.shape[1]; i < values.size(); ++i) values[i] = values[i - matrix.shape[1]];
    return filled(matrix.dtype, {matrix.shape[0], matrix.shape[1]}, values);
  }

  /// Some hundred float32 roundings, and exponentials that are good to a few units in the last place.
  static constexpr double kFloatNoise = 2e-5;

 private:
  std::deque<DeviceTensor> tensors_;
};

#define RUN_RWKV_OPERATOR(name, call) run(rwkv::name, HALFBYTE_ON_ISA(GetParam().isa, name), call)

}  // namespace halfbyte::test
