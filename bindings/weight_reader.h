// A Python function as a WeightReader.
#pragma once

#include <string>

#include "halfbyte/model.h"
#include "module.h"

namespace halfbyte::bindings {

/// Returns None, an array, or a QuantizedMatrix that is then left empty.
using Reader = nb::typed<nb::callable, nb::object(std::string)>;

/// It refers to `read`, and takes the GIL for each call. Defined in model.cpp.
WeightReader weight_reader(const Reader& read);

}  // namespace halfbyte::bindings
