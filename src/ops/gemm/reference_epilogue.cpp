#include <algorithm>
#include <array>
#include <cmath>

#include "core/arithmetic.h"
#include "core/floats.h"
#include "ops/gemm/reference.h"
#include "ops/reference.h"

namespace halfbyte::reference {
namespace {

std::vector<double> apply_elementwise(const GemmCall& call, std::vector<double> z, std::int64_t width) {
  const Nonlinearity nonlinearity = call.epilogue.nonlinearity;
  if (is_gated(nonlinearity)) {
    for (std::size_t j = 0; j < z.size() / 2; ++j) {
      z[j] = nonlinearity == Nonlinearity::swiglu ? gated(call.epilogue.gating, z[2 * j], z[2 * j + 1])
                                                  : z[2 * j] * gelu(z[2 * j + 1]);
    }
    z.resize(z.size() / 2);
    return z;
  }
  for (std::int64_t i = 0; i < std::ssize(z); ++i) {
    if (nonlinearity == Nonlinearity::gelu) z[i] = gelu(z[i]);
    if (nonlinearity == Nonlinearity::silu) z[i] = silu(z[i]);
    const TensorView& operand = epilogue_operand(call.epilogue);
    if (!operand) continue;
    if (const TensorView& gate = call.epilogue.residual_gate) {
      const std::int64_t item = i / width / (call.rows() / gate.shape[0]);
      z[i] *= load_float(gate.data, gate.dtype, item * gate.strides[0] + i % width);
    }
    const double other = load_float(operand.data, operand.dtype, i / width * operand.strides[0] + i % width);
    z[i] = call.epilogue.residual ? other + z[i] : gated(call.epilogue.gating, other, z[i]);
  }
  return z;
}

EpilogueOutputs rotate_heads(const RotatedHeads& stage, std::vector<double> z, std::int64_t rows,
                             std::int64_t width) {
  constexpr int kSize = RotatedHeads::kHeadSize;
  constexpr std::int64_t kPoolRows = RotatedHeads::kPoolRows;
  const std::int64_t turned = width / 3 * 2;
  std::vector<double> pool(ceil_div(rows, kPoolRows) * turned);
  for (std::int64_t m = 0; m < rows; ++m) {
    const std::vector<double> turns = read(stage.rotary, m % stage.rotary.shape[0] * kSize, kSize);
    for (std::int64_t first = 0; first < turned; first += kSize) {
      const std::span head(&z[m * width + first], kSize);
      rms_norm(head, first < width / 3 ? stage.query_norm_weight : stage.key_norm_weight, stage.epsilon);
      for (int d = 0; d < kSize; d += 2) {
        const double sine = turns[d];
        const double cosine = turns[d + 1];
        const double even = head[d];
        head[d] = even * cosine - head[d + 1] * sine;
        head[d + 1] = even * sine + head[d + 1] * cosine;
      }
    }
    const auto pooled = static_cast<double>(std::min(kPoolRows, rows - m / kPoolRows * kPoolRows));
    for (std::int64_t n = 0; n < turned; ++n) pool[m / kPoolRows * turned + n] += z[m * width + n] / pooled;
  }
  return {.y = std::move(z), .pool = std::move(pool)};
}

EpilogueOutputs attend(const LinearAttention& stage, const std::vector<double>& z, std::int64_t rows,
                       std::int64_t width) {
  constexpr int kSize = LinearAttention::kHeadSize;
  const std::int64_t heads = width / 3 / kSize;
  EpilogueOutputs out{.y = std::vector<double>(rows * heads * kSize)};
  for (std::int64_t first = 0; first < rows; first += stage.tokens) {
    for (std::int64_t h = 0; h < heads; ++h) {
      std::array<std::array<double, kSize>, kSize + 1> sums{};
      for (std::int64_t t = first; t < first + stage.tokens; ++t) {
        const double* key = &z[t * width + width / 3 + 2 * h * kSize];
        for (int j = 0; j <= kSize; ++j) {
          for (int i = 0; i < kSize; ++i)
            sums[j][i] += (j < kSize ? key[kSize + j] : 1) * std::max(key[i], 0.0);
        }
      }
      for (const auto& row : sums) out.sums.insert(out.sums.end(), row.begin(), row.end());

      for (std::int64_t t = first; t < first + stage.tokens; ++t) {
        std::array<double, kSize + 1> o{};
        for (int j = 0; j <= kSize; ++j) {
          for (int i = 0; i < kSize; ++i) o[j] += sums[j][i] * std::max(z[t * width + h * kSize + i], 0.0);
        }
        for (int j = 0; j < kSize; ++j)
          out.y[(t * heads + h) * kSize + j] = o[j] / (o[kSize] + stage.epsilon);
      }
    }
  }
  return out;
}

}  // namespace

EpilogueOutputs finish(const GemmCall& call, std::vector<double> z) {
  const std::int64_t rows = call.rows();
  if (rows == 0) return {};
  const std::int64_t width = std::ssize(z) / rows;
  z = apply_elementwise(call, std::move(z), width);
  if (const auto* stage = std::get_if<RotatedHeads>(&call.epilogue.stage))
    return rotate_heads(*stage, std::move(z), rows, width);
  if (const auto* stage = std::get_if<LinearAttention>(&call.epilogue.stage))
    return attend(*stage, z, rows, width);
  return {.y = std::move(z)};
}

}  // namespace halfbyte::reference
