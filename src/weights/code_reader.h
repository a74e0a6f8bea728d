// Codes that stay in the checkpoint's packing until they are used.
//
// At a byte each, a model's codes take twice the memory of its file. A packer that asks for a few rows at a
// time has them only in the processor's cache. Joining and slicing such matrices moves only their tables.
#pragma once

#include <cstdint>
#include <functional>

#include "halfbyte/quantized_matrix.h"
#include "weights/fields.h"

namespace halfbyte::layouts {

/// Writes the valid codes of any run of outputs, in the order of the columns. Many threads call it at once.
/// It stands in for the `codes` of a QuantizedMatrix, which are then empty. An empty reader means that the
/// matrix has its own.
using CodeReader = std::function<void(Range outputs, ByteRows codes)>;

/// Moves the codes out of a matrix.
CodeReader take_codes(QuantizedMatrix& matrix);

/// Fills `matrix.codes`, on all threads.
void read_codes(QuantizedMatrix& matrix, const CodeReader& reader);

/// As `slice_outputs`, with the codes of those outputs.
QuantizedMatrix read_outputs(const QuantizedMatrix& matrix, const CodeReader& reader, Range outputs);

// The codes of what `slice_outputs`, `stack_rows` and `interleave_rows` make. No reader may be empty.
CodeReader sliced_codes(CodeReader reader, std::int64_t first);
CodeReader stacked_codes(CodeReader upper, std::int64_t upper_rows, CodeReader lower);
CodeReader interleaved_codes(CodeReader even, CodeReader odd);

}  // namespace halfbyte::layouts
