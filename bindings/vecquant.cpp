// halfbyte::quantized_matmul.
#include "halfbyte/products.h"

#include "call.h"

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
      [](nb::handle converter, nb::handle x, nb::handle codes, nb::handle scales, nb::handle zeros,
         nb::handle g_idx, nb::handle out, ScalesPer scales_per, int bits, PackedAlong packed_along,
         bool packed_zeros, int zero_offset, bool accumulate) {
        Call call(converter);
        const TensorView output = call.tensor("out", out, Access::write, kFloats);
        const TensorView input = call.tensor("x", x, Access::read, kFloats);
        const CodedMatrices weights{call.tensor("codes", codes),
                                    call.tensor("scales", scales),
                                    call.tensor("zeros", zeros),
                                    call.tensor("g_idx", g_idx),
                                    scales_per,
                                    bits,
                                    packed_along,
                                    packed_zeros,
                                    zero_offset};
        call.run(0, [&](Stream stream, Workspace /*workspace*/) {
          quantized_matmul(input, weights, output, {accumulate, stream});
        });
      },
      "call"_a, "x"_a.none(), "codes"_a.none(), "scales"_a.none(), "zeros"_a.none(), "g_idx"_a.none(),
      "out"_a.none(), "scales_per"_a, "bits"_a, "packed_along"_a, "packed_zeros"_a, "zero_offset"_a,
      "accumulate"_a);
}

}  // namespace halfbyte::bindings
