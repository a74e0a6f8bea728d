// Quantizing activations. halfbyte/activation_codes.h has the arguments.
#pragma once

#include <array>
#include <string_view>
#include "core/tensor_checks.h"
#include "device/dispatch.h"
#include "halfbyte/activation_codes.h"
#include "halfbyte/adaptive_norm.h"
#include "halfbyte/svdq_weights.h"

namespace halfbyte {
namespace ops {

/// The tensors of a call, inputs first. Each output must lie apart from all that came before it.
class Footprints {
 public:
  void read(std::string_view name, const TensorView& tensor) {
    if (tensor) seen_.at(count_++) = {name, as_matrix(tensor)};
  }

  void read(const ActivationQuantizer& quantizer) {
    read("smooth", quantizer.smooth);
    read("down", quantizer.down);
  }

  void write(std::string_view name, const TensorView& tensor) {
    for (int i = 0; tensor && i < count_; ++i)
      check_disjoint(name, as_matrix(tensor), seen_[i].name, seen_[i].matrix);
    read(name, tensor);
  }

  void write(const ActivationCodes& out) {
    write("out.codes", out.codes);
    write("out.scales", out.scales);
    write("out.low_rank", out.low_rank);
  }

 private:
  /// Tensors of other ranks are contiguous.
  static TensorView as_matrix(const TensorView& tensor) {
    return tensor.rank == 2 ? tensor : TensorView(tensor.data, tensor.dtype, {1, tensor.elements()});
  }

  struct Named {
    std::string_view name;
    TensorView matrix;
  };
  std::array<Named, 9> seen_;
  int count_ = 0;
};

struct CodeNames {
  std::string_view type, codes, scales, low_rank;
};
inline constexpr CodeNames kInputNames{"type", "codes", "scales", "low_rank"};
inline constexpr CodeNames kOutputNames{"out.type", "out.codes", "out.scales", "out.low_rank"};

struct CodeShape {
  CodeType type;
  std::int64_t rows, width, rank;
};

void check_absent(std::string_view name, const TensorView& tensor, std::string_view when);
void check_codes(const CodeNames& names, const ActivationCodes& codes, const CodeShape& shape, Device device);

/// For rows of `width` values, after any GLU. `dtype` is the type of those rows.
void check_quantizer(const ActivationQuantizer& quantizer, std::int64_t width, DType dtype, Device device);

}  // namespace ops

HALFBYTE_DECLARE_KERNELS(void quantize_rows(const TensorView& x, const ActivationQuantizer& quantizer,
                                            const ActivationCodes& out, Stream stream, Workspace workspace);
                         std::size_t quantize_workspace_bytes(const ActivationQuantizer& quantizer,
                                                              std::int64_t rows);)

}  // namespace halfbyte
