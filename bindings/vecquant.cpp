// halfbyte::quantized_matmul. A stream is passed as the integer value of its handle.
#include "halfbyte/products.h"

#include <cstdint>

#include "arrays.h"
#include "gil.h"
#include "module.h"

namespace halfbyte::bindings {

void bind_vecquant(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<PackedAlong>(module, "PackedAlong").value("n", PackedAlong::n).value("k", PackedAlong::k);
  nb::enum_<ScalesPer>(module, "ScalesPer")
      .value("column", ScalesPer::column)
      .value("row", ScalesPer::row)
      .value("group", ScalesPer::group);

  module.def(
      "quantized_matmul",
      [](nb::handle x, nb::handle codes, nb::handle scales, nb::handle zeros, nb::handle out,
         nb::handle g_idx, ScalesPer scales_per, int bits, PackedAlong packed_along, bool packed_zeros,
         int zero_offset, bool accumulate, std::uintptr_t stream) {
        const Array input("x", x);
        const Array code_array("codes", codes);
        const Array scale_array("scales", scales);
        const Array zero_array("zeros", zeros);
        const Array output("out", out, Access::write);
        const Array groups("g_idx", g_idx);
        const ReleasedGil released;
        quantized_matmul(input.view(),
                         {code_array.view(), scale_array.view(), zero_array.view(), groups.view(), scales_per,
                          bits, packed_along, packed_zeros, zero_offset},
                         output.view(), {accumulate, stream_of(stream)});
      },
      "x"_a, "codes"_a, "scales"_a, "zeros"_a, "out"_a, "g_idx"_a = nb::none(), nb::kw_only(), "scales_per"_a,
      "bits"_a, "packed_along"_a, "packed_zeros"_a, "zero_offset"_a, "accumulate"_a, "stream"_a);
}

}  // namespace halfbyte::bindings
