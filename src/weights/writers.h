// The inverse of `unpack`: a matrix as the tensors of a checkpoint.
//
// No weight changes its value. A matrix that a packing cannot hold is an UnsupportedError that says why.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "halfbyte/layouts.h"
#include "weights/format.h"

namespace halfbyte::layouts {

/// A contiguous host tensor, with the memory that it lies in.
struct WrittenTensor {
  TensorView view;
  std::shared_ptr<void> memory;
};

/// By their on-disk names, without a module in front.
using WrittenLayer = std::map<std::string, WrittenTensor>;

enum class WrittenPacking { awq_gemm, gptq, compressed_tensors };

/// The checks that need no values. The writers make them too.
void check_writable(const WeightFormat& format, WrittenPacking packing);

/// Whether a zero is 0. Readers of GPTQ v1 disagree on how that is stored, so it is written only as v2.
bool has_zero_of_0(const QuantizedMatrix& matrix);

WrittenLayer write_awq(const QuantizedMatrix& matrix);

/// `version` is v1 or v2.
WrittenLayer write_gptq(const QuantizedMatrix& matrix, GptqVersion version);

struct CompressedOptions {
  /// The model's type. Scales that are not exact in it are written in the narrowest type in which they are.
  DType scale_dtype = DType::float16;

  // The config holds for many layers, so it may call for tensors that this one could do without.
  bool zero_points = false;
  bool group_indices = false;
};

/// The format `pack-quantized`, as of release 0.18.
WrittenLayer write_compressed(const QuantizedMatrix& matrix, const CompressedOptions& options = {});

/// The format `float-quantized`, for E4M3 codes with one scale a row. The codes are written as uint8.
WrittenLayer write_compressed_fp8(const QuantizedMatrix& matrix, DType scale_dtype);

}  // namespace halfbyte::layouts
