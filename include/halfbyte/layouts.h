// Reading the layers of AWQ, GPTQ, compressed-tensors, FP8 and FP4 checkpoints.
//
// Each struct holds one layer's tensors under their on-disk names, as contiguous host views, and what the
// checkpoint's config says about them. A `group_size` of -1 means one group for all inputs. 8- and 4-bit
// floats are given as their bytes, in uint8.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "halfbyte/error.h"
#include "halfbyte/quantized_matrix.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

enum class AwqPacking {
  gemm,
  gemv,
  gemv_fast,  ///< Also the packing of llm-awq.
};

/// Always 4 bits.
struct AwqTensors {
  TensorView qweight;
  TensorView qzeros;  ///< With `gemv_fast` these are float offsets, which llm-awq names `scaled_zeros`.
  TensorView scales;
  std::int64_t group_size = 128;
  AwqPacking packing = AwqPacking::gemm;
};

/// How `qzeros` is encoded. Only the config tells: the tensors look alike.
enum class GptqVersion {
  v1,              ///< `checkpoint_format` "gptq", the default: each zero minus 1.
  v1_legacy_3bit,  ///< The same label on a 3-bit layer written by GPTQModel before 7.0.
  v2,              ///< "gptq_v2": the zeros as they are.
};

struct GptqTensors {
  TensorView qweight;  ///< Words of 8, 16, 32 or 64 bits.
  TensorView qzeros;
  TensorView scales;
  TensorView g_idx;  ///< Optional.
  int bits = 4;
  std::int64_t group_size = 128;
  GptqVersion version = GptqVersion::v1;
  bool symmetric = false;  ///< The config's `sym`. Zeros that disprove `version` are an error.
};

/// The format `pack-quantized`.
struct CompressedTensors {
  TensorView weight_packed;
  TensorView weight_scale;
  TensorView weight_shape;
  TensorView weight_zero_point;  ///< Optional. Packed int32 or plain int8.
  TensorView weight_g_idx;       ///< Optional.
  int bits = 4;
  std::int64_t group_size = 128;  ///< -1 for the strategies `channel` and `tensor`.

  /// Written before release 0.18, when no field crossed from one word to the next. Matters at 3 bits only.
  bool whole_fields = false;
};

/// The format `int-quantized`, at 8 bits.
struct CompressedInt8Tensors {
  /// What the config's `input_activations` say. With any, the layer is W8A8, and its weights must be
  /// symmetric and have one group.
  enum class Inputs {
    unquantized,
    dynamic,  ///< A scale for each row, taken from the row.
    fixed,    ///< `input_scale`, and `input_zero_point` if that is there.
  };

  TensorView weight;
  TensorView weight_scale;
  TensorView weight_zero_point;  ///< Optional.
  TensorView weight_g_idx;       ///< Optional.
  TensorView input_scale;
  TensorView input_zero_point;
  std::int64_t group_size = -1;
  Inputs inputs = Inputs::dynamic;
};

/// E4M3 weights with one scale for each block. A block size of -1 spans its whole axis.
struct Fp8Tensors {
  TensorView weight;  ///< [N, K]

  /// Multipliers [blocks of N, blocks of K], as floats or E8M0. With a `block_columns` of -1 it may be a
  /// vector.
  TensorView weight_scale;
  std::int64_t block_rows = 128;
  std::int64_t block_columns = 128;
  std::string scale_name = "weight_scale";  ///< For errors. Some writers call it `weight_scale_inv`.
  bool fp8_inputs = false;                  ///< The config prescribes FP8 activations.
};

/// E2M1 weights in groups of 16. Exactly one of the two tensor scales is given, with shape [1].
struct Nvfp4Tensors {
  TensorView weight;               ///< [N, K / 2]. compressed-tensors calls it `weight_packed`.
  TensorView weight_scale;         ///< E4M3 [N, K / 16]
  TensorView weight_global_scale;  ///< The divisor of compressed-tensors.
  TensorView weight_scale_2;       ///< The multiplier of ModelOpt.
};

/// E2M1 weights in groups of 32, as compressed-tensors stores them.
struct Mxfp4Tensors {
  TensorView weight_packed;  ///< [N, K / 2]
  TensorView weight_scale;   ///< E8M0 [N, K / 32]
};

/// The same as gpt-oss stores them: one expert's slice of `<name>_blocks` and of `<name>_scales`.
struct Mxfp4BlockTensors {
  TensorView blocks;  ///< [N, K / 32, 16]
  TensorView scales;  ///< E8M0 [N, K / 32]
};

/// The layer's weights, exactly. Throws a CheckpointError if a tensor is missing, has the wrong shape or
/// type, or holds impossible values, and an UnsupportedError for widths other than 2, 3, 4 and 8 bits.
/// Signs that the layer may not be what its author meant are appended to `warnings`, one line each.
QuantizedMatrix unpack(const AwqTensors& layer, std::vector<std::string>* warnings = nullptr);
QuantizedMatrix unpack(const GptqTensors& layer, std::vector<std::string>* warnings = nullptr);
QuantizedMatrix unpack(const CompressedTensors& layer, std::vector<std::string>* warnings = nullptr);
QuantizedMatrix unpack(const CompressedInt8Tensors& layer, std::vector<std::string>* warnings = nullptr);
QuantizedMatrix unpack(const Fp8Tensors& layer);
QuantizedMatrix unpack(const Nvfp4Tensors& layer);
QuantizedMatrix unpack(const Mxfp4Tensors& layer);
QuantizedMatrix unpack(const Mxfp4BlockTensors& layer);

}  // namespace halfbyte
