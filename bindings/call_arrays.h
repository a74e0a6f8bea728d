// The arrays of a call that has many, on whichever side they lie.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string_view>
#include <vector>

#include "arrays.h"
#include "gil.h"
#include "staging.h"

namespace halfbyte::bindings {

/// Keeps the arrays alive, and gives their views. If `device` is a GPU and the first array lies on the host,
/// each is copied there, and the outputs back.
class CallArrays {
 public:
  /// `allocate` is None, or a function that returns a byte array of a given size. With None the operator
  /// allocates for itself, and `run` waits for it.
  CallArrays(Device device, std::uintptr_t stream, nb::handle allocate);

  /// None gives no tensor.
  TensorView tensor(std::string_view name, nb::handle array, Access access = Access::read);

  /// The same, through `as_rows`.
  TensorView rows(std::string_view name, nb::handle array, Access access = Access::read);

  /// Calls `operation(stream, workspace)` without the GIL.
  template <class Operation>
  void run(std::size_t workspace_bytes, const Operation& operation) {
    const Workspace scratch = workspace(workspace_bytes);
    const ReleasedGil released;
    operation(stream_, scratch);
    finish();
  }

 private:
  TensorView place(std::string_view name, TensorView view, Access access);
  Workspace workspace(std::size_t bytes);
  void finish() const;

  Device device_;
  Stream stream_;
  nb::handle allocate_;
  std::optional<bool> staging_;
  std::deque<Array> arrays_;
  std::vector<Staged> inputs_;
  std::vector<Staged> outputs_;
};

}  // namespace halfbyte::bindings
