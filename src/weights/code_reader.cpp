#include "weights/code_reader.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "device/cpu/threads.h"
#include "weights/slice.h"
#include "weights/stored.h"

namespace halfbyte::layouts {

CodeReader take_codes(QuantizedMatrix& matrix) {
  return [all = std::make_shared<const std::vector<std::uint8_t>>(std::exchange(matrix.codes, {})),
          columns = matrix.columns()](Range outputs, ByteRows codes) {
    for (std::int64_t n = 0; n < outputs.count; ++n)
      std::copy_n(&(*all)[(outputs.first + n) * columns], columns, codes[n]);
  };
}

void read_codes(QuantizedMatrix& matrix, const CodeReader& reader) {
  if (!reader) return;
  constexpr std::int64_t kRunRows = 128;
  const std::int64_t rows = matrix.out_features;
  const std::int64_t columns = matrix.columns();
  reserve_codes(matrix, rows);
  matrix.codes.resize(rows * columns);
  cpu::for_each_row(ceil_div(rows, kRunRows), kRunRows * columns / 4, [&](std::int64_t run) {
    const std::int64_t first = run * kRunRows;
    reader({first, std::min(kRunRows, rows - first)}, {&matrix.codes[first * columns], columns});
  });
}

QuantizedMatrix read_outputs(const QuantizedMatrix& matrix, const CodeReader& reader, Range outputs) {
  QuantizedMatrix part = slice_outputs(matrix, outputs.first, outputs.count);
  if (!reader) return part;
  part.codes.resize(outputs.count * part.columns());
  reader(outputs, {part.codes.data(), part.columns()});
  return part;
}

CodeReader sliced_codes(CodeReader reader, std::int64_t first) {
  return [reader = std::move(reader), first](Range outputs, ByteRows codes) {
    reader({first + outputs.first, outputs.count}, codes);
  };
}

CodeReader stacked_codes(CodeReader upper, std::int64_t upper_rows, CodeReader lower) {
  return [upper = std::move(upper), upper_rows, lower = std::move(lower)](Range outputs, ByteRows codes) {
    const std::int64_t above = std::clamp<std::int64_t>(upper_rows - outputs.first, 0, outputs.count);
    if (above > 0) upper({outputs.first, above}, codes);
    if (above < outputs.count)
      lower({outputs.first + above - upper_rows, outputs.count - above}, {codes[above], codes.pitch});
  };
}

CodeReader interleaved_codes(CodeReader even, CodeReader odd) {
  return [even = std::move(even), odd = std::move(odd)](Range outputs, ByteRows codes) {
    for (std::int64_t n = 0; n < std::min<std::int64_t>(2, outputs.count); ++n) {
      const std::int64_t row = outputs.first + n;
      (row % 2 == 0 ? even : odd)({row / 2, ceil_div(outputs.count - n, 2)}, {codes[n], 2 * codes.pitch});
    }
  };
}

}  // namespace halfbyte::layouts
