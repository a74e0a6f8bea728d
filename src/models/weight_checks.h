// Checks of the weights that a WeightReader returns. What is wrong with one is the checkpoint's fault, and
// not the caller's, so these throw a CheckpointError.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "core/blame.h"
#include "halfbyte/model.h"
#include "weights/format.h"

namespace halfbyte::models {

/// A contiguous float host tensor of this shape, at any address.
void check_dense(const std::string& name, const TensorView& tensor,
                 std::initializer_list<std::int64_t> shape);

/// Looks only at the exponents, which takes a fraction of the time that reading the file does.
void check_finite(const std::string& name, const TensorView& tensor);

/// `reader` is a WeightReader or a StoredReader.
template <class Reader>
auto required_weight(const Reader& reader, const std::string& name) {
  auto weight = reader(name);
  if (!weight) fail<CheckpointError>(name, ": this weight is missing");
  return std::move(*weight);
}

WeightFormat checked_format(const std::string& name, const Weight& weight);
std::vector<float> checked_floats(const std::string& name, const Weight& weight,
                                  std::initializer_list<std::int64_t> shape);
inline std::vector<float> checked_vector(const std::string& name, const Weight& weight, std::int64_t size) {
  return checked_floats(name, weight, {size});
}

}  // namespace halfbyte::models
