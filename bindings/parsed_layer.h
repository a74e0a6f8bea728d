// A layer that has been parsed from Python's arrays.
#pragma once

#include <memory>

#include "module.h"
#include "weights/parsed.h"

namespace halfbyte::bindings {

/// Its codes are still in the arrays. Only the thread that Python called may drop it, or a copy of `codes`.
struct ParsedArrays {
  layouts::ParsedLayer layer;
  std::shared_ptr<const void> arrays;
  layouts::CodeReader codes{};  ///< Empty until they have been checked.
};

}  // namespace halfbyte::bindings
