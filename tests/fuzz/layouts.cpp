// Every unpacker either gives a valid matrix or throws a halfbyte error of one line.
//
// Random shapes would never pass the first check. So the input picks a layer's sizes, each tensor starts out
// with the form that they call for, and the input may then damage it.
#include "halfbyte/layouts.h"

#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <list>
#include <string_view>

#include "core/arithmetic.h"
#include "halfbyte/nunchaku.h"
#include "require.h"
#include "weights/matrix.h"

namespace halfbyte::fuzz {
namespace {

constexpr std::int64_t kMaxElements = 1 << 17;

class Layer {
 public:
  Layer(const std::uint8_t* data, std::size_t size) : input_(data, size) {}

  void unpack_any() {
    constexpr std::array kKinds{&Layer::awq,   &Layer::gptq, &Layer::packed, &Layer::int8, &Layer::svdq,
                                &Layer::w4a16, &Layer::fp8,  &Layer::nvfp4,  &Layer::mxfp4};
    (this->*input_.PickValueInArray(kKinds))();
  }

 private:
  int number(int lowest, int highest) { return input_.ConsumeIntegralInRange(lowest, highest); }
  bool flag() { return input_.ConsumeBool(); }
  bool damaged() { return number(0, 15) == 15; }
  DType float_type() { return static_cast<DType>(number(0, 2)); }
  DType half_type() { return static_cast<DType>(number(1, 2)); }

  /// What a config or a tensor says of a size.
  template <class Integer>
  Integer claimed(Integer truth) {
    return damaged() ? input_.ConsumeIntegral<Integer>() : truth;
  }

  std::int64_t group_size() { return claimed(std::int64_t{whole_rows_ ? -1 : group_}); }
  std::int64_t groups(std::int64_t inputs) const { return whole_rows_ ? 1 : ceil_div(inputs, group_); }

  /// Has memory of its own and of the exact size, which a short pattern fills.
  TensorView tensor(DType dtype, std::vector<std::int64_t> shape) {
    if (damaged()) {
      if (flag()) dtype = static_cast<DType>(number(0, 7));
      if (flag()) shape.resize(number(0, TensorView::kMaxRank), 1);
      for (std::int64_t& size : shape)
        size = flag() ? size : std::max<std::int64_t>(0, size + number(-64, 64));
      if (shape.size() == 2 && damaged()) {  // An empty tensor can claim any other size.
        shape = {0, input_.ConsumeIntegralInRange<std::int64_t>(0, std::numeric_limits<std::int64_t>::max())};
        if (flag()) std::swap(shape[0], shape[1]);
      }
    }
    TensorView view(nullptr, dtype, shape);
    if (view.elements() > kMaxElements) return {};
    std::vector<std::uint8_t>& bytes = memory_.emplace_back(view.elements() * size_of(dtype), 0x3C);
    const std::vector<std::uint8_t> pattern = input_.ConsumeBytes<std::uint8_t>(number(0, 32));
    for (std::size_t at = 0; !pattern.empty() && at < bytes.size(); at += pattern.size()) {
      std::memcpy(&bytes[at], pattern.data(), std::min(pattern.size(), bytes.size() - at));
    }
    view.data = bytes.data();
    return view;
  }

  TensorView optional(DType dtype, std::vector<std::int64_t> shape) {
    return flag() ? tensor(dtype, std::move(shape)) : TensorView{};
  }

  TensorView integers(std::vector<std::int64_t> values) {
    const std::vector<std::int64_t>& kept = integers_.emplace_back(std::move(values));
    if (damaged()) return tensor(DType::int32, {std::ssize(kept)});
    return {kept.data(), DType::int64, {std::ssize(kept)}};
  }

  TensorView group_index(std::int64_t inputs) {
    if (flag()) return {};
    std::vector<std::int64_t> values(inputs);
    for (std::int64_t k = 0; k < inputs; ++k) values[k] = whole_rows_ ? 0 : k / group_;
    for (int changes = number(0, 40); changes > 0; --changes) {
      values[number(0, static_cast<int>(inputs) - 1)] = number(-1, static_cast<int>(groups(inputs)));
    }
    return integers(std::move(values));
  }

