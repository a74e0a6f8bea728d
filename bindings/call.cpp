#include "call.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <string>

#include "core/runtime.h"

namespace halfbyte::bindings {
namespace {

using Sizes = std::vector<std::int64_t>;

constexpr std::size_t kUsualArrays = 8;

std::string text_of(Shape shape) {
  std::string text;
  for (const std::int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  }
  return concat('[', text, ']');
}

Sizes with_width(Shape leading, std::int64_t width) {
  Sizes shape(leading.size() + 1, width);
  std::ranges::copy(leading, shape.begin());
  return shape;
}

}  // namespace

void check_axes(std::string_view name, Shape found, const Sizes& expected) {
  const auto fits = [](std::int64_t wanted, std::int64_t size) {
    return wanted == kAnySize || wanted == size;
  };
  if (std::ranges::equal(expected, found, fits)) return;
  fail(name, ": expected shape ", text_of(expected), ", found ", text_of(found));
}

Call::Call(nb::handle converter, std::optional<Device> device)
    : converter_(converter),
      stream_(stream_of(nb::cast<std::uintptr_t>(converter.attr("stream")))),
      queued_(nb::cast<bool>(converter.attr("queued"))),
      wanted_device_(device) {
  arrays_.reserve(kUsualArrays);
}

const Array& Call::convert(std::string_view name, nb::handle array, Access access, DTypes allowed,
                           bool copy) {
  const bool first = arrays_.empty();
  const Array& converted =
      arrays_.emplace_back(name, call_python(converter_.attr("export"), name, array, copy), access, allowed);
  if (first) {
    source_ = converted.device();
    device_ = wanted_device_.value_or(source_);
  }
  return converted;
}

TensorView Call::tensor(std::string_view name, nb::handle array, Access access, DTypes allowed) {
  if (!arrays_.empty() && array.is_none()) return {};
  return place(name, convert(name, array, access, allowed, /*copy=*/false).view(), access);
}

Call::Rows Call::flatten(std::string_view name, nb::handle array, Access access, DTypes allowed,
                         int row_axes) {
  TensorView matrix = convert(name, array, access, allowed, /*copy=*/false).matrix(row_axes);
  if (!matrix && access == Access::read)
    matrix = convert(name, array, access, allowed, true).matrix(row_axes);
  if (!matrix) fail(name, ": expected evenly spaced contiguous rows, found another layout");
  return {place(name, matrix, access), arrays_.back().shape()};
}

TensorView Call::rows(std::string_view name, nb::handle array, Access access) {
  if (!first_rows_.empty() && array.is_none()) return {};
  const auto [matrix, shape] = flatten(name, array, access, kAllDTypes, 1);
  if (shape.empty()) fail(name, ": expected at least one axis, found none");
  if (first_rows_.empty()) first_rows_ = shape;
  return matrix;
}

TensorView Call::input(std::string_view name, nb::handle array, std::int64_t width) {
  if (!first_rows_.empty() && array.is_none()) return {};
  const auto [matrix, shape] = flatten(name, array, Access::read, kFloats, 1);
  if (!first_rows_.empty()) {
    check_axes(name, shape, with_width(leading_axes(), width));
  } else if (shape.empty() || (width != kAnySize && shape.back() != width)) {
    fail(name, ": expected shape [..., ", text_of({&width, 1}).substr(1), ", found ", text_of(shape));
  } else {
    first_rows_ = shape;
  }
  return matrix;
}

TensorView Call::result(DType dtype, Shape shape, int row_axes) {
  const nb::object made =
      call_python(converter_.attr("empty"), Sizes(shape.begin(), shape.end()), to_string(dtype));
  foreign_ = made.is_none();
  if (foreign_) {
    const std::size_t elements = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
    const auto memory = Runtime::of(source_).allocate(std::max<std::size_t>(elements, 1) * size_of(dtype));
    results_.append(export_array(memory, dtype, shape, source_));
  } else {
    results_.append(made[0]);
  }
  const nb::object exported = foreign_ ? nb::object(results_[results_.size() - 1]) : nb::object(made[1]);
  return place("result", arrays_.emplace_back("result", exported, Access::write).matrix(row_axes),
               Access::write);
}

TensorView Call::result_rows(DType dtype, std::int64_t width) {
  return result(dtype, with_width(leading_axes(), width));
}

TensorView Call::place(std::string_view name, TensorView view, Access access) {
  if (device_.kind != DeviceKind::cuda || source_.kind != DeviceKind::cpu) return view;

  // The gaps between the rows of a matrix are copied with it, so an output must have none.
  check_device(name, view, Device::cpu());
  const bool gaps =
      access == Access::read && view.rank == 2 && view.strides[1] == 1 && view.strides[0] > view.shape[1];
  if (!gaps) check_contiguous(name, view);
  const std::int64_t elements =
      gaps ? (view.shape[0] - 1) * view.strides[0] + view.shape[1] : view.elements();
  const std::size_t bytes = elements * size_of(view.dtype);
  staged_.push_back(
      {view.data, Runtime::of(device_).allocate_on(stream_, std::max<std::size_t>(bytes, 1)), bytes, access});
  view.data = staged_.back().memory.get();
  view.device = device_;
  return view;
}

Workspace Call::workspace(std::size_t bytes) {
  if (!queued_ || bytes == 0) return {};
  const nb::object made = call_python(converter_.attr("empty"), nb::make_tuple(bytes), "uint8");
  return {arrays_.emplace_back("workspace", made[1], Access::write).view().data, bytes};
}

void Call::upload() const {
  for (const auto& [host, memory, bytes, access] : staged_) {
    if (access == Access::read && bytes > 0) Runtime::of(device_).copy(memory.get(), host, bytes, stream_);
  }
}

void Call::finish() const {
  for (const auto& [host, memory, bytes, access] : staged_) {
    if (access == Access::write && bytes > 0) Runtime::of(device_).copy(host, memory.get(), bytes, stream_);
  }
  if (!queued_) Runtime::of(device_).synchronize(stream_);
}

Results Call::results() {
  return foreign_ ? nb::borrow<Results>(call_python(converter_.attr("adopt"), results_)) : results_;
}

}  // namespace halfbyte::bindings
