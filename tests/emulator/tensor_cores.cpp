#include "tensor_cores.h"

#include <cuda_fp8.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <vector>

#include "bulk_copies.h"
#include "core/floats.h"
#include "machine.h"

namespace halfbyte::emulator {
namespace {

constexpr int kRowWords = 8;

/// 32 bytes of K.
using Row = std::array<std::uint32_t, kRowWords>;
using Values = std::array<float, 64>;

constexpr int bits_of(Element type) {
  if (type == Element::f16 || type == Element::bf16) return 16;
  return type == Element::e4m3 || type == Element::s8 ? 8 : 4;
}

float value_of(Element type, std::uint32_t code) {
  switch (type) {
    case Element::f16:
      return from_float16(code);
    case Element::bf16:
      return from_bfloat16(code);
    case Element::e4m3:
      return from_float16(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3).x);
    case Element::s8:
      return static_cast<std::int8_t>(code);
    case Element::s4:
      return static_cast<float>(static_cast<int>(code ^ 8) - 8);
    case Element::u4:
      break;
  }
  return static_cast<float>(code);
}

void decode(Element type, const Row& row, Values& values) {
  static std::array<std::vector<float>, 6> tables;
  std::vector<float>& table = tables[static_cast<int>(type)];
  const int bits = bits_of(type);
  while (table.size() < 1U << bits) table.push_back(value_of(type, table.size()));
  for (int k = 0; k < 256 / bits; ++k)
    values[k] = table[row[k * bits / 32] >> k * bits % 32 & ((1U << bits) - 1)];
}

/// A warp's 16 rows of A and of the result.
struct WarpProduct {
  Element a_type;
  Element b_type;
  std::array<Row, 16> a;
  std::array<void*, kLanes> d;

  void take_fragment(int lane, const std::uint32_t* words, void* sums) {
    d[lane] = sums;
    for (int i = 0; words != nullptr && i < 4; ++i) a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = words[i];
  }

  template <class ColumnOfB>
  void add(int columns, ColumnOfB column_of_b) const {
    const int depth = 256 / bits_of(a_type);
    std::array<std::array<float, 16>, 64> transposed;
    Values values;
    for (int row = 0; row < 16; ++row) {
      decode(a_type, a[row], values);
      for (int k = 0; k < depth; ++k) transposed[k][row] = values[k];
    }
    for (int column = 0; column < columns; ++column) {
      decode(b_type, column_of_b(column), values);
      std::array<float, 16> sums{};
      for (int k = 0; k < depth; ++k) {
        for (int row = 0; row < 16; ++row) sums[row] += transposed[k][row] * values[k];
      }
      for (int row = 0; row < 16; ++row) {
        void* owner = d[row % 8 * 4 + column % 8 / 2];
        const int index = column / 8 * 4 + row / 8 * 2 + column % 2;
        if (a_type >= Element::s8) {
          static_cast<int*>(owner)[index] += static_cast<int>(sums[row]);
        } else {
          static_cast<float*>(owner)[index] += sums[row];
        }
      }
    }
  }
};

template <class Operands>
void check_whole_warp(Operands* const* lanes) {
  if (std::count(lanes, lanes + kLanes, nullptr) > 0) fault("a matrix instruction needs all lanes");
}

struct PendingWgmma {
  WarpProduct product;
  int columns = 0;  ///< 0 ends a group.
  bool a_in_registers = false;
  std::uint32_t a_address = 0;
  std::uint32_t b_address = 0;
  std::uint32_t b_slab_bytes = 0;
};

std::deque<PendingWgmma>& pending_wgmmas() {
  static std::vector<std::deque<PendingWgmma>> all(256);
  return all[warp_in_cluster()];
}

Row swizzled_row(std::uint32_t address, int row) {
  Row words;
  std::memcpy(words.data(), shared_pointer(swizzled(address + row * 128)), 16);
  std::memcpy(words.data() + 4, shared_pointer(swizzled(address + row * 128 + 16)), 16);
  return words;
}

Row transposed_row(std::uint32_t address, std::uint32_t slab_bytes, int column) {
  std::array<std::uint16_t, 16> elements;
  for (int k = 0; k < 16; ++k) {
    std::memcpy(&elements[k],
                shared_pointer(swizzled(address + column / 64 * slab_bytes + k * 128 + column % 64 * 2)), 2);
  }
  return std::bit_cast<Row>(elements);
}

void execute(PendingWgmma& pending) {
  const int first_row = static_cast<int>(threadIdx.x) / kLanes % 4 * 16;
  for (int row = 0; !pending.a_in_registers && row < 16; ++row) {
    pending.product.a[row] = swizzled_row(pending.a_address, first_row + row);
  }
  pending.product.add(pending.columns, [&](int column) {
    return pending.b_slab_bytes == 0 ? swizzled_row(pending.b_address, column)
                                     : transposed_row(pending.b_address, pending.b_slab_bytes, column);
  });
}

}  // namespace

