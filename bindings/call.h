// The one way from Python's arrays to an operator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "arrays.h"
#include "core/check.h"
#include "gil.h"

namespace halfbyte::bindings {

/// The arrays that a call has made, in the order in which it made them.
using Results = nb::typed<nb::list, nb::any>;

/// Gives views of an operator's arguments, makes its results and its workspace, and runs it.
///
/// `converter` is the Python `Call` of halfbyte/_calls.py, which knows the array libraries and checks
/// nothing. The first array is required. Any other that is None gives no tensor, unless it is said to be
/// required.
class Call {
 public:
  /// By default the operator runs where the first array lies. If `device` is a GPU and that array lies on the
  /// host, each array is copied there, and the outputs back.
  explicit Call(nb::handle converter, std::optional<Device> device = {});

  /// The array as it is.
  TensorView tensor(std::string_view name, nb::handle array, Access access = Access::read,
                    DTypes allowed = kAllDTypes);

  struct Rows {
    TensorView matrix;
    Shape shape;  ///< The array's own.
  };

  /// A required array as `Array::matrix`. One that is only read is copied if its layout makes that necessary.
  Rows flatten(std::string_view name, nb::handle array, Access access, DTypes allowed, int row_axes);

  /// [..., K] as [M, K]. The first such array is required, and gives the call its leading axes.
  TensorView rows(std::string_view name, nb::handle array, Access access = Access::read);

  /// `rows` for floats [..., width], whose leading axes must be those of the call.
  TensorView input(std::string_view name, nb::handle array, std::int64_t width = kAnySize);

  Shape leading_axes() const { return first_rows_.first(first_rows_.size() - 1); }

  /// A new array of the first one's library and device, as a matrix whose rows are its last `row_axes` axes.
  TensorView result(DType dtype, Shape shape, int row_axes = 1);

  /// A result with the call's leading axes.
  TensorView result_rows(DType dtype, std::int64_t width);

  /// Calls `operation(stream, workspace)` without the GIL. The work is queued if the first array's library
  /// has a stream and an allocator on the GPU. Otherwise the workspace is empty, and the work has finished.
  template <class Operation>
  Results run(std::size_t workspace_bytes, const Operation& operation) {
    const Workspace scratch = workspace(workspace_bytes);
    without_gil([&] {
      upload();
      operation(stream_, scratch);
      finish();
    });
    return results();
  }

 private:
  /// A GPU's stand-in for host memory.
  struct Staged {
    void* host;
    std::shared_ptr<void> memory;
    std::size_t bytes;
    Access access;
  };

  const Array& convert(std::string_view name, nb::handle array, Access access, DTypes allowed, bool copy);
  TensorView place(std::string_view name, TensorView view, Access access);
  Workspace workspace(std::size_t bytes);
  void upload() const;
  void finish() const;
  Results results();

  nb::handle converter_;
  Stream stream_;
  bool queued_;
  bool foreign_ = false;  ///< The results are DLPack arrays that Python has yet to convert.
  std::optional<Device> wanted_device_;
  Device device_;
  Device source_;     ///< Of the first array.
  Shape first_rows_;  ///< Of the array that gave the leading axes.
  std::vector<Array> arrays_;
  std::vector<Staged> staged_;
  Results results_;
};

/// `check_shape` for any number of axes.
void check_axes(std::string_view name, Shape found, const std::vector<std::int64_t>& expected);

}  // namespace halfbyte::bindings
