// Lets an operator on a GPU take matrices that lie on the host.
#pragma once

#include <memory>
#include <string_view>

#include "halfbyte/tensor.h"

namespace halfbyte::bindings {

/// A GPU's stand-in for a host matrix with contiguous rows, or for no tensor. Copies are queued on `stream`.
class Staged {
 public:
  Staged(std::string_view name, const TensorView& host, Device device, Stream stream);

  const TensorView& view() const { return view_; }

  /// Returns `view()`.
  const TensorView& upload() const;

  /// It overwrites the gaps between the host's rows too.
  void download() const;

 private:
  void copy(void* to, const void* from) const;

  void* host_;
  TensorView view_;
  Stream stream_;
  std::shared_ptr<void> memory_;
};

}  // namespace halfbyte::bindings
