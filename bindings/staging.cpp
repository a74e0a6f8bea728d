#include "staging.h"

#include <algorithm>

#include "core/check.h"
#include "core/runtime.h"

namespace halfbyte::bindings {
namespace {

/// The bytes from the first element of a matrix to the end of its last.
std::size_t extent_bytes(const TensorView& matrix) {
  if (matrix.elements() == 0) return 0;
  return ((matrix.shape[0] - 1) * matrix.strides[0] + matrix.shape[1]) * size_of(matrix.dtype);
}

}  // namespace

Staged::Staged(std::string_view name, const TensorView& host, Device device, Stream stream)
    : host_(host.data), view_(host), stream_(stream) {
  if (!host) return;
  check_device(name, host, Device::cpu());
  if (host.strides[1] != 1 || host.strides[0] < host.shape[1]) check_contiguous(name, host);
  memory_ = Runtime::of(device).allocate_on(stream, std::max<std::size_t>(extent_bytes(host), 1));
  view_.data = memory_.get();
  view_.device = device;
}

const TensorView& Staged::upload() const {
  copy(view_.data, host_);
  return view_;
}

void Staged::download() const { copy(host_, view_.data); }

void Staged::copy(void* to, const void* from) const {
  if (view_.elements() > 0) Runtime::of(view_.device).copy(to, from, extent_bytes(view_), stream_);
}

}  // namespace halfbyte::bindings
