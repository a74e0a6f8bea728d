#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "halfbyte/error.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

/// All that an RWKV-7 model remembers of the tokens that it has read. It is float32 in host memory, so a
/// model on any device can resume from it. Immutable: copies share the values.
class RwkvState {
 public:
  /// Copies contiguous float host tensors of the shapes below. A shift that is no tensor is zero, as in a
  /// tuned state.
  RwkvState(const TensorView& wkv, const TensorView& att_shift, const TensorView& ffn_shift);

  /// [layers, heads, 64, 64]: a row is a value channel, and a column a key channel.
  TensorView wkv() const;

  /// [layers, heads * 64]: the last token's input to each time mix and each channel mix, after the norm.
  TensorView att_shift() const;
  TensorView ffn_shift() const;

 private:
  std::int64_t layers_ = 0;
  std::int64_t heads_ = 0;
  std::shared_ptr<const std::vector<float>> values_;
};

}  // namespace halfbyte
