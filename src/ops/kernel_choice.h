// Finding the kernel that a caller has asked for by name.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "core/check.h"

namespace halfbyte::ops {

/// Its place among `kernels`, which are listed fastest first: 0 without a name. An unknown name is an
/// ArgumentError that lists the valid ones.
template <class Kernel, class NameOf = std::identity>
std::size_t kernel_index(const std::vector<Kernel>& kernels, const std::string& name, NameOf name_of = {}) {
  if (name.empty()) return 0;
  const auto found = std::ranges::find(kernels, name, name_of);
  if (found != kernels.end()) return found - kernels.begin();
  std::string list;
  for (const Kernel& kernel : kernels) list += concat(list.empty() ? "" : ", ", std::invoke(name_of, kernel));
  fail("kernel: expected one of ", list, ", found '", name, "'");
}

}  // namespace halfbyte::ops
