// The one way to choose a kernel. A back end lists those that can run a call, as a pure function of the
// problem and the device.
#pragma once

#include <algorithm>
#include <limits>
#include <span>
#include <string>
#include <string_view>

#include "core/check.h"

namespace halfbyte::ops {

struct Candidate {
  /// The cost of a kernel that runs only when it is asked for.
  static constexpr double kNeverChosen = std::numeric_limits<double>::infinity();

  std::string_view name;  ///< Of a static string.
  int id = 0;             ///< Means something to the back end alone.
  double cost = 0;        ///< An estimated time, or 0 in a list that begins with the best.
};

/// The first of the lowest cost, or the one of that name. A kernel that was asked for is never replaced.
inline Candidate choose_kernel(std::span<const Candidate> candidates, const std::string& name) {
  if (name.empty()) return std::ranges::min(candidates, {}, &Candidate::cost);
  const auto found = std::ranges::find(candidates, name, &Candidate::name);
  if (found != candidates.end()) return *found;
  constexpr std::size_t kMostListed = 8;
  std::string list =
      candidates.size() > kMostListed ? concat("a kernel such as ", choose_kernel(candidates, {}).name) : "";
  for (std::size_t i = 0; candidates.size() <= kMostListed && i < candidates.size(); ++i) {
    list += concat(i == 0 ? "one of " : ", ", candidates[i].name);
  }
  fail("kernel: expected, for this layer and call, ", list, ", found '", name, "'");
}

}  // namespace halfbyte::ops
