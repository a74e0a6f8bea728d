#pragma once

#include <string_view>

#include "core/check.h"

namespace halfbyte {

/// Returns what `work` does. An error of type `Caught` becomes one of type `Thrown`, with `prefix` before its
/// text.
template <class Thrown, class Caught = ArgumentError, class Work>
auto blame(std::string_view prefix, const Work& work) {
  try {
    return work();
  } catch (const Caught& error) {
    fail<Thrown>(prefix, error.what());
  }
}

}  // namespace halfbyte