  static void check(const QuantizedMatrix& matrix) {
    try {
      layouts::validate(matrix);
    } catch (const Error& error) {
      require(false, error.what());
    }
  }

  void awq() {
    const std::int64_t n = round_up(outputs_, 8);
    const std::int64_t k = round_up(inputs_, flag() ? 8 : 64);
    AwqTensors layer{.group_size = group_size(), .packing = static_cast<AwqPacking>(number(0, 2))};
    if (layer.packing == AwqPacking::gemm) {
      layer.qweight = tensor(DType::int32, {k, n / 8});
      layer.qzeros = tensor(DType::int32, {groups(k), n / 8});
      layer.scales = tensor(float_type(), {groups(k), n});
    } else if (const std::int64_t words = ceil_div(groups(k), 8) + number(0, 3);
               layer.packing == AwqPacking::gemv) {
      layer.qweight = tensor(DType::int32, {n, k / 8});
      layer.qzeros = tensor(DType::int32, {n, words});
      layer.scales = tensor(float_type(), {n, 8 * words});
    } else {
      layer.qweight = tensor(DType::int16, {n / 4, k});
      layer.qzeros = tensor(float_type(), {8 * words, n});
      layer.scales = tensor(float_type(), {8 * words, n});
    }
    check(unpack(layer));
  }

  void gptq() {
    const DType word = input_.PickValueInArray({DType::int32, DType::int8, DType::int16, DType::int64});
    const int word_bits = 8 * size_of(word);
    const std::int64_t k = round_up(inputs_, bits_ == 3 ? word_bits : word_bits / bits_);
    check(unpack(GptqTensors{.qweight = tensor(word, {k * bits_ / word_bits, outputs_}),
                             .qzeros = tensor(word, {groups(k), ceil_div(outputs_ * bits_, word_bits)}),
                             .scales = tensor(float_type(), {groups(k), outputs_}),
                             .g_idx = group_index(k),
                             .bits = claimed(bits_),
                             .group_size = group_size(),
                             .version = static_cast<GptqVersion>(number(0, 2)),
                             .symmetric = flag()}));
  }

  std::vector<std::int64_t> table_shape() {
    return flag() ? std::vector<std::int64_t>{1} : std::vector{outputs_, groups(inputs_)};
  }

  void packed() {
    const bool whole_fields = flag();
    const auto words = [&](std::int64_t fields) {
      return whole_fields ? ceil_div(fields, 32 / bits_) : ceil_div(fields * bits_, 32);
    };
    check(unpack(CompressedTensors{
        .weight_packed = tensor(DType::int32, {outputs_, words(inputs_)}),
        .weight_scale = tensor(float_type(), table_shape()),
        .weight_shape = integers({claimed(outputs_), claimed(inputs_)}),
        .weight_zero_point = flag() ? optional(DType::int8, table_shape())
                                    : tensor(DType::int32, {words(outputs_), groups(inputs_)}),
        .weight_g_idx = group_index(inputs_),
        .bits = claimed(bits_),
        .group_size = group_size(),
        .whole_fields = whole_fields}));
  }

  void int8() {
    check(unpack(CompressedInt8Tensors{.weight = tensor(DType::int8, {outputs_, inputs_}),
                                       .weight_scale = tensor(float_type(), table_shape()),
                                       .weight_zero_point = optional(DType::int8, table_shape()),
                                       .weight_g_idx = group_index(inputs_),
                                       .input_scale = optional(float_type(), {1}),
                                       .input_zero_point = optional(DType::int8, {1}),
                                       .group_size = group_size(),
                                       .inputs = static_cast<CompressedInt8Tensors::Inputs>(number(0, 2))}));
  }

