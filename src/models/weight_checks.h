// Checks of the weights that a WeightReader returns. What is wrong with one is the checkpoint's fault, and
// not the caller's, so these throw a CheckpointError.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "core/check.h"
#include "halfbyte/model.h"
#include "weights/format.h"

namespace halfbyte::models {

template <class Work>
auto blame_checkpoint(const std::string& prefix, const Work& work) {
  try {
    return work();
  } catch (const ArgumentError& error) {
    fail<CheckpointError>(prefix, error.what());
  }
}

/// Throws an ArgumentError unless it is a contiguous float host tensor of this shape.
void check_host_floats(const std::string& name, const TensorView& tensor,
                       std::initializer_list<std::int64_t> shape);

void check_dense(const std::string& name, const TensorView& tensor,
                 std::initializer_list<std::int64_t> shape);

/// Looks only at the exponents, which takes a fraction of the time that reading the file does.
void check_finite(const std::string& name, const TensorView& tensor);

Weight required_weight(const WeightReader& reader, const std::string& name);
WeightFormat checked_format(const std::string& name, const Weight& weight);
std::vector<float> checked_floats(const std::string& name, const Weight& weight,
                                  std::initializer_list<std::int64_t> shape);
inline std::vector<float> checked_vector(const std::string& name, const Weight& weight, std::int64_t size) {
  return checked_floats(name, weight, {size});
}

}  // namespace halfbyte::models
