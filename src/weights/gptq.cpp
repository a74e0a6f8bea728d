// GPTQ's packing. With N outputs, K inputs, G groups, b bits and words of w bits:
//
//     qweight [K b / w, N]   bit streams down the columns, in the original order of the inputs
//     qzeros  [G, N b / w]   bit streams along the rows
//     scales  [G, N]
//     g_idx   [K]            the group of each input
#include <algorithm>
#include <array>
#include <span>

#include "core/arithmetic.h"
#include "core/check.h"
#include "weights/find.h"
#include "weights/parsed.h"
#include "weights/stored.h"

namespace halfbyte::layouts {
namespace {

/// Undoes v1's subtraction on one row. Writers subtract from whole words, so a zero of 0 borrows from the
/// next field, and adding back must carry the same way. 3-bit fields cross words and are treated one by one.
void add_one(std::span<std::uint8_t> fields, int bits, int word_bits) {
  const int word_fields = bits == 3 ? 1 : word_bits / bits;
  for (std::int64_t first = 0; first < std::ssize(fields); first += word_fields) {
    int carry = 0;
    for (std::int64_t i = first; i < std::min(first + word_fields, std::ssize(fields)); ++i) {
      const int sum = fields[i] + 1 + carry;
      fields[i] = sum & ((1 << bits) - 1);
      carry = sum >> bits;
    }
  }
}

/// The words with the constants that GPTQModel before 7.0 subtracted from them added back.
std::vector<std::uint32_t> restore_legacy_words(const TensorView& qzeros) {
  constexpr std::array<std::uint32_t, 3> kSubtracted{0x24924924, 0x92492492, 0x49249249};
  const auto* stored = static_cast<const std::uint32_t*>(qzeros.data);
  std::vector<std::uint32_t> words(qzeros.elements());
  for (std::int64_t i = 0; i < std::ssize(words); ++i)
    words[i] = stored[i] + kSubtracted[i % qzeros.shape[1] % 3];
  return words;
}

void read_zeros(const GptqTensors& layer, ParsedLayer& parsed) {
  const std::int64_t outputs = parsed.matrix.out_features;
  const std::int64_t groups = parsed.matrix.groups();
  TensorView words = layer.qzeros;
  std::vector<std::uint32_t> restored;
  if (layer.version == GptqVersion::v1_legacy_3bit) {
    restored = restore_legacy_words(words);
    words.data = restored.data();
  }
  std::vector<std::uint8_t> fields(groups * outputs);
  read_rows(words, {0, groups}, layer.bits, outputs, {fields.data(), outputs});

  if (layer.version == GptqVersion::v1) {
    if (std::ranges::find(fields, (1 << layer.bits) - 1) != fields.end()) {
      parsed.warnings.emplace_back(
          "qzeros holds a zero point of 0, which some GPTQ v1 writers store in a way that damages the zero "
          "points next to it");
    }
#pragma omp parallel for if (groups * outputs >= kParallelElements)
    for (std::int64_t j = 0; j < groups; ++j) {
      add_one(std::span(fields).subspan(j * outputs, outputs), layer.bits, 8 * size_of(words.dtype));
    }
  }
  parsed.matrix.zeros = zeros_by_output(fields, parsed.matrix);
}

/// A symmetric layer whose zero points are all one off the middle code was written in the other version.
/// Other layers of its checkpoint may be asymmetric and show nothing, so the label is refused, not corrected.
void check_symmetric_zeros(const GptqTensors& layer, ParsedLayer& parsed) {
  const int middle = 1 << (layer.bits - 1);
  const bool v2 = layer.version == GptqVersion::v2;
  const int mislabelled = v2 ? middle - 1 : middle + 1;
  if (all_equal(parsed.matrix.zeros, mislabelled)) {
    fail<CheckpointError>("qzeros: sym is true, but as ", v2 ? "gptq_v2" : "gptq", " every zero point reads ",
                          mislabelled, ", not ", middle, "; set checkpoint_format to ",
                          v2 ? "gptq" : "gptq_v2");
  }
  parsed.warnings.push_back(concat("sym is true, but the zero points are not all ", middle));
}

}  // namespace

ParsedLayer parse(const GptqTensors& layer) {
  check_bits(layer.bits);
  check_form("qweight", layer.qweight, {DType::int32, DType::int8, DType::int16, DType::int64},
             {kAnySize, kAnySize});
  const DType word = layer.qweight.dtype;
  const std::int64_t word_bits = std::int64_t{8} * size_of(word);
  if (layer.bits == 3 && word != DType::int32) {
    fail<UnsupportedError>("3-bit weights with pack_dtype ", to_string(word),
                           " are not supported, only int32");
  }
  if (layer.version == GptqVersion::v1_legacy_3bit && layer.bits != 3) {
    fail("bits: expected 3 for GptqVersion::v1_legacy_3bit, found ", layer.bits);
  }
  if (layer.bits == 3 && layer.qweight.shape[0] % 3 != 0) {
    fail<CheckpointError>("qweight: expected a multiple of 3 rows at 3 bits, found ", layer.qweight.shape[0]);
  }
  const std::int64_t inputs = layer.qweight.shape[0] * word_bits / layer.bits;

  ParsedLayer parsed{.packed_name = "qweight", .packed = layer.qweight};
  QuantizedMatrix& matrix = parsed.matrix;
  matrix = empty_matrix(layer.qweight.shape[1], inputs, layer.bits, layer.group_size);
  if (layer.g_idx) check_form("g_idx", layer.g_idx, {DType::int32, DType::int64}, {inputs});
  check_stored("scales", layer.scales, kFloatTypes, {matrix.groups(), matrix.out_features});
  check_stored("qzeros", layer.qzeros, {word},
               {matrix.groups(), ceil_div(matrix.out_features * layer.bits, word_bits)});

  matrix.scales = read_table("scales", transposed(layer.scales), matrix);
  read_zeros(layer, parsed);
  drop_symmetric_zeros(matrix);
  if (layer.symmetric && !matrix.zeros.empty()) check_symmetric_zeros(layer, parsed);
  if (layer.g_idx) sort_by_group("g_idx", read_integers("g_idx", layer.g_idx, inputs), matrix);
  parsed.read_block = [words = layer.qweight, bits = layer.bits, inputs](Range block, ByteRows codes) {
    read_columns(words, block, bits, inputs, codes);
  };
  return parsed;
}

}  // namespace halfbyte::layouts
