// The steps that the operators' references share.
//
// Each operator's reference.h says what it computes, in scalar double precision: the specification, and the
// oracle of the tests. All tensors are on the host, and are not checked. A reference returns the elements of
// the call's outputs, row by row and unrounded. It does not write to those outputs, which need not be given.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "halfbyte/gating.h"
#include "halfbyte/tensor.h"

namespace halfbyte::reference {

/// `count` elements of a float tensor, from element `first` of its memory.
std::vector<double> read(const TensorView& tensor, std::int64_t first, std::int64_t count);

/// values * weight / sqrt(mean(values^2) + epsilon). Does nothing without a weight.
void rms_norm(std::span<double> values, const TensorView& weight, float epsilon);

using Values = std::vector<double>;

Values row_of(const TensorView& matrix, std::int64_t row);
Values all_of(const TensorView& vector);
Values slots_of(const TensorView& state);  ///< One after another.
void append(Values& to, const Values& values);
double dot(const Values& a, std::span<const double> b);

/// A layer norm.
Values normalize(Values values, const Values& weight, const Values& bias, double epsilon);

double sigmoid(double value);
double silu(double value);
double gelu(double value);
double gated(const Gating& gating, double gate, double up);

}  // namespace halfbyte::reference
