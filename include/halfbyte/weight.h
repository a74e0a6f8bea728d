#pragma once

#include <memory>
#include <variant>

#include "halfbyte/quantized_matrix.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

/// A contiguous float host tensor. It must stay valid until `owner` is dropped or, if there is no owner,
/// until the model or the layer is built.
struct DenseWeight {
  TensorView tensor;
  std::shared_ptr<const void> owner;
};

using Weight = std::variant<DenseWeight, QuantizedMatrix>;

}  // namespace halfbyte