void mma(Element a_type, Element b_type, void* d, const std::uint32_t* a, std::uint32_t b0,
         std::uint32_t b1) {
  struct Operands {
    void* d;
    const std::uint32_t* a;
    std::array<std::uint32_t, 2> b;
  } mine{d, a, {b0, b1}};
  across_warp(mine, [&](Operands* const* lanes) {
    check_whole_warp(lanes);
    WarpProduct product{a_type, b_type};
    for (int lane = 0; lane < kLanes; ++lane) product.take_fragment(lane, lanes[lane]->a, lanes[lane]->d);
    product.add(8, [&](int column) {
      Row words;
      for (int i = 0; i < kRowWords; ++i) words[i] = lanes[column * 4 + i % 4]->b[i / 4];
      return words;
    });
  });
}

void ldmatrix(std::uint32_t* to, const void* row,
              bool transposed) {  // NOLINT: `to` is written through `mine`.
  if (shared_address(row) % 16 != 0) fault("a row of ldmatrix is misaligned");
  struct Operands {
    std::uint32_t* to;
    const std::uint16_t* row;
  } mine{to, static_cast<const std::uint16_t*>(row)};
  across_warp(mine, [&](Operands* const* lanes) {
    check_whole_warp(lanes);
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto element = [&](int column) -> std::uint32_t {
          return transposed ? lanes[matrix * 8 + column]->row[lane / 4]
                            : lanes[matrix * 8 + lane / 4]->row[column];
        };
        lanes[lane]->to[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

void stmatrix(void* row, const std::uint32_t* from) {
  if (shared_address(row) % 16 != 0) fault("a row of stmatrix is misaligned");
  struct Operands {
    std::uint32_t* row;
    const std::uint32_t* from;
  } mine{static_cast<std::uint32_t*>(row), from};
  across_warp(mine, [&](Operands* const* lanes) {
    check_whole_warp(lanes);
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix)
        lanes[matrix * 8 + lane / 4]->row[lane % 4] = lanes[lane]->from[matrix];
    }
  });
}

void wgmma(Element type, int columns, void* d, const std::uint32_t* a, std::uint32_t a_address,
           std::uint32_t b_address, std::uint32_t b_slab_bytes) {
  struct Operands {
    void* d;
    const std::uint32_t* a;
  } mine{d, a};
  across_warp(mine, [&](Operands* const* lanes) {
    check_whole_warp(lanes);
    PendingWgmma pending{{type, type}, columns, a != nullptr, a_address, b_address, b_slab_bytes};
    for (int lane = 0; lane < kLanes; ++lane)
      pending.product.take_fragment(lane, lanes[lane]->a, lanes[lane]->d);
    pending_wgmmas().push_back(pending);
  });
}

void wgmma_commit() {
  int nothing = 0;
  across_warp(nothing, [](int* const* /*lanes*/) { pending_wgmmas().emplace_back(); });
}

void wgmma_wait(int pending_groups) {
  across_warp(pending_groups, [&](int* const* /*lanes*/) {
    std::deque<PendingWgmma>& queue = pending_wgmmas();
    for (auto groups = std::ranges::count(queue, 0, &PendingWgmma::columns); groups > pending_groups;) {
      if (queue.front().columns == 0) {
        --groups;
      } else {
        execute(queue.front());
      }
      queue.pop_front();
    }
  });
}

}  // namespace halfbyte::emulator
