// Reading a tensor's bytes on all threads. One thread copies from the page cache slower than a GPU packs.
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "arrays.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "device/cpu/threads.h"
#include "gil.h"
#include "module.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;

void read_range(int descriptor, std::int64_t offset, std::int64_t bytes, std::byte* to) {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor, to + done, bytes - done, offset + done);
    if (count == 0) fail<CheckpointError>("cannot be read: the file has become shorter");
    if (count < 0 && errno != EINTR)
      fail<CheckpointError>("cannot be read: ", std::generic_category().message(errno));
    done += std::max<ssize_t>(count, 0);
  }
}

void read_file(int descriptor, std::int64_t offset, nb::handle out) {
  static constexpr std::array kBytes{DType::uint8};
  const Array array("out", out, Access::write, kBytes);
  const TensorView view = array.view();
  check_device("out", view, Device::cpu());
  check_contiguous("out", view);

  constexpr std::int64_t kPieceBytes = std::int64_t{1} << 20;
  const std::int64_t bytes = view.elements();
  const ReleasedGil released;
  cpu::parallel_for(ceil_div(bytes, kPieceBytes), kPieceBytes / 4, [&](std::int64_t begin, std::int64_t end) {
    const std::int64_t first = begin * kPieceBytes;
    read_range(descriptor, offset + first, std::min(end * kPieceBytes, bytes) - first,
               static_cast<std::byte*>(view.data) + first);
  });
}

}  // namespace

void bind_files(nb::module_& module) {
  module.def("read_file", read_file, "descriptor"_a, "offset"_a, "out"_a,
             "Fills an array of bytes, or raises CheckpointError.");
}

}  // namespace halfbyte::bindings
