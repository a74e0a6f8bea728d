#pragma once

#include <cstddef>
#include <memory>

#include "core/check.h"
#include "core/runtime.h"

namespace halfbyte::ops {

/// The caller's workspace, which must be large enough, or without one an allocation on the stream.
inline std::shared_ptr<void> borrow_workspace(Workspace given, std::size_t bytes, Device device,
                                              Stream stream) {
  if (given.data == nullptr) return bytes == 0 ? nullptr : Runtime::of(device).allocate_on(stream, bytes);
  if (given.bytes < bytes) fail("workspace: expected at least ", bytes, " bytes, found ", given.bytes);
  return {std::shared_ptr<void>(), given.data};
}

}  // namespace halfbyte::ops