  void fp8() {
    const std::int64_t block_rows = flag() ? -1 : number(1, 130);
    std::vector<std::int64_t> blocks{block_rows == -1 ? 1 : ceil_div(outputs_, block_rows), groups(inputs_)};
    if (whole_rows_ && flag()) blocks.pop_back();
    check(unpack(Fp8Tensors{.weight = tensor(DType::uint8, {outputs_, inputs_}),
                            .weight_scale = tensor(flag() ? DType::uint8 : float_type(), blocks),
                            .block_rows = claimed(block_rows),
                            .block_columns = group_size()}));
  }

  void nvfp4() {
    const std::int64_t k = round_up(inputs_, 2);
    check(unpack(Nvfp4Tensors{.weight = tensor(DType::uint8, {outputs_, k / 2}),
                              .weight_scale = tensor(DType::uint8, {outputs_, ceil_div(k, 16)}),
                              .weight_global_scale = optional(float_type(), {1}),
                              .weight_scale_2 = optional(float_type(), {1})}));
  }

  void mxfp4() {
    const std::int64_t blocks = ceil_div(inputs_, 32);
    const TensorView scales = tensor(DType::uint8, {outputs_, blocks});
    check(flag() ? unpack(Mxfp4Tensors{tensor(DType::uint8, {outputs_, ceil_div(inputs_, 2)}), scales})
                 : unpack(Mxfp4BlockTensors{tensor(DType::uint8, {outputs_, blocks, 16}), scales}));
  }

  void svdq() {
    const bool w8a8 = flag();
    const bool nvfp4 = !w8a8 && flag();
    const std::int64_t n = round_up(outputs_, 128);
    const std::int64_t k = round_up(inputs_, w8a8 && flag() ? 64 : 128);
    const std::int64_t rank = number(0, 32);
    const DType type = half_type();
    const std::vector scales = w8a8 ? std::vector{n} : std::vector{k / (nvfp4 ? 16 : 64), n};
    const SvdqWeights weights = unpack(NunchakuTensors{.qweight = tensor(DType::int8, {n, w8a8 ? k : k / 2}),
                                                       .wscales = tensor(nvfp4 ? DType::uint8 : type, scales),
                                                       .bias = optional(float_type(), {n}),
                                                       .smooth = optional(type, {k}),
                                                       .lora_down = optional(type, {k, rank}),
                                                       .lora_up = optional(type, {n, rank}),
                                                       .wtscale = optional(float_type(), {1}),
                                                       .wcscales = optional(float_type(), {n}),
                                                       .out_features = claimed(outputs_),
                                                       .in_features = claimed(inputs_),
                                                       .shifted = flag()});
    check(weights.residual);
    for (const auto* values : {&weights.channel_scales, &weights.smooth, &weights.bias,
                               &weights.low_rank.down, &weights.low_rank.up}) {
      require(std::ranges::all_of(*values, [](float value) { return std::isfinite(value); }),
              "a value is not finite");
    }
  }

  void w4a16() {
    const std::int64_t n = round_up(outputs_, 4);
    const std::int64_t k = round_up(inputs_, 64);
    const std::int64_t rows = round_up(k / 64, flag() ? 16 : 1);
    check(unpack(NunchakuW4A16Tensors{.qweight = tensor(DType::int32, {n / 4, k / 2}),
                                      .wscales = tensor(half_type(), {rows, n}),
                                      .wzeros = tensor(half_type(), {rows, n})}));
  }

  FuzzedDataProvider input_;
  std::int64_t outputs_ = number(1, 140);
  std::int64_t inputs_ = number(1, 200);
  int bits_ = input_.PickValueInArray({4, 2, 3, 8});
  int group_ = number(1, 130);
  bool whole_rows_ = flag();
  std::list<std::vector<std::uint8_t>> memory_;
  std::list<std::vector<std::int64_t>> integers_;
};

}  // namespace
}  // namespace halfbyte::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    halfbyte::fuzz::Layer(data, size).unpack_any();
  } catch (const halfbyte::Error& error) {
    halfbyte::fuzz::require(std::string_view(error.what()).find('\n') == std::string_view::npos,
                            error.what());
  }
  return 0;
}
