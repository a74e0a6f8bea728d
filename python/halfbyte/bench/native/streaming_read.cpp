#include "bench/native/streaming_read.h"
#include <atomic>

// What follows is compiled for one instruction set.
#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

inline std::uint32_t read_lines(const std::byte* data, std::int64_t lines) {
  Words words{};
  HALFBYTE_PRAGMA(GCC unroll 4)
  for (std::int64_t line = 0; line < lines; ++line, data += kLineBytes) {
    prefetch_ahead(data, kLineBytes);
    for (std::size_t i = 0; i < kLineBytes; i += sizeof words) words ^= load<Words>(data + i);
  }
  std::uint32_t result = 0;
  for (int i = 0; i < kLanes; ++i) result ^= words[i];
  return result;
}

}  // namespace

std::uint8_t HALFBYTE_ISA::streaming_read(Device /*device*/, const void* data, std::size_t bytes,
                                          Stream /*stream*/) {
  const auto* memory = static_cast<const std::byte*>(data);
  const auto lines = static_cast<std::int64_t>(bytes / kLineBytes);
  std::atomic<std::uint32_t> words = 0;
  parallel_for(lines, 6, [&](std::int64_t begin, std::int64_t end) {
    words ^= read_lines(memory + begin * kLineBytes, end - begin);
  });
  std::uint32_t result = words;
  for (std::size_t i = lines * kLineBytes; i < bytes; ++i)
    result ^= std::to_integer<std::uint32_t>(memory[i]);
  return static_cast<std::uint8_t>(result ^ (result >> 8) ^ (result >> 16) ^ (result >> 24));
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
