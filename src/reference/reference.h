// What each operator of core/operands.h computes, in scalar double precision: the specification, and the
// oracle of the tests. All tensors are on the host, and are not checked.
//
// Each function returns the elements of the call's output, row by row and unrounded. It does not write to
// that output, which need not be given.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/operands.h"
#include "halfbyte/quantized_matrix.h"

namespace halfbyte::reference {

/// W[N, K], each weight rounded once to float32.
std::vector<float> dequantize(const QuantizedMatrix& matrix);

/// `weight` is W[N, K]. `bias` is empty or has N values.
std::vector<double> linear(const LinearCall& call, std::span<const float> weight,
                           std::span<const float> bias = {});

/// Appends to the cache, if the call has keys. Returns nothing if it has no queries.
std::vector<double> attention(const AttentionCall& call);

/// The numbers that one head's pages stand for, each [length, head_size]. The keys are rotated.
struct StoredHead {
  std::vector<double> keys;
  std::vector<double> values;
};

/// Uses only the call's head size, pages, table and lengths. `dtype` is that of unquantized pages.
StoredHead stored_head(const AttentionCall& call, DType dtype, std::int64_t sequence, int kv_head);

std::vector<std::int32_t> sample(const SampleCall& call);
std::vector<double> gather_rows(const GatherCall& call);

// The steps that those are made of.

/// `count` elements of a float tensor, from element `first` of its memory.
std::vector<double> read(const TensorView& tensor, std::int64_t first, std::int64_t count);

/// values * weight / sqrt(mean(values^2) + epsilon). Does nothing without a weight.
void rms_norm(std::span<double> values, const TensorView& weight, float epsilon);

double silu(double value);

}  // namespace halfbyte::reference
